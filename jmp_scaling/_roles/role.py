"""The roles that a matmul can have, and the rule that gives each matmul one."""

import enum

from jmp_scaling._graph.dataflow import Call
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax import matmuls
from jmp_scaling._jax.traits import rough_size
from jmp_scaling._roles.softmax_attention import AttentionMatmuls

_LEAST_VOCABULARY = 1000


class Role(enum.StrEnum):
    """What a matmul computes. The roles that need the most care with precision come first."""

    RECURRENCE = "linear recurrence"  # It carries a state with no nonlinearity: `h = h @ a + u`.
    LOOP_CONTROL = "loop control"  # It decides when a loop stops, as in an adaptive ODE solver.
    COORDINATES = "coordinate average"  # `softmax(a @ b.T) @ positions`, and its scores.
    FIXED_OPERATOR = "fixed operator"  # A product with a basis or a difference matrix.
    ROUTER = "router"  # A weight product whose result is ranked, to select what later matmuls do.
    HEAD = "head"  # A last weight product, whose result is logits.
    SCORES = "attention scores"  # `q @ k.T`
    AVERAGE = "attention average"  # `softmax(scores) @ v`
    PROJECTION = "attention projection"  # Of the queries, the keys, the values or the output.
    WEIGHT_FACTORS = "weight factors"  # It computes a weight, like `a @ b` in `x @ (w + a @ b)`.
    ACTIVATIONS = "activation product"  # Neither operand is a weight.
    GRADIENT = "gradient"  # Part of a backward pass that was traced inside `autocast`.
    WEIGHT = "weight product"

    @property
    def is_attention(self) -> bool:
        """Whether it is one of attention's own two products."""
        return self in (Role.SCORES, Role.AVERAGE)

    @property
    def is_unsafe(self) -> bool:
        """Whether nothing bounds the harm of rounding: the range is unknown, or errors add up."""
        return self == Role.ACTIVATIONS or self in WHY_AS_WRITTEN


WHY_AS_WRITTEN = {
    Role.RECURRENCE: "carries a linear recurrence",
    Role.LOOP_CONTROL: "decides when a loop stops",
    Role.COORDINATES: "its softmax averages coordinates",
    Role.FIXED_OPERATOR: "applies a fixed operator",
}


def role_of(call: Call, weights: tuple[int, ...], uses: Use, attention: AttentionMatmuls) -> Role:
    """Returns the role of a matmul in a forward pass.

    Args:
        call: The matmul.
        weights: The operands that may be its weight.
        uses: Those of its result.
        attention: The parts of the program's attentions.
    """
    if call in attention.of_coordinates:
        return Role.COORDINATES
    if weights and Use.ROUTING in uses:
        return Role.ROUTER
    if call in attention.scores:
        return Role.SCORES
    if call in attention.averages:
        return Role.AVERAGE
    if Use.WEIGHT in uses:
        return Role.WEIGHT_FACTORS
    if not weights:
        return Role.ACTIVATIONS
    if Use.MATMUL not in uses and _gives_logits(call, weights, uses):
        return Role.HEAD
    return Role.PROJECTION if call in attention.projections else Role.WEIGHT


def _gives_logits(call: Call, weights: tuple[int, ...], uses: Use) -> bool:
    if uses & (Use.EXPONENTIAL | Use.ORDERING):
        return True
    if Use.RETURNED not in uses or len(weights) != 1:
        return False
    # The softmax is outside the function, so only the weight's shape can tell.
    inputs, outputs = (rough_size([n]) for n in matmuls.sizes(call.node.eqn).of_operand(weights[0]))
    return outputs >= _LEAST_VOCABULARY and outputs > 4 * inputs

"""What the backward pass keeps. This module alone decides that.

Left alone, JAX would keep the float32 values between the matmuls. So each run of equations that has
a rewrite in it goes under a checkpoint, which saves the matmuls' narrow operands and results and
recomputes the cheap work between them. An operation can override that for one value: `mark(x,
SAVED)` saves it, and `recomputed_cast` does not. `_graph/remat.py` is the mechanism.

With `saved_activations="int8"`, `in_int8` then chooses again, among all the values of the forward
pass. `_roles/tolerance.py` says which may be rounded. `_graph/linearization.py` is the mechanism.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jmp_scaling._autocast.matmul_rewrites import HalfMatmul
from jmp_scaling._autocast.rewrites import Match, Rewrite, Subgraph
from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32, is_wide
from jmp_scaling._formats.storage import Bits, Int8Blocks
from jmp_scaling._graph.dataflow import Frame
from jmp_scaling._graph.graph import Graph, Node, Value, graph_of
from jmp_scaling._graph.linearization import Form, Kept, Linearization
from jmp_scaling._graph.min_cut import cheapest_cut
from jmp_scaling._graph.residual_stream import is_float32_sum
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.evaluate import variables
from jmp_scaling._jax.gradient_hints import GRADIENT_HINT
from jmp_scaling._jax.markers import RECOMPUTED_CAST, SAVED, mark, recomputed_cast
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn, Params
from jmp_scaling._jax.versions import opened
from jmp_scaling._roles.matmul import Matmul
from jmp_scaling._roles.tolerance import COMPARISONS, Need, Origin, Origins, find_needs

# `lt` is missing on purpose: it ends a Bernoulli draw, and a dropout mask is smaller than the
# random bits that it is made from.
CHEAP = frozenset(
    """
    abs add add_any and broadcast_in_dim clamp concatenate convert_element_type copy cos
    custom_jvp_call div dynamic_slice eq erf erfc exp exp2 expm1 gather ge gt integer_pow iota
    is_finite le log log1p logistic max min mul ne neg not one_minus_square or pad pow pvary
    reshape reshard rev rsqrt select_n sharding_constraint sign sin slice split sqrt
    square squeeze stack stop_gradient sub tanh tile transpose unstack
    """.split()
)


@dataclasses.dataclass(frozen=True)
class SavePolicy:
    """Says whether to save a primitive's results for the backward pass, or to recompute them.

    Attributes:
        recompute: Whether the matmuls' narrow operands are recomputed too.
        row_sums: Whether sums along the last axis are saved.
    """

    recompute: bool
    row_sums: bool = False

    def for_graph(self, graph: Graph) -> "SavePolicy":
        return dataclasses.replace(self, row_sums=_has_two_moments(graph))

    def __call__(self, name: str, operands: Sequence[ShapedArray], params: Params) -> bool:
        if name == Op.REDUCE_SUM:
            # XLA fuses a sum along rows, as in RMSNorm, into the kernel that uses it. Any other
            # sum, as in BatchNorm, would need another pass over memory.
            return self.row_sums or tuple(params["axes"]) != (operands[0].ndim - 1,)
        if name == Op.CHECKPOINT_NAME:  # The FP8 dot names its operands.
            return not self.recompute
        if name == Op.CONVERT:
            is_narrowing = params["new_dtype"].itemsize < min(operands[0].dtype.itemsize, 4)
            return is_narrowing and not self.recompute
        return name not in CHEAP and name not in (RECOMPUTED_CAST, GRADIENT_HINT)


def _has_two_moments(graph: Graph) -> bool:
    """Whether a graph sums both `x` and its square along rows, as Flax's LayerNorm does.

    XLA gives those two sums a kernel of their own, and would repeat it in the backward pass. Other
    norms run as one kernel, which saving their statistics would split.
    """

    def is_row_sum(node: Node) -> bool:
        last = len(node.inputs[0].shape) - 1 if node.inputs else -1
        return node.op == Op.REDUCE_SUM and traits.reduced_axes(node.eqn) == (last,)

    def is_summed_square(node: Node) -> bool:
        is_square = sum(traits.operand_powers(node.eqn) or ()) == 2 and len(set(node.inputs)) == 1
        return is_square and any(map(is_row_sum, node.outputs[0].users))

    if _has_two_moments not in graph.analyses:
        summed = (node.inputs[0] for node in graph.nodes if is_row_sum(node))
        inner = (calls.bodies(node.eqn)[0].jaxpr for node in graph.nodes if node.op == Op.JIT)
        graph.analyses[_has_two_moments] = any(
            is_summed_square(user) for x in summed for user in x.users
        ) or any(_has_two_moments(graph_of(jaxpr)) for jaxpr in inner)
    return graph.analyses[_has_two_moments]


def applies_inside(call: Eqn) -> bool:
    """Whether we decide what the bodies of a call save.

    In a checkpoint or a custom rule the user has decided. A while loop has no backward pass.
    """
    return op(call) not in (Op.CHECKPOINT, Op.WHILE) and not calls.has_user_rule(call)


def can_checkpoint(eqn: Eqn) -> bool:
    """Whether our checkpoint around an equation would change nothing but what is saved.

    Effects must happen once, and a user's checkpoints, names and derivative rules already say what
    to save. Loops and branches get checkpoints inside their bodies instead.
    """
    if eqn.effects or op(eqn) in (Op.CHECKPOINT_NAME, Op.CUSTOM_VJP_TANGENT):
        return False
    if traits.has_partial_sums(eqn):
        return False
    if op(eqn) == Op.JIT or calls.plain_rule_name(eqn):
        return all(map(can_checkpoint, opened(calls.bodies(eqn)[0].jaxpr).eqns))
    return not calls.inner_jaxprs(eqn) or op(eqn).startswith(("scatter", "reduce"))


def saved_sums(graph: Graph, rewritten: Collection[int]) -> Iterator[Match]:
    """Saves every second sum of a residual stream. `rewritten` are the indices of the matmuls.

    Otherwise the backward pass would add up the stream again from its start. That moves more bytes,
    and makes each layer's kernels differ from the previous layer's, so that XLA compiles them all.
    """
    last_matmul = -1
    recomputed: dict[Value, int] = {}
    for node in graph.nodes:
        if node.index in rewritten:
            last_matmul = node.index
        elif is_float32_sum(node):
            if any(recomputed.get(x, node.index) < last_matmul for x in node.inputs):
                yield Match((node.index,), _SavedSum())
            else:
                recomputed[node.outputs[0]] = node.index


@dataclasses.dataclass(frozen=True)
class _SavedSum(Rewrite):
    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        return [mark(subgraph.as_written(args)[0], SAVED)]

    def describe(self) -> str:
        return "a residual sum is kept"


def gated_products(graph: Graph, rewrites: Mapping[int, Rewrite]) -> Iterator[Match]:
    """Recomputes `silu(gate) * up` in a GPU's backward pass, although a 16-bit matmul reads it.

    The kernel for the product's gradient reads both factors anyway. So one more write saves a third
    of the largest values that a layer keeps.
    """

    def half_dot(node: Node) -> HalfMatmul | None:
        found = rewrites.get(node.index) if node.op == Op.DOT else None
        return found if isinstance(found, HalfMatmul) and len(found.weights) == 1 else None

    def sources(value: Value) -> set[Node | None]:
        """The nodes that an elementwise function starts from, with None for an input."""
        found, pending, seen = set[Node | None](), [value], {value}
        while pending:
            node = pending.pop().maker
            if node and node.op in traits.ELEMENTWISE:
                whole = {x for x in node.inputs if x.shape == value.shape} - seen
                seen |= whole
                pending += whole
            else:
                found.add(node)
        return found

    for node in graph.nodes:
        if node.op != Op.MULTIPLY or node.inside or traits.has_partial_sums(node.eqn):
            continue
        (product,) = node.outputs
        if not (user := product.only_user) or not (dot := half_dot(user)):
            continue
        operand = user.inputs.index(product)
        if dot.wide_result or dot.in_jvp_rule or operand in (*dot.weights, *dot.wide_gradients):
            continue
        makers = sources(product)
        if len(makers) == 2 and all(maker and half_dot(maker) for maker in makers):
            yield Match((node.index,), _RecomputedProduct(dot.recipe.result))


@dataclasses.dataclass(frozen=True)
class _RecomputedProduct(Rewrite):
    dtype: np.dtype

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        (product,) = subgraph.as_written(args)
        return [recomputed_cast(product, self.dtype)]


def expanded_weights(
    graph: Graph, matmuls: Mapping[int, Matmul], rewrites: Mapping[int, Rewrite]
) -> Iterator[Match]:
    """Expands a quantized weight again in the backward pass, whatever dtype its matmul has.

    Otherwise JAX would keep the float32 weight of a matmul that stays as written, and our policy
    would keep the result of a cast that the model makes itself.
    """
    for index, matmul in matmuls.items():
        if matmul.quantized_weights and index not in rewrites:
            yield Match((index,), _Checkpointed())
        for operand in matmul.quantized_weights:
            node = graph.nodes_at(index)[0].inputs[operand].maker
            while node and node.op in (Op.CONVERT, Op.BROADCAST, *traits.REARRANGEMENTS):
                if (
                    node.op == Op.CONVERT
                    and not node.inside
                    and not is_wide(node.outputs[0].aval.dtype)
                ):
                    yield Match((node.index,), _RecomputedCast())
                node = node.inputs[0].maker


@dataclasses.dataclass(frozen=True)
class _Checkpointed(Rewrite):
    """Runs as written. Being a rewrite puts it under our checkpoint."""

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        return subgraph.as_written(args)


@dataclasses.dataclass(frozen=True)
class _RecomputedCast(Rewrite):
    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        return [recomputed_cast(args[0], subgraph.outvars[0].aval.dtype)]


# Below this many elements, a value is not worth the kernels that pack it.
_FEWEST_TO_PACK = 1024


class Operand(NamedTuple):
    """An argument of some equations. It `is_resident` if it stays in memory in any case."""

    origin: Origin
    is_resident: bool


def in_int8(operands: Sequence[Operand], whole: Linearization) -> dict[Atom, Kept]:
    """Chooses the fewest bytes from which cheap operations can recompute what the gradient reads.

    A value counts as int8 if the gradient tolerates that. In a transformer this keeps the input of
    each norm and of each activation function in int8, and the attention's operands as they are.
    """
    body, frame = opened(whole.jaxpr), Frame(whole.jaxpr)
    tangents = [Origin()] * (len(body.invars) - len(operands))
    origins = Origins(frame, [*(x.origin for x in operands), *tangents])
    given = zip(body.invars, operands, strict=False)
    resident = {*body.constvars, *(v for v, x in given if x.is_resident)}

    def origin(v: Atom) -> Origin:
        return origins.of(frame, frame.graph.values([v]))[0]

    candidates, made_from = dict.fromkeys(whole.residuals), dict[Atom, list[Atom]]()
    for eqn in reversed(body.eqns):
        results = [v for v in eqn.outvars if v in candidates]
        if results and _may_recompute(eqn, all(origin(v).is_weight for v in results)):
            made_from |= dict.fromkeys(results, variables(eqn.invars))
            candidates |= dict.fromkeys(variables(eqn.invars))
    needs = find_needs(whole, frame, origins, made_from)
    forms = {
        v: None if v in resident else _compact_form(v.aval, origin(v), need)
        for v, need in zip(candidates, needs.of(frame, frame.graph.values(candidates)), strict=True)
    }

    def size(v: Atom) -> float:
        each = form.bytes_per_value if (form := forms[v]) else v.aval.dtype.itemsize
        return 0 if v in resident else each * traits.rough_size(v.aval.shape)

    def how_to_keep(v: Atom) -> Kept:
        if not jnp.issubdtype(v.aval.dtype, jnp.generic):  # A random key.
            return Kept(None, behind_barrier=False, on_demand=False)
        # If both passes share the narrow copy of a sharded weight, it is gathered only once.
        is_shared = origin(v).is_weight and v.aval.dtype.itemsize < 4 and v not in body.invars
        is_large = traits.rough_size(v.aval.shape) >= _FEWEST_TO_PACK and not origin(v).is_weight
        return Kept(forms[v], behind_barrier=not is_shared, on_demand=is_large)

    kept = cheapest_cut({v: size(v) for v in candidates}, made_from, whole.residuals)
    return {v: how_to_keep(v) for v in kept}


def _may_recompute(eqn: Eqn, of_weights: bool) -> bool:
    """Whether `in_int8` may recompute an equation. Of weights it keeps what `SavePolicy` does."""
    if op(eqn) == Op.CUSTOM_JVP:
        return calls.plain_rule_name(eqn) is not None
    if op(eqn) == "reduce_precision":  # JAX puts one on each value that a checkpoint saves.
        return not of_weights
    if op(eqn) in COMPARISONS and not of_weights:  # Rounding would flip a ReLU's mask.
        return False
    if op(eqn) == Op.CONVERT and eqn.outvars[0].aval.dtype.itemsize == 1:
        return False
    return op(eqn) in CHEAP or op(eqn) in (RECOMPUTED_CAST, GRADIENT_HINT)


def _compact_form(aval: ShapedArray, origin: Origin, need: Need) -> Form | None:
    if traits.rough_size(aval.shape) < _FEWEST_TO_PACK:
        return None
    if aval.dtype == bool:
        return Bits.fitting(aval)
    if aval.dtype not in (FLOAT32, BFLOAT16, FLOAT16) or aval.weak_type:
        return None
    if origin.is_weight or not origin.has_even_range or need & ~Need.OWN_CHANNELS:
        return None
    axis = aval.ndim - (2 if need else 1)
    return Int8Blocks.fitting(aval, axis) if axis >= 0 else None

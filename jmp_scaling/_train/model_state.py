"""Checking and restoring the state that a model updates itself, such as BatchNorm's statistics."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jmp_scaling._base.branch import select, with_types_of
from jmp_scaling._base.tree import (
    PyTree,
    is_array,
    is_inexact,
    is_key,
    is_narrow,
    path_name,
    split,
    structure,
)
from jmp_scaling._graph.dataflow import Flow, Frame, forward
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import traits
from jmp_scaling._jax.names import Op

# The leaves of the old state that a value holds a multiple of, and whether more was added to each.
_Terms: TypeAlias = frozenset[tuple[int, bool]]
_COPIES = traits.REARRANGEMENTS | {Op.CONVERT, Op.SELECT, Op.BROADCAST, Op.SCATTER}


class RandomStreams(NamedTuple):
    """Marks NNX's random streams in a model state. They advance even in a skipped step."""

    streams: PyTree


def conform_model_state(new: PyTree, old: PyTree) -> PyTree:
    """Checks the model state that a loss function returned, and casts it to the types of `old`."""
    if structure(new) != structure(old):
        raise TypeError(
            "The loss function must return a model state with the structure that it was given, "
            f"{structure(old)}, but returned {structure(new)}."
        )
    for (path, a), b in zip(jax.tree.leaves_with_path(new), jax.tree.leaves(old), strict=True):
        if is_array(b) and (jnp.shape(a) != b.shape or is_inexact(a) != is_inexact(b)):
            raise TypeError(
                f"The model state at {path_name(path)!r} went in as {jax.typeof(b)} and came out "
                f"as {jax.typeof(a)}. Give init a state of the type that the loss function returns."
            )
    return with_types_of(new, old)


def always_advances(x: object) -> bool:
    """Whether a part of a model state is random state, which advances even in a skipped step."""
    return isinstance(x, RandomStreams) or is_key(x)


def check_no_narrow_sums(advance: Callable[[PyTree], PyTree], state: PyTree) -> None:
    """Raises if `advance(state)`, the next model state, keeps a running sum or average in 16 bits.

    Small terms would be rounded away: in bfloat16, an average with a decay of 0.999 never moves.
    """
    narrow, rebuild = split(state, is_narrow)
    if not narrow:
        return
    frame = Frame(jax.make_jaxpr(lambda xs: split(advance(rebuild(xs)), is_narrow)[0])(narrow))
    starts = [frozenset({(i, False)}) for i in range(len(narrow))]
    facts = forward(Flow(_Terms(), _follow_terms), frame, starts)
    paths = [path for path, x in jax.tree.leaves_with_path(state) if is_narrow(x)]
    for i, terms in enumerate(facts.of(frame, frame.graph.outputs)):
        if (i, True) in terms:
            raise TypeError(
                f"The model state at {path_name(paths[i])!r} is a running sum or average in "
                f"{narrow[i].dtype}, where small changes are rounded away. Keep it in float32, "
                "for instance with cast_floating(model_state, jnp.float32)."
            )


def _follow_terms(frame: Frame, node: Node, operands: list[_Terms]) -> list[_Terms]:
    """Follows old state through casts, selects, scalar factors and additions."""
    terms = _Terms().union(*operands)
    if node.op in (Op.ADD, Op.SUBTRACT, "scatter-add"):
        terms = frozenset((i, True) for i, _ in terms)
    elif node.op in (Op.MULTIPLY, Op.DIVIDE):  # A gate with a value for each element is no average.
        pairs = zip(operands, node.inputs[::-1], strict=True)
        terms = _Terms().union(*(fact for fact, other in pairs if other.size == 1))
    elif node.op not in _COPIES:
        terms = _Terms()
    return [terms] * len(node.outputs)


def select_model_state(flag: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """Returns `new` if `flag` is set and otherwise `old`. Random keys always come from `new`."""
    return jax.tree.map(
        lambda a, b: a if always_advances(a) else select(flag, a, b),
        new,
        old,
        is_leaf=always_advances,
    )


def has_new_nonfinite(new: PyTree, old: PyTree) -> jax.Array:
    """Whether `new` holds an inf or a NaN that `old` did not."""
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    flags = [
        jnp.any(~jnp.isfinite(a) & jnp.isfinite(b) | jnp.isnan(a) & ~jnp.isnan(b))
        for a, b in pairs
        if a is not b and is_inexact(a)
    ]
    return jnp.stack(flags).any() if flags else jnp.array(False)

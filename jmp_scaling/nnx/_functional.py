"""A loss of NNX objects as a pure function of parameters and a model state."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

from jmp_scaling._base.checks import as_pair
from jmp_scaling._base.tree import PyTree
from jmp_scaling._train.frozen import partition
from jmp_scaling._train.model_state import Advancing
from jmp_scaling.nnx._graph import boxed, check_graph, identities, put_objects, unboxed


class _Assigned(Exception):
    """The loss function assigns to these untrained parameters, so they are state and not frozen."""


def as_function(
    use: Callable[..., Any],
    loss_fn: Callable[..., Any],
    objects: tuple[Any, ...],
    wrt: Any,
    has_aux: bool,
) -> Any:
    """`use(pure, weights, frozen, model_state)`, where the first of `objects` is the model.

    `pure(frozen.merged(weights), model_state, *args)` returns `(loss, (model_state, aux))`.
    """
    try:
        return use(*_parts(loss_fn, objects, wrt, has_aux, assigned=()))
    except _Assigned as error:
        assigned = error.args
    return use(*_parts(loss_fn, objects, wrt, has_aux, assigned))


def _parts(
    loss_fn: Callable[..., Any], objects: tuple[Any, ...], wrt: Any, has_aux: bool, assigned: Any
) -> tuple[Any, ...]:
    is_trained = nnx.filterlib.to_predicate(wrt)

    def is_parameter(path: Any, variable: Any) -> bool:
        is_frozen = isinstance(variable, nnx.Param) and path not in assigned
        return path[0] == 0 and (is_frozen or is_trained(path[1:], variable))

    kinds, graphdef = (is_parameter, nnx.RngState, ...), nnx.graphdef(objects)
    params, streams, rest = nnx.state(objects, *kinds)
    untrained = {path for path, v in nnx.to_flat_state(params) if not is_trained(path[1:], v)}

    def pure(weights: PyTree, state: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        given = boxed(weights, params)
        copies = nnx.merge(graphdef, given, state[0].streams, state[1], copy=True)
        args, kwargs = put_objects(copies[1:], (args, kwargs))
        out = loss_fn(copies[0], *args, **kwargs)
        loss, aux = as_pair(out, "(loss, aux)", "has_aux") if has_aux else (out, None)
        check_graph(nnx.graphdef(copies), graphdef)
        after, streams, rest = nnx.state(copies, *kinds)
        pairs = zip(identities(after), identities(given), strict=True)
        if changed := {new[0] for new, old in pairs if new != old}:
            if changed <= untrained:
                raise _Assigned(*changed)
            raise ValueError(
                "The loss function assigns to a parameter, and that change would be lost. Make it "
                "before or after the step."
            )
        return loss, ((Advancing(streams), rest), aux)

    own = params[0] if 0 in params else params
    flags = [p in untrained for p, v in nnx.to_flat_state(params) for _ in jax.tree.leaves(v)]
    _, frozen = partition(unboxed(own), [i for i, is_frozen in enumerate(flags) if is_frozen])
    return pure, unboxed(nnx.state(objects[0], wrt)), frozen, (Advancing(streams), rest)


def frozen_variables(model: Any, wrt: Any) -> list[nnx.Variable]:
    state = nnx.state(model, nnx.All(nnx.Param, nnx.Not(wrt)))
    return [variable for _, variable in nnx.to_flat_state(state)]


@contextlib.contextmanager
def holding(variables: list[nnx.Variable], values: list[Any]) -> Iterator[list[Any]]:
    """Lends variables other values, and gives their own. One that is assigned to keeps that."""
    own = [variable.get_raw_value() for variable in variables]
    try:
        for variable, value in zip(variables, values, strict=True):
            variable.set_raw_value(value)
        yield own
    finally:
        for variable, lent, value in zip(variables, values, own, strict=True):
            if variable.get_raw_value() is lent:
                variable.set_raw_value(value)

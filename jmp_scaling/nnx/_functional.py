"""Turning a loss function of NNX objects into a pure function that the core functions accept.

The variables fall into three groups: trained weights, which `wrt` selects; frozen parameters, which
are the model's other `nnx.Param`s; and the model state, which is everything else.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator

import jax
from flax import nnx
from flax.nnx.filterlib import Filter
from flax.typing import PathParts

from jmp_scaling._autocast.quantized import has_quantized, with_float32_types
from jmp_scaling._base.checks import as_pair
from jmp_scaling._base.tree import PyTree, T
from jmp_scaling._train.frozen import Frozen, partition
from jmp_scaling._train.model_state import RandomStreams
from jmp_scaling.nnx._graph import array_ids, boxed, check_graph, handed_back, put_objects, unboxed


class _AssignsToFrozen(Exception):
    """Raised with the paths of frozen parameters that the loss function assigns to."""


def call_with_pure_loss(
    use: Callable[..., T],
    loss_fn: Callable[..., PyTree],
    objects: tuple[PyTree, ...],
    wrt: Filter,
    has_aux: bool,
) -> T:
    """Returns `use(pure, weights, frozen, model_state)`. The first of `objects` is the model.

    `pure(frozen.merged(weights), model_state, *args)` returns `(loss, (model_state, aux))`. If
    tracing shows that the loss function assigns to frozen parameters, `use` is called again with
    those parameters moved to the model state.
    """
    try:
        return use(*_split_objects(loss_fn, objects, wrt, has_aux, assigned=()))
    except _AssignsToFrozen as error:
        assigned = error.args
    return use(*_split_objects(loss_fn, objects, wrt, has_aux, assigned))


def _split_objects(
    loss_fn: Callable[..., PyTree],
    objects: tuple[PyTree, ...],
    wrt: Filter,
    has_aux: bool,
    assigned: Collection[PathParts],
) -> tuple[Callable[..., PyTree], PyTree, Frozen, PyTree]:
    """Returns the arguments of `use`. Parameters at `assigned` paths count as model state."""
    is_trained = nnx.filterlib.to_predicate(wrt)

    def is_parameter(path: PathParts, variable: nnx.Variable) -> bool:
        is_frozen = isinstance(variable, nnx.Param) and path not in assigned
        is_in_model = path[0] == 0  # A path starts with the index in `objects`.
        return is_in_model and (is_frozen or is_trained(path[1:], variable))

    kinds, graphdef = (is_parameter, nnx.RngState, ...), nnx.graphdef(objects)
    params, streams, rest = nnx.state(objects, *kinds)
    untrained = {path for path, v in nnx.to_flat_state(params) if not is_trained(path[1:], v)}
    quantized = {path for path, v in nnx.to_flat_state(rest) if has_quantized(v)}

    def pure(weights: PyTree, state: PyTree, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        def call(given: nnx.State, rest: nnx.State = state[1]) -> tuple[PyTree, tuple[PyTree, ...]]:
            copies = nnx.merge(graphdef, given, state[0].streams, rest, copy=True)
            own_args, own_kwargs = put_objects(copies[1:], (args, kwargs))
            return loss_fn(copies[0], *own_args, **own_kwargs), copies

        out, copies = call(given := boxed(weights, with_float32_types(params)))
        loss, aux = as_pair(out, "(loss, aux)", "has_aux") if has_aux else (out, None)
        check_graph(nnx.graphdef(copies), graphdef)
        after, streams, rest = nnx.state(copies, *kinds)
        changed = _changed(given, after)
        changed -= handed_back(lambda x: nnx.state(call(x)[1], is_parameter), given, changed)
        if changed:
            if changed <= untrained:
                raise _AssignsToFrozen(*changed)
            raise ValueError(
                "The loss function assigns to a parameter, and that change would be lost. Make it "
                "before or after the step."
            )
        # The step recognizes a quantized weight that is passed on by the identity of its array.
        renewed = quantized & _changed(state[1], rest)
        kept = handed_back(lambda x: nnx.state(call(given, x)[1], *kinds)[2], state[1], renewed)
        rest = nnx.merge_state(rest, nnx.filter_state(state[1], lambda path, _: path in kept))
        return loss, ((RandomStreams(streams), rest), aux)

    model_params = params[0] if 0 in params else params
    flags = [p in untrained for p, v in nnx.to_flat_state(params) for _ in jax.tree.leaves(v)]
    _, frozen = partition(unboxed(model_params), [i for i, flag in enumerate(flags) if flag])
    return pure, unboxed(nnx.state(objects[0], wrt)), frozen, (RandomStreams(streams), rest)


def _changed(before: nnx.State, after: nnx.State) -> set[PathParts]:
    return {
        new[0] for new, old in zip(array_ids(after), array_ids(before), strict=True) if new != old
    }


def frozen_variables(model: nnx.Module, wrt: Filter) -> list[nnx.Variable]:
    state = nnx.state(model, nnx.All(nnx.Param, nnx.Not(wrt)))
    return [variable for _, variable in nnx.to_flat_state(state)]


@contextlib.contextmanager
def temporary_values(variables: list[nnx.Variable], values: list[PyTree]) -> Iterator[list[PyTree]]:
    """Temporarily gives `variables` other values, and yields their original values.

    A variable that is assigned to inside the context keeps its new value.
    """
    originals = [variable.get_raw_value() for variable in variables]
    try:
        for variable, value in zip(variables, values, strict=True):
            variable.set_raw_value(value)
        yield originals
    finally:
        for variable, temporary, value in zip(variables, values, originals, strict=True):
            if variable.get_raw_value() is temporary:
                variable.set_raw_value(value)

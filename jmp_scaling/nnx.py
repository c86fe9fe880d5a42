"""Autocast and a train step for Flax NNX, which update modules in place."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jmp_scaling._autocast import transform
from jmp_scaling._autocast.choice import Chooser, Rules
from jmp_scaling._base.extras import needs
from jmp_scaling._base.tree import PyTree, find_nodes
from jmp_scaling._optax.inner import as_transformation
from jmp_scaling._optax.order import check_order
from jmp_scaling._policy import PolicyLike
from jmp_scaling._scale.state import LossScaleState
from jmp_scaling._train.gradients import as_pair
from jmp_scaling._train.microbatch import Microbatches
from jmp_scaling._train.model_state import Advancing
from jmp_scaling._train.step import StepMetrics, Trainer, TrainState

with needs("flax", "flax", "jmp_scaling.nnx"):
    from flax import nnx

__all__ = ["autocast", "make_train_step"]


def autocast(
    fn: Callable[..., Any],
    policy: PolicyLike,
    *,
    rules: Rules | None = None,
    recompute: bool = False,
    enabled: bool = True,
) -> Callable[..., Any]:
    """`jmp_scaling.autocast` for a function that takes NNX objects, or for a module itself.

    Changes to their variables, such as statistics and random streams, reach the originals.

    Args:
        fn: A function, a module, or a method of one.
        policy: As for `jmp_scaling.autocast`.
        rules: As for `jmp_scaling.autocast`. Paths are those within each module.
        recompute: As for `jmp_scaling.autocast`.
        enabled: As for `jmp_scaling.autocast`.
    """
    checked = transform.autocast(fn, policy, rules=rules, recompute=recompute, enabled=enabled)
    if not enabled:
        return checked
    is_method = inspect.ismethod(fn) and _is_object(fn.__self__)
    target: Any = (fn.__func__, fn.__self__) if is_method else (fn,)  # type: ignore[attr-defined]

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        objects, (head, args, kwargs) = _take_objects((target, args, kwargs))
        graphdef, state = nnx.split(objects)
        graphdefs = []

        def pure(*parts: Any, **kwargs: Any) -> Any:
            own = nnx.State(dict(zip(state, parts, strict=False)))
            copies = nnx.merge(graphdef, own, copy=True)
            before = dict(_values(own))
            call, args, kwargs = _put_objects(copies, (head, parts[len(state) :], kwargs))
            result = call[0](*call[1:], *args, **kwargs)
            new_graphdef, after = nnx.split(copies)
            graphdefs.append(new_graphdef)
            same = {path for path, leaves in _values(after) if before.get(path) == leaves}
            return result, nnx.filter_state(after, lambda path, _: path not in same)

        cast = transform.autocast(pure, policy, rules=rules, recompute=recompute)
        result, changes = cast(*state.values(), *args, **kwargs)
        nnx.update(objects, changes)
        if nnx.graphdef(objects) != graphdefs[0] and not _only_additions(changes, state):
            raise ValueError(
                "The function changes a module's structure or static attributes, as model.eval() "
                "does, and that change would be lost. Make it outside the autocast function."
            )
        return result

    return wrapped


def make_train_step(
    loss_fn: Callable[..., Any],
    policy: PolicyLike,
    *,
    has_aux: bool = False,
    microbatches: int = 1,
    microbatch_weight: Callable[..., Any] | None = None,
    batch_argnums: int | Sequence[int] | None = None,
    rules: Rules | None = None,
    recompute: bool = False,
    donate: bool = False,
) -> Callable[..., StepMetrics]:
    """Builds a jitted `step(model, optimizer, *args)` that updates both in place.

    The loss scale lives in the optimizer, so build that as
    `nnx.Optimizer(model, mixed_precision(tx, policy), wrt=nnx.Param)`. A skipped step leaves the
    parameters, the optimizer's state and the model's statistics as they were. Random streams and
    `optimizer.step` advance.

    Args:
        loss_fn: `loss_fn(model, *args)`, which returns `loss` or `(loss, aux)`.
        policy: Anything that `get_policy` takes. The model keeps its parameters' dtypes.
        has_aux: As for `jmp_scaling.make_train_step`.
        microbatches: As for `jmp_scaling.make_train_step`.
        microbatch_weight: As for `jmp_scaling.make_train_step`.
        batch_argnums: Which of `args`, counting from 0, are sliced.
        rules: As for `jmp_scaling.autocast`.
        recompute: As for `jmp_scaling.autocast`.
        donate: Reuses the memory of the model and the optimizer. That invalidates all else that
            holds their arrays, such as a copy made with `nnx.clone`.

    Returns:
        The step, which returns `StepMetrics`.
    """
    transform.check_callable(loss_fn)
    Chooser.create(policy, rules)
    slicing = Microbatches(microbatches, microbatch_weight, batch_argnums)

    def step(model: nnx.Module, optimizer: nnx.Optimizer, *args: Any, **kwargs: Any) -> StepMetrics:
        opt_state = _unboxed(_checked_optimizer(optimizer).opt_state)
        others, (args, kwargs) = _take_objects((args, kwargs))
        objects = (model, *others)
        trained = nnx.All(lambda path, _: path[0] == 0, _within(optimizer.wrt))
        kinds = (trained, nnx.RngState, ...)
        graphdef = nnx.graphdef(objects)
        params, streams, rest = nnx.state(objects, *kinds)
        boxes = jax.tree.structure(params)

        def pure(weights: PyTree, state: PyTree, /, *args: Any, **kwargs: Any) -> Any:
            boxed = jax.tree.unflatten(boxes, jax.tree.leaves(weights))
            copies = nnx.merge(graphdef, boxed, state[0].streams, state[1], copy=True)
            args, kwargs = _put_objects(copies[1:], (args, kwargs))
            out = loss_fn(copies[0], *args, **kwargs)
            loss, aux = as_pair(out, "(loss, aux)", "has_aux") if has_aux else (out, None)
            _, streams, rest = nnx.state(copies, *kinds)
            return loss, ((Advancing(streams), rest), aux)

        trainer = Trainer(
            transform.autocast(pure, policy, rules=rules, recompute=recompute), True, True, slicing
        )
        weights = _unboxed(nnx.state(model, optimizer.wrt))
        state = TrainState(optimizer.step[...], weights, opt_state, (Advancing(streams), rest))
        state, metrics = trainer.step(as_transformation(optimizer.tx), state, args, kwargs)
        nnx.update(model, state.params)
        nnx.update(objects, state.model_state[0].streams, state.model_state[1])
        nnx.update(optimizer.opt_state, nnx.state(state.opt_state))
        optimizer.step[...] = state.step
        return metrics

    return nnx.jit(step, donate_argnums=(0, 1) if donate else ())


@jax.tree_util.register_static
class _Slot(int):
    """Stands in the arguments for an NNX object that was taken out of them."""


def _is_object(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _take_objects(tree: PyTree) -> tuple[tuple[Any, ...], PyTree]:
    objects: list[Any] = []

    def take(x: Any) -> Any:
        if not _is_object(x):
            return x
        objects.append(x)
        return _Slot(len(objects) - 1)

    rest = jax.tree.map(take, tree, is_leaf=_is_object)
    return tuple(objects), rest


def _put_objects(objects: Sequence[Any], tree: PyTree) -> PyTree:
    def is_slot(x: Any) -> bool:
        return isinstance(x, _Slot)

    return jax.tree.map(lambda x: objects[x] if is_slot(x) else x, tree, is_leaf=is_slot)


def _values(state: nnx.State) -> list[tuple[Any, list[int]]]:
    """The identities of each variable's arrays."""
    return [(path, [*map(id, jax.tree.leaves(v))]) for path, v in nnx.to_flat_state(state)]


def _only_additions(changes: nnx.State, state: nnx.State) -> bool:
    """Whether new variables, as from `sow`, can account for a different graph."""
    return bool(dict(_values(changes)).keys() - dict(_values(state)).keys())


def _within(wanted: Any) -> Callable[[Any, Any], bool]:
    """A filter on one object's paths, for a tuple of objects."""
    predicate = nnx.filterlib.to_predicate(wanted)
    return lambda path, variable: predicate(path[1:], variable)


def _unboxed(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.get_value() if _is_object(x) else x, tree, is_leaf=_is_object)


def _checked_optimizer(optimizer: Any) -> nnx.Optimizer:
    if not isinstance(optimizer, nnx.Optimizer) or not find_nodes(optimizer, LossScaleState):
        raise ValueError(
            "The step needs an nnx.Optimizer with a loss scaler, and got one with no loss scaler "
            "or something else. Build it as nnx.Optimizer(model, jmp_scaling.mixed_precision(tx, "
            "policy), wrt=nnx.Param)."
        )
    check_order(optimizer.opt_state)
    return optimizer

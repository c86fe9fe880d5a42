"""`make_train_step`: builds the initial `TrainState` and the jitted step.

`trainer.py` has what a step computes, and `jit.py` has the wrapper that compiles it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jmp_scaling._base.axes import AxisName
from jmp_scaling._base.checks import as_flag, check_callable
from jmp_scaling._base.tree import (
    PyTree,
    find_nodes,
    float_leaves,
    floats_to_arrays,
    is_array,
    is_equinox_module,
    path_name,
    strongly_typed,
)
from jmp_scaling._formats.format import needs_scale
from jmp_scaling._optax.inner import as_transformation
from jmp_scaling._optax.state_checks import check_order
from jmp_scaling._optax.tied import check_not_tied
from jmp_scaling._policy import PolicyLike, get_policy
from jmp_scaling._scale.access import get_loss_scale
from jmp_scaling._train.frozen import Filter, Frozen, Trainable, partition, warn_if_frozen_by_optax
from jmp_scaling._train.jit import JittedStep

# Pickles from version 0.1 look for these two classes in this module.
from jmp_scaling._train.trainer import StepMetrics, Trainer, TrainState
from jmp_scaling._train.update import with_scaler_and_masters


def make_train_step(
    loss_fn: Callable[..., PyTree],
    optimizer: optax.GradientTransformation,
    policy: PolicyLike,
    *,
    trainable: Trainable = None,
    has_aux: bool = False,
    has_state: bool = False,
    microbatches: int = 1,
    microbatch_weight: Callable[..., ArrayLike] | None = None,
    microbatch_reduction: Literal["mean", "sum"] | None = None,
    batch_argnums: int | Sequence[int] | None = None,
    axis_name: AxisName = None,
    param_specs: PyTree = None,
    donate: bool = True,
    **options: Any,
) -> tuple[Callable[..., TrainState], Callable[..., tuple[TrainState, StepMetrics]]]:
    """Builds a jitted mixed-precision train step for a float32 loss function.

    A step is skipped if its gradients are not finite, or if it would put an inf or a NaN into the
    model state. Parameters, optimizer state and model state then stay bit for bit as they were,
    except that typed random keys in the model state advance.

    Args:
        loss_fn: `loss_fn(params, *args)`, which returns `loss` or `(loss, aux)`. With `has_state`,
            `loss_fn(params, model_state, *args)`, which returns `(loss, model_state)` or
            `(loss, (model_state, aux))`. It sees the parameters in at least float32.
        optimizer: Any optax transformation. If it has no loss scaler it gets the policy's, and it
            gets master weights for 16-bit parameters that it does not already handle.
        policy: Anything that `get_policy` takes.
        trainable: Which parameters to train: a regular expression that is searched in each path,
            such as "layers/0/lora_a", a function of that path and the leaf, or a pytree prefix of
            booleans. The others keep their dtypes and buffers, and the optimizer never sees them.
        has_aux: Whether `loss_fn` also returns values to report.
        has_state: Whether `loss_fn` takes and returns a model state.
        microbatches: Splits the batch into this many slices of consecutive rows, and combines their
            gradients in float32 for one update. The result is the whole batch's, as for means,
            masked means and sums, or else an error. Each slice gets its own split of any random
            key, and its own statistics in a batch norm.
        microbatch_weight: Takes a weighted average of the slices' own losses instead. It is a
            function of a slice's arguments that gives its weight. A slice of weight 0 is left out.
        microbatch_reduction: Takes the "mean" or the "sum" of the slices' own losses instead, and
            the mean over devices.
        batch_argnums: Which of the step's arguments after the state, counting from 0, are sliced.
            By default every array with at least one dimension is.
        axis_name: For a step that is called inside `shard_map`, every axis that the batch or the
            parameters are split along. The loss is that of all the devices' rows together.
        param_specs: With `axis_name` and `check_vma=False`, the `PartitionSpec`s of parameters
            that are not replicated.
        donate: Whether the step reuses the memory of `state`, which then must not be used again.
        **options: Any option of `autocast` but `loss_scale`, such as `rules` and `recompute`.

    Returns:
        `(init, step)`. `init(params)`, or `init(params, model_state)`, copies all but the frozen
        parameters into a `TrainState`. `step(state, *args)` returns the next state and
        `StepMetrics`. The optimizer gets the extra arguments `value`, `grad` and `value_fn`, all
        unscaled, and the items of the step's keyword argument `optimizer_args`.

    Examples:
        >>> loss_fn = lambda w, x: jnp.mean((x @ w) ** 2)
        >>> init, step = js.make_train_step(loss_fn, optax.sgd(0.1), "mixed_bfloat16")
        >>> state, metrics = step(init(jnp.ones((2, 2))), jnp.ones((4, 2)))
        >>> print(metrics.loss, metrics.applied)
        4.0 True
    """
    check_callable(loss_fn)
    policy = get_policy(policy)
    if needs_scale(jnp.dtype(policy.param_dtype)):
        raise ValueError(
            f"Parameters cannot be trained in {policy.param_dtype}. Use 'mixed_float8', which "
            "stores them in float32 and runs the matmuls in FP8."
        )
    trainer = Trainer.create(
        policy,
        has_aux=has_aux,
        has_state=has_state,
        microbatches=microbatches,
        microbatch_weight=microbatch_weight,
        microbatch_reduction=microbatch_reduction,
        batch_argnums=batch_argnums,
        axis_name=axis_name,
        param_specs=param_specs,
        **options,
    )
    optimizer, find_frozen = as_transformation(optimizer, "optimizer"), Filter(trainable)
    optimizer_for = functools.partial(
        with_scaler_and_masters, optimizer, policy, trainer.options.scale_config
    )

    def init(params: PyTree, model_state: PyTree = None) -> TrainState:
        if has_state and model_state is None:
            raise TypeError("With has_state=True, call init(params, model_state).")
        if not has_state and model_state is not None:
            raise TypeError("init got a model state. Pass has_state=True to make_train_step.")
        params = floats_to_arrays(params, lambda node: not isinstance(node, dict | list | tuple))
        check_not_tied(params, set(find_frozen(params)))
        check_not_tied(model_state)
        trained, frozen = partition(params, find_frozen(params))
        trained = policy.cast_to_param(trained)
        weights = jax.tree.map(strongly_typed, float_leaves(trained))
        opt_state = optimizer_for(weights).init(weights)
        _check_no_lookahead(opt_state)
        get_loss_scale(opt_state)  # Raises unless there is exactly one.
        check_order(opt_state)
        warn_if_frozen_by_optax(optimizer, weights, opt_state)
        state = TrainState(
            jnp.zeros((), jnp.int32), trained, opt_state, _numbers_to_arrays(model_state)
        )
        state = jax.tree.map(lambda x: jnp.copy(strongly_typed(x)) if is_array(x) else x, state)
        state = _committed(state._replace(params=frozen.merged(state.params)))
        if find_frozen(state.params) != tuple(frozen.leaves):
            raise ValueError(
                f"trainable selects other leaves once they are cast to {policy.param_dtype}. Make "
                "it select by path or shape, not by dtype."
            )
        return state

    def step(state: TrainState, frozen: Frozen, args: PyTree, kwargs: PyTree) -> PyTree:
        _check_no_python_floats(state.params)
        tx = optimizer_for(float_leaves(state.params))
        return trainer.step(loss_fn, tx, state, frozen, args, kwargs)

    return init, JittedStep(step, find_frozen, as_flag(donate, "donate"))


def _check_no_lookahead(opt_state: PyTree) -> None:
    if find_nodes(opt_state, optax.LookaheadState):
        raise TypeError(
            "optax.lookahead keeps two sets of parameters and takes the gradient of one, which a "
            "train step does not support. Write your own step with scaled_value_and_grad, and "
            "optax.lookahead(mixed_precision(fast, policy), ...)."
        )


def _check_no_python_floats(params: PyTree) -> None:
    # Converting these to arrays would add leaves to optimizer states that users have stored.
    for path, x in jax.tree.leaves_with_path(params, is_leaf=is_equinox_module):
        if isinstance(x, float | complex):
            raise TypeError(
                f"The parameter {path_name(path)!r} is a Python number inside an object, so it "
                "would never be trained. Give init an array for it, or mark the field as static."
            )


def _numbers_to_arrays(tree: PyTree) -> PyTree:
    # A counter left as a Python number would be static, and each step would compile anew.
    return jax.tree.map(strongly_typed, tree, is_leaf=is_equinox_module)


def _committed(state: TrainState) -> TrainState:
    """Puts each uncommitted array where the step will return it: on the parameters' devices.

    Otherwise the second step would see other shardings than the first, and compile again.
    """
    shardings = [
        x.sharding
        for x in jax.tree.leaves(state.params)
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed
    ]
    default = shardings[0] if shardings else None
    if isinstance(default, jax.NamedSharding):
        default = jax.NamedSharding(default.mesh, jax.P())

    def place(x: PyTree) -> PyTree:
        if not is_array(x):
            return x
        x = jnp.asarray(strongly_typed(x))
        stays = isinstance(x, jax.core.Tracer) or x.committed or not default
        return x if stays else jax.device_put(x, default)

    return jax.tree.map(place, state)

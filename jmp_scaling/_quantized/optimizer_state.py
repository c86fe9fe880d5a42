"""`with_quantized_state`: an optax wrapper that stores the optimizer's moments in 8 bits.

Each update unpacks the state to float32, runs the optimizer, and packs the new state. The format is
in `_quantized/packing.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jmp_scaling._base.branch import with_types_of
from jmp_scaling._base.checks import as_count
from jmp_scaling._base.tree import (
    PyTree,
    find_nodes,
    is_floating,
    is_narrow,
    map_nodes,
    path_name,
    split,
    strongly_typed,
    widen,
)
from jmp_scaling._graph.graph import depend_on_inputs
from jmp_scaling._graph.remat import barrier
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.evaluate import evaluate
from jmp_scaling._jax.names import op
from jmp_scaling._jax.trace import is_input, trace
from jmp_scaling._jax.types import Eqn
from jmp_scaling._optax.inner import (
    announce,
    as_transformation,
    check_state,
    params_for,
    unhandled_narrow,
)
from jmp_scaling._optax.quantized import QuantizedState
from jmp_scaling._optax.scaling import LossScalingState
from jmp_scaling._optax.weights import WEIGHT_STATES
from jmp_scaling._quantized.blocks import spread_over
from jmp_scaling._quantized.packing import BLOCK, block_scales, encode, pack, unpack
from jmp_scaling._quantized.restored import holds_codes
from jmp_scaling._scale.state import LossScaleState

# The fields that are known to work in 8 bits: averages of gradients and of their squares, which
# reach the parameters only through a learning rate. Others, such as averages of the parameters or
# of earlier updates, can feed their rounding errors back and grow them.
_MOMENT_FIELDS = frozenset(
    "mu nu nu_max trace m m1 m2 v n momentum velocity exp_avg exp_avg_sq sum_of_squares".split()
)
# Fields that have no entry in `scales`: L-BFGS's copy of the parameters, Kahan summation's errors,
# and the sums of `MultiSteps` and `apply_every`. Checkpoints depend on this set.
_EXACT_FIELDS = frozenset(
    map(jax.tree_util.GetAttrKey, ("params", "compensation", "acc_grads", "grad_acc"))
)


def with_quantized_state(
    inner: optax.GradientTransformation, *, min_size: int = 4096
) -> optax.GradientTransformationExtraArgs:
    """Stores an optimizer's moments in 8 bits, so that Adam takes 2.06 bytes a parameter, not 8.

    It quantizes the averages of gradients and of their squares, which it knows by the names of
    their fields, such as `mu`, `nu` and `trace`. All other state is left alone, such as master
    weights, `optax.ema` and the state of Adadelta. Values are rounded up or down at random, so that
    a slow average still moves.

    Args:
        inner: The optimizer. It sees gradients, parameters and its state in at least float32.
        min_size: Arrays with fewer values are left alone.

    Examples:
        >>> tx, params = js.with_quantized_state(optax.adam(0.5)), jnp.ones((64, 64))
        >>> updates, opt_state = tx.update(params, tx.init(params))
        >>> print(f"{updates[0, 0]:.2f}", sum(x.nbytes for x in jax.tree.leaves(opt_state)))
        -0.50 8456
    """
    tx, min_values = as_transformation(inner), as_count(min_size, "min_size", 1)

    def wide_init(params: PyTree) -> optax.OptState:
        return jax.tree.map(strongly_typed, tx.init(params_for(tx, params)))

    def init(params: PyTree) -> QuantizedState:
        zero, leaves = jnp.zeros((), jnp.uint32), jax.tree.leaves(params)
        if not leaves and not isinstance(params, dict | list | tuple):
            # `optax.tree.map_params` passes a placeholder. One leaf takes the place of all scales.
            return QuantizedState(zero, zero, tx.init(params))  # type: ignore[arg-type]
        # `_packed_init` is jitted, which hides what the wrappers inside announce. So repeat it.
        pairs = zip(leaves, unhandled_narrow(tx, params), strict=True)
        announce(*(p for p, is_unhandled in pairs if is_narrow(p) and not is_unhandled))
        return QuantizedState(zero, *_packed_init(wide_init, params, min_values))

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: object) -> PyTree:
        check_state(state, QuantizedState)
        _check_no_stray_codes(
            state, lambda: jax.eval_shape(wide_init, updates if params is None else params)
        )
        grads, wide = jax.tree.map(widen, updates), params_for(tx, params)

        def run(old: optax.OptState) -> tuple[PyTree, optax.OptState]:
            updates, new = tx.update(grads, old, wide, **extra)
            return updates, with_types_of(new, old)

        updates, new, copy = _run_with_copy(run, state)
        return updates, with_types_of(_packed_like(state, new, copy), state)

    return optax.GradientTransformationExtraArgs(init, update)


def _run_with_copy(
    run: Callable[[optax.OptState], tuple[PyTree, optax.OptState]], state: QuantizedState
) -> tuple[PyTree, optax.OptState, optax.OptState]:
    """Runs the optimizer. Returns its updates, its new state, and an equal copy of that state.

    A new moment has three readers: the update, the scales and the codes. For so many, XLA would
    write it to memory in float32. So the codes read a copy, for which the optimizer's elementwise
    operations run again. Anything else, such as a matmul or a callback, runs once.
    """
    old = unpacked(state)
    # Outside `jit`, the optimizer may use Python control flow on values, and so cannot be traced.
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(state)):
        updates, new = run(old)
        return updates, new, new
    traced, results = trace(run, old), dict[int, list[jax.Array]]()

    def first(eqn: Eqn, args: list[jax.Array]) -> list[jax.Array]:
        return results.setdefault(id(eqn), calls.bind(eqn, args))

    def again(eqn: Eqn, args: list[jax.Array]) -> list[jax.Array]:
        return calls.bind(eqn, args) if op(eqn) in traits.ELEMENTWISE else results[id(eqn)]

    updates, new = traced.rebuild(evaluate(traced.jaxpr, traced.inputs, first))
    # The barrier keeps XLA from merging the two computations.
    same = unpacked(state._replace(scales=jax.tree.map(barrier, state.scales)))
    _, copy = traced.rebuild(evaluate(traced.jaxpr, split(same, is_input)[0], again))
    return updates, new, copy


def _packed_like(
    state: QuantizedState, new: optax.OptState, copy: optax.OptState
) -> QuantizedState:
    """Returns the state after `state`, with the arrays of `new` packed if they were before."""
    pairs: list[tuple[jax.Array, jax.Array | None]] = []
    leaves = map(jax.tree.leaves, (state.inner_state, new, copy))
    for seed, (scale, before, x, same) in enumerate(zip(state.scales, *leaves, strict=True)):
        if scale is not None and before.dtype == jnp.int8:
            scale = block_scales(x)
            pairs.append((encode(same, scale, state.updates, seed), scale))
        else:
            pairs.append((x, None if scale is None else jnp.zeros_like(scale)))
    return QuantizedState(state.updates + 1, *_unzip(pairs, jax.tree.structure(new)))


def unpacked(state: QuantizedState) -> optax.OptState:
    """Returns the wrapped optimizer's state with each quantized array back in float32."""

    def value(x: jax.Array, scale: jax.Array | None) -> jax.Array:
        if scale is None:
            return x
        scale = scale[...]  # This reads an NNX variable.
        if x.dtype == jnp.int8:
            return unpack(x, scale)
        if scale.dtype != jnp.float32:
            raise TypeError(
                f"A quantized array of the optimizer's state has become {x.dtype}. Leave such "
                "arrays as they are, and read them with inner_state(opt_state)."
            )
        # Its scales are zero, unless a checkpoint held it in 8 bits and orbax has cast the codes.
        return jnp.where(spread_over(scale, x, BLOCK) == 0, x, unpack(x, scale).astype(x.dtype))

    check_restored(state)
    leaves, treedef = jax.tree.flatten(state.inner_state)
    return jax.tree.unflatten(
        treedef, [value(*pair) for pair in zip(leaves, state.scales, strict=True)]
    )


def check_restored(state: QuantizedState) -> None:
    """Raises if a moment holds 8-bit codes as values. It can tell only outside `jit`."""
    leaves = jax.tree.leaves_with_path(state.inner_state)
    for (path, x), scale in zip(leaves, state.scales, strict=True):
        if scale is None and is_floating(x) and holds_codes(x):
            raise _other_min_size(path, "smaller")


def _check_no_stray_codes(state: QuantizedState, shapes: Callable[[], optax.OptState]) -> None:
    """Raises if an array is int8 with no scales, and floating in the optimizer's own `shapes()`."""
    leaves = jax.tree.leaves_with_path(state.inner_state)
    for i, ((path, x), scale) in enumerate(zip(leaves, state.scales, strict=True)):
        is_stray = scale is None and getattr(x, "dtype", None) == jnp.int8
        if is_stray and jax.tree.leaves(shapes())[i].dtype != jnp.int8:
            raise _other_min_size(path, "larger")


def _other_min_size(path: Sequence[object], comparison: str) -> ValueError:
    return ValueError(
        f"The optimizer's {path_name(path)!r} was saved with a {comparison} min_size than it was "
        "restored with, which corrupts its values. Give with_quantized_state the min_size of the "
        "run that saved it, and restore it again."
    )


def _unzip(
    pairs: Sequence[tuple[jax.Array, jax.Array | None]], treedef: Any
) -> tuple[list[jax.Array | None], optax.OptState]:
    """Splits `(array, scales)` pairs into the `scales` and `inner_state` of a `QuantizedState`.

    They are stored separately because NNX cannot update a tree inside a variable.
    """
    return [scale for _, scale in pairs], jax.tree.unflatten(treedef, [x for x, _ in pairs])


def _packed_init(
    init: Callable[[PyTree], optax.OptState], params: PyTree, min_values: int
) -> tuple[list[jax.Array | None], optax.OptState]:
    """Runs `init` and packs the moments, in one program so the float32 state never exists whole.

    A leaf gets scales if its path ends in a parameter's path, it has that parameter's shape, and
    its initial value does not depend on the parameters. It is packed only if it is also a moment.
    The scales of the others are there to receive those of a checkpoint that holds them packed.
    """
    jaxpr, shapes = jax.make_jaxpr(init, return_shape=True)(params)
    if find_nodes(shapes, (LossScaleState, QuantizedState)):
        raise ValueError(
            "with_quantized_state cannot hold a loss scaler, whose skips it would not follow, or "
            "another with_quantized_state. Use with_loss_scaling(with_quantized_state(optimizer))."
        )
    by_path = dict(jax.tree.leaves_with_path(params))
    leaves, treedef = jax.tree.flatten_with_path(shapes)
    chosen, moments, shardings = [], [], []
    centered = [
        path
        for path, x in jax.tree.leaves_with_path(shapes, is_leaf=_is_centered)
        if _is_centered(x)
    ]
    for (path, x), is_copy in zip(leaves, depend_on_inputs(jaxpr), strict=True):
        matches = ((path[:i], by_path.get(path[i:])) for i in range(len(path) + 1))
        fitting = ((f, p) for f, p in matches if p is not None and jnp.shape(p) == x.shape)
        field, param = next(fitting, ((), None))
        moments.append(path_name(field[-1:]) in _MOMENT_FIELDS)
        is_exact = _EXACT_FIELDS.intersection(path) or any(path[: len(p)] == p for p in centered)
        is_per_parameter = param is not None and not is_copy and not is_exact
        is_real = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4
        chosen.append(is_per_parameter and is_real and x.ndim > 0 and x.size >= min_values)
        shardings.append(_shardings_like(param, chosen[-1]))

    def stored(x: jax.Array, has_scales: bool, is_moment: bool) -> tuple[jax.Array, PyTree]:
        if not has_scales:
            return x, None
        codes, scale = pack(widen(x))
        return (codes, scale) if is_moment else (x, jnp.zeros_like(scale, jnp.float32))

    def packed(params: PyTree) -> list[tuple[jax.Array, jax.Array | None]]:
        return list(map(stored, jax.tree.leaves(init(params)), chosen, moments))

    return _unzip(jax.jit(packed, out_shardings=shardings)(params), treedef)


def _is_centered(node: object) -> bool:
    """Whether `node` is a state of centered RMSProp, which must not be quantized.

    That optimizer takes the square root of a difference of moments, which rounding can make
    negative.
    """
    return type(node).__name__.startswith("ScaleByRStdDev")  # One of two such classes is private.


def _shardings_like(
    param: PyTree, is_packed: bool
) -> tuple[jax.sharding.Sharding | None, jax.sharding.Sharding | None]:
    """Returns the shardings for a state array and its scales, from the array's parameter.

    Without them, zeros made under `jit` would not be sharded like the parameter.
    """
    if isinstance(param, jax.core.Tracer) or not getattr(param, "committed", False):
        return None, None
    if not is_packed or not isinstance(sharding := param.sharding, jax.NamedSharding):
        return param.sharding, None
    _, scale = jax.eval_shape(pack, jax.ShapeDtypeStruct(param.shape, jnp.float32))
    sizes = zip(
        sharding.spec, param.shape, sharding.shard_shape(param.shape), scale.shape, strict=False
    )
    # The scales are sharded like the parameter, except where a block would span two shards.
    spec = (
        axes if count == size or part % BLOCK == 0 else None for axes, size, part, count in sizes
    )
    return sharding, sharding.update(spec=jax.P(*spec))


def inner_state(opt_state: optax.OptState) -> optax.OptState:
    """Returns the state that an optimizer would have without this package's wrappers.

    The result is the same under any policy, and is for reading only. To change a value, use
    `optax.tree.set` on the whole state.

    Examples:
        >>> tx = js.mixed_precision(optax.scale_by_adam(), "bfloat16")
        >>> print(js.inner_state(tx.init(jnp.ones(2, jnp.bfloat16))).mu)
        [0. 0.]
    """

    def unwrap(node: optax.OptState) -> optax.OptState:
        return inner_state(unpacked(node) if isinstance(node, QuantizedState) else node.inner_state)

    return map_nodes(unwrap, opt_state, (LossScalingState, QuantizedState, *WEIGHT_STATES))

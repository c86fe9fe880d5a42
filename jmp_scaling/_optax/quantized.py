"""Storing an optimizer's state in 8 bits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jmp_scaling._base.branch import with_types_of
from jmp_scaling._base.checks import as_count
from jmp_scaling._base.tree import PyTree, find_nodes, is_narrow, strongly_typed, widen
from jmp_scaling._formats.packing import BLOCK, pack, unpack
from jmp_scaling._graph.graph import depend_on_inputs
from jmp_scaling._optax.inner import as_transformation, claim, params_for, unclaimed
from jmp_scaling._scale.state import LossScaleState

# Fields that start as zeros and need all their bits: L-BFGS's copy of the parameters, Kahan
# summation's errors, and the sums of `MultiSteps` and `apply_every`.
_EXACT_FIELDS = frozenset(
    map(jax.tree_util.GetAttrKey, ("params", "compensation", "acc_grads", "grad_acc"))
)


class QuantizedState(NamedTuple):
    """The state of `with_quantized_state`. `inner_state(opt_state)` gives it in float32.

    Attributes:
        updates: How many it has made, as `uint32`. The random roundings follow from it.
        scales: For each leaf of `inner_state`, its blocks' scales, or None if it is not quantized.
        inner_state: The state of the wrapped transformation, with int8 codes in place of each
            quantized array.
    """

    updates: jax.Array
    scales: list[Any]
    inner_state: optax.OptState


def with_quantized_state(
    inner: optax.GradientTransformation, *, min_size: int = 4096
) -> optax.GradientTransformationExtraArgs:
    """Stores an optimizer's moments in 8 bits, so that Adam takes 2.06 bytes a parameter, not 8.

    It quantizes the arrays that the state holds for each parameter and that have its shape. Copies
    of the parameters, such as master weights, are left alone. Values are rounded up or down at
    random, so that a slow average still moves.

    Args:
        inner: The optimizer. It sees gradients, parameters and its state in at least float32.
        min_size: Arrays with fewer values are left alone.

    Examples:
        >>> tx, params = js.with_quantized_state(optax.adam(0.5)), jnp.ones((64, 64))
        >>> updates, opt_state = tx.update(params, tx.init(params))
        >>> print(f"{updates[0, 0]:.2f}", sum(x.nbytes for x in jax.tree.leaves(opt_state)))
        -0.50 8456
    """
    tx, least = as_transformation(inner), as_count(min_size, "min_size", 1)

    def wide_init(params: PyTree) -> optax.OptState:
        return jax.tree.map(strongly_typed, tx.init(params_for(tx, params)))

    def init(params: PyTree) -> QuantizedState:
        zero, leaves = jnp.zeros((), jnp.uint32), jax.tree.leaves(params)
        if not leaves and not isinstance(params, dict | list | tuple):
            # The stand-in that `optax.tree.map_params` passes. One leaf stands for all the scales.
            return QuantizedState(zero, zero, tx.init(params))  # type: ignore[arg-type]
        # The claims of the wrappers inside do not reach past `jit`.
        pairs = zip(leaves, unclaimed(tx, params), strict=True)
        claim([p for p, is_free in pairs if is_narrow(p) and not is_free])
        return QuantizedState(zero, *_packed_init(wide_init, params, least))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any) -> Any:
        if not isinstance(state, QuantizedState):
            raise TypeError(
                f"The optimizer state is a {type(state).__name__}, not a QuantizedState. Make it "
                "with the init of the wrapped optimizer."
            )
        old, wide = unpacked(state), params_for(tx, params)
        updates, new = tx.update(jax.tree.map(widen, updates), old, wide, **extra_args)
        leaves, treedef = jax.tree.flatten(with_types_of(new, old))
        pairs = [
            (x, None) if scale is None else pack(x, state.updates, seed)
            for seed, (x, scale) in enumerate(zip(leaves, state.scales, strict=True))
        ]
        return updates, with_types_of(
            QuantizedState(state.updates + 1, *_apart(pairs, treedef)), state
        )

    return optax.GradientTransformationExtraArgs(init, update)


def unpacked(state: QuantizedState) -> optax.OptState:
    def value(x: Any, scale: Any) -> Any:
        if scale is not None and x.dtype != jnp.int8:
            raise TypeError(
                f"A quantized array of the optimizer's state has become {x.dtype}. Leave such "
                "arrays as they are, and read them with inner_state(opt_state)."
            )
        return x if scale is None else unpack(x, scale[...])  # NNX has it in a variable.

    leaves, treedef = jax.tree.flatten(state.inner_state)
    return jax.tree.unflatten(
        treedef, [value(*pair) for pair in zip(leaves, state.scales, strict=True)]
    )


def _apart(pairs: list[tuple[Any, Any]], treedef: Any) -> tuple[list[Any], optax.OptState]:
    # The scales are not beside their codes, as NNX cannot update a tree within a variable.
    return [scale for _, scale in pairs], jax.tree.unflatten(treedef, [x for x, _ in pairs])


def _packed_init(init: Any, params: PyTree, least: int) -> tuple[list[Any], optax.OptState]:
    """Compiled as one program, so that the whole state never exists in float32."""
    jaxpr, shapes = jax.make_jaxpr(init, return_shape=True)(params)
    if find_nodes(shapes, (LossScaleState, QuantizedState)):
        raise ValueError(
            "with_quantized_state cannot hold a loss scaler, whose skips it would not follow, or "
            "another of its kind. Use with_loss_scaling(with_quantized_state(optimizer))."
        )
    by_path = dict(jax.tree.leaves_with_path(params))
    leaves, treedef = jax.tree.flatten_with_path(shapes)
    chosen, shardings = [], []
    centered = [
        path
        for path, x in jax.tree.leaves_with_path(shapes, is_leaf=_is_centered)
        if _is_centered(x)
    ]
    for (path, x), is_copy in zip(leaves, depend_on_inputs(jaxpr), strict=True):
        owners = (by_path.get(path[i:]) for i in range(len(path) + 1))
        owner = next((p for p in owners if p is not None and jnp.shape(p) == x.shape), None)
        is_exact = _EXACT_FIELDS.intersection(path) or any(path[: len(p)] == p for p in centered)
        is_moment = owner is not None and not is_copy and not is_exact
        is_real = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4
        chosen.append(is_moment and is_real and x.ndim > 0 and x.size >= least)
        shardings.append(_shardings_like(owner, chosen[-1]))

    def packed(params: PyTree) -> list[Any]:
        pairs = zip(jax.tree.leaves(init(params)), chosen, strict=True)
        return [pack(widen(x)) if take else (x, None) for x, take in pairs]

    return _apart(jax.jit(packed, out_shardings=shardings)(params), treedef)


def _is_centered(node: Any) -> bool:
    """Centered RMSProp takes the root of a difference of moments, which rounding makes negative."""
    return type(node).__name__.startswith("ScaleByRStdDev")  # One of the two is not public.


def _shardings_like(param: Any, is_packed: bool) -> tuple[Any, Any]:
    """Those of an array and its scales. Under `jit`, zeros would not follow their parameter."""
    if isinstance(param, jax.core.Tracer) or not getattr(param, "committed", False):
        return None, None
    if not is_packed or not isinstance(sharding := param.sharding, jax.NamedSharding):
        return param.sharding, None
    _, scale = jax.eval_shape(pack, jax.ShapeDtypeStruct(param.shape, jnp.float32))
    sizes = zip(
        sharding.spec, param.shape, sharding.shard_shape(param.shape), scale.shape, strict=False
    )
    spec = (
        axes if count == size or part % BLOCK == 0 else None for axes, size, part, count in sizes
    )
    return sharding, sharding.update(spec=jax.P(*spec))

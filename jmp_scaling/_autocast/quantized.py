"""Showing a function float32 arrays in place of its quantized arguments."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmp_scaling._autocast.tracing import refusing_mutation
from jmp_scaling._base.quantized import Quantized, is_quantized
from jmp_scaling._base.tree import PyTree, T, find_nodes, map_nodes, split
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph import parts
from jmp_scaling._graph.deferred import Deferred, Sites, Value, as_array, run_deferred
from jmp_scaling._jax import calls
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.trace import Traced, is_input
from jmp_scaling._jax.types import Eqn
from jmp_scaling._quantized.quantize import dequantize


def has_quantized(tree: PyTree) -> bool:
    return bool(find_nodes(tree, Quantized))


def with_float32_types(tree: PyTree) -> PyTree:
    """Returns a tree to trace with, which has the type of `dequantize(q)` for each `Quantized`."""

    def shown(q: Quantized) -> object:
        return None if q.values is None else jax.typeof(q.values).update(dtype=jnp.float32)

    return map_nodes(shown, tree, Quantized) if has_quantized(tree) else tree


def with_deferred_weights(traced: Traced, call: PyTree, adapters: Sites) -> Traced:
    """Makes a trace on `with_float32_types(call)` take `call` as it is stored.

    Each quantized weight is expanded where it is used, and `adapters` are applied apart.
    """
    inputs, rebuild = split(call, is_input)

    def run(*arrays: Array) -> list[Array]:
        nodes = jax.tree.leaves(rebuild(arrays), is_leaf=is_quantized)
        given = (x for x in nodes if is_input(x.values if is_quantized(x) else x))
        args = [QuantizedWeight.of(x) if is_quantized(x) else x for x in given]
        return run_deferred(traced.jaxpr, args, adapters)

    return Traced(jax.make_jaxpr(run)(*inputs), inputs, traced.rebuild)


def dequantized(tree: T) -> T:
    """Like `dequantize`, but returns a tree that holds no `Quantized` without copying it."""
    return dequantize(tree) if has_quantized(tree) else tree


def dequantizing(fn: Callable[..., T]) -> Callable[..., T]:
    """Returns `fn` with its arguments dequantized at the start of each call."""

    @functools.wraps(fn, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> T:
        args, kwargs = dequantized((args, kwargs))
        return with_own_weights_expanded(fn)(*args, **kwargs)

    return wrapped


def with_own_weights_expanded(fn: Callable[..., T]) -> Callable[..., T]:
    """Dequantizes what a function holds itself, if it is an Equinox model or a `partial`."""
    held = [fn.func, fn.args, fn.keywords] if isinstance(fn, functools.partial) else [fn, (), {}]
    if not has_quantized(held):
        return fn

    def expanded(*args: PyTree, **kwargs: PyTree) -> T:
        function, first, keywords = copies = dequantize(held)
        with refusing_mutation(copies):
            return function(*first, *args, **(keywords | kwargs))

    return expanded


def keeping_quantized_state(
    loss_fn: Callable[..., PyTree], state: PyTree, has_aux: bool
) -> Callable[..., PyTree]:
    """Makes a loss function return a `Quantized` of its model state that it passes on unchanged.

    The function sees that `Quantized` as float32, and would otherwise return it so.
    """
    stored: Sequence[object] = jax.tree.leaves(state, is_leaf=is_quantized)
    if not any(map(is_quantized, stored)):
        return loss_fn

    @functools.wraps(loss_fn, updated=())
    def wrapped(params: PyTree, shown: PyTree, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        pairs = zip(jax.tree.leaves(shown), stored, strict=True)
        originals = {id(x): (x, q) for x, q in pairs if is_quantized(q)}
        out = loss_fn(params, shown, *args, **kwargs)
        restore = functools.partial(jax.tree.map, lambda x: originals.get(id(x), (x, x))[1])
        match out:
            case (loss, (new, aux)) if has_aux:
                return loss, (restore(new), aux)
            case (loss, new) if not has_aux:
                return loss, restore(new)
        return out  # The step reports the wrong structure.

    return wrapped


@jax.tree_util.register_dataclass
class QuantizedWeight(Deferred):
    """Stands for `dequantize(stored).astype(dtype)`, which is expanded only where it is used."""

    stored: Quantized
    dtype: np.dtype = dataclasses.field(default=FLOAT32, metadata={"static": True})

    @classmethod
    def of(cls, stored: Quantized) -> "QuantizedWeight":
        rank = jnp.ndim(stored.values)
        return cls(jax.tree.map(lambda x: jnp.expand_dims(x, range(jnp.ndim(x), rank)), stored))

    def compute(self) -> Array:
        return dequantize(self.stored).astype(self.dtype)

    def astype(self, dtype: np.dtype) -> Value:
        if self.dtype not in (FLOAT32, dtype):  # The first cast's rounding must not be lost.
            return self.compute().astype(dtype)
        return dataclasses.replace(self, dtype=dtype)

    def moved(self, eqn: Eqn, indices: Sequence[Array], reaches_call: bool) -> Sequence[Value]:
        if reaches_call or op(eqn) in (*parts.SLICES, Op.SQUEEZE, Op.STOP_GRADIENT, Op.VARY):
            return super().moved(eqn, indices, reaches_call)
        # XLA folds a transpose of the expanded weight into the matmul, at no cost.
        return calls.bind(eqn, [as_array(self, eqn.invars[0].aval), *indices])

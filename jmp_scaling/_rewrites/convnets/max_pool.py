"""Gives a max pool a gradient that moves less memory.

    lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

Conditions: the pool is float32 and not dilated, in a function with a 16-bit convolution. Its
gradient is written in bfloat16 only if it goes on to a convolution that rounds it anyway.

Gain: the backward pass keeps one byte for each maximum. On a GPU and a CPU, XLA's own gradient
pools the operand a second time, writes an int32 index for every axis, and scatters into an array of
zeros. Here each element of the operand looks up the few windows that cover it, in one elementwise
kernel. A TPU keeps XLA's form.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jmp_scaling._base.blame import with_derivative
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._jax.derivatives import tangent_with_gradients
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.target import by_target
from jmp_scaling._jax.types import Eqn, FlatFunction, Shape
from jmp_scaling._rewrites.convnets.convolutions import (
    convnet_nodes,
    is_bfloat16,
    path_to,
    with_narrow_gradient,
)
from jmp_scaling._rewrites.interface import Context, Declined, Match, Rewrite, Subgraph

_LABELS = 128
_PADDING = np.int8(-1)  # The label of a position outside the operand.
_MOST_WINDOWS = 9  # That cover one element, as with 3 x 3 and a stride of 1. Each costs two loads.


class Window(NamedTuple):
    """The arguments of `lax.reduce_window`, each with an entry for every axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]


def _window(eqn: Eqn) -> Window | None:
    """Returns the window of a max pool. None for a dilated pool, and for any other equation."""
    if op(eqn) != Op.MAX_POOL:
        return None
    params = eqn.params
    if any(n != 1 for n in (*params["base_dilation"], *params["window_dilation"])):
        return None
    return Window(params["window_dimensions"], params["window_strides"], params["padding"])


class MaxPool(Rewrite):
    """A pool that labels its maxima. Of equal ones the first gets the gradient, as in JAX.

    Each position has a *label*, such as `(3 * row + column) % 128` for a window of 3 x 3. The
    labels in any window are consecutive modulo 128, so they tell its positions apart and give
    their order.
    """

    window: Window
    narrow_gradient: bool = False

    def supports(self, aval: ShapedArray) -> bool:
        """Whether it can take such an operand, and is faster than XLA's form."""
        for length, sharded, size, stride, padding in zip(
            aval.shape, aval.sharding.spec, *self.window, strict=True
        ):
            if not all(isinstance(n, int) for n in (size, stride, *padding)):  # Symbolic.
                return False
            is_pooled = (size, stride, *padding) != (1, 1, 0, 0)
            if is_pooled and (sharded or not isinstance(length, int) or min(padding) < 0):
                return False
        has_labels = math.prod(self.window.sizes) <= _LABELS // 2
        return has_labels and math.prod(self._overlaps) <= _MOST_WINDOWS

    @property
    def _overlaps(self) -> list[int]:
        """For each axis, the most windows that cover one position."""
        sizes, strides, _ = self.window
        return [math.ceil(size / stride) for size, stride in zip(sizes, strides, strict=True)]

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        return [self(with_narrow_gradient(args[0]) if self.narrow_gradient else args[0])]

    def __call__(self, x: Array) -> Array:
        return with_derivative(self._plain, self._derivative, symbolic_zeros=False)(x)

    def _plain(self, x: Array) -> Array:
        return lax.reduce_window(x, -np.inf, lax.max, *self.window)

    def _derivative(
        self, primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[Array, Array]:
        constant = lax.stop_gradient(primals[0])
        result, labels = _except_on_tpu(self._with_labels, self._without_labels, constant)

        # The result is computed from a constant, so a second derivative needs this rule again.
        @jax.custom_jvp
        def attach(x: Array, result: Array, labels: Array) -> Array:
            return result

        @attach.defjvp
        def rule(xs: Sequence[Array], ts: Sequence[Array]) -> tuple[Array, Array]:
            args, active = [lax.stop_gradient(xs[0])], {0: ts[0]}
            tangent = tangent_with_gradients(
                self._plain, self._backward, args, active, xs[1], xs[2:]
            )
            return attach(*xs), tangent

        return rule((*primals, result, labels), tangents)

    def _with_labels(self, x: Array) -> list[Array]:
        """Returns the maxima, and the labels of their positions."""

        def larger(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
            # XLA may visit a window in any order.
            is_earlier = ((b[1] - a[1]) & (_LABELS // 2) != 0) & (b[1] != _PADDING)
            wins = (b[0] > a[0]) | ((b[0] == a[0]) & is_earlier) | (a[1] == _PADDING)
            return lax.max(a[0], b[0]), lax.select(wins, b[1], a[1])

        labels = jnp.zeros_like(x, np.int8) + self._labels(x.shape)
        start = np.array(-np.inf, x.dtype), _PADDING
        return list(lax.reduce_window((x, labels), start, larger, *self.window))

    def _without_labels(self, x: Array) -> list[Array]:
        result = self._plain(x)
        return [result, jnp.zeros_like(result, np.int8)]

    def _labels(self, shape: Shape) -> Array:
        labels = jnp.int32(0)
        for axis, size in enumerate(self.window.sizes):
            if size > 1:
                labels = labels * size + _coordinates(shape, axis)
        return (labels % _LABELS).astype(np.int8)

    def _backward(self, cotangent: Array, x: Array, labels: Array) -> list[Array]:
        def scatter(cotangent: Array, x: Array, _: Array) -> list[Array]:
            return list(jax.vjp(self._plain, x)[1](cotangent))

        return _except_on_tpu(self._look_up, scatter, cotangent, x, labels)

    def _look_up(self, cotangent: Array, x: Array, labels: Array) -> list[Array]:
        """Returns the gradient. It reads only the type of `x`."""
        sizes, strides, padding = self.window
        gradient, own = jnp.zeros_like(x), self._labels(x.shape)
        for steps_back in itertools.product(*map(range, self._overlaps)):
            values, winners, is_inside = cotangent, labels, jnp.bool_(True)
            for axis, back in enumerate(steps_back):
                size, stride, before = sizes[axis], strides[axis], padding[axis][0]
                values, winners = (self._spread(y, x.shape, axis, back) for y in (values, winners))
                if (back + 1) * stride > size:
                    offsets = (_coordinates(x.shape, axis) + before) % stride + back * stride
                    is_inside &= offsets < size
            gradient += jnp.where(is_inside & (winners == own), values, 0)
        return [gradient]

    def _spread(self, pooled: Array, shape: Shape, axis: int, back: int) -> Array:
        """Gives each position along an axis the value of one window, or 0 if there is none.

        That is the last window that starts at or before the position, less `back` windows.
        """
        stride, (before, _) = self.window.strides[axis], self.window.padding[axis]
        repeated = jnp.repeat(pooled, stride, axis) if stride > 1 else pooled
        padding, low = [(0, 0, 0)] * pooled.ndim, back * stride - before
        padding[axis] = low, shape[axis] - repeated.shape[axis] - low, 0
        if padding[axis] == (0, 0, 0):
            return repeated
        return lax.pad(repeated, np.zeros((), pooled.dtype), padding)


def _coordinates(shape: Shape, axis: int) -> Array:
    along_axis = [size if i == axis else 1 for i, size in enumerate(shape)]
    return lax.broadcasted_iota(np.int32, along_axis, axis)


def _except_on_tpu(default: FlatFunction, on_tpu: FlatFunction, *args: Array) -> list[Array]:
    return by_target(default, lambda to: on_tpu if to.platform == "tpu" else None, *args)


def find(context: Context) -> Iterator[Match | Declined]:
    for node in convnet_nodes(context):
        if node.inside or not (window := _window(node.eqn)):
            continue
        (x,) = node.inputs
        if x.aval.dtype != FLOAT32:
            yield Declined(node, "it is not float32")
        elif not MaxPool(window).supports(x.aval):
            yield Declined(node, "its window is too large, or runs along a sharded axis")
        else:
            yield Match((node.index,), MaxPool(window, is_bfloat16(path_to(x).source, context)))

"""The one form of attention that kernels take, and that form in plain JAX."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._jaxpr.blocks import Window
from jmp_scaling._jaxpr.cuts import Cut
from jmp_scaling._jaxpr.matmuls import Product
from jmp_scaling._ops.half_dot import HalfDot
from jmp_scaling._ops.rows import ATTENTION_BLOCK, map_rows


class Band(NamedTuple):
    """Query `i` sees the keys from `i - left` to `i + right`. None is no limit."""

    left: int | None = None
    right: int | None = None

    def span(self, rows: range, keys: int) -> tuple[int, int]:
        start = 0 if self.left is None else max(rows[0] - self.left, 0)
        return start, keys if self.right is None else min(rows[-1] + self.right + 1, keys)

    def __str__(self) -> str:
        if self.left is None:
            return {None: "no mask", 0: "causal"}.get(self.right, f"causal, {self.right} ahead")
        return f"window of {self.left} back and {'all' if self.right is None else self.right} ahead"


@dataclasses.dataclass(frozen=True)
class Form:
    """`softmax(scale * q @ k.T + bias) @ v`, within a band and a mask.

    Attributes:
        queries: The shape of `q`: batch, length, heads and features.
        keys: That of `k` and `v`, whose heads each serve a group of consecutive heads of `q`.
        dtype: That of all the arrays.
        scale: Positive.
        band: It leaves no row empty.
        extra: The shape of a fourth array, which broadcasts to batch, heads, queries and keys.
        extra_is_mask: Whether that is a boolean mask, which leaves no row empty, or a bias.
    """

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    dtype: np.dtype
    scale: float
    band: Band = Band()
    extra: tuple[int, ...] | None = None
    extra_is_mask: bool = False

    def for_arrays(self, q: Any, k: Any, v: Any, *extra: Any) -> "Form":
        """The same for shards of its arrays."""
        return dataclasses.replace(
            self, queries=q.shape, keys=k.shape, extra=extra[0].shape if extra else None
        )


def plain(
    form: Form, q: Any, k: Any, v: Any, *extra: Any, starts: tuple[Any, Any] = (0, 0)
) -> jax.Array:
    """With float32 scores. `starts` are the positions of the first query and the first key."""
    (batch, rows, heads, _), (_, keys, groups, _) = q.shape, k.shape
    q = q.reshape(batch, rows, groups, heads // groups, -1)
    scores = _dot(form, q, k, (((4,), (3,)), ((0, 2), (0, 2))), True) * form.scale  # B K T G S
    distance = (starts[1] + jnp.arange(keys))[None] - (starts[0] + jnp.arange(rows))[:, None]
    if form.band.left is not None:
        scores = jnp.where((distance >= -form.band.left)[None, None, :, None], scores, -jnp.inf)
    if form.band.right is not None:
        scores = jnp.where((distance <= form.band.right)[None, None, :, None], scores, -jnp.inf)
    for x in extra:
        x = x.reshape(len(x), min(groups, x.shape[1]), -1, *x.shape[2:]).swapaxes(2, 3)
        scores = (
            jnp.where(x, scores, -jnp.inf) if form.extra_is_mask else scores + x.astype(FLOAT32)
        )
    out = _dot(form, jax.nn.softmax(scores), v, (((4,), (1,)), ((0, 1), (0, 2))), False)
    return out.swapaxes(1, 2).reshape(batch, rows, heads, -1)


def in_blocks(form: Form, q: Any, k: Any, v: Any) -> jax.Array:
    """The same, a block of queries at a time."""
    rows, keys = range(q.shape[1]), k.shape[1]
    k, v = k.astype(FLOAT32), v.astype(FLOAT32)  # So that their gradients are summed in float32.

    def block(own: Window, seen: Any) -> list[jax.Array]:
        parts = [
            lax.dynamic_slice_in_dim(x, w.start, w.size, 1)
            for x, w in [(q, own), (k, seen), (v, seen)]
        ]
        return [plain(form, *parts, starts=(own.start, seen.start))]

    spans = [form.band.span(rows[i : i + ATTENTION_BLOCK], keys) for i in rows[::ATTENTION_BLOCK]]
    return map_rows(block, rows, ATTENTION_BLOCK, [Cut(1)], spans)[0]


def _dot(form: Form, a: Any, b: Any, dimension_numbers: Any, wide_result: bool) -> jax.Array:
    return HalfDot(Product.dot(dimension_numbers), form.dtype, wide_result)(a, b)

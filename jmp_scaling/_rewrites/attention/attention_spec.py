"""The attention that kernels compute: its description, and its reference in plain JAX."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import Window
from jmp_scaling._jax.matmuls import Product
from jmp_scaling._jax.types import Shape
from jmp_scaling._rewrites.blocks.row_blocks import ATTENTION_BLOCK, map_rows
from jmp_scaling._rewrites.matmuls.half_dot import HalfDot

# A score this low counts as masked. Real scores are assumed to be far smaller in magnitude.
MASKED = -(2.0**24)


class Band(NamedTuple):
    """Query `i` sees the keys from `i - left` to `i + right`. None is no limit."""

    left: int | None = None
    right: int | None = None

    def span(self, rows: range, keys: int) -> tuple[int, int]:
        """Returns the start and the end of the keys that any of these queries can see."""
        start = 0 if self.left is None else max(rows[0] - self.left, 0)
        return start, keys if self.right is None else min(rows[-1] + self.right + 1, keys)

    def mask(self, rows: int, keys: int, starts: tuple[ArrayLike, ArrayLike] = (0, 0)) -> Array:
        """Returns the band as booleans. `starts` are the positions of the first query and key."""
        ahead = (starts[1] + jnp.arange(keys))[None] - (starts[0] + jnp.arange(rows))[:, None]
        inside = jnp.ones((rows, keys), bool)
        if self.left is not None:
            inside &= ahead >= -self.left
        return inside if self.right is None else inside & (ahead <= self.right)

    def intersection(self, other: "Band") -> "Band":
        pairs = zip(self, other, strict=True)
        return Band(*(min((n for n in pair if n is not None), default=None) for pair in pairs))

    def __str__(self) -> str:
        if self.left is None:
            return {None: "no mask", 0: "causal"}.get(self.right, f"causal, {self.right} ahead")
        return f"window of {self.left} back and {'all' if self.right is None else self.right} ahead"


CAUSAL = Band(right=0)


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """`softmax(capped(scale * q @ k.T) + bias) @ v`, within a band and a mask.

    A masked score has no effect, however large it is, and even if it is NaN. A query whose keys are
    all masked gets some finite result, which the caller replaces.

    Attributes:
        queries: The shape of `q`: batch, length, heads and features.
        keys: The shape of `k`. Each of its heads serves a group of consecutive heads of `q`.
        value_features: The last axis of `v`, whose shape is otherwise that of `k`.
        dtype: The dtype of `q`, `k`, `v` and the result.
        scale: The positive factor on the scores.
        band: The keys that each query may see. It leaves every query at least one.
        extra: The shape of a fourth array, which broadcasts to batch, heads, queries and keys.
        extra_is_mask: Whether that array is a boolean mask, or else a float32 bias. A bias is at
            most 0, and masks where it is -inf.
        soft_cap: With a cap `c`, a score `s` becomes `c * tanh(s / c)`.
        is_right_padding: Whether the mask is known to hide only each sequence's last keys.
    """

    queries: Shape
    keys: Shape
    value_features: int
    dtype: np.dtype
    scale: float
    band: Band = Band()
    extra: Shape | None = None
    extra_is_mask: bool = False
    soft_cap: float | None = None
    is_right_padding: bool = False

    def for_arrays(self, q: Array, k: Array, v: Array, *extra: Array) -> "AttentionSpec":
        """Returns the spec with these arrays' shapes, such as those of one device's shards."""
        return dataclasses.replace(
            self, queries=q.shape, keys=k.shape, extra=extra[0].shape if extra else None
        )

    def resized(self, batch: int, rows: int, keys: int, key_heads: int) -> "AttentionSpec":
        """Returns the spec with other sizes, and the same number of query heads per key head."""
        heads = key_heads * self.queries[2] // self.keys[2]
        sizes = zip((batch, heads, rows, keys), self.extra or (), strict=False)
        return dataclasses.replace(
            self,
            queries=(batch, rows, heads, self.queries[3]),
            keys=(batch, keys, key_heads, self.keys[3]),
            extra=tuple(new if old > 1 else 1 for new, old in sizes) or None,
        )

    @property
    def is_dense(self) -> bool:
        """Whether its mask or bias differs between queries, and so takes quadratic memory."""
        return self.extra is not None and self.extra[2] > 1

    @property
    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        shapes = self.queries, self.keys, (*self.keys[:3], self.value_features)
        found = [jax.ShapeDtypeStruct(shape, self.dtype) for shape in shapes]
        if self.extra:
            found.append(jax.ShapeDtypeStruct(self.extra, bool if self.extra_is_mask else FLOAT32))
        return found

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.queries[:3], self.value_features), self.dtype)

    def __str__(self) -> str:
        parts = [f"scale {self.scale:.4g}"]
        if self.soft_cap:
            parts.append(f"soft cap {self.soft_cap:g}")
        if self.band != Band() or not self.extra:
            parts.append(str(self.band))
        if self.extra:
            kind = "mask" if self.extra_is_mask else "bias"
            parts.append(f"a {kind}" if self.is_dense else f"a key {kind}")
        return ", ".join([*parts, f"{self.queries[2]} heads on {self.keys[2]}"])


def visible(extra: Array) -> Array:
    """Returns where a mask or a bias lets a query see a key. A NaN bias counts as visible."""
    return extra if extra.dtype == bool else extra != -jnp.inf


def has_keys(band: Band, mask: Array, rows: int) -> Array:
    """Whether each query sees any key, with the axes of `mask` and a last axis of 1."""
    keys = mask.shape[3]
    if band == Band():
        return mask.any(3, keepdims=True)
    if mask.shape[2] > 1:
        return (mask & band.mask(rows, keys)[None, None]).any(3, keepdims=True)
    # All queries share the mask, so count the visible keys in each band from a running total.
    before = jnp.cumulative_sum(mask[:, :, 0], axis=2, dtype=jnp.int32, include_initial=True)
    index = jnp.arange(rows)
    start = 0 * index if band.left is None else jnp.maximum(index - band.left, 0)
    end = 0 * index + keys if band.right is None else jnp.minimum(index + band.right + 1, keys)
    return (before[:, :, end] > before[:, :, start])[..., None]


def plain(
    spec: AttentionSpec,
    q: Array,
    k: Array,
    v: Array,
    *extra: Array,
    starts: tuple[ArrayLike, ArrayLike] = (0, 0),
) -> list[Array]:
    """Returns the attention's result, and the logsumexp of its float32 scores.

    The logsumexp has the axes batch, heads and queries. If `q` and `k` are slices, `starts` are
    the positions of their first rows.
    """
    (_, rows, heads, _), (_, keys, groups, _) = q.shape, k.shape
    scores = scores_of(q, k, spec.dtype) * spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * jnp.tanh(scores / spec.soft_cap)
    for x in extra:
        x = x.reshape(len(x), min(groups, x.shape[1]), -1, *x.shape[2:]).swapaxes(2, 3)
        scores = scores if spec.extra_is_mask else scores + x
        scores = jnp.where(visible(x), scores, jnp.finfo(FLOAT32).min)
    if spec.band != Band():
        inside = spec.band.mask(rows, keys, starts)
        scores = jnp.where(inside[None, None, :, None], scores, -jnp.inf)
    out = weighted_values(jax.nn.softmax(scores), v, spec.dtype)
    logsumexp = jax.nn.logsumexp(lax.stop_gradient(scores), -1).swapaxes(2, 3)
    return [out, logsumexp.reshape(-1, heads, rows)]


def in_blocks(spec: AttentionSpec, q: Array, k: Array, v: Array, *extra: Array) -> list[Array]:
    """Computes `plain` for one block of queries at a time. The spec must not be dense."""
    rows, keys = range(q.shape[1]), k.shape[1]
    k, v = k.astype(FLOAT32), v.astype(FLOAT32)  # So that their gradients are summed in float32.

    def block(queries: Window, seen_keys: Window | None) -> list[Array]:
        assert seen_keys is not None
        slices = [
            (q, queries, 1),
            (k, seen_keys, 1),
            (v, seen_keys, 1),
            *((x, seen_keys, 3) for x in extra),
        ]
        parts = [lax.dynamic_slice_in_dim(x, w.start, w.size, axis) for x, w, axis in slices]
        return plain(spec, *parts, starts=(queries.start, seen_keys.start))

    spans = [spec.band.span(rows[i : i + ATTENTION_BLOCK], keys) for i in rows[::ATTENTION_BLOCK]]
    return map_rows(block, rows, ATTENTION_BLOCK, [SubAxis(1), SubAxis(2)], spans)


def scores_of(q: Array, k: Array, dtype: np.dtype) -> Array:
    """Returns float32 `q @ k.T`, with axes batch, key head, query, head in its group, and key."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    return HalfDot(Product.dot((((4,), (3,)), ((0, 2), (0, 2)))), dtype, True)(grouped, k)


def weighted_values(weights: Array, v: Array, dtype: np.dtype) -> Array:
    """Returns `weights @ v` with the axes of `q`, for weights with the axes of `scores_of`."""
    out = HalfDot(Product.dot((((4,), (1,)), ((0, 1), (0, 2)))), dtype, False)(weights, v)
    return lax.collapse(out.swapaxes(1, 2), 2, 4)

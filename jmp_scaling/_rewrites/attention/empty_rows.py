"""Correcting the "empty" rows of an attention, whose query sees no key.

Such a row is a softmax over masked scores alone, which a kernel does not compute as the model does.
`mean_in_empty_rows` and `with_added_key_mask` are the two cases with a closed form. Their masks
have the axes batch, heads, queries and keys, any of which may be 1.

Left padding under a causal mask has such rows. The model's result in them depends on the values of
its masks and on rounding, and the loss may even read it. So after the kernel, a loop applies the
model's score modifications to each block of rows that has an empty one. Usually no block has.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jmp_scaling._base.axes import varying, varying_alike
from jmp_scaling._base.blame import with_derivative
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._jax import calls
from jmp_scaling._jax.derivatives import differentiated_as, nonzero, of_arguments, partial_gradients
from jmp_scaling._jax.evaluate import evaluate
from jmp_scaling._jax.linear import linear
from jmp_scaling._rewrites.attention.attention_spec import scores_of, weighted_values
from jmp_scaling._rewrites.blocks.row_blocks import ATTENTION_BLOCK

ABSORBING = -(2.0**50)  # Any score is lost in rounding when this, or anything lower, is added.
_SHRINK = 2.0**-7  # On both the queries and the keys. float16 still holds them.

SCOPE = "empty_rows"  # Names the loops in a profile.
_MAX_SCORES = 2**22  # In a block.


def block_size(queries: Sequence[int], keys: int) -> int:
    """Returns the number of rows in a block, given the shape of `q` and the number of keys."""
    batch, rows, heads, _ = queries
    return min(rows, ATTENTION_BLOCK, max(_MAX_SCORES // (batch * heads * keys), 16))


def with_empty_rows(
    modify_scores: core.ClosedJaxpr, out: Array, is_empty: Array, *arrays: Array
) -> Array:
    """Returns `out` with the model's result in each empty row.

    Args:
        modify_scores: Maps the index of a block's first row, the block's `q @ k.T` and the masks'
            sources to the input of the softmax. Scores have axes batch, heads, queries and keys.
        out: The kernel's result.
        is_empty: Booleans with the axes batch, heads and queries, and a last axis of size 1.
        *arrays: `q`, `k`, `v`, and the arrays that the masks are made from.
    """
    is_empty = jnp.broadcast_to(is_empty.swapaxes(1, 2), (*out.shape[:3], 1))
    return _with_empty_rows(_EmptyRows(modify_scores), out, is_empty, *arrays)


@dataclasses.dataclass(frozen=True)
class _EmptyRows:
    """The loops over blocks. `index` numbers a block, and `arrays` are as in `with_empty_rows`."""

    modify_scores: core.ClosedJaxpr

    @property
    def size(self) -> int:
        return self.modify_scores.in_avals[1].shape[2]

    def _start(self, index: Array, x: Array) -> Array:
        """Returns a block's first row. The last block may overlap the one before it."""
        return jnp.minimum(index * self.size, x.shape[1] - self.size)

    def _slice(self, index: Array, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, self._start(index, x), self.size, 1)

    def _attend_block(self, index: Array, q: Array, k: Array, v: Array, *given: Array) -> Array:
        """Returns the model's attention for one block of queries."""
        index, q, k, v, *sources = varying_alike(index, q, k, v, *given)
        products = scores_of(self._slice(index, q), k, q.dtype)
        batch, groups, rows, _, keys = products.shape
        by_head = products.swapaxes(2, 3).reshape(batch, -1, rows, keys)
        # In `shard_map` each device picks different blocks, so more varies than in the model.
        args = [self._start(index, q), by_head, *sources]
        (scores,) = evaluate(self.modify_scores, args, calls.bind_varying_alike)
        weights = jax.nn.softmax(scores).reshape(batch, groups, -1, rows, keys)
        return weighted_values(weights.swapaxes(2, 3), v, v.dtype)

    def _replace_block(self, index: Array, out: Array, is_empty: Array, *arrays: Array) -> Array:
        """Returns `out` with the empty rows of one block replaced."""
        recomputed, old = self._attend_block(index, *arrays), self._slice(index, out)
        block = jnp.where(self._slice(index, is_empty), recomputed, old)
        return lax.dynamic_update_slice_in_dim(out, block, self._start(index, out), 1)

    def _for_marked_blocks(
        self, marks: Array, body: Callable[[Array, list[Array]], list[Array]], carry: list[Array]
    ) -> list[Array]:
        """Runs `body` on each block with a marked row."""
        rows = marks.any((0, 2, 3))
        blocks = jnp.pad(rows, (0, -len(rows) % self.size)).reshape(-1, self.size).any(1)
        # A replicated array's gradient is summed over devices, so all must run the same blocks.
        if axes := tuple(frozenset().union(*(varying(marks) - varying(x) for x in carry))):
            blocks = lax.pmax(blocks, axes)
        (indices,) = jnp.nonzero(blocks, size=len(blocks))
        indices = indices.astype(jnp.int32)
        with jax.named_scope(SCOPE):
            return lax.fori_loop(0, blocks.sum(), lambda i, carry: body(indices[i], carry), carry)

    def forward(self, out: Array, is_empty: Array, *arrays: Array) -> Array:
        def body(index: Array, carry: list[Array]) -> list[Array]:
            return [self._replace_block(index, carry[0], is_empty, *arrays)]

        return self._for_marked_blocks(is_empty, body, [out])[0]

    def in_every_block(self, out: Array, is_empty: Array, *arrays: Array) -> Array:
        """Computes `forward` in a loop of fixed length, which JAX can differentiate freely."""
        step = jax.checkpoint(
            lambda out, index: (self._replace_block(index, out, is_empty, *arrays), None)
        )
        return lax.scan(step, out, jnp.arange(-(-out.shape[1] // self.size), dtype=jnp.int32))[0]

    def backward(
        self, argnums: Sequence[int], cotangent: Array, is_empty: Array, *arrays: Array
    ) -> list[Array]:
        """Returns the gradient of `out`, then the gradients of the arrays at `argnums`."""
        zeros = jnp.zeros_like(cotangent)

        def body(index: Array, totals: list[Array]) -> list[Array]:
            # Rows that the previous block also covers must not count twice.
            position = self._start(index, cotangent) + jnp.arange(self.size, dtype=jnp.int32)
            is_new = (position >= index * self.size)[None, :, None, None]
            part = jnp.where(
                self._slice(index, is_empty) & is_new, self._slice(index, cotangent), 0
            )
            block = functools.partial(self._attend_block, index)
            return list(map(jnp.add, totals, partial_gradients(block, argnums, part, *arrays)))

        # Most losses ignore padding, and then this loop does nothing.
        marks = is_empty & (cotangent != 0).any(3, keepdims=True)
        grads = self._for_marked_blocks(marks, body, [jnp.zeros_like(arrays[i]) for i in argnums])
        return [jnp.where(is_empty, zeros, cotangent), *grads]


@functools.partial(jax.jit, static_argnums=0)  # So that equal layers are traced once.
def _with_empty_rows(rows: _EmptyRows, out: Array, is_empty: Array, *arrays: Array) -> Array:
    def derivative(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        out, *fixed = args
        active = {0: jnp.zeros_like(out)} | nonzero(tangents)
        argnums, of_arrays = list(active), [i - 2 for i in active if i]

        # The result is linear in `out`, so its derivative may take any array in place of that.
        def forward_mode(dots: list[Array], *fixed: Array) -> Array:
            return jax.jvp(*of_arguments(rows.in_every_block, argnums, [dots[0], *fixed]), dots)[1]

        def by_autodiff(cotangent: Array, *fixed: Array) -> list[Array]:
            return partial_gradients(rows.in_every_block, argnums, cotangent, cotangent, *fixed)

        # The loop in `backward` has a dynamic length, so second derivatives use the fixed one.
        backward = differentiated_as(by_autodiff, functools.partial(rows.backward, of_arrays))
        return with_rule(*args), linear(forward_mode, backward, list(active.values()), fixed, out)

    with_rule = with_derivative(rows.forward, derivative)
    return with_rule(out, is_empty, *arrays)


def mean_in_empty_rows(
    out: Array, v: Array, is_empty: Array, fill: float, also_spoiled: Sequence[Array] = ()
) -> Array:
    """Corrects the empty rows of a model whose masks all replace a score by `fill`.

    The weights of such a row are equal, so it gets the mean of `v`, or NaN if `fill` is -inf.
    That NaN reaches the gradient of `v`, and those of the arrays in `also_spoiled`.
    """
    is_empty = is_empty.swapaxes(1, 2)
    mean = jnp.repeat(v.mean(1, FLOAT32, keepdims=True), out.shape[2] // v.shape[2], 2)
    if fill == -jnp.inf:
        # Only rows that are NaN read this sum, so it changes no result.
        mean += sum(x.mean((1, 2, 3), FLOAT32, keepdims=True) for x in also_spoiled)
        mean = _with_nan(mean, is_empty.any(1, keepdims=True))
    return jnp.where(is_empty, mean.astype(out.dtype), out)


def with_added_key_mask(
    attend: Callable[..., Array], q: Array, k: Array, v: Array, added: Array
) -> Array:
    """Runs `attend` with an additive mask that all queries share, and that is 0 or `ABSORBING`.

    A row is then empty only if all rows of its head are. In such a head the mask absorbs the
    scores, and the keys where the mask is highest get equal weights. To reproduce that, the kernel
    is shown only those keys, with `q` and `k` shrunk so that the scores are nearly 0.
    """
    largest = added.max(3, keepdims=True)
    if added.shape[1] > k.shape[2]:
        k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    q, k = (_shrunk(x, (largest < 0).swapaxes(1, 2)) for x in (q, k))
    return _with_nan(attend(q, k, v, added == largest), (largest == -jnp.inf).swapaxes(1, 2))


def _shrunk(x: Array, where: Array) -> Array:
    """Shrinks `q` or `k`, and enlarges its gradient to make up for the other being shrunk."""
    factor, fixed = jnp.where(where, _SHRINK, 1).astype(x.dtype), lax.stop_gradient(x)
    return jnp.where(where, fixed * factor + (x - fixed) / factor, x)


def _with_nan(x: Array, where: Array) -> Array:
    """Puts NaNs in by multiplying, so that the gradient is NaN too and the step is skipped."""
    return x * jnp.where(where, jnp.nan, 1).astype(x.dtype)

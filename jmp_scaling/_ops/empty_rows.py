"""Computing the rows of an attention that see no key, as the model's own code does.

Left padding under a causal mask has such rows. What the model makes of one depends on the values
of its masks and on rounding, and even the loss may read it. So after the kernel, a loop runs the
model's own treatment of the scores on each block that has an empty row. Usually there is none.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jmp_scaling._base.axes import varying, varying_alike
from jmp_scaling._base.tree import replaced
from jmp_scaling._jax import calls
from jmp_scaling._jax.evaluate import evaluate
from jmp_scaling._jax.linear import linear
from jmp_scaling._ops.attention_spec import scores_of, weighted_values
from jmp_scaling._ops.row_blocks import ATTENTION_BLOCK

SCOPE = "empty_rows"  # Names the loops in a profile.
_MOST_SCORES = 2**22  # In a block.


def block_size(queries: Sequence[int], keys: int) -> int:
    batch, rows, heads, _ = queries
    return min(rows, ATTENTION_BLOCK, max(_MOST_SCORES // (batch * heads * keys), 16))


def with_empty_rows(treat: core.ClosedJaxpr, out: Array, is_empty: Array, *arrays: Array) -> Array:
    """`out`, with the model's own result in each empty row.

    Args:
        treat: Takes a block's first row, its products `q @ k.T` and the masks' sources, and gives
            the operand of its softmax. Both have the axes batch, heads, queries and keys.
        out: The kernel's result.
        is_empty: By batch, heads and queries, with a last axis of 1.
        *arrays: `q`, `k`, `v`, and the arrays that the masks are made from.
    """
    is_empty = jnp.broadcast_to(is_empty.swapaxes(1, 2), (*out.shape[:3], 1))
    return _with_empty_rows(_Rows(treat), out, is_empty, *arrays)


@dataclasses.dataclass(frozen=True)
class _Rows:
    treat: core.ClosedJaxpr

    @property
    def size(self) -> int:
        return self.treat.in_avals[1].shape[2]

    def _start(self, index: Array, x: Array) -> Array:
        """The last block overlaps the one before it."""
        return jnp.minimum(index * self.size, x.shape[1] - self.size)

    def _part(self, index: Array, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, self._start(index, x), self.size, 1)

    def _block(self, index: Array, q: Array, k: Array, v: Array, *given: Array) -> Array:
        index, q, k, v, *sources = varying_alike(index, q, k, v, *given)
        products = scores_of(self._part(index, q), k, q.dtype)
        batch, groups, rows, _, keys = products.shape
        by_head = products.swapaxes(2, 3).reshape(batch, -1, rows, keys)
        # In `shard_map` each device has blocks of its own, so more values vary than in the model.
        args = [self._start(index, q), by_head, *sources]
        (scores,) = evaluate(self.treat, args, calls.bind_varying_alike)
        weights = jax.nn.softmax(scores).reshape(batch, groups, -1, rows, keys)
        return weighted_values(weights.swapaxes(2, 3), v, v.dtype)

    def _put(self, index: Array, out: Array, is_empty: Array, *arrays: Array) -> Array:
        own, kept = self._block(index, *arrays), self._part(index, out)
        block = jnp.where(self._part(index, is_empty), own, kept)
        return lax.dynamic_update_slice_in_dim(out, block, self._start(index, out), 1)

    def _for_marked_blocks(
        self, marks: Array, body: Callable[[Array, list[Array]], list[Array]], carry: list[Array]
    ) -> list[Array]:
        """Runs `body` on each block with a marked row."""
        rows = marks.any((0, 2, 3))
        blocks = jnp.pad(rows, (0, -len(rows) % self.size)).reshape(-1, self.size).any(1)
        # A gradient that is the same on all devices is summed over them, so they loop alike.
        if axes := tuple(frozenset().union(*(varying(marks) - varying(x) for x in carry))):
            blocks = lax.pmax(blocks, axes)
        (indices,) = jnp.nonzero(blocks, size=len(blocks))
        indices = indices.astype(jnp.int32)
        with jax.named_scope(SCOPE):
            return lax.fori_loop(0, blocks.sum(), lambda i, carry: body(indices[i], carry), carry)

    def forward(self, out: Array, is_empty: Array, *arrays: Array) -> Array:
        def body(index: Array, carry: list[Array]) -> list[Array]:
            return [self._put(index, carry[0], is_empty, *arrays)]

        return self._for_marked_blocks(is_empty, body, [out])[0]

    def in_every_block(self, out: Array, is_empty: Array, *arrays: Array) -> Array:
        """The same as `forward`, in a loop of fixed length, which has every derivative."""
        step = jax.checkpoint(lambda out, index: (self._put(index, out, is_empty, *arrays), None))
        return lax.scan(step, out, jnp.arange(-(-out.shape[1] // self.size), dtype=jnp.int32))[0]

    def backward(
        self, argnums: Sequence[int], cotangent: Array, is_empty: Array, *arrays: Array
    ) -> list[Array]:
        """The gradient of `out`, and then those of the arrays at the indices `argnums`."""
        zeros = jnp.zeros_like(cotangent)

        def body(index: Array, totals: list[Array]) -> list[Array]:
            position = self._start(index, cotangent) + jnp.arange(self.size, dtype=jnp.int32)
            is_own = (position >= index * self.size)[None, :, None, None]
            own = jnp.where(self._part(index, is_empty) & is_own, self._part(index, cotangent), 0)
            block = lambda *xs: self._block(index, *replaced(arrays, argnums, xs))
            _, pullback = jax.vjp(block, *(arrays[i] for i in argnums))
            return list(map(jnp.add, totals, pullback(own)))

        # Most losses ignore padding, and then this loop does nothing.
        marks = is_empty & (cotangent != 0).any(3, keepdims=True)
        grads = self._for_marked_blocks(marks, body, [jnp.zeros_like(arrays[i]) for i in argnums])
        return [jnp.where(is_empty, zeros, cotangent), *grads]


@functools.partial(jax.jit, static_argnums=0)  # So that equal layers are traced once.
def _with_empty_rows(rows: _Rows, out: Array, is_empty: Array, *arrays: Array) -> Array:
    with_rule = jax.custom_jvp(rows.forward)

    def derivative(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        (out, *fixed), (of_out, _, *others) = args, tangents
        argnums = [i for i, t in enumerate(others) if not isinstance(t, SymbolicZero)]

        def of_moving(fixed: Sequence[Array], out: Array, *xs: Array) -> Array:
            return rows.in_every_block(out, fixed[0], *replaced(fixed[1:], argnums, xs))

        def forward_mode(moved: list[Array], *fixed: Array) -> Array:
            primals = [moved[0], *(fixed[1 + i] for i in argnums)]  # It is linear in `out`.
            return jax.jvp(functools.partial(of_moving, fixed), primals, moved)[1]

        def by_jax(cotangent: Array, *fixed: Array) -> list[Array]:
            primals = [cotangent, *(fixed[1 + i] for i in argnums)]
            return list(jax.vjp(functools.partial(of_moving, fixed), *primals)[1](cotangent))

        backward = jax.custom_jvp(functools.partial(rows.backward, argnums))
        backward.defjvp(lambda xs, ts: (backward(*xs), jax.jvp(by_jax, xs, ts)[1]))
        of_out = jnp.zeros_like(out) if isinstance(of_out, SymbolicZero) else of_out
        moved = [of_out, *(others[i] for i in argnums)]
        return with_rule(*args), linear(forward_mode, backward, moved, fixed, like=out)

    with_rule.defjvp(derivative, symbolic_zeros=True)
    return with_rule(out, is_empty, *arrays)

"""tokamax's Mosaic kernels for a ragged dot and its two gradients, on Hopper cards.

On Ampere and Blackwell, tokamax 0.0.18 has no kernel for the weights' gradient.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmp_scaling._jax import old_cpu
from jmp_scaling._jax.kernel import Kernel, NoKernel, select_kernel
from jmp_scaling._jax.kernel_check import compile_for, disagreement, find_problem
from jmp_scaling._jax.matmuls import Product
from jmp_scaling._jax.target import Target, by_target
from jmp_scaling._jax.types import FlatFunction

_ALIGNMENT = 64  # The kernels' tiles. Other sizes are padded with zeros.
# The contracted axes of `x @ w`, of `dy @ w.mT` and of `x.T @ dy`. The last reads no weights.
_FORMS = ((1,), (1,)), ((1,), (2,)), ((0,), (0,))


class GroupedSpec(NamedTuple):
    """A ragged dot, the types of its two operands and its group sizes, and its result's dtype."""

    product: Product
    arrays: tuple[jax.ShapeDtypeStruct, ...]
    dtype: np.dtype

    @property
    def numbers(self) -> lax.RaggedDotDimensionNumbers:
        return dict(self.product.params)["ragged_dot_dimension_numbers"]

    @property
    def sums_over_rows(self) -> bool:
        return not self.numbers.rhs_group_dimensions


class GroupedKernel(Kernel[GroupedSpec]):
    """`implementation` is as tokamax takes it. Tests choose "xla", which runs on a CPU."""

    name = "tokamax grouped matmul"

    implementation: str = "mosaic"

    def on(self, target: Target) -> Self | None:
        return self if target.capability[:1] == (9,) and not target.partitioned else None

    def why_unsupported(self, spec: GroupedSpec) -> str | None:
        contracted = tuple(map(tuple, spec.numbers.dot_dimension_numbers[0]))
        is_by_rows = tuple(spec.numbers.lhs_ragged_dimensions) == (0,)
        is_stack_first = tuple(spec.numbers.rhs_group_dimensions) in ((), (0,))
        if contracted not in _FORMS or not is_by_rows or not is_stack_first:
            return "its axes are in another order"
        return None if all(x.size for x in spec.arrays) else "it is empty"

    def run(self, spec: GroupedSpec, lhs: Array, rhs: Array, sizes: Array) -> list[Array]:
        import tokamax

        ends = jnp.minimum(jnp.cumsum(sizes.astype(jnp.int32)), len(lhs))
        is_in_group = (jnp.arange(len(lhs)) < ends[-1])[:, None]
        shape = jax.eval_shape(functools.partial(self.reference, spec), lhs, rhs, sizes)[0].shape
        if spec.sums_over_rows:  # The kernel masks rows by multiplying, which would let a NaN in.
            lhs = jnp.where(is_in_group, lhs, 0)
        padded = tokamax.ragged_dot_general(
            _aligned(lhs),
            _aligned(rhs),
            jnp.diff(ends, prepend=0),
            spec.numbers,
            preferred_element_type=spec.dtype,
            implementation=self.implementation,
        )
        result = lax.slice(padded, [0] * len(shape), shape)
        # The kernel does not write the rows that are in no group.
        return [result if spec.sums_over_rows else jnp.where(is_in_group, result, 0)]

    def reference(self, spec: GroupedSpec, *arrays: Array) -> list[Array]:
        return [spec.product(*arrays, dtype=spec.dtype)]

    def check(self, spec: GroupedSpec, target: Target) -> str | None:
        """Compiles the kernel at the real size, then compares its values at small, odd sizes."""
        run = jax.jit(functools.partial(self.run, spec))

        def compare() -> str | None:
            rng, sizes = np.random.default_rng(0), np.array([70, 0, 130, 3], np.int32)
            lhs_shape, rhs_shape = (211, 72), (211, 72) if spec.sums_over_rows else (4, 72, 72)
            lhs, rhs = (
                rng.normal(size=x).astype(spec.arrays[0].dtype) for x in (lhs_shape, rhs_shape)
            )
            expected = jax.jit(functools.partial(self.reference, spec))(lhs, rhs, sizes)
            return disagreement(run(lhs, rhs, sizes), expected)

        problem = find_problem(
            self.name, (self, spec, target.is_live), lambda: compile_for(target, run, *spec.arrays)
        )
        if problem or not target.is_live:
            return problem
        return find_problem(
            self.name, (self, spec._replace(arrays=()), spec.arrays[0].dtype), compare
        )


KERNELS = [GroupedKernel()]


def grouped_matmul(product: Product, *arrays: Array, dtype: np.dtype) -> Array:
    """Returns `product(*arrays)`, from a kernel if the program is lowered for a card with one."""
    spec = GroupedSpec(
        product, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays), dtype
    )

    def choose(target: Target) -> FlatFunction | None:
        kernel = select_kernel(KERNELS, spec, target)
        return None if isinstance(kernel, NoKernel) else functools.partial(kernel.run, spec)

    return by_target(lambda *xs: [old_cpu.multiply(product, *xs, dtype=dtype)], choose, *arrays)[0]


def _aligned(x: Array) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -n % _ALIGNMENT) for n in x.shape[-2:]])

"""The collectives of a train step that runs inside `shard_map`, with `axis_name` given."""

from collections.abc import Container, Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import KeyPath

from jmp_scaling._autocast.inputs import leaf_name
from jmp_scaling._base.axes import Axes, is_tracked, sharded_axes, spec_axes, vary, varying
from jmp_scaling._base.branch import select
from jmp_scaling._base.norms import Norm, measure
from jmp_scaling._base.tree import PyTree, float_leaves, is_inexact_array


class DataParallel:
    """Combines the devices' losses and gradients, so that a step minimizes the mean loss.

    JAX sums the gradient of a replicated parameter over devices if `check_vma` is on, and does not
    if it is off. Here each device computes a local gradient in both cases, and `total` adds them up
    once. With no `axes`, the methods do no communication.
    """

    def __init__(self, axes: Axes, params: PyTree, specs: PyTree) -> None:
        self.axes = axes
        self.tracked = bool(axes) and is_tracked(axes)
        self.params = float_leaves(params)
        self.specs = jax.P() if specs is None and not self.tracked else specs
        split = [varying(x) for x in jax.tree.leaves(self.params)] + list(
            map(spec_axes, jax.tree.leaves(specs))
        )
        if (axes or specs is not None) and (extra := frozenset().union(*split).difference(axes)):
            raise ValueError(
                f"The parameters are split along {tuple(extra)}, which axis_name does not list. "
                "Give it every axis that the batch or the parameters are split along."
            )

    def local(self, tree: PyTree) -> PyTree:
        """Marks a tree as varying over the axes, so that JAX does not sum its gradients."""
        if not self.tracked:
            return tree
        return jax.tree.map(lambda x: vary(x, self.axes) if is_inexact_array(x) else x, tree)

    def objective(self, loss: jax.Array) -> jax.Array:
        """Returns this device's term of the mean loss."""
        if self.axes:
            return self.local(loss) / lax.axis_size(self.axes)
        if extra := varying(loss).difference(*map(varying, jax.tree.leaves(self.params))):
            raise ValueError(
                f"The loss differs along {tuple(extra)} and the parameters do not, so their "
                "gradient would be the sum over devices. Pass axis_name to make_train_step."
            )
        return loss

    def mean(self, x: jax.Array) -> jax.Array:
        return lax.pmean(self.local(x), self.axes) if self.axes else x

    def anywhere(self, flag: jax.Array) -> jax.Array:
        """Whether `flag` is set on any device."""
        return self.mean(flag.astype(jnp.float32)) > 0

    def select(self, flag: jax.Array, new: PyTree, old: PyTree) -> PyTree:
        """Selects `new` gradients on the devices where `flag` is set, and `old` on the others.

        A sharded parameter's gradient already includes the other devices' terms, so it takes `new`
        if `flag` is set on any device.
        """
        if not self.axes:
            return select(flag, new, old)
        anywhere = self.anywhere(flag)
        sharded = sharded_axes(self.params, self.axes, self.specs)
        return jax.tree.map(
            lambda a, b, s: jnp.where(anywhere if s else flag, a, b), new, old, sharded
        )

    def norm(self, tree: PyTree) -> Norm:
        """Returns the norm over all devices of the gradients, or of a masked subset of them."""
        if self.specs is None:
            return measure(tree, self.axes)
        split = jax.tree.leaves_with_path(sharded_axes(self.params, self.axes, self.specs))
        specs = {path: jax.P(tuple(axes)) for path, axes in split}
        known = all(path in specs for path, _ in jax.tree.leaves_with_path(tree))
        if not known:  # A transformation has rearranged the leaves.
            return measure(tree, self.axes if any(axes for _, axes in split) else ())
        return measure(tree, self.axes, jax.tree.map_with_path(lambda path, _: specs[path], tree))

    def total(self, grads: PyTree, in_bfloat16: Container[str] = ()) -> PyTree:
        """Sums the gradients over devices, on each axis that their parameter is not sharded over.

        On the other axes, the backward pass of the parameter's gather has already summed them. The
        leaves at the paths `in_bfloat16` are exchanged in that dtype.
        """

        def total(path: KeyPath, g: jax.Array, split: Container[Hashable]) -> jax.Array:
            axes = tuple(a for a in self.axes if a not in split)
            is_rounded = axes and lax.axis_size(axes) > 1 and leaf_name(path) in in_bfloat16
            return lax.psum(g.astype(jnp.bfloat16) if is_rounded else g, axes).astype(g.dtype)

        if not self.axes:
            return grads
        return jax.tree.map_with_path(
            total, grads, sharded_axes(self.params, self.axes, self.specs)
        )

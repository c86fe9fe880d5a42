"""Data parallelism inside `shard_map`."""

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scaling._base.axes import Axes, is_tracked, sharded_axes, spec_axes, vary, varying
from jmp_scaling._base.branch import select
from jmp_scaling._base.norms import Norm, measure
from jmp_scaling._base.tree import PyTree, float_leaves, is_inexact_array


class DataParallel:
    """Inside `shard_map`, turns each device's loss into the gradient of their mean.

    JAX sums the gradient of a replicated parameter over devices if `check_vma` is on, and does
    not if it is off. Here each device takes its own gradient either way, and they are added once.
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
        """A tree typed as each device's own."""
        if not self.tracked:
            return tree
        return jax.tree.map(lambda x: vary(x, self.axes) if is_inexact_array(x) else x, tree)

    def objective(self, loss: jax.Array) -> jax.Array:
        """This device's part of the mean loss."""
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
        """Each device's choice of gradients. A sharded one holds the others' parts too."""
        if not self.axes:
            return select(flag, new, old)
        anywhere = self.anywhere(flag)
        sharded = sharded_axes(self.params, self.axes, self.specs)
        return jax.tree.map(
            lambda a, b, s: jnp.where(anywhere if s else flag, a, b), new, old, sharded
        )

    def norm(self, tree: PyTree) -> Norm:
        """The norm over all devices of the gradients, or of the part of them that a mask leaves."""
        if self.specs is None:
            return measure(tree, self.axes)
        split = jax.tree.leaves_with_path(sharded_axes(self.params, self.axes, self.specs))
        specs = {path: jax.P(tuple(axes)) for path, axes in split}
        known = all(path in specs for path, _ in jax.tree.leaves_with_path(tree))
        if not known:  # Some link has rearranged the leaves.
            return measure(tree, self.axes if any(axes for _, axes in split) else ())
        return measure(tree, self.axes, jax.tree.map_with_path(lambda path, _: specs[path], tree))

    def total(self, grads: PyTree) -> PyTree:
        """Adds up the devices' gradients. Those of a sharded parameter were added on the way."""
        if not self.axes:
            return grads
        return jax.tree.map(
            lambda g, split: lax.psum(g, tuple(a for a in self.axes if a not in split)),
            grads,
            sharded_axes(self.params, self.axes, self.specs),
        )

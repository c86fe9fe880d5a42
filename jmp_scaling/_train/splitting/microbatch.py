"""Gradient accumulation: a `scan` over the micro-batches, or slices, that `batch.py` makes."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jmp_scaling._base.axes import Axes
from jmp_scaling._base.checks import as_choice, as_count
from jmp_scaling._base.tree import PyTree, float_leaves, split, widen
from jmp_scaling._train.model_state import has_new_nonfinite, select_model_state
from jmp_scaling._train.parallel import DataParallel
from jmp_scaling._train.splitting.batch import Call, Slices, slice_call
from jmp_scaling._train.splitting.whole_loss import SliceLoss


@dataclasses.dataclass(frozen=True)
class Microbatches:
    """How a step's arguments are sliced and the slices weighted. See `make_train_step`."""

    count: int
    weight: Callable[..., ArrayLike] | None
    reduction: str | None
    argnums: int | Sequence[int] | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", as_count(self.count, "microbatches", least=1))
        if self.weight is not None and not callable(self.weight):
            raise TypeError(
                "microbatch_weight must be a function of a slice's arguments, such as "
                f"lambda batch: batch['mask'].sum(), not {self.weight!r}."
            )
        if self.reduction is not None:
            as_choice(self.reduction, "microbatch_reduction", "mean", "sum")
        if self.reduction == "sum" and self.weight is not None:
            raise ValueError(
                "microbatch_weight weights a mean, and microbatch_reduction='sum' takes none. "
                "Leave one of them out."
            )

    @property
    def is_automatic(self) -> bool:
        """Whether the graph of the loss decides how slices and devices are combined."""
        return self.weight is None and self.reduction is None

    def slices(self, call: Call, axes: Axes, forward: Callable[..., PyTree]) -> Slices:
        """Splits a call's arguments. `forward(args, kwargs)` is the loss function."""
        is_whole = self.count == 1 and self.weight is None
        if is_whole and not (axes and self.is_automatic):
            return Slices(1, [], lambda _: call)
        return slice_call(call, None if is_whole else self.count, self.argnums, axes, forward)

    def accumulate(
        self,
        gradient: Callable[..., tuple[jax.Array, PyTree, PyTree, PyTree]],
        params: PyTree,
        model_state: PyTree,
        batch: Slices,
        sliced: SliceLoss,
        devices: DataParallel,
    ) -> tuple[jax.Array, PyTree, PyTree, PyTree]:
        """Returns the loss, model state, aux and gradients of the whole batch, on this device.

        `gradient(model_state, index, share, args, kwargs)` returns the same four for one slice,
        with the gradients already multiplied by the slice's `share` of the batch.
        """
        slices, rebuild_call = batch.arrays, batch.rebuild
        if not slices:
            loss, model_state, aux, grads = gradient(model_state, 0, sliced.share, *batch.first())
            return loss if sliced.share == 1 else loss * sliced.share, model_state, aux, grads
        shares = self._shares(batch, sliced.share, devices)
        arrays, rebuild_state = split(model_state)
        rebuilds = []  # Carries the structure of aux out of `scan`, which returns only arrays.

        def body(carry: PyTree, inputs: PyTree) -> PyTree:
            (totals, arrays), (index, share, is_empty, one_slice) = carry, inputs
            before = rebuild_state(arrays)
            loss, after, aux, grads = gradient(before, index, share, *rebuild_call(one_slice))
            loss = share.astype(loss.dtype) * loss
            new = jax.tree.map(lambda total, g: total + widen(g), totals, grads)
            if self.weight is not None:  # A mean over no tokens is NaN, and 0 * NaN is too.
                loss, new = jnp.where(share != 0, loss, 0), devices.select(share != 0, new, totals)
                after = select_model_state(devices.anywhere(share != 0), after, before)
            elif is_empty is not None:  # The state may record the slice's own mean, which is NaN.
                is_spoiled = devices.anywhere(is_empty) & has_new_nonfinite(after, before)
                after = select_model_state(~devices.anywhere(is_spoiled), after, before)
            aux, rebuild = split(aux)
            rebuilds.append(rebuild)
            return (new, split(after)[0]), (loss, aux)

        zeros = jax.tree.map(lambda x: jnp.zeros_like(widen(x)), float_leaves(params))
        inputs = jnp.arange(self.count), shares, sliced.is_empty, slices
        (grads, arrays), (losses, aux) = lax.scan(body, (zeros, arrays), inputs)
        if self.count == 1:
            aux = [x[0] for x in aux]
        return losses.sum(), rebuild_state(arrays), rebuilds[-1](aux), grads

    def _shares(self, batch: Slices, share: float, devices: DataParallel) -> jax.Array:
        """Returns the factor by which each slice's loss enters the batch's loss."""
        if (weight_fn := self.weight) is None:
            return jnp.full(self.count, share, float)

        def weigh(one_slice: list[jax.Array]) -> jax.Array:
            args, kwargs = batch.rebuild(one_slice)
            weight = jnp.asarray(weight_fn(*args, **kwargs))
            if weight.shape != ():
                raise TypeError(
                    f"microbatch_weight must return a scalar, not shape {weight.shape}. Sum it."
                )
            return weight.astype(float)

        weights = lax.map(weigh, batch.arrays)
        total = devices.mean(weights.sum())
        return weights / jnp.where(total == 0, 1, total)

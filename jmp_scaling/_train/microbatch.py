"""Accumulating gradients over slices of a batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scaling._base.checks import as_choice, as_count
from jmp_scaling._base.tree import PyTree, float_leaves, split, widen
from jmp_scaling._train.batch import Call, Slices, cut_call
from jmp_scaling._train.model_state import keep_unless
from jmp_scaling._train.parallel import DataParallel


@dataclasses.dataclass(frozen=True)
class Microbatches:
    """How a step's arguments are sliced and the slices weighted. See `make_train_step`."""

    count: int
    weight: Callable[..., Any] | None
    reduction: str
    argnums: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", as_count(self.count, "microbatches", least=1))
        if isinstance(self.argnums, int):
            object.__setattr__(self, "argnums", [self.argnums])
        if self.weight is not None and not callable(self.weight):
            raise TypeError(
                "microbatch_weight must be a function of a slice's arguments, such as "
                f"lambda batch: batch['mask'].sum(), not {self.weight!r}."
            )
        as_choice(self.reduction, "microbatch_reduction", "mean", "sum")
        if self.reduction == "sum" and self.weight is not None:
            raise ValueError(
                "microbatch_weight weights a mean, and microbatch_reduction='sum' takes none. "
                "Leave one of them out."
            )

    def cut(self, call: Call, forward: Callable[..., Any]) -> Slices:
        """The slices of a call. `forward(args, kwargs)` is the loss function."""
        if self.count == 1 and self.weight is None:
            return Slices([], lambda _: call)
        return cut_call(call, self.count, self.argnums, forward)

    def accumulate(
        self,
        gradient: Callable[..., tuple[jax.Array, PyTree, PyTree, PyTree]],
        params: PyTree,
        model_state: PyTree,
        cut: Slices,
        devices: DataParallel,
    ) -> tuple[jax.Array, PyTree, PyTree, PyTree]:
        """The loss, model state, aux and gradients of the whole batch, on this device.

        `gradient(model_state, share, args, kwargs)` gives them for a slice, with the gradients
        already multiplied by the slice's share of the batch.
        """
        slices, rebuild_call = cut
        if not slices:
            return gradient(model_state, 1.0, *rebuild_call([]))
        shares = self._shares(slices, rebuild_call, devices)
        arrays, rebuild_state = split(model_state)
        rebuilds = []

        def body(carry: Any, this: Any) -> Any:
            (totals, arrays), (share, pieces) = carry, this
            before = rebuild_state(arrays)
            loss, after, aux, grads = gradient(before, share, *rebuild_call(pieces))
            loss, new = share.astype(loss.dtype) * loss, jax.tree.map(_add, totals, grads)
            if self.weight is not None:  # A mean over no tokens is NaN, and 0 * NaN is too.
                loss, new = jnp.where(share != 0, loss, 0), devices.select(share != 0, new, totals)
                after = keep_unless(devices.anywhere(share != 0), after, before)
            aux, rebuild = split(aux)
            rebuilds.append(rebuild)
            return (new, split(after)[0]), (loss, aux)

        zeros = jax.tree.map(lambda x: jnp.zeros_like(widen(x)), float_leaves(params))
        (grads, arrays), (losses, aux) = lax.scan(body, (zeros, arrays), (shares, slices))
        if self.count == 1:
            aux = [x[0] for x in aux]
        return losses.sum(), rebuild_state(arrays), rebuilds[-1](aux), grads

    def _shares(self, slices: list[Any], rebuild: Any, devices: DataParallel) -> jax.Array:
        if self.weight is None:
            return jnp.full(self.count, 1 / self.count if self.reduction == "mean" else 1, float)

        def weigh(pieces: list[Any]) -> jax.Array:
            args, kwargs = rebuild(pieces)
            weight = jnp.asarray(self.weight(*args, **kwargs))  # type: ignore[misc]
            if weight.shape != ():
                raise TypeError(
                    f"microbatch_weight must return a scalar, not shape {weight.shape}. Sum it."
                )
            return weight.astype(float)

        weights = lax.map(weigh, slices)
        total = devices.mean(weights.sum())
        return weights / jnp.where(total == 0, 1, total)


def _add(total: jax.Array, grad: jax.Array) -> jax.Array:
    return total + widen(grad)

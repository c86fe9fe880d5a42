"""Accumulating gradients over slices of a batch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scaling._base.checks import as_count
from jmp_scaling._base.tree import PyTree, float_leaves, is_array, is_key, path_name, split
from jmp_scaling._train.model_state import keep_unless
from jmp_scaling._train.parallel import DataParallel
from jmp_scaling._train.slices import stack_slices


@dataclasses.dataclass(frozen=True)
class Microbatches:
    """How a step's arguments are sliced and the slices weighted. See `make_train_step`."""

    count: int
    weight: Callable[..., Any] | None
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

    def accumulate(
        self,
        gradient: Callable[..., tuple[jax.Array, PyTree, PyTree, PyTree]],
        params: PyTree,
        model_state: PyTree,
        call: tuple[tuple[Any, ...], dict[str, Any]],
        devices: DataParallel,
    ) -> tuple[jax.Array, PyTree, PyTree, PyTree]:
        """The loss, model state, aux and gradients of the whole batch, on this device.

        `gradient(model_state, share, args, kwargs)` gives them for a slice, with the gradients
        already multiplied by the slice's share of the batch.
        """
        if self.count == 1 and self.weight is None:
            return gradient(model_state, 1.0, *call)
        slices, rebuild_call = self._slice(call)
        shares = self._shares(slices, rebuild_call, devices)
        arrays, rebuild_state = split(model_state)
        rebuilds = []

        def body(carry: Any, this: Any) -> Any:
            (totals, arrays), (share, pieces) = carry, this
            before = rebuild_state(arrays)
            loss, after, aux, grads = gradient(before, share, *rebuild_call(pieces))
            loss, new = share.astype(loss.dtype) * loss, jax.tree.map(jnp.add, totals, grads)
            if self.weight is not None:  # A mean over no tokens is NaN, and 0 * NaN is too.
                loss, new = jnp.where(share != 0, loss, 0), devices.select(share != 0, new, totals)
                after = keep_unless(devices.anywhere(share != 0), after, before)
            aux, rebuild = split(aux)
            rebuilds.append(rebuild)
            return (new, split(after)[0]), (loss, aux)

        zeros = jax.tree.map(jnp.zeros_like, float_leaves(params))
        (grads, arrays), (losses, aux) = lax.scan(body, (zeros, arrays), (shares, slices))
        if self.count == 1:
            aux = [x[0] for x in aux]
        return losses.sum(), rebuild_state(arrays), rebuilds[-1](aux), grads

    def _shares(self, slices: list[Any], rebuild: Any, devices: DataParallel) -> jax.Array:
        if self.weight is None:
            return jnp.full(self.count, 1 / self.count, float)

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

    def _slice(self, call: Any) -> tuple[list[jax.Array], Callable[[Sequence[Any]], Any]]:
        """The batch's arrays with a leading axis of slices, and how to make a call from a slice."""
        args, kwargs = call
        chosen = range(len(args)) if self.argnums is None else self.argnums
        if not set(chosen) <= set(range(len(args))):
            raise ValueError(
                f"batch_argnums={self.argnums} does not fit the {len(args)} arguments after the "
                "state, which count from 0."
            )
        named, treedef = jax.tree.flatten_with_path(call)
        rows = {
            index: x
            for index, (path, x) in enumerate(named)
            if is_array(x) and x.ndim > 0
            if (path[1].idx in chosen if path[0].idx == 0 else self.argnums is None)
        }
        keys = {i: x for i, (_, x) in enumerate(named) if is_key(x) and x.ndim == 0}
        old_keys = {i: x for i, (_, x) in enumerate(named) if _may_be_old_key(x)}
        ambiguous = bool(old_keys.keys() & rows.keys())
        rows = {i: x for i, x in rows.items() if i not in old_keys}
        self._check_sizes({path_name(named[i][0][1:]): len(x) for i, x in rows.items()}, ambiguous)
        sliced = {i: stack_slices(x, self.count) for i, x in rows.items()}
        for i, key in (keys | old_keys).items():
            sliced[i] = jax.random.split(key, self.count) if self.count > 1 else key[None]

        def rebuild(pieces: Sequence[Any]) -> Any:
            new = dict(zip(sliced, pieces, strict=True))
            return jax.tree.unflatten(treedef, [new.get(i, x) for i, (_, x) in enumerate(named)])

        return list(sliced.values()), rebuild

    def _check_sizes(self, sizes: dict[str, int], ambiguous: bool) -> None:
        if not sizes:
            raise ValueError(
                "microbatches needs a batch to slice. Pass one to step after the state."
            )
        if len(set(sizes.values())) > 1:
            raise ValueError(
                f"The arrays to slice differ in their first dimension: {sizes}. Put the batch "
                "first in each, or name the arguments that hold the batch with batch_argnums."
            )
        size = next(iter(sizes.values()))
        if size % self.count or size == 0:
            raise ValueError(
                f"microbatches={self.count} does not divide the batch of {size}. Use a divisor of "
                "it, or pad the batch and weight the slices with microbatch_weight."
            )
        if size == 2 and ambiguous:
            raise ValueError(
                "A uint32 array of shape (2,) could be a random key or part of this batch of 2. "
                "Make keys with jax.random.key, and give data another dtype."
            )


def _may_be_old_key(x: Any) -> bool:
    return is_array(x) and (x.shape, x.dtype) == ((2,), jnp.uint32)

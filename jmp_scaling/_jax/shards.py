"""Running a kernel on each device's shard, when only XLA knows how the arrays are sharded.

This uses `custom_partitioning`. Axes that must be sharded alike share a letter, as in an einsum.
XLA may split an array along a part of a mesh axis, such as 4 heads over 8 devices, and no
`PartitionSpec` on that mesh can say so. So we use a mesh whose axes are the prime factors of the
number of devices.
"""

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata

from jmp_scaling._base.axes import Axes
from jmp_scaling._jax import cache
from jmp_scaling._jax.evaluate import evaluate
from jmp_scaling._jax.target import Target
from jmp_scaling._jax.types import FlatFunction

Split: TypeAlias = Mapping[str, Axes]  # The mesh axes that each letter is split along.


def why_unsupported(target: Target, first_size: int) -> str | None:
    """Returns why `on_shards` cannot serve a target. `first_size` is that of its first letter."""
    if not target.partitioned:
        return None
    if target.in_shard_map:
        return "this shard_map leaves some mesh axes to XLA (name them all in axis_names)"
    if target.platform != "tpu":
        return None if target.assignment else "this host has fewer devices than the program"
    if target.mesh is None:
        return "its arrays are on no mesh (put them on one with jax.device_put)"
    if target.mesh.size not in target.mesh.shape.values() or first_size % target.mesh.size:
        return "an Auto mesh needs one axis, which divides the batch (or use Explicit axes)"
    return None


def on_shards(
    fn: FlatFunction,
    inputs: Sequence[str],
    outputs: Sequence[str],
    sizes: Mapping[str, int],
    target: Target,
) -> FlatFunction:
    """Wraps `fn` to run on each device's shards. A result that lacks a letter is summed over it.

    Args:
        fn: Returns a list of arrays.
        inputs: For each argument, a word for each axis, as in "b _ hg _". "_" is never split, and
            "hg" is two axes merged.
        outputs: The same for the results.
        sizes: For each letter, the number that its count of shards must divide.
        target: What the program is lowered for.
    """

    def local(split: Split) -> FlatFunction:
        def run(*shards: Array) -> tuple[Array, ...]:
            lacking = (
                [a for x, axes in split.items() if x not in term for a in axes] for term in outputs
            )
            return tuple(lax.psum(y, axes) for y, axes in zip(fn(*shards), lacking, strict=True))

        return run

    if target.platform == "tpu" and target.mesh is not None:
        # The TPU compiler cannot call back into Python when it compiles ahead of time. Assume that
        # the first letter is the sharded one.
        split = {next(iter(sizes)): tuple(target.mesh.axis_names)}
        layout: Any = {"in_specs": _specs(inputs, split), "out_specs": _specs(outputs, split)}
        return jax.shard_map(local(split), mesh=target.mesh, check_vma=False, **layout)

    _warn_if_never_cached()

    def call(*args: Array) -> Sequence[Array]:
        # `custom_partitioning` takes no function with constants, so those become arguments too.
        traced = jax.make_jaxpr(fn)(*args)
        args, count = (*args, *traced.consts), len(args)
        terms = [*inputs, *("_ " * np.ndim(x) for x in traced.consts)]

        def whole(*xs: Array) -> tuple[Array, ...]:
            return tuple(evaluate(traced, [*xs[count:], *xs[:count]]))

        def partition(_: object, kinds: Sequence[jax.ShapeDtypeStruct], results: object) -> Any:
            mesh, used = _on_prime_mesh(target.assignment, kinds)
            split = _split([word for term in terms for word in term.split()], used, sizes, mesh)
            of_results, of_args = (
                tuple(jax.NamedSharding(mesh, spec) for spec in _specs(each, split))
                for each in (outputs, terms)
            )
            return mesh, lambda *xs: local(split)(*xs[:count]), of_results, of_args

        rule, factor_sizes = _sharding_rule([terms, outputs], [args, traced.out_avals], sizes)
        operation = custom_partitioning(whole)
        operation.def_partition(
            partition, decode_shardings=False, sharding_rule=rule, **factor_sizes
        )
        # The module holds no trace of `fn`, so the persistent cache would take two programs that
        # differ only there for one.
        with set_xla_metadata(jmp_scaling_body=cache.digest(traced)):
            return operation(*args)

    return call


def _warn_if_never_cached() -> None:
    flag, config = "jax_remove_custom_partitioning_ptr_from_cache_key", jax.config.values
    is_caching = config["jax_compilation_cache_dir"] and config["jax_enable_compilation_cache"]
    if is_caching and not config[flag]:
        warnings.warn(
            "This program has a kernel on an Auto mesh, so JAX gives it a new key in the "
            "persistent compilation cache in every process. To have it found again, call "
            f"jax.config.update({flag!r}, True).",
            stacklevel=1,
        )


def _specs(terms: Sequence[str], split: Split) -> tuple[jax.P, ...]:
    def entry(word: str) -> Axes | None:
        return tuple(axis for letter in word for axis in split.get(letter, ())) or None

    return tuple(jax.P(*map(entry, term.split())) for term in terms)


def _sharding_rule(
    terms: Sequence[Sequence[str]],
    arrays: Sequence[Sequence[Array | ShapedArray]],
    sizes: Mapping[str, int],
) -> tuple[str, dict[str, int]]:
    """Returns Shardy's rule for the inputs and the outputs, and the sizes that it cannot infer."""
    alone: set[str] = set()
    merged: dict[str, int] = {}

    def factors(word: str, size: int, own: str) -> str:
        names = {x: sizes[x] for x in word if sizes.get(x, 1) > 1}
        if not names:
            return own
        if (rest := size // math.prod(names.values())) > 1:  # As a block's values have one scale.
            names[f"{word}_times"] = rest
        if len(names) == 1:
            alone.update(names)
            return "".join(names)
        merged.update(names)
        return f"({' '.join(names)})"

    sides = [
        ", ".join(
            " ".join(factors(w, x.shape[j], f"x{side}_{i}_{j}") for j, w in enumerate(term.split()))
            for i, (term, x) in enumerate(zip(terms[side], arrays[side], strict=True))
        )
        for side in (0, 1)
    ]
    return " -> ".join(sides), {name: n for name, n in merged.items() if name not in alone}


def _on_prime_mesh(
    devices: Sequence[jax.Device], args: Sequence[jax.ShapeDtypeStruct]
) -> tuple[jax.sharding.Mesh, list[list[Hashable]]]:
    """Returns a mesh, and the mesh axes that split each axis of each argument, major first."""
    count, tables = len(devices), []
    for x in args:
        slices = x.sharding.devices_indices_map((count,) * x.ndim)
        tables += [[slices[d][axis].start or 0 for d in devices] for axis in range(x.ndim)]
    starts = np.array(tables)  # Where each device's shard starts.

    def is_an_axis(size: int, stride: int) -> bool:
        """Whether every step along such an axis moves each shard by the same amount."""
        steps = np.diff(starts.reshape(len(starts), -1, size, stride), axis=2)
        return bool((steps == steps[:, :1, :1, :1]).all())

    strides, sizes, stride = {}, {}, 1
    while (rest := count // stride) > 1:
        divisors = [n for n in range(2, rest + 1) if rest % n == 0]
        # A divisor that is no prime follows a prime that divides it. If none fits, as with devices
        # in an unusual order, any will do, since XLA moves the data to where we ask for it.
        size = next((n for n in divisors if is_an_axis(n, stride)), divisors[0])
        strides[name := f"stride{stride}"], sizes[name] = stride, size
        stride *= size
    names = tuple(reversed(sizes))
    mesh = jax.sharding.Mesh(np.reshape(devices, [sizes[name] for name in names]), names)
    moves = ({name: row[s] - row[0] for name, s in strides.items()} for row in starts)
    return mesh, [[name for name in sorted(m, key=lambda a: -m[a]) if m[name]] for m in moves]


def _split(
    words: Sequence[str],
    used: Sequence[Sequence[Hashable]],
    sizes: Mapping[str, int],
    mesh: jax.sharding.Mesh,
) -> Split:
    """Shards each letter like the first argument that has it, as far as its size divides."""
    split: dict[str, Axes] = {}
    for word, axes in zip(words, used, strict=True):
        if word == "_" or not split.keys().isdisjoint(word):
            continue
        left = {letter: sizes[letter] for letter in word}
        for axis in axes:
            letter = next((x for x in word if left[x] > 1), word[-1])
            if left[letter] % mesh.shape[axis] or any(axis in taken for taken in split.values()):
                break
            left[letter] //= mesh.shape[axis]
            split[letter] = (*split.get(letter, ()), axis)
    return split

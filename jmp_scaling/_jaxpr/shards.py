"""Running a function on each device's shard, when only XLA knows how the arrays are split."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning

from jmp_scaling._base.axes import Axes, as_axes
from jmp_scaling._jaxpr.target import Target


def on_shards(
    fn: Callable[..., Sequence[Any]],
    inputs: Sequence[str],
    outputs: Sequence[str],
    sizes: Mapping[str, int],
    target: Target,
) -> Callable[..., Sequence[Any]]:
    """`fn` on each device's part of its arguments. A result that lacks a letter is summed over it.

    Args:
        fn: Returns a list of arrays.
        inputs: A letter for each axis of each argument, as in an einsum. "_" is never split.
        outputs: The same for the results.
        sizes: For each letter, the number that its count of shards must divide.
        target: What the program is lowered for, with a mesh.
    """

    def specs(terms: Sequence[str], split: Mapping[str, Axes]) -> tuple[jax.P, ...]:
        return tuple(jax.P(*map(split.get, term)) for term in terms)

    def local(split: Mapping[str, Axes]) -> Callable[..., Any]:
        def run(*shards: Any) -> tuple[Any, ...]:
            lacking = (
                [a for x, axes in split.items() if x not in term for a in axes] for term in outputs
            )
            return tuple(lax.psum(y, axes) for y, axes in zip(fn(*shards), lacking, strict=True))

        return run

    if target.platform == "tpu":
        # Its compiler cannot ask us how to split a call when it compiles ahead of time. So this
        # goes by custom, which is that the first letter is split.
        split = {next(iter(sizes)): tuple(target.mesh.axis_names)}
        layout: Any = {"in_specs": specs(inputs, split), "out_specs": specs(outputs, split)}
        return jax.shard_map(local(split), mesh=target.mesh, check_vma=False, **layout)

    def partition(mesh: Any, args: Any, results: Any) -> Any:
        split: dict[str, Axes] = {}
        for letters, arg in zip(inputs, args, strict=True):
            for letter, entry in zip(letters, arg.sharding.spec, strict=False):
                axes, taken = as_axes(entry), {axis for used in split.values() for axis in used}
                fits = letter in sizes and sizes[letter] % math.prod(map(mesh.shape.get, axes)) == 0
                if axes and fits and taken.isdisjoint(axes):
                    split.setdefault(letter, axes)
        results, args = (
            tuple(jax.NamedSharding(mesh, spec) for spec in specs(terms, split))
            for terms in (outputs, inputs)
        )
        return mesh, local(split), results, args

    def call(*args: Any) -> Any:
        results = jax.eval_shape(fn, *args)
        multiples: dict[str, int] = {}

        def factors(side: str, terms: Sequence[str], arrays: Sequence[Any]) -> str:
            return ", ".join(
                " ".join(factor(f"{side}{i}_{j}", x, array.shape[j]) for j, x in enumerate(term))
                for i, (term, array) in enumerate(zip(terms, arrays, strict=True))
            )

        def factor(own: str, letter: str, size: int) -> str:
            if letter == "_" or sizes[letter] == 1:
                return own
            if size == sizes[letter]:
                return letter
            multiples[f"{letter}_times"] = size // sizes[letter]  # As with grouped heads.
            return f"({letter} {letter}_times)"

        rule = f"{factors('in', inputs, args)} -> {factors('out', outputs, results)}"
        operation = custom_partitioning(lambda *xs: tuple(fn(*xs)))
        operation.def_partition(partition, sharding_rule=rule, **multiples)
        return operation(*args)

    return call

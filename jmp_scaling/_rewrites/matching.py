"""Running the registry's patterns on one jaxpr, and choosing among their matches."""

import dataclasses
from collections.abc import Iterator

from jmp_scaling._base.blame import blaming
from jmp_scaling._rewrites.interface import Context, Declined, Match, Plan
from jmp_scaling._rewrites.matmuls import biases
from jmp_scaling._rewrites.registry import REWRITES, requested_by


def plan(context: Context) -> Plan:
    """Returns the patterns' matches, and one for each matmul and call that no pattern took."""
    if context.is_on("biases"):
        with blaming("biases"):
            rewrites = {**context.rewrites, **biases.scaled_dots_with_a_bias(context)}
        context = dataclasses.replace(context, rewrites=rewrites)
    found = [x._replace(name=name) for name, x in search(context) if isinstance(x, Match)]
    found += [Match((index,), rewrite) for index, rewrite in context.rewrites.items()]
    chosen: list[Match] = []
    taken: set[int] = set()
    for match in found:
        if taken.isdisjoint(match.indices):
            chosen.append(match)
            taken.update(match.indices)
    return tuple(sorted(chosen, key=lambda match: match.indices))


def search(context: Context) -> Iterator[tuple[str, Match | Declined]]:
    """Yields what each pattern that is on finds, with the pattern's name."""
    in_custom_vjp = any(matmul.location.in_custom_vjp for matmul in context.matmuls.values())
    requested = requested_by(vars(context.options))
    for name, module in REWRITES.items():
        if not hasattr(module, "find") or not context.is_on(name):
            continue
        with blaming(name):
            results = list(module.find(context))
        for found in results:
            # A reversible layer needs the same bits from a rule, whose graph has other matches.
            if in_custom_vjp and name not in requested and isinstance(found, Match):
                node = context.graph.nodes_at(found.indices[0])[0]
                found = Declined(node, "a custom_vjp rule may compute it again")
            yield name, found

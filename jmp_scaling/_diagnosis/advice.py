"""Finding the fewest matmuls to keep in float32, and rules that name them."""

import re
from collections.abc import Callable, Sequence

from jmp_scaling._autocast.sites import Site
from jmp_scaling._diagnosis.faults import Fault


def fewest_wide(
    needed: set[int], candidates: Sequence[int], fault_with: Callable[[set[int]], Fault | None]
) -> set[int] | None:
    """Matmuls whose widening removes every fault, none of them spare. None if there are none.

    Args:
        needed: Those whose float32 values are already known not to fit.
        candidates: All that a rule could widen.
        fault_with: Runs a pass with some widened.
    """
    wide = set(needed)
    while fault := fault_with(wide):
        if fault.matmul is None or fault.matmul not in set(candidates) - wide:
            # Rounding, not range, is the cause, as when a divisor underflows. Search by halves.
            rest = [number for number in candidates if number not in wide]
            return None if fault_with(set(candidates)) else wide | _search(wide, rest, fault_with)
        wide.add(fault.matmul)
    return wide


def _search(base: set[int], rest: list[int], fault_with: Callable[..., Fault | None]) -> set[int]:
    """The part of `rest` that is needed, given that all of it with `base` is enough."""
    if not fault_with(base):
        return set()
    if len(rest) == 1:
        return set(rest)
    first, second = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    late = _search(base | set(first), second, fault_with)
    return late | _search(base | late, first, fault_with)


def rules_for(wide: set[int], sites: Sequence[Site]) -> dict[str, str]:
    """Rules for exactly these matmuls: by name where a name picks no others, else by number."""

    def rule(number: int) -> str:
        for name in filter(None, [*sites[number].paths[:1], sites[number].scope_name]):
            if all(i in wide for i, site in enumerate(sites) if name in site.names):
                return "^" + re.sub(r"([.^$*+?{}\[\]\\|()])", r"\\\1", name) + "$"
        return f"#{number}"

    return {rule(number): "float32" for number in sorted(wide)}

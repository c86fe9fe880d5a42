"""Regular expressions for rules: few, readable, and by name where there is one."""

import re
from collections.abc import Collection, Sequence

from jmp_scaling._roles.matmul import Matmul


def patterns_for(
    chosen: Collection[int], sites: Sequence[Matmul], harmless: Collection[int] = ()
) -> list[str]:
    """Patterns that match the chosen matmuls, and no others but those that are `harmless`."""
    allowed, found, left = {*chosen, *harmless}, [], set(chosen)

    def matched(pattern: str) -> set[int]:
        compiled = re.compile(pattern)
        return {s.number for s in sites if any(i.matches(compiled) for i in s.identities)}

    for number in sorted(chosen):
        if number in left:
            others = [name for i in sorted(left) for name in _names(sites[i])]
            tries = [p for name in _names(sites[number]) for p in _spellings(name, others)]
            found.append(next((p for p in tries if matched(p) <= allowed), f"#{number}"))
            left -= matched(found[-1])
    return found


def _names(site: Matmul) -> list[str]:
    return list(filter(None, [*site.paths[:1], site.scope_name]))


def _spellings(name: str, others: Sequence[str]) -> list[str]:
    """Patterns for a name: with its like in every layer, in the layers of `others`, and alone."""
    found = []
    for digits in re.finditer(r"\d+", name):
        before, after = _escaped(name[: digits.start()]), _escaped(name[digits.end() :])
        alike = filter(None, (re.fullmatch(rf"{before}(\d+){after}", x) for x in others))
        if len(layers := sorted({match[1] for match in alike}, key=int)) > 1:
            found += [f"^{before}[0-9]+{after}$", f"^{before}({'|'.join(layers)}){after}$"]
    return [*found, f"^{_escaped(name)}$"]


def _escaped(text: str) -> str:
    # `re.escape` would also put a backslash before each space and hyphen.
    return re.sub(r"([.^$*+?{}\[\]\\|()])", r"\\\1", text)

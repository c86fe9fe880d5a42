"""Writing the regular expressions for the `rules` that `diagnose` and `tune` suggest.

The patterns should be few and readable. They use a weight's path or a scope's name where possible,
and otherwise the matmul's number, as in "#3".
"""

import re
from collections.abc import Collection, Sequence

from jmp_scaling._roles.matmul import Matmul


def patterns_for(
    chosen: Collection[int], matmuls: Sequence[Matmul], harmless: Collection[int] = ()
) -> list[str]:
    """Returns patterns that match the matmuls numbered `chosen`, and no others but `harmless`."""
    allowed, patterns, unmatched = {*chosen, *harmless}, [], set(chosen)

    def matched(pattern: str) -> set[int]:
        compiled = re.compile(pattern)
        return {m.number for m in matmuls if any(i.matches(compiled) for i in m.identities)}

    for number in sorted(chosen):
        if number in unmatched:
            others = [name for i in sorted(unmatched) for name in _names(matmuls[i])]
            tries = [p for name in _names(matmuls[number]) for p in _name_patterns(name, others)]
            patterns.append(next((p for p in tries if matched(p) <= allowed), f"#{number}"))
            unmatched -= matched(patterns[-1])
    return patterns


def _names(matmul: Matmul) -> list[str]:
    return list(filter(None, [*matmul.paths[:1], matmul.scope_name]))


def _name_patterns(name: str, others: Sequence[str]) -> list[str]:
    """Returns patterns for `name` that also cover its counterparts in `others`, broadest first.

    For "h/0/w" with the others "h/0/w" and "h/2/w": "^h/[0-9]+/w$", "^h/(0|2)/w$" and "^h/0/w$".
    """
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

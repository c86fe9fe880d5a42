"""Changes to a `Program` that real code makes too, and that a rewrite could overlook."""

import re

from hypothesis import strategies as st

from tests.fuzz.source import Line, function, variables_in

CALLS = ["jax.jit"] * 4 + ["jax.checkpoint", "in_scan", "in_cond", "in_vmap"]
CUSTOM_RULES = ["in_custom_jvp", "in_custom_vjp"]


def position(g):
    """Draws the index of a line. It counts from the end, since most rewrites are near the loss."""
    last = len(g.lines) - 1
    return last - g.draw(st.integers(0, min(last, g.choose(last, 10))))


def disturb_value(g):
    """Gives a value a second reader, returns it in `aux`, or stops its gradient for one reader."""
    index = position(g)
    (name,) = g.lines[index].writes
    value = f"{name}[0]" if name.startswith("qkv") else name
    kind = g.choose("read", "aux", "statistic", "stop_gradient")
    if kind == "aux":
        g.aux.append(value)
    elif kind == "stop_gradient":
        readers = [i for i, line in enumerate(g.lines) if name in line.reads]
        if readers:
            reader = g.lines[i := g.choose(*readers)]
            code = re.sub(rf"\b{name}\b", f"stop_gradient({name})", reader.code)
            g.lines[i] = Line(code, reader.writes, reader.reads)
    else:
        line = g.line("reader", f"0.3 * read({value})")
        g.lines.insert(g.draw(st.integers(index + 1, len(g.lines))), line)
        (g.terms if kind == "read" else g.aux).append(line.writes[0])


def reorder(g):
    """Moves a line to any place between its operands and its first reader."""
    line = g.lines.pop(position(g))
    makers = [i + 1 for i, x in enumerate(g.lines) if not set(x.writes).isdisjoint(line.reads)]
    readers = [i for i, x in enumerate(g.lines) if not set(line.writes).isdisjoint(x.reads)]
    first, last = max(makers, default=0), min(readers, default=len(g.lines))
    g.lines.insert(g.choose(first, last, (first + last) // 2), line)


def move_into_call(g, call, rows):
    """Moves some lines into a function that `call` wraps, perhaps with an unrelated result."""
    end = position(g) + 1
    start = max(0, end - g.choose(1, 1, 2, 3, 5, 9, end))
    inside, after = g.lines[start:end], g.lines[end:]
    if g.sometimes():
        inside.append(g.line("extra", f"{g.data('ids', (rows, 3), 4)} != 0"))
        after.insert(0, g.line("count", f"{inside[-1].writes[0]}.mean()"))
        g.terms[0] = f"{g.terms[0]} * {after[0].writes[0]}"
    written = [name for line in inside for name in line.writes]
    needed = {name for line in after for name in line.reads}
    needed.update(variables_in(" ".join(g.terms + g.aux)))
    results = [name for name in written if name in needed]
    reads = dict.fromkeys(name for line in inside for name in line.reads if name not in written)
    # Given `p` and `b`, the function has arguments that it does not read.
    arguments = ["p", "b", *reads] if call in CUSTOM_RULES or g.sometimes() else [*reads]
    name, returned = g.new_name("part"), f"[{', '.join(results)}]"
    code = function(name, arguments, [*(line.code for line in inside), f"return {returned}"])
    code += f"{returned} = {call}({name})({', '.join(arguments)})"
    g.lines[start:] = [Line(code, tuple(results), tuple(reads)), *after]

"""A generated program as Python source, so that a failure can be read, run and kept as a test."""

import dataclasses
import itertools
import re
import textwrap

from hypothesis import strategies as st


@dataclasses.dataclass(frozen=True)
class Line:
    """A statement of the loss function. Each variable is assigned once."""

    code: str
    writes: tuple[str, ...]
    reads: tuple[str, ...]


class Program:
    """A program that is being drawn. Parameters are in `p`, and the batch is in `b`."""

    def __init__(self, draw):
        self.draw, self._numbers = draw, itertools.count(1)
        self.settings, self.options, self.params, self.batch = {}, {}, {}, {}
        self.lines, self.terms, self.aux = [], [], []  # The loss is the sum of the terms.

    def choose(self, *options):
        """Draws one of the options. A failure shrinks toward the first."""
        return self.draw(st.sampled_from(options))

    def sometimes(self, one_in=2):
        return self.choose(*[False] * (one_in - 1), True)

    def new_name(self, stem):
        return f"{stem}_{next(self._numbers)}"

    def line(self, stem, expression):
        name = self.new_name(stem)
        return Line(f"{name} = {expression}", (name,), variables_in(expression))

    def let(self, stem, expression):
        """Appends an assignment, and returns the name of its variable."""
        self.lines.append(self.line(stem, expression))
        return self.lines[-1].writes[0]

    def param(self, *shape, scale=None, mean=0, quantized=False):
        """Declares a parameter, and returns the expression that reads it."""
        seed = next(self._numbers)
        scale = scale or round((shape[-2] if len(shape) > 1 else 10) ** -0.5, 2)
        value = f"{f'{mean} + ' if mean else ''}normal({seed}, {shape}, {scale})"
        self.params[f"w{seed}"] = f"quantized({value})" if quantized else value
        return f'p["w{seed}"]'

    def data(self, maker, *args):
        """Declares an array of the batch, from one of the functions in `prelude.py`."""
        seed = next(self._numbers)
        self.batch[f"{maker}{seed}"] = f"{maker}({seed}, {', '.join(map(repr, args))})"
        return f'b["{maker}{seed}"]'

    def __str__(self):
        def as_dict(name, items):
            return (
                f"{name} = dict(\n" + "".join(f"    {k}={v},\n" for k, v in items.items()) + ")\n"
            )

        result = f"return {' + '.join(self.terms)}, [{', '.join(self.aux)}]"
        return (
            f"settings = {self.settings}\noptions = {self.options}\n"
            + as_dict("params", self.params)
            + as_dict("batch", self.batch)
            + function("loss", ["p", "b"], [*(line.code for line in self.lines), result])
        )


def variables_in(code):
    return tuple(dict.fromkeys(re.findall(r"\b[a-z]+_\d+\b", code)))


def function(name, arguments, statements):
    body = textwrap.indent("\n".join(statements), "    ")
    return f"def {name}({', '.join(arguments)}):\n{body}\n"

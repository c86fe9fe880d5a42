"""Reads the text of a compiled XLA program: its instructions, and the bytes that each moves."""

import collections
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_NAME = r"%[\w.\-]+"
# For example:  ROOT %sum.1 = f32[8,16]{1,0} add(%x, %y), metadata={...}
_INSTRUCTION = re.compile(rf"\s+(?:ROOT )?({_NAME}) = (.*?) ([\w\-]+)\((.*?)\)(?:,|$)")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        """Of one value. A `pred` takes a byte."""
        return int(found[0]) if (found := re.search(r"\d+", self.dtype)) else 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: list[Array]
    operands: list["Instruction"]
    called: list[list["Instruction"]]  # A fusion's contents, a loop's body, or the branches.
    line: str

    @property
    def result_bytes(self) -> float:
        return sum(array.size * array.bits / 8 for array in self.results)

    @property
    def target(self) -> str:
        """The library function that a custom call runs, or "" for any other instruction."""
        return found[1] if (found := re.search(r'custom_call_target="([^"]+)"', self.line)) else ""

    def __repr__(self) -> str:
        return self.line.strip()


Computation = list[Instruction]


def parse(text: str) -> Computation:
    """The entry computation. XLA prints each computation before those that call it."""
    computations: dict[str, Computation] = {}
    named: dict[str, Instruction] = {}
    current: Computation = []
    for line in text.splitlines():
        if line.endswith("{") and line.startswith(("%", "ENTRY")):
            current = computations[line.split()[0]] = []
        elif match := _INSTRUCTION.match(line):
            name, result_type, opcode, operand_text = match.groups()
            if opcode == "fusion-start":  # It runs on another stream, but moves as many bytes.
                opcode = "fusion"
            operands = [named[x] for x in re.findall(_NAME, operand_text) if opcode != "constant"]
            called = [computations[x] for x in _called_names(opcode, line)]
            results = _results(opcode, result_type)
            named[name] = Instruction(name, opcode, results, operands, called, line)
            current.append(named[name])
    return computations["ENTRY"]


def _results(opcode: str, result_type: str) -> list[Array]:
    arrays = [
        Array(dtype, tuple(int(n) for n in shape.split(",") if n))
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", result_type)
    ]
    if opcode == "custom-call" and len(arrays) > 1:
        if arrays[-1].dtype in ("s8", "u8") and len(arrays[-1].shape) == 1:
            arrays.pop()  # A library's scratch space, not data.
    return arrays


def _called_names(opcode: str, line: str) -> list[str]:
    if opcode == "conditional":
        return re.findall(_NAME, line.split("_computation", 1)[1].split("metadata")[0])
    key = {"while": "body", "call": "to_apply"}.get(opcode, "calls")
    return re.findall(rf"\b{key}=({_NAME})", line)


def executed(
    computation: Computation, cost: Callable[[Instruction], float], repeats: int = 1
) -> Iterator[tuple[Instruction, int]]:
    """Each instruction that runs, and how many times. A fusion is one instruction.

    Of a conditional's branches, this follows the one with the highest total `cost`.
    """
    for instruction in computation:
        if instruction.opcode not in ("while", "call", "async-start", "conditional"):
            yield instruction, repeats
            continue
        times = repeats * (_trip_count(instruction) if instruction.opcode == "while" else 1)
        branches = [list(executed(branch, cost, times)) for branch in instruction.called if times]
        yield from max(branches, key=lambda run: sum(n * cost(x) for x, n in run), default=[])


def _trip_count(loop: Instruction) -> int:
    if found := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.line):
        return int(found[1])
    if re.search(r'op_name="[^"]*\bempty_rows/while"', loop.line):
        return 0  # `autocast`'s loop over the queries that see no key. Assume that there are none.
    raise ValueError(f"The length of the loop {loop.name} is unknown, so it cannot be counted.")


def traffic_bytes(kernel: Instruction) -> float:
    """The bytes that a kernel reads and writes.

    In a fusion, a slice of an input costs only the slice, and so does an update in place.
    """
    if kernel.opcode != "fusion":
        return kernel.result_bytes + sum({x.name: x.result_bytes for x in kernel.operands}.values())
    (contents,) = kernel.called
    root = next(x for x in contents if x.line.lstrip().startswith("ROOT"))
    return _bytes_read(contents) + _bytes_written(root)


def _bytes_read(fusion: Computation) -> float:
    by_name = {x.name: x for x in fusion}
    users = collections.defaultdict(list)
    for instruction in fusion:
        for operand in instruction.operands:
            users[operand.name].append(instruction)

    def read_by(user: Instruction, name: str) -> float:
        if user.opcode == "bitcast" and users[user.name]:
            return read(user.name)
        if user.operands[0].name == name:
            if user.opcode in ("slice", "dynamic-slice", "gather"):
                return user.result_bytes
            if user.opcode in ("dynamic-update-slice", "scatter"):
                return 0
        return by_name[name].result_bytes

    @functools.cache
    def read(name: str) -> float:
        return min(by_name[name].result_bytes, sum(read_by(user, name) for user in users[name]))

    return sum(read(x.name) for x in fusion if x.opcode == "parameter")


def _bytes_written(root: Instruction) -> float:
    if root.opcode in ("tuple", "bitcast"):
        return sum(map(_bytes_written, root.operands))
    if root.opcode == "dynamic-update-slice":
        return root.operands[1].result_bytes
    if root.opcode == "scatter":  # It reads each value that it adds to.
        return 2 * root.operands[-1].result_bytes
    return root.result_bytes

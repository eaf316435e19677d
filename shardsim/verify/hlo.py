"""Reads the text of an HLO module into computations and instructions."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from shardsim.layout.axes import Shape

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) (?:\(.*\) -> .* )?\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*)")
_ARRAY = re.compile(r"([a-z]\w*)\[([\d,]*)\]")


class HloError(RuntimeError):
    """XLA printed something that the reader does not understand. It is never taken as no traffic."""

    def __init__(self, what: str, text: str) -> None:
        super().__init__(
            f"Cannot read {what} in XLA's output; this JAX may be newer than shardsim: {text[:300]}"
        )


class Array(NamedTuple):
    dtype: str
    shape: Shape

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * max(int(bits[0]) // 8 if bits else 1, 1)


@dataclass(frozen=True)
class Instruction:
    name: str
    type: str
    opcode: str
    rest: str
    """The operands, and the attributes after them."""

    @property
    def arrays(self) -> list[Array]:
        return [Array(dtype, integers(dims)) for dtype, dims in _ARRAY.findall(self.type)]

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.rest.partition("), ")[0])

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.rest)
        return match[1] if match else None

    def require(self, pattern: str) -> str:
        found = self.find(pattern)
        if found is None:
            raise HloError(f"a {self.opcode}", self.rest)
        return found


class Module(NamedTuple):
    computations: dict[str, list[Instruction]]
    entry: str


def parse_module(text: str) -> Module:
    computations: dict[str, list[Instruction]] = {}
    entry, current = None, None
    for line in text.splitlines():
        if current is None:
            if header := _HEADER.fullmatch(line):
                current = computations[header[2]] = []
                entry = header[2] if header[1] else entry
        elif line.startswith("}"):
            current = None
        elif match := _INSTRUCTION.match(line):
            current.append(Instruction(*match.groups()))
        elif re.match(r"\s+(ROOT )?%", line):
            raise HloError("an instruction", line)
    if entry is None or current is not None:
        raise HloError("the entry computation", text)
    return Module(computations, entry)


def integers(text: str) -> Shape:
    return tuple(map(int, re.findall(r"\d+", text)))

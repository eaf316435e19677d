"""Reads the text of an HLO module into computations and instructions."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shardsim.errors import ShardsimError
from shardsim.layout.axes import Shape
from shardsim.layout.dtypes import DType, as_dtype

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) (?:\(.*\) -> .* )?\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*)")
_ARRAY = re.compile(r"([a-z]\w*)\[((?:(?:<=)?\d+(?:,(?:<=)?\d+)*)?)\]")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')


class HloError(ShardsimError):
    """XLA printed something that the reader does not understand. It is never taken as no traffic."""

    def __init__(self, what: str, text: str) -> None:
        super().__init__(
            f"Cannot read {what} in XLA's output; this JAX may be newer than shardsim: {text[:300]}"
        )


@contextlib.contextmanager
def reading(what: str, text: str) -> Iterator[None]:
    """Text of the right form may still hold numbers that do not fit together."""
    try:
        yield
    except HloError:
        raise
    except (ValueError, LookupError, ArithmeticError) as error:
        raise HloError(what, text) from error


class Array(NamedTuple):
    dtype: DType
    shape: Shape
    """A dynamic size counts as its bound."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Instruction:
    name: str
    type: str
    opcode: str
    rest: str
    """The operands, and the attributes after them."""

    @functools.cached_property
    def code(self) -> str:
        """`rest` with its strings emptied, since users choose the names in those."""
        return _STRING.sub('""', self.rest)

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.code.partition("), ")[0])

    @property
    def callees(self) -> list[str]:
        listed = re.findall(r"(?:to_apply|calls|body|condition|_computations?)=(\{.*?\}|\S+)", self.code)
        return re.findall(r"[\w.-]+", " ".join(listed))

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.rest)
        return match[1] if match else None

    def require(self, pattern: str) -> str:
        match = re.search(pattern, self.code)
        if match is None:
            raise HloError(f"a {self.opcode}", self.rest)
        return match[1]


class Module(NamedTuple):
    computations: dict[str, list[Instruction]]
    entry: str


def parse_module(text: str) -> Module:
    computations: dict[str, list[Instruction]] = {}
    entry, current = None, None
    lines = iter(text.splitlines())
    for line in lines:
        if current is None:
            if (header := _HEADER.fullmatch(line)) and header[2] not in computations:
                current = computations[header[2]] = []
                entry = header[2] if header[1] else entry
            elif _INSTRUCTION.match(line):
                raise HloError("the computation around an instruction", line)
        elif re.fullmatch(r"\}(, \w+=\S+)*", line):
            current = None
        elif match := _INSTRUCTION.match(_with_continuations(line, lines)):
            current.append(Instruction(*match.groups()))
        elif line.strip():
            raise HloError("an instruction", line)
    if entry is None or current is not None:
        raise HloError("the entry computation", text)
    return Module(computations, entry)


def _with_continuations(line: str, lines: Iterator[str]) -> str:
    """A kernel's attributes may hold JSON of several lines."""
    while line.count("{") != line.count("}") and (code := _STRING.sub("", line)).count("{") > code.count("}"):
        more = next(lines, None)
        if more is None or _INSTRUCTION.match(more):
            raise HloError("an instruction", line)
        line += more
    return line


def arrays_of(kind: str) -> list[Array]:
    """Those in a type, however its tuples nest."""
    found = [_ARRAY.fullmatch(part) for part in re.findall(r"[^\s(),\[]+(?:\[.*?\])?|\[", _plain(kind))]
    with reading("a type", kind):
        arrays = [Array(as_dtype(match[1]), integers(match[2])) for match in found if match]
    if not arrays or len(arrays) < len(found):
        raise HloError("a type", kind)
    return arrays


def members_of(kind: str) -> list[str]:
    """The types directly inside a tuple's."""
    members, depth = [""], 0
    for piece in re.findall(r"[(),]|[^(),\[]*\[.*?\]|.", _plain(kind)[1:-1]):
        depth += (piece == "(") - (piece == ")")
        members[-1:] = [members[-1], ""] if piece == "," and not depth else [members[-1] + piece]
    return members


def _plain(kind: str) -> str:
    """Without comments and memory layouts."""
    return re.sub(r"/\*.*?\*/|(?<=\])\{[^{}\[\]]*\}", "", kind)


def shape_of(kind: str) -> Shape | None:
    """None for a tuple."""
    match = _ARRAY.match(kind)
    return integers(match[2]) if match else None


def integers(text: str) -> Shape:
    return tuple(map(int, re.findall(r"\d+", text)))

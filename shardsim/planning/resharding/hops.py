"""The single moves that a reshard is made of. Each turns one block per device into another.

Hops speak of blocks and axes alone, so they mean the same inside any group of devices.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from shardsim.layout.axes import Axes, Shape, common_prefix, count, without
from shardsim.layout.dtypes import DType

ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER = "all-reduce", "all-gather", "reduce-scatter"
ALL_TO_ALL, PERMUTE = "all-to-all", "collective-permute"


class Send(NamedTuple):
    """One collective. `elements` counts the larger of its operand and its result, on one device."""

    kind: str
    axes: Axes
    elements: int
    dtype: DType = None
    """If not that of the tensor."""

    def bytes_sent(self, itemsize: int, group: int | None = None) -> float:
        """By one device, with ring algorithms."""
        size, group = self.elements * itemsize, group or count(self.axes)
        return (
            size
            if self.kind == PERMUTE
            else size * (group - 1) * (2 if self.kind == ALL_REDUCE else 1) / group
        )


@dataclass(frozen=True)
class Hop:
    purpose: Hashable = field(default=None, kw_only=True, repr=False)
    """XLA reuses a reshard only for the same target in the same groups of devices. It never merges
    collectives that merely look alike, so hops with different purposes are different hops."""

    def sends(self) -> list[Send]:
        return []


@dataclass(frozen=True)
class Reshape(Hop):
    shape: Shape


@dataclass(frozen=True)
class Fill(Hop):
    """Makes any block of a tensor whose elements are all the same."""

    shape: Shape


@dataclass(frozen=True)
class Slice(Hop):
    """Each device keeps its own piece along `dim`."""

    dim: int
    axes: Axes


@dataclass(frozen=True)
class Mask(Hop):
    """Overwrites the padding past `length` with the value that leaves `reduction` unchanged."""

    dim: int
    axes: Axes
    length: int
    reduction: str


@dataclass(frozen=True)
class Gather(Hop):
    """Joins the pieces along `dim`, and trims them to `length`."""

    dim: int
    axes: Axes
    length: int
    block: Shape
    is_last_resort: bool = field(default=False, compare=False)
    """XLA found no direct way, and warns of an involuntary full rematerialisation."""

    @property
    def by_sum(self) -> bool:
        """With most pieces empty, XLA sums zero-padded copies instead."""
        return self.length <= max(count(self.axes) // 2, self.block[self.dim])

    def sends(self) -> list[Send]:
        if self.by_sum:
            return [
                Send(ALL_REDUCE, self.axes, prod(self.block) // max(self.block[self.dim], 1) * self.length)
            ]
        return [Send(ALL_GATHER, self.axes, prod(self.block) * count(self.axes))]


@dataclass(frozen=True)
class Exchange(Hop):
    """Moves axes from the minor end of one dimension to the minor end of another."""

    moves: tuple[tuple[int, int, Axes], ...]
    """(from, to, axes)"""
    block: Shape
    """Padded so that it divides."""
    result: Shape

    @property
    def axes(self) -> Axes:
        return tuple(axis for _, _, axes in self.moves for axis in axes)

    def sends(self) -> list[Send]:
        return [Send(ALL_TO_ALL, self.axes, prod(self.block))]


@dataclass(frozen=True)
class Permute(Hop):
    """The device at each index along `source` sends its block to the one at that index along `target`."""

    source: Axes
    target: Axes
    block: Shape
    is_reordering: bool = field(default=False, compare=False)
    """It swaps axes of coprime sizes within one dimension, so that they can be cut another way."""
    mirrored: Axes = ()
    """Along these, the block goes to the device at the opposite index instead."""

    def sends(self) -> list[Send]:
        staying = [*common_prefix(self.source, self.target)]
        for source, target in zip(reversed(self.source), reversed(self.target)):
            if source != target:
                break
            staying.append(source)
        return [Send(PERMUTE, without(self.source, without(tuple(staying), self.mirrored)), prod(self.block))]


@dataclass(frozen=True)
class Reduce(Hop):
    axes: Axes
    reduction: str
    block: Shape
    copies: Axes = ()
    """Devices that differ only along these hold the same term, and take part all the same."""

    def sends(self) -> list[Send]:
        return [Send(ALL_REDUCE, self.axes + self.copies, prod(self.block))]


@dataclass(frozen=True)
class ReduceScatter(Hop):
    """A sum and the slice that follows it, fused as GPUs and TPUs do."""

    dim: int
    axes: Axes
    block: Shape

    def sends(self) -> list[Send]:
        return [Send(REDUCE_SCATTER, self.axes, prod(self.block))]


@dataclass(frozen=True)
class Contest(Hop):
    """Gathers every block's best value along `dim` and its index, and keeps the winner's index."""

    dim: int
    axes: Axes
    block: Shape
    reduction: str
    sent: tuple[DType, ...]

    def sends(self) -> list[Send]:
        return [
            Send(ALL_GATHER, self.axes, prod(self.block) * count(self.axes), dtype) for dtype in self.sent
        ]


@dataclass(frozen=True)
class Written(Hop):
    """A collective that the user wrote. The op itself performs it."""

    send: Send
    group: int

    def sends(self) -> list[Send]:
        return [self.send]


class Round(NamedTuple):
    """One permute of a halo exchange: each sender passes on the same range of its block."""

    start: int
    stop: int
    distance: int = 0
    """Piece i receives from piece i + distance, unless `listed` gives the (sender, receiver)s."""
    ring: int = 0
    """If set, only this many pieces take part, and they wrap round."""
    listed: tuple[tuple[int, int], ...] = ()

    def pairs(self, pieces: int) -> Sequence[tuple[int, int]]:
        if self.ring:
            return [((piece + self.distance) % self.ring, piece) for piece in range(self.ring)]
        shifted = ((piece + self.distance, piece) for piece in range(pieces))
        return self.listed or [pair for pair in shifted if 0 <= pair[0] < pieces]


class View(NamedTuple):
    """Element j of piece i is element `start + i * step + j` of the dilated tensor."""

    start: int
    step: int
    width: int
    dilation: int = 1
    is_cyclic: bool = False
    unread: tuple[int, int] = (0, 0)
    """This many elements at each end need not be fetched."""


@dataclass(frozen=True)
class Halo(Hop):
    """Gives each device a view of `dim` that reaches into its neighbours' blocks."""

    dim: int
    axes: Axes
    length: int
    block: Shape
    view: View
    rounds: tuple[Round, ...]
    padding: str = "sum"
    """Outside the tensor, the view holds this reduction's identity."""
    is_whole: bool = False
    """Each device already holds all of `dim`."""

    def sends(self) -> list[Send]:
        row = prod(self.block) // max(self.block[self.dim], 1)
        return [Send(PERMUTE, self.axes, row * (turn.stop - turn.start)) for turn in self.rounds]


Hops = tuple[Hop, ...]

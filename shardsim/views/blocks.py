"""Which device holds which block, cut down to what a reader can take in.

Nothing here walks the devices, so 4,096 of them cost no more than 8.
"""

import colorsys
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardsim.layout.axes import Axes, count, effective, without
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.words import format_bytes

ON_COLOUR = "#16181d"
"""Text on a device's colour. Those are all light, whatever the theme."""
_GOLDEN_TURN = 0.381966


@functools.lru_cache(maxsize=4096)
def colour_of(device: int) -> str:
    """Depends on the id alone. Neighbours are far apart in hue, and near hues differ in lightness."""
    hue, lightness = (0.58 + device * _GOLDEN_TURN) % 1, (0.78, 0.7, 0.86)[device // 4 % 3]
    return "#" + "".join(f"{round(255 * part):02x}" for part in colorsys.hls_to_rgb(hue, lightness, 0.72))


def abridged(total: int, most: int, keep: Iterable[int] = ()) -> list[int | None]:
    """The first indices, the last, and those to `keep`, with None for each gap."""
    if total <= most:
        return list(range(total))
    if most < 3:
        return [0, None]
    kept = sorted({*range(max(most - 2, 1)), *keep, total - 1})
    shown: list[int | None] = [0]
    for before, index in itertools.pairwise(kept):
        shown += {1: [index], 2: [index - 1, index]}.get(index - before, [None, index])
    return shown


def digits(index: int, sizes: Sequence[int]) -> list[int]:
    """A flat index, as coordinates."""
    return [index // math.prod(sizes[at + 1 :]) % size for at, size in enumerate(sizes)]


def coordinates(axes: Axes, index: int) -> str:
    return " ".join(f"{axis}={at}" for axis, at in zip(axes, digits(index, [axis.size for axis in axes])))


def names(axes: Iterable[object]) -> str:
    return ",".join(map(str, axes))


@functools.lru_cache(maxsize=8)
def _ids(mesh: Mesh) -> Sequence[int]:
    is_in_order = mesh == Mesh(mesh.shape, explicit=[*mesh.explicit])
    return range(mesh.size) if is_in_order else mesh.process_ids


def device_at(mesh: Mesh, axes: Axes, index: int) -> int:
    """The device at a flat `index` along `axes`, which together cover the mesh."""
    places = digits(index, [axis.size for axis in axes])
    return _ids(mesh)[sum(at * mesh.stride(axis) for axis, at in zip(axes, places))]


def device_rows(mesh: Mesh, along: Axes, most: tuple[int, int]) -> list[tuple[str, list[int | None]] | None]:
    """The groups of devices that differ only `along` some axes, each with its place on the others."""
    others, size = without(mesh.spanning_axes, along), count(along)

    def group(row: int) -> tuple[str, list[int | None]]:
        members = abridged(size, most[1])
        devices = [None if at is None else device_at(mesh, others + along, row * size + at) for at in members]
        return coordinates(others, row), devices

    return [None if row is None else group(row) for row in abridged(count(others), most[0])]


class Span(NamedTuple):
    """One piece of one dimension."""

    piece: int
    start: int
    stop: int
    padding: int

    def __str__(self) -> str:
        return f"{self.start}:{self.stop}" if self.stop > self.start or not self.padding else "empty"


class Blocks:
    """A tensor as sheets of rows and columns. The split dimensions are the ones to lie flat."""

    def __init__(self, tensor: Tensor) -> None:
        assert tensor.mesh is not None
        self.tensor, self.mesh = tensor, tensor.mesh
        *self.layout, self.owed = effective((*tensor.layout, tensor.owed))
        self.pieces, dims = tensor.shards, range(len(tensor.shape))
        flat = sorted(sorted(dims, key=lambda dim: self.pieces[dim] > 1)[-2:])
        self.down, self.across = [None, None, *flat][-2:]
        self.deep = [dim for dim in dims if dim not in flat and self.pieces[dim] > 1]
        used = tuple(itertools.chain(*self.layout, self.owed))
        self.copied = without(self.mesh.spanning_axes, used)
        self._digits = used + self.copied

    def span(self, dim: int, piece: int) -> Span:
        size, block = self.tensor.shape[dim], self.tensor.local_shape[dim]
        start, stop = min(piece * block, size), min((piece + 1) * block, size)
        return Span(piece, start, stop, block - (stop - start))

    def spans(self, dim: int | None, most: int) -> list[Span | None]:
        """The piece in which the data ends is never left out."""
        if dim is None:
            return [Span(0, 0, 1, 0)]
        last_used = max(self.tensor.shape[dim] - 1, 0) // max(self.tensor.local_shape[dim], 1)
        shown = abridged(self.pieces[dim], most, [last_used])
        return [None if piece is None else self.span(dim, piece) for piece in shown]

    def sheets(self, most: int) -> list[dict[int, Span] | None]:
        """One for each combination of pieces of the split dimensions that do not lie flat."""
        sizes = [self.pieces[dim] for dim in self.deep]
        return [
            None if at is None else {dim: self.span(dim, n) for dim, n in zip(self.deep, digits(at, sizes))}
            for at in abridged(math.prod(sizes), most)
        ]

    def holders(
        self, sheet: dict[int, Span], row: Span, column: Span, term: int, most: int
    ) -> list[int | None]:
        at = {self.down: row.piece, self.across: column.piece} | {dim: sheet[dim].piece for dim in sheet}
        index, copies = 0, count(self.copied)
        for dim, pieces in enumerate(self.pieces):
            index = index * pieces + at.get(dim, 0)
        first = (index * count(self.owed) + term) * copies
        return [
            None if copy is None else device_at(self.mesh, self._digits, first + copy)
            for copy in abridged(copies, most)
        ]

    def sheet_name(self, sheet: dict[int, Span], term: int) -> str:
        parts = [f"term {coordinates(self.owed, term)}"] * bool(self.owed)
        parts += [
            f"dim {dim}: {span}" + f" +{span.padding} pad" * bool(span.padding) for dim, span in sheet.items()
        ]
        return ", ".join(parts)

    @property
    def operator(self) -> str:
        """What stands between the terms of a partial result."""
        return "+" if self.tensor.reduction == "sum" else str(self.tensor.reduction)

    def legend(self) -> list[str]:
        """The marks that this tensor needs explained."""
        marks = {
            "slanted bands: copies": self.copied,
            "dashes: terms still to combine": self.owed,
            "hatching: padding": not self.tensor.is_even,
        }
        return ["numbers: devices", *(mark for mark, is_used in marks.items() if is_used)]

    def facts(self) -> list[str]:
        tensor = self.tensor
        facts = [f"block [{names(tensor.local_shape)}], {format_bytes(tensor.local_bytes)}"]
        if self.copied:
            facts.append(f"{count(self.copied):,} copies, over {names(self.copied)}")
        if self.owed:
            facts.append(f"partial: {tensor.reduction} of {count(self.owed):,} over {names(self.owed)}")
        if not tensor.is_even:
            facts.append(f"padded to [{names(n * size for n, size in zip(self.pieces, tensor.local_shape))}]")
        return facts

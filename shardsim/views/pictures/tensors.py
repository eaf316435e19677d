"""A tensor's blocks, coloured and numbered by the devices that hold them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardsim.layout.axes import count
from shardsim.layout.tensor import Tensor
from shardsim.views.blocks import Blocks, Span, abridged, colour_of
from shardsim.views.pictures.devices import ACROSS, DOWN, draw_mesh, number
from shardsim.views.pictures.drawing import INK, Drawing, Picture, beside, framed, label, note, stacked, table


class Scale(NamedTuple):
    width: float
    height: float
    """Of one sheet, unless its labels need more."""
    most_pieces: int
    most_devices: int
    """Across one row of a sheet."""
    most_sheets: int


LARGE, SMALL, CROWDED = Scale(264, 150, 8, 8, 3), Scale(108, 60, 4, 8, 3), Scale(108, 60, 3, 4, 3)
_MOST_UNCROWDED = 8
_GAP_WIDTH = 0.5
"""Of the band that stands for the copies left out, relative to the others."""


def _bands(holders: Sequence[int | None]) -> float:
    return sum(_GAP_WIDTH if device is None else 1 for device in holders)


def _slanted(holders: Sequence[int | None], width: float, height: float) -> Drawing:
    """Copies share a block as slanted bands, which cannot be taken for a split of its columns."""
    bands, band, right = Drawing(width, height), width / _bands(holders), 0.0
    slant = min(0.18 * height, 0.4 * band)
    for at, device in enumerate(holders):
        left, right = right, right + band * _bands([device])
        lean, next_lean = slant * (at > 0), slant * (at < len(holders) - 1)
        if device is not None:
            top = [(left + lean, 0), (right + next_lean, 0)]
            bands.polygon([*top, (right - next_lean, height), (left - lean, height)], fill=colour_of(device))
        bands.put(number(device), (left + right) / 2, height / 2, 0.5, 0.5)
    return bands


def _block(holders: Sequence[int | None], width: float, height: float, row: Span, column: Span) -> Drawing:
    block, below, right = Drawing(width, height), _padded_share(row), _padded_share(column)
    if 1 in (below, right):
        block.hatch(0, 0, width, height)
        block.put(_slanted(holders, width - 8, 16), width / 2, height / 2, 0.5, 0.5)
        return block

    def unpadded(size: float, share: float) -> float:
        """Padding is drawn wide enough to see, and leaves room for the numbers."""
        return size - min(max(share * size, 7), 0.4 * size) if share else size

    data = _slanted(holders, unpadded(width, right), unpadded(height, below))
    block.hatch(data.width, 0, width - data.width, data.height)
    block.hatch(0, data.height, width, height - data.height)
    block.put(data)
    return block


def _padded_share(span: Span) -> float:
    return span.padding and span.padding / (span.padding + span.stop - span.start)


def _range(span: Span | None, gap: str, align: float) -> Drawing:
    if span is None:
        return note(gap)
    return stacked([note(span), *[note(f"+{span.padding} pad")] * (0 < _padded_share(span) < 1)], -3, align)


def _sheet(blocks: Blocks, sheet: dict[int, Span], term: int, scale: Scale) -> Drawing:
    rows, columns = (blocks.spans(dim, scale.most_pieces) for dim in (blocks.down, blocks.across))
    most_copies = max(scale.most_devices // len(columns), 2)
    held = {
        (row, column): blocks.holders(sheet, row, column, term, most_copies)
        for row, column in itertools.product(filter(None, rows), filter(None, columns))
    }
    tops = [Drawing() if blocks.across is None else _range(span, ACROSS, 0.5) for span in columns]
    sides = [Drawing() if blocks.down is None else _range(span, DOWN, 1) for span in rows]
    numbers = max(
        _bands(holders) * (number(max(filter(None, holders), default=0)).width + 10)
        for holders in held.values()
    )
    has_padding = any(column.padding for _, column in held)
    width = max(
        scale.width / len(columns), numbers * (1.6 if has_padding else 1), *(top.width + 5 for top in tops)
    )
    height = max(
        scale.height / len(rows) * (blocks.down is not None),
        24 + 6 * any(row.padding for row, _ in held),
        *(side.height for side in sides),
    )

    def cell(row: Span | None, column: Span | None) -> Drawing:
        if row is None or column is None:
            return note("" if row is column else ACROSS if row else DOWN)
        block = _block(held[row, column], width, height, row, column)
        # Dashes stand clear of the colour, against which they would vanish in a dark theme.
        return framed(block, 2 if blocks.owed else 0.5, stroke=INK, weight=1.3, is_dashed=bool(blocks.owed))

    body = [[side, *(cell(row, column) for column in columns)] for row, side in zip(rows, sides)]
    grid = table([[Drawing(), *tops], *body], (3, 3), [1, *[0.5] * len(columns)])
    name = blocks.sheet_name(sheet, term)
    return stacked([*[label(name, size=11)] * bool(name), grid])


def _terms(blocks: Blocks, scale: Scale) -> Iterator[Drawing]:
    for at, term in enumerate(abridged(count(blocks.owed), 4 if scale is SMALL else 3)):
        if at:
            yield label(blocks.operator, "bold", 16)
        if term is None:
            yield label(ACROSS)
        else:
            sheets = blocks.sheets(scale.most_sheets)
            arrange, gap = (beside, ACROSS) if scale is LARGE and not blocks.owed else (stacked, DOWN)
            drawn = [note(gap) if sheet is None else _sheet(blocks, sheet, term, scale) for sheet in sheets]
            yield arrange(drawn, 8, 0.5)


def draw_tensor(tensor: Tensor, is_large: bool = False) -> Drawing:
    blocks = Blocks(tensor)
    scale = LARGE if is_large else SMALL if blocks.mesh.size <= _MOST_UNCROWDED else CROWDED
    facts = blocks.facts()
    if len(tensor.shape) > 2:
        facts.append(f"↓ dim {blocks.down}, → dim {blocks.across}")
    if is_large:
        facts, sheets = [" · ".join(facts)], beside(_terms(blocks, scale), 12, 0.5)
    else:
        sheets = stacked(_terms(blocks, scale), 0, 0.6)
    return stacked([stacked([label(tensor, "bold"), *map(note, facts)], -1), sheets], 4)


def legend(tensors: Iterable[Tensor]) -> Drawing:
    return note(" · ".join(dict.fromkeys(mark for tensor in tensors for mark in Blocks(tensor).legend())))


def tensor_picture(tensor: Tensor) -> Picture:
    blocks = Blocks(tensor)
    drawing = stacked(
        [beside([draw_tensor(tensor, is_large=True), draw_mesh(blocks.mesh)], 36), legend([tensor])], 10
    )
    return Picture(drawing, f"{tensor} on mesh {blocks.mesh}: {'; '.join(blocks.facts())}")

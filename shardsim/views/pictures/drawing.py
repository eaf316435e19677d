"""Shapes and labels that know their size, so that pictures are composed and never measured by hand."""

import itertools
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich.cells import cell_len

from shardsim.views.text import plain

INK = "currentColor"
"""The text colour of whatever surrounds the picture, so that it suits any theme."""
ACCENT, WARNING = "#3b82d6", "#e0590f"
"""Mid tones, which show on white and on black. They mark shapes; text keeps the ink."""
LINE_HEIGHT, FONT_SIZE = 16, 12
_CHARACTER_WIDTH = 0.61  # in ems; all text is monospaced, so its width is known without a font

Point = tuple[float, float]


class Shape(NamedTuple):
    moves: str
    """Relative SVG path commands."""
    fill: str = "none"
    stroke: str = "none"
    weight: float = 1
    opacity: float = 1
    is_dashed: bool = False
    tip: str = ""


class Label(NamedTuple):
    text: str
    size: int
    colour: str
    style: str


@dataclass
class Drawing:
    width: float = 0
    height: float = 0
    parts: list[tuple[float, float, "Drawing | Shape | Label"]] = field(default_factory=list)

    def put(self, part: "Drawing", x: float = 0, y: float = 0, across: float = 0, down: float = 0) -> None:
        """`across` and `down` say which point of `part` lands on (x, y): 0.5 is its middle. Grows to fit."""
        x, y = x - across * part.width, y - down * part.height
        self.parts.append((x, y, part))
        self.width, self.height = max(self.width, x + part.width), max(self.height, y + part.height)

    def line(self, points: Sequence[Point], stroke: str = INK, **style: Any) -> None:
        self.parts.append((*points[0], Shape(_moves(points), stroke=stroke, **style)))

    def polygon(self, points: Sequence[Point], **style: Any) -> None:
        self.parts.append((*points[0], Shape(_moves(points) + "z", **style)))

    def box(self, x: float, y: float, width: float, height: float, **style: Any) -> None:
        self.polygon([(x, y), (x + width, y), (x + width, y + height), (x, y + height)], **style)

    def hatch(self, x: float, y: float, width: float, height: float, pitch: int = 5) -> None:
        """Strokes, since a `<pattern>` needs an id, and ids collide between a notebook's cells."""
        if not (width and height):
            return
        moves, at = "", (0.0, 0.0)
        for reach in range(pitch // 2, int(width + height), pitch):
            low, run = (max(reach - height, 0), min(reach, height)), min(reach, width)
            high = run, reach - run
            moves += f"m{low[0] - at[0]:.4g} {low[1] - at[1]:.4g}{_moves([low, high])}"
            at = high
        self.parts.append((x, y, Shape(moves, stroke=INK, opacity=0.6)))

    def leaves(self, left: float = 0, top: float = 0) -> Iterator[tuple[float, float, Shape | Label]]:
        for x, y, part in self.parts:
            if isinstance(part, Drawing):
                yield from part.leaves(left + x, top + y)
            else:
                yield round(left + x, 1), round(top + y, 1), part


class Picture(NamedTuple):
    drawing: Drawing
    description: str
    """For a screen reader."""


def _moves(points: Sequence[Point]) -> str:
    return "l" + " ".join(f"{x - a:.4g} {y - b:.4g}" for (a, b), (x, y) in itertools.pairwise(points))


def label(text: object, style: str = "", size: int = FONT_SIZE, colour: str = INK) -> Drawing:
    """One line. `style` is `bold`, `faint` or nothing."""
    shown = str(text)
    if not shown.isprintable():
        shown = plain(shown.replace("\n", " ")).plain
    height = size + LINE_HEIGHT - FONT_SIZE
    baseline = height / 2 + 0.35 * size
    width = cell_len(shown) * size * _CHARACTER_WIDTH
    return Drawing(width, height, [(0, baseline, Label(shown, size, colour, style))])


def note(text: object) -> Drawing:
    return label(text, "faint", size=11)


def paragraph(text: str, characters: int) -> Drawing:
    return stacked(map(note, textwrap.wrap(text, characters, break_on_hyphens=False)))


def beside(parts: Iterable[Drawing], gap: float = 0, align: float = 0) -> Drawing:
    """Left to right. `align` is 0 for their tops, 0.5 for their middles, 1 for their bottoms."""
    present = [part for part in parts if part.width]
    whole = Drawing(0, max((part.height for part in present), default=0))
    for index, part in enumerate(present):
        whole.put(part, whole.width + gap * bool(index), align * whole.height, down=align)
    return whole


def stacked(parts: Iterable[Drawing], gap: float = 0, align: float = 0) -> Drawing:
    """Top to bottom."""
    present = [part for part in parts if part.height]
    whole = Drawing(max((part.width for part in present), default=0), 0)
    for index, part in enumerate(present):
        whole.put(part, align * whole.width, whole.height + gap * bool(index), across=align)
    return whole


def table(
    rows: Sequence[Sequence[Drawing]], gaps: Point, aligns: Sequence[float] = (), down: float = 0.5
) -> Drawing:
    """Each column is as wide as its widest cell. Without `aligns`, cells are centred."""
    widths = [max(cell.width for cell in column) for column in zip(*rows)]

    def slot(cell: Drawing, width: float, align: float) -> Drawing:
        room = Drawing(width, 0)
        room.put(cell, align * width, 0, across=align)
        return room

    aligns = aligns or [0.5] * len(widths)
    return stacked((beside(map(slot, row, widths, aligns), gaps[0], down) for row in rows), gaps[1])


def framed(inner: Drawing, margin: float, **style: Any) -> Drawing:
    whole = Drawing(inner.width + 2 * margin, inner.height + 2 * margin)
    if style:
        whole.box(0, 0, whole.width, whole.height, **style)
    whole.put(inner, margin, margin)
    return whole


def arrow(length: float, is_costly: bool = False) -> Drawing:
    colour, whole = WARNING if is_costly else INK, Drawing(length, 10)
    opacity = 1 if is_costly else 0.5
    whole.line([(0, 5), (length - 8, 5)], colour, weight=3 if is_costly else 1, opacity=opacity)
    whole.polygon([(length - 8, 0), (length, 5), (length - 8, 10)], fill=colour, opacity=opacity)
    return whole

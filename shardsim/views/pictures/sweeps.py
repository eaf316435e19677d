"""Step time against memory, for each mesh of a sweep."""

import math
from collections.abc import Sequence

from shardsim.explore.rows import Row, Sweep
from shardsim.layout.mesh import Mesh
from shardsim.views.pictures.axes import Plot, Scale
from shardsim.views.pictures.drawing import (
    ACCENT,
    INK,
    WARNING,
    Drawing,
    Picture,
    Point,
    beside,
    label,
    note,
    stacked,
)
from shardsim.words import format_bytes, format_seconds

_WIDTH, _HEIGHT, _MOST_NAMED = 760, 380, 60
Box = tuple[float, float, float, float]


def _marker(kind: str, tip: str = "") -> Drawing:
    """A star, a dot or a cross: shape tells them apart, as well as colour."""
    radii = {"best": [11, 4.6] * 5, "fits": [4.5] * 12, "too large": [1.6, 6, 6] * 4}[kind]
    turns = [n / len(radii) for n in range(len(radii))]
    if kind == "too large":
        turns = [arm / 4 + offset for arm in range(4) for offset in (0, 0.095, 0.155)]
    size = max(radii)
    corners = [
        (size + r * math.sin(math.tau * t), size - r * math.cos(math.tau * t)) for r, t in zip(radii, turns)
    ]
    marker = Drawing(2 * size, 2 * size)
    fill = {"best": "#f5c518", "fits": ACCENT, "too large": WARNING}[kind]
    marker.polygon(corners, fill=fill, stroke=INK if kind == "best" else "none", tip=tip)
    return marker


def _described(row: Row) -> str:
    found = row.estimate
    figures = f"{format_seconds(found.seconds)}, {format_bytes(found.peak_memory)}, MFU {found.mfu:.0%}"
    return f"{Mesh(row.mesh)} ({figures})"


def _overlap(first: Box, second: Box) -> bool:
    return all(first[at] < second[at + 2] and second[at] < first[at + 2] for at in (0, 1))


def _name(area: Drawing, point: Point, name: Drawing, reach: float, taken: list[Box]) -> None:
    """Beside the point, or above or below it on a thread. A name that would cover something is left out."""
    (x, y), width, height = point, name.width, name.height - 3
    spots = [(x + reach, y - height / 2, 0.0), (x - reach - width, y - height / 2, 0.0)]
    spots += [(x - width / 2, y + drop - height * (drop < 0), drop) for drop in (14, -14, 28, -28, 42, -42)]
    for left, top, drop in spots:
        box = left - 2, top, left + width + 2, top + height
        start = y + math.copysign(reach - 2, drop)
        thread = x - 1, min(start, y + drop), x + 1, max(start, y + drop)
        needed = [box, thread] if drop else [box]
        is_inside = left > 2 and top > 0 and box[2] < _WIDTH + 40 and box[3] < _HEIGHT
        if is_inside and not any(_overlap(part, other) for part in needed for other in taken):
            area.put(name, left, top - 1.5)
            if drop:
                area.line([(x, start), (x, y + drop)], opacity=0.5)
            taken += needed
            return


def _chart(sweep: Sweep, rows: Sequence[Row]) -> Drawing:
    limit = sweep.chip.memory
    across = Scale.around([limit, *(row.estimate.peak_memory for row in rows)])
    plot = Plot(_WIDTH, _HEIGHT, across, Scale.around([row.estimate.seconds for row in rows]))
    area, wall = plot.area, plot.x(limit)
    area.box(wall, 0, _WIDTH - wall, _HEIGHT, fill=WARNING, opacity=0.08)
    area.line([(wall, 0), (wall, _HEIGHT)], WARNING, weight=2, is_dashed=True)
    caption = label(f"limit {format_bytes(limit)}", "bold", 11)
    area.put(caption, wall, -1, 0.5, 1)

    points = [(plot.x(row.estimate.peak_memory), plot.y(row.estimate.seconds)) for row in rows]
    taken: list[Box] = [(wall - 1, 0, wall + 1, _HEIGHT), *((x - 5, y - 5, x + 5, y + 5) for x, y in points)]
    kinds = [
        "too large" if not row.estimate.fits else "fits" if at else "best" for at, row in enumerate(rows)
    ]
    for row, point, kind in reversed(list(zip(rows, points, kinds))):
        area.put(_marker(kind, _described(row)), *point, 0.5, 0.5)
    for row, point, kind in zip(rows[:_MOST_NAMED], points, kinds):
        name = label("\u00d7".join(map(str, row.mesh.values())), "bold" if kind == "best" else "faint", 11)
        _name(area, point, name, 13 if kind == "best" else 8, taken)
    return plot.labelled(("peak memory per device", format_bytes), ("step time", format_seconds))


def sweep_picture(sweep: Sweep) -> Picture:
    rows = [*sweep.rows, *(out.row for out in sweep.rejected if out.row)]
    title = f"{sweep.name} on {sweep.devices:,} {sweep.chip.name}"
    verdict = f"Best: {_described(sweep[0])}" if sweep.rows else "No mesh works."
    parts = [label(title, "bold", 13), label(verdict)]
    if rows:
        keys = [beside([_marker(kind), note(kind)], 5, 0.5) for kind in ("best", "fits", "too large")]
        keys.append(note("names: " + " \u00d7 ".join(sweep.axes)))
        parts += [_chart(sweep, rows), beside(keys, 20, 0.5)]
    return Picture(stacked(parts, 6), f"Step time against memory for each mesh of {title}. {verdict}")

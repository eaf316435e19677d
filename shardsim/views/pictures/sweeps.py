"""Step time against memory, for each mesh of a sweep."""

import math
from collections.abc import Sequence

from shardsim.cost.units import format_seconds
from shardsim.explore.rows import Row, Sweep
from shardsim.layout.mesh import Mesh
from shardsim.planning.step import format_bytes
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

_WIDTH, _HEIGHT, _MOST_NAMED = 720, 340, 60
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


def _free_spot(point: Point, name: Drawing, reach: float, taken: Sequence[Box]) -> Box | None:
    """The first place around a point where its name covers nothing."""
    (x, y), width, height = point, name.width, name.height - 4
    beside_it = [(x + reach, y - height / 2), (x - reach - width, y - height / 2)]
    off_it = [
        (left, top)
        for top in (y + reach, y - reach - height)
        for left in (x - width / 2, x - 6, x + 6 - width)
    ]
    for left, top in beside_it + off_it:
        right, bottom = left + width, top + height
        is_inside = left > 2 and top > 0 and right < _WIDTH + 40 and bottom < _HEIGHT
        if is_inside and not any(a < right and left < c and b < bottom and top < d for a, b, c, d in taken):
            return left, top, right, bottom
    return None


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
        tip = f"{Mesh(row.mesh)}: {format_seconds(row.estimate.seconds)}, {format_bytes(row.estimate.peak_memory)}"
        area.put(_marker(kind, tip), *point, 0.5, 0.5)
    for row, point, kind in zip(rows[:_MOST_NAMED], points, kinds):
        name = label("\u00d7".join(map(str, row.mesh.values())), "bold" if kind == "best" else "faint", 11)
        if spot := _free_spot(point, name, 13 if kind == "best" else 8, taken):
            area.put(name, spot[0], spot[1] - 2)
            taken.append(spot)
    return plot.labelled(("peak memory per device", format_bytes), ("step time", format_seconds))


def sweep_picture(sweep: Sweep) -> Picture:
    rows = [*sweep.rows, *(out.row for out in sweep.rejected if out.row)]
    title = f"{sweep.name} on {sweep.devices:,} {sweep.chip.name}"
    verdict = "No mesh works."
    if sweep.rows:
        mesh, _, best = sweep.rows[0]
        verdict = f"Best: {Mesh(mesh)}, {format_seconds(best.seconds)}, {format_bytes(best.peak_memory)}, MFU {best.mfu:.0%}"
    parts = [label(title, "bold", 13), label(verdict)]
    if rows:
        keys = [beside([_marker(kind), note(kind)], 5, 0.5) for kind in ("best", "fits", "too large")]
        keys.append(note("names: " + " \u00d7 ".join(sweep.axes)))
        parts += [_chart(sweep, rows), beside(keys, 20, 0.5)]
    return Picture(stacked(parts, 6), f"Step time against memory for each mesh of {title}. {verdict}")

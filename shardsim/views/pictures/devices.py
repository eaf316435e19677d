"""Devices as numbered, coloured chips: a mesh, and the groups of a collective."""

from shardsim.layout.axes import Axes
from shardsim.layout.mesh import Mesh
from shardsim.views.blocks import ON_COLOUR, abridged, colour_of, device_rows
from shardsim.views.pictures.drawing import INK, Drawing, Picture, beside, framed, label, note, stacked, table
from shardsim.words import plural

ACROSS, DOWN = "…", "⋮"
_CHIP_HEIGHT = 20


def number(device: int | None) -> Drawing:
    """Colour is never the only sign of a device."""
    return label(ACROSS) if device is None else label(device, size=11, colour=ON_COLOUR)


def _chip(device: int | None, width: float) -> Drawing:
    chip = Drawing(width, _CHIP_HEIGHT)
    if device is not None:
        chip.box(0, 0, width, _CHIP_HEIGHT, fill=colour_of(device))
    chip.put(number(device), width / 2, _CHIP_HEIGHT / 2, 0.5, 0.5)
    return chip


def _chip_rows(mesh: Mesh, along: Axes, most: tuple[int, int]) -> list[tuple[str, list[Drawing]] | None]:
    rows = device_rows(mesh, along, most)
    width = max(24, 8 + max(number(device).width for row in rows if row for device in row[1]))
    return [row and (row[0], [_chip(device, width) for device in row[1]]) for row in rows]


def draw_mesh(mesh: Mesh, most: int = 8) -> Drawing:
    """The last axis runs across, and the others down."""
    last = (mesh.spanning_axes or mesh.axes)[-1]
    header = [note(f"{last}="), *(note(ACROSS if at is None else at) for at in abridged(last.size, most))]
    gap = [note(DOWN)] * len(header)
    rows = [[note(row[0]), *row[1]] if row else gap for row in _chip_rows(mesh, (last,), (most, most))]
    grid = table([header, *rows], (3, 3), [1, *[0.5] * len(header)])
    return stacked([label(f"mesh {mesh}", "bold"), note(plural(mesh.size, "device")), grid], 2)


def draw_groups(mesh: Mesh, axes: Axes) -> Drawing:
    """Each frame holds devices that talk to one another."""
    rows = _chip_rows(mesh, axes, (4, 4) if mesh.size > 16 else (8, 8))
    frames = [framed(beside(row[1], 2), 3, stroke=INK, opacity=0.7) if row else label(ACROSS) for row in rows]
    return beside(frames, 8, 0.5)


def mesh_picture(mesh: Mesh) -> Picture:
    return Picture(draw_mesh(mesh, 16), f"The devices of mesh {mesh}")

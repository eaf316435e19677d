"""Tensors, meshes, steps and a plan's source for a terminal. They read the same without colour."""

from collections.abc import Iterable, Iterator

from rich import box
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shardsim.layout.axes import count
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.planning.step import Step
from shardsim.verify.report import Report
from shardsim.views.blocks import ON_COLOUR, Blocks, Span, abridged, colour_of, device_rows, names
from shardsim.views.listing import File
from shardsim.views.moves import (
    AFTER,
    BEFORE,
    WHY_SHARED,
    WITHIN,
    Move,
    free_change,
    is_any_shared,
    looks_same,
    moves_of,
)
from shardsim.views.outline import Tensors
from shardsim.views.text import lines, plain, table_of
from shardsim.words import format_bytes, plural

_GAP = "…"
_MOST_PIECES, _MOST_COLUMNS = 8, 4


def _devices(devices: Iterable[int | None]) -> Text:
    chips = [
        Text(_GAP) if one is None else Text(str(one), f"{ON_COLOUR} on {colour_of(one)}") for one in devices
    ]
    return Text(" ").join(chips)


def spaced(parts: Iterable[RenderableType]) -> RenderableType:
    return Group(*[line for part in parts for line in (Text(), part)][1:])


def mesh_text(mesh: Mesh) -> RenderableType:
    last = (mesh.spanning_axes or mesh.axes)[-1]
    grid = Table.grid(padding=(0, 1))
    places = [_GAP if at is None else str(at) for at in abridged(last.size, _MOST_PIECES)]
    grid.add_row(plain(f"{last}="), *places, style="dim")
    for row in device_rows(mesh, (last,), (_MOST_PIECES, _MOST_PIECES)):
        grid.add_row(*([plain(row[0], "dim"), *(_devices([one]) for one in row[1])] if row else [_GAP]))
    for column in grid.columns:
        column.justify = "right"
    return Group(plain(f"mesh {mesh}: {plural(mesh.size, 'device')}", "bold"), grid)


def _range(dim: int | None, span: Span | None) -> str:
    if dim is None or span is None:
        return "" if dim is None else _GAP
    return f"{span}" + f" +{span.padding} pad" * bool(span.padding)


def _sheet(blocks: Blocks, sheet: dict[int, Span], term: int) -> Table:
    columns = blocks.spans(blocks.across, _MOST_COLUMNS)
    corner = "" if blocks.down is None else f"dim {blocks.down} \\ {blocks.across}"
    grid = Table(box=box.SQUARE, header_style="dim", show_header=blocks.across is not None)
    grid.add_column(Text(corner), justify="right", style="dim", overflow="fold")
    for column in columns:
        grid.add_column(_range(blocks.across, column), justify="center", overflow="fold")
    most_copies = max(_MOST_PIECES // len(columns), 3)
    for row in blocks.spans(blocks.down, _MOST_PIECES):
        held = [
            blocks.holders(sheet, row, column, term, most_copies) if row and column else [None]
            for column in columns
        ]
        grid.add_row(_range(blocks.down, row), *map(_devices, held))
    if blocks.down is None:
        del grid.columns[0]
    return grid


def _sheets(blocks: Blocks) -> Iterator[RenderableType]:
    for at, term in enumerate(abridged(count(blocks.owed), 3)):
        yield from [Text(blocks.operator, "bold")] * bool(at)
        for sheet in [None] if term is None else blocks.sheets(3):
            if term is None or sheet is None:
                yield _GAP
            else:
                yield from filter(None, [plain(blocks.sheet_name(sheet, term))])
                yield _sheet(blocks, sheet, term)


def tensor_text(tensor: Tensor) -> RenderableType:
    blocks = Blocks(tensor)
    beside = Columns([Group(*_sheets(blocks)), mesh_text(blocks.mesh)], padding=(0, 4))
    return Group(plain(tensor, "bold"), plain("; ".join(blocks.facts()), "dim"), beside)


def _explained(move: Move, mesh: Mesh) -> Iterator[Text]:
    yield plain(f"({move.number}) {move.name}: {move.cost(mesh.size)}", "cyan")
    if move.group == count(move.axes):
        rows = device_rows(mesh, move.axes, (4, 6))
        groups = [Text.assemble("{", _devices(row[1]), "}") if row else Text(_GAP) for row in rows]
        yield Text("    ") + Text(" ").join(groups)
    yield plain(f"    {move.collective.reason}", "dim")


def step_text(step: Step) -> RenderableType:
    mesh, moves = step.plan.mesh, moves_of(step)

    def sent(place: tuple[str, int]) -> list[str]:
        return [f"({move.number}) {move.collective.kind}" for move in moves if move.place == place]

    table = table_of("", "from", "by", "to", "block")
    halves = ("input", BEFORE, step.given, step.inputs), ("output", AFTER, step.outputs, step.results)
    for role, side, firsts, seconds in halves:
        if side == AFTER:
            table.add_row(plain(step.op, "bold"), "", lines(["local work", *sent((WITHIN, 0))]))
        for at, (first, second) in enumerate(zip(firsts, seconds)):
            by = lines(sent((side, at)), "cyan") or plain(free_change(first, second), "dim")
            block = (second if side == BEFORE else first).local_shape
            table.add_row(f"{role} {at}", plain(first), by, plain(second), plain(f"[{names(block)}]"))
    explained = [line for move in moves for line in _explained(move, mesh)] or [plain("Nothing is sent.")]
    explained += [plain(WHY_SHARED, "dim")] * is_any_shared(step, moves)
    doubt = [plain(step.doubt, "yellow")] if step.doubt else []
    return Group(plain(f"{step.op} on {mesh}", "bold"), table, *explained, *doubt)


def listing_text(file: File) -> RenderableType:
    table = table_of("line", "", "layout", "sent", right=["line", "sent"])
    table.columns[1].header = plain(file.name)
    for line in file.lines:
        if line.follows_gap:
            table.add_row(_GAP, style="dim")
        sent = format_bytes(line.sent.total()) if line.sent else ""
        code = plain(line.code, "" if line.ops else "dim")
        table.add_row(plain(line.number or "", "dim"), code, plain(line.layout), plain(sent, "cyan"))
    return table


def tensors_text(role: str, folds: Iterable[Tensors]) -> RenderableType:
    table = table_of(role, "count", "layout", "per device", right=["count", "per device"])
    for fold in folds:
        table.add_row(
            plain(fold.name), f"{len(fold.paths):,}", plain(fold.tensor), format_bytes(fold.local_bytes)
        )
    return table


def sides_text(report: Report) -> RenderableType:
    """The prediction beside XLA's choice. Layouts that repeat are listed once."""
    table = table_of("", "predicted", "", "XLA")
    pairs = dict.fromkeys(zip(report.predicted.layouts, report.xla.layouts))
    rows: list[tuple[object, object, object, bool]] = [("layout", *pair, looks_same(*pair)) for pair in pairs]
    for flow in report.flows:
        sizes = format_bytes(flow.predicted), format_bytes(flow.compiled)
        rows.append((f"{flow.kind} over {flow.axes}", *sizes, flow.matches))
    for name, ours, theirs, matches in rows:
        table.add_row(
            plain(name),
            plain(ours),
            "=" if matches else "≠",
            plain(theirs),
            style="" if matches else "yellow",
        )
    return table

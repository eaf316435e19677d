"""Memory, time, findings, sweeps and diffs as tables for a terminal."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from shardsim.cost.estimate import Estimate
from shardsim.cost.findings import Finding
from shardsim.cost.memory import Memory
from shardsim.explore.diff import Diff, Line
from shardsim.explore.rows import Row, Sweep
from shardsim.layout.mesh import Mesh
from shardsim.views.text import lines, plain, table_of
from shardsim.words import first_of, format_bytes, format_seconds, the_rest

_BARS = "▁▂▃▄▅▆▇█"
_TOTALS: dict[str, tuple[str, Callable[[float], str]]] = {
    "seconds": ("step", format_seconds),
    "peak_memory": ("peak memory", format_bytes),
    "bytes_sent": ("sent per device", format_bytes),
}


def memory_summary(memory: Memory, most: int = 8) -> RenderableType:
    """The peak and its parts, the timeline, and the largest tensors that are live at the peak."""
    at = f", at {memory.peak_source}" if memory.peak_source else ""
    table = table_of("size", "part", "what", "tensor", "line", right=["size"])
    for buffer in memory.largest(most):
        table.add_row(format_bytes(buffer.bytes), *map(plain, buffer[1:]))
    return Group(
        plain(f"Peak memory: {format_bytes(memory.peak)} per device{at}", "bold"),
        plain(_listed(memory.parts, format_bytes)),
        plain(_sparkline(memory.timeline), "cyan"),
        table,
    )


def estimate_summary(found: Estimate) -> RenderableType:
    room = f"{format_bytes(found.peak_memory)} of {format_bytes(found.chip.memory)}"
    head = (
        f"{format_seconds(found.seconds)} on {found.chip.name}, bound by {found.bound}, MFU {found.mfu:.0%}"
    )
    parts = [
        plain(head, "bold"),
        plain(f"Time: {_listed(found.parts, format_seconds)}"),
        plain(f"Exposed: {_listed(found.by_collective, format_seconds)}" if found.by_collective else ""),
        plain(f"Fits in {room}", "green") if found.fits else plain(f"Does not fit: {room}", "bold red"),
        lines(first_of(found.caveats, 5), "yellow"),
    ]
    return Group(*filter(None, parts))


def findings_list(findings: Sequence[Finding], most: int = 8) -> RenderableType:
    parts = []
    for found in findings[:most]:
        more = f" (and {found.count - 1:,} more like it)" if found.count > 1 else ""
        parts += [
            plain(f"{found.source} {found.kind}".strip(), "bold yellow"),
            lines([f"  {found.message}{more}", f"  cost: {found.cost}", f"  fix: {found.fix}"]),
        ]
    rest = [plain(line, "dim") for line in the_rest(len(findings), most, "findings")]
    return Group(*parts, *rest) if findings else plain("No findings.", "green")


def sweep_table(sweep: Sweep, most: int = 10) -> RenderableType:
    """The best meshes, then the reasons against the others."""
    counts = f"{len(sweep):,} of {len(sweep) + len(sweep.rejected):,} meshes work"
    parts: list[RenderableType] = [
        plain(f"{sweep.name} on {sweep.devices:,} {sweep.chip.name}: {counts}", "bold")
    ]
    parts += [_ranking(sweep, most)] if sweep.rows else []
    parts += [plain(f"and {len(sweep) - most:,} slower", "dim")] * (len(sweep) > most)
    for is_too_large in (True, False):
        alike = [out for out in sweep.rejected if bool(out.row) is is_too_large]
        reasons = first_of([f"{Mesh(out.mesh)}: {out.reason}" for out in alike], max(most // 3, 1))
        if alike:
            title = f"{len(alike):,} {'do not fit' if is_too_large else 'cannot run'}"
            parts += [Text(), plain(title, "bold"), lines(reasons, "dim")]
    return Group(*parts)


def _ranking(sweep: Sweep, most: int) -> RenderableType:
    table = table_of()
    table.collapse_padding = True
    for header in (*sweep.axes, "step", "MFU", "compute", "memory", "network", "peak", "bound"):
        table.add_column(plain(header), justify="right", overflow="fold")
    for mesh, _, found in sweep.rows[:most]:
        step, *parts = map(format_seconds, (found.seconds, *found.parts.values()))
        peak, bound = format_bytes(found.peak_memory), found.bound.replace("communication", "network")
        table.add_row(*map(str, mesh.values()), step, f"{found.mfu:.0%}", *parts, peak, bound)
    return table


def row_summary(row: Row, title: str) -> RenderableType:
    """One mesh of a sweep, in detail."""
    parts = (
        estimate_summary(row.estimate),
        memory_summary(row.plan.memory, 4),
        findings_list(row.plan.findings),
    )
    return Group(Text(), plain(f"{title}: {Mesh(row.mesh)}", "bold"), *parts)


def diff_table(diff: Diff, most: int = 10) -> RenderableType:
    totals = [
        f"{label}: {' -> '.join(map(unit, diff.totals[name]))}"
        for name, (label, unit) in _TOTALS.items()
        if name in diff.totals
    ]
    table = table_of("where", "before", "after")
    for source, before, after in diff.lines[:most]:
        table.add_row(plain(source), _side(before), _side(after))
    for path, sides in list(diff.arguments.items())[:most]:
        table.add_row(plain(path), *(plain(side or "absent") for side in sides))
    if hidden := max(len(diff.lines) - most, 0) + max(len(diff.arguments) - most, 0):
        table.add_row(plain(f"{hidden:,} more", "dim"))
    parts = [
        lines([f"fixed: {found.source} {found.kind}" for found in diff.fixed], "green"),
        lines([f"new: {found}" for found in diff.introduced], "yellow"),
    ]
    head = plain(f"{diff.before.mesh} -> {diff.after.mesh}", "bold")
    return Group(head, lines(totals), table if diff else plain("No change."), *filter(None, parts))


def _side(line: Line) -> Text:
    parts = [
        plain("" if line.seconds is None else format_seconds(line.seconds), "bold"),
        plain(_listed(line.collectives, format_bytes), "cyan"),
        lines(first_of(sorted(line.tensors), 3), "dim"),
    ]
    return Text("\n").join(filter(None, parts))


def _listed(amounts: Mapping[str, float], unit: Callable[[float], str]) -> str:
    return ", ".join(f"{unit(amount)} {name}" for name, amount in amounts.items() if amount)


def _sparkline(timeline: np.ndarray, width: int = 72) -> str:
    """Each character shows the most of its stretch, so that the peak is never missed."""
    tops = [stretch.max() for stretch in np.array_split(timeline, min(width, len(timeline)))]
    return "".join(_BARS[round((len(_BARS) - 1) * top / (timeline.max() or 1))] for top in tops)

"""Checks and plans as tables for a terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shardsim.layout.axes import effective
from shardsim.planning.plan import Plan
from shardsim.planning.step import Collective
from shardsim.verify.report import Report, Side
from shardsim.verify.survey import Row
from shardsim.words import first_of, format_bytes, the_rest

_VERDICTS = {True: ("ok", "green"), False: ("WRONG", "bold red"), None: ("not run", "dim")}


def plain(text: object, style: str = "") -> Text:
    """Users' text stays text: neither markup nor a terminal's control codes take effect."""
    return Text("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text)), style)


def lines(items: Iterable[object], style: str = "") -> Text:
    return plain("\n".join(map(str, items)), style)


def table_of(*headers: str, right: Sequence[str] = ()) -> Table:
    """Long cells fold instead of being cut, since a cut layout would read as another."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(header, justify="right" if header in right else "left", overflow="fold")
    return table


def check_table(rows: Sequence[Row]) -> RenderableType:
    """The prediction beside XLA's choice. Under `strict` they may differ; that is no failure."""
    table = table_of("op and inputs", "rule: layout, collectives", "XLA: layout, collectives", "values")
    table.show_lines, table.box = True, box.HORIZONTALS
    for row in rows:
        report, attrs = row.report, " ".join(f"{name}={value}" for name, value in row.case.attrs.items())
        ours = plain("refused", "yellow") if row.refusal else _side(report.predicted, report.xla)
        table.add_row(
            lines([f"{row.case.op} {attrs}".strip(), *(x.on(row.case.mesh) for x in row.case.inputs)]),
            ours,
            _side(report.xla, report.predicted),
            plain(*_VERDICTS[report.values_match]),
        )
    failures = [f"{row.report!r}" for row in rows if not row.report.ok]
    notes = dict.fromkeys(note for row in rows for note in row.report.notes)
    if len(rows) > 1:
        notes = dict.fromkeys(note.partition(": ")[0].rstrip(".") + "." for note in notes)
    parts = [lines(notes, "dim"), lines(failures, "red"), plain(tally(rows), "bold")]
    return Group(table, Text(), *filter(None, parts))


def _side(side: Side, other: Side) -> Text:
    """Layouts that the other side does not share are starred."""
    rivals = other.layouts or side.layouts
    layouts = [
        plain(x) if effective(x.layout) == effective(y.layout) else plain(f"{x} *", "yellow")
        for x, y in zip(side.layouts, rivals)
    ]
    return Text("\n").join([*layouts, *(plain(collective, "cyan") for collective in side.collectives)])


def tally(rows: Sequence[Row]) -> str:
    accepted = [row.report for row in rows if not row.refusal]
    devices = " and ".join(dict.fromkeys(f"{row.report.devices} ({row.case.mesh})" for row in rows))
    return (
        f"{sum(row.report.ok for row in rows)} of {len(rows)} ok on {devices}. "
        f"The rule refuses {len(rows) - len(accepted)}, "
        f"lays out {sum(report.layouts_match is False for report in accepted)} unlike XLA (*), "
        f"and sends other amounts in {sum(report.traffic_matches is False for report in accepted)}."
    )


def plan_summary(plan: Plan, most_lines: int = 10, most_outputs: int = 6) -> RenderableType:
    """One screen: the outputs' layouts, then the lines that send most."""
    head = (
        f"{plan.program.name} on {plan.mesh}: {len(plan.steps):,} ops. Each device holds "
        f"{format_bytes(plan.memory.peak)} at the peak, and sends {format_bytes(plan.bytes_sent)}."
    )
    parts: list[RenderableType] = [plain(head, "bold"), _outputs(plan, most_outputs)]
    if plan.collectives:
        parts += [Text(), _traffic_by_line(plan, most_lines)]
    doubts = Counter(f"{step.source}: {step.doubt}" for step in plan.unknown)
    warnings = [f"{doubt} (x{count})" if count > 1 else doubt for doubt, count in doubts.most_common(5)]
    warnings += the_rest(len(doubts), 5, "in plan.unknown")
    warnings += [
        f"jit refuses {path}, as {x} is uneven; it is padded here"
        for path, x in [*plan.uneven_arguments.items()][:3]
    ]
    return Group(*parts, *([lines(warnings, "yellow")] if warnings else []))


def _outputs(plan: Plan, most: int) -> RenderableType:
    """Outputs of one type and layout share a row."""
    paths: defaultdict[str, list[str]] = defaultdict(list)
    for path, tensor in zip(plan.result_paths, plan.results):
        paths[str(tensor)].append(path)
    table = table_of("output", "layout")
    for layout, alike in list(paths.items())[:most]:
        table.add_row(plain(alike[0] + f" and {len(alike) - 1} more" * (len(alike) > 1)), plain(layout))
    if len(paths) > most:
        table.add_row(plain(f"{len(paths) - most} more layouts", "dim"))
    return table


def _traffic_by_line(plan: Plan, most: int) -> RenderableType:
    by_line: defaultdict[object, list[Collective]] = defaultdict(list)
    for collective in plan.collectives:
        by_line[collective.source.file, collective.source.line].append(collective)
    ranked = sorted(by_line.values(), key=_total, reverse=True)
    table = table_of("line", "sent", "collectives, and why the largest happens", right=["sent"])
    for group in ranked[:most]:
        calls: Counter[str] = Counter()
        for collective in sorted(group, key=lambda c: -c.total_bytes):
            calls[collective.name] += collective.count
        largest = max(group, key=lambda c: c.total_bytes)
        what = plain(", ".join(f"{count} {name}" for name, count in calls.items()), "cyan")
        why = plain(f"{largest.direction}: {largest.reason}", "dim")
        table.add_row(plain(group[0].source), format_bytes(_total(group)), Text("\n").join([what, why]))
    if rest := ranked[most:]:
        table.add_row(plain(f"{len(rest)} more lines", "dim"), format_bytes(sum(map(_total, rest))))
    return table


def _total(collectives: Iterable[Collective]) -> int:
    return sum(collective.total_bytes for collective in collectives)


def plan_check(report: Report, most: int = 5) -> RenderableType:
    words = {True: "match", False: "DIFFER", None: "not compared"}
    ours, theirs = (format_bytes(size) for size in report.bytes_compared)
    head = (
        f"Against XLA on {report.devices}:\n"
        f"  layouts {words[report.layouts_match]} ({report.values_compared:,} values)\n"
        f"  bytes {words[report.traffic_matches]} ({ours} predicted, {theirs} compiled)\n"
        f"  values {words[report.values_match]}"
    )
    parts = [lines(first_of(report.differences, most, "differences"), "yellow"), lines(report.notes, "dim")]
    return Group(plain(head, "bold green" if report.ok else "bold red"), *(part for part in parts if part))

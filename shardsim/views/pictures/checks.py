"""The prediction beside XLA's choice, with each difference marked."""

from collections import Counter

from shardsim.layout.tensor import Tensor
from shardsim.planning.plan import Plan
from shardsim.verify.report import Report
from shardsim.views.moves import looks_same
from shardsim.views.pictures.drawing import (
    WARNING,
    Drawing,
    Picture,
    beside,
    framed,
    label,
    note,
    stacked,
    table,
)
from shardsim.views.pictures.tensors import draw_tensor, legend
from shardsim.words import format_bytes, plural

_MOST_LAYOUTS, _MOST_FLOWS = 3, 12
_WORDS = {True: "✓ {} match", False: "✗ {} DIFFER", None: "? {} not compared"}


def verdicts(report: Report) -> dict[str, bool | None]:
    found = {
        "values": report.values_match,
        "layouts": report.layouts_match,
        "traffic totals": report.traffic_matches,
    }
    return {_WORDS[verdict].format(what): verdict for what, verdict in found.items()}


def marked(part: Drawing, differs: bool) -> Drawing:
    return framed(part, 5, stroke=WARNING, weight=2) if differs else framed(part, 5)


def _row(name: str, ours: Drawing, theirs: Drawing, matches: bool) -> list[Drawing]:
    sign = label("=" if ours == theirs else "≈", "faint", 18)
    if not matches:
        sign = stacked([label("≠", "bold", 18), label("differs", "bold", 11)], -4, 0.5)
    return [label(name), marked(ours, not matches), sign, marked(theirs, not matches)]


def check_picture(report: Report) -> Picture:
    role = "input" if getattr(report.subject, "wanted", ()) else "output"
    pairs: list[tuple[Tensor, Tensor]] = list(zip(report.predicted.layouts, report.xla.layouts))
    alike = Counter(pairs)
    ranked = sorted(alike, key=lambda pair: (looks_same(*pair), -pair[0].local_bytes))
    rows = []
    for pair in ranked[:_MOST_LAYOUTS]:
        at = pairs.index(pair)
        name = f"{role} {report.subject.result_paths[at] if isinstance(report.subject, Plan) else at}"
        name += f" ({alike[pair]:,} alike)" * (alike[pair] > 1)
        rows.append(_row(name, draw_tensor(pair[0]), draw_tensor(pair[1]), looks_same(*pair)))
    flows = sorted(report.flows, key=lambda flow: (flow.matches, -max(flow.predicted, flow.compiled)))
    for flow in flows[:_MOST_FLOWS]:
        ours, theirs = (
            label(format_bytes(size) if size else "none") for size in (flow.predicted, flow.compiled)
        )
        rows.append(_row(f"{flow.kind} over {flow.axes}", ours, theirs, flow.matches))
    if report.traffic_matches is not None:
        ours, theirs = (label(format_bytes(size), "bold") for size in report.bytes_compared)
        rows.append(_row("sent per device", ours, theirs, report.traffic_matches))
    headings = [Drawing(), marked(note("PREDICTED"), False), Drawing(), marked(note("XLA"), False)]
    hidden = {"layout": len(ranked) - _MOST_LAYOUTS, "collective": len(flows) - _MOST_FLOWS}
    words = verdicts(report)
    parts = [
        beside((marked(label(text, "bold"), verdict is False) for text, verdict in words.items()), 12),
        table([headings, *rows], (14, 4), [0, 0, 0.5, 0]) if rows else Drawing(),
        *(
            note(f"Not drawn: {plural(count, f'more {what}')}.")
            for what, count in hidden.items()
            if count > 0
        ),
        legend(tensor for pair in ranked[:_MOST_LAYOUTS] for tensor in pair),
    ]
    return Picture(stacked(parts, 6), f"The prediction beside XLA's choice: {', '.join(words)}")

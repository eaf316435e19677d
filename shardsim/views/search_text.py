"""What a search found or suggests, as tables for a terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from shardsim.explore.search import Found, Suggestions
from shardsim.explore.search.answer import spec_code
from shardsim.layout.mesh import Mesh
from shardsim.views.cost_text import estimate_summary
from shardsim.views.text import plain, table_of
from shardsim.words import format_bytes, format_seconds

_CUT_SHORT = "The time limit cut this short; it is the best so far."


def search_summary(found: Found, most: int = 8) -> RenderableType:
    """The winner, the code to paste, and the runners-up."""
    plan, count = found.plan, len(found.constraints)
    head = (
        f"{plan.program.name} on {plan.mesh}: {count} constraint{'s' * (count != 1)}, "
        f"{format_bytes(plan.bytes_sent)} sent per device"
    )
    parts = [plain(head, "bold"), estimate_summary(found.estimate), Text(), plain(found.to_code(), "cyan")]
    parts += [Text(), _runners_up(found, most)] if found.runners_up else []
    return Group(*parts, *[plain(_CUT_SHORT, "yellow")] * (not found.is_complete))


def _runners_up(found: Found, most: int) -> RenderableType:
    table = table_of("runner-up", "step", "peak", "why it lost", right=["step", "peak"])
    for mesh, reason, seconds, _, peak in found.runners_up[:most]:
        figures = (
            ("", "") if seconds is None or peak is None else (format_seconds(seconds), format_bytes(peak))
        )
        table.add_row(plain(Mesh(mesh)), *figures, plain(reason))
    if len(found.runners_up) > most:
        table.add_row(plain(f"{len(found.runners_up) - most} more", "dim"))
    return table


def suggestions_table(found: Suggestions) -> RenderableType:
    name, before = f"{found.plan.program.name} on {found.plan.mesh}", format_bytes(found.traffic_before)
    note = [plain(_CUT_SHORT, "yellow")] * (not found.is_complete)
    if not found:
        return Group(
            plain(f"{name}: found no constraint that saves 1% of its {before} of traffic.", "bold"), *note
        )
    table = table_of("line", "constrain", "tensor", "to", "saves", right=["saves"])
    for constraint, saved, _ in found:
        cells = constraint.source, constraint.place, constraint.tensor, spec_code(constraint.spec)
        table.add_row(*map(plain, cells), format_bytes(saved))
    return Group(
        plain(f"{name}: traffic falls from {before} to {format_bytes(found.traffic)}", "bold"), table, *note
    )

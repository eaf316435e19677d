"""What each kind of result puts on a page: its picture, and the template that lays out the rest."""

import functools
import io
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rich.console import Console, RenderableType

from shardsim.cost.chip_files import chip_of
from shardsim.cost.chips import Chip
from shardsim.cost.estimate import Estimate, estimate
from shardsim.cost.memory import Memory
from shardsim.explore.rows import Sweep
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.planning.plan import Plan
from shardsim.planning.step import Step
from shardsim.verify.report import Report
from shardsim.verify.rule_check import Counterexample, RuleReport
from shardsim.views.listing import listing_of
from shardsim.views.markup import svg_of
from shardsim.views.moves import looks_same
from shardsim.views.outline import Outline, folded_paths
from shardsim.views.pictures.checks import check_picture
from shardsim.views.pictures.costs import memory_picture, time_picture
from shardsim.views.pictures.devices import mesh_picture
from shardsim.views.pictures.drawing import Picture
from shardsim.views.pictures.rules import counterexample_picture
from shardsim.views.pictures.steps import step_picture
from shardsim.views.pictures.sweeps import sweep_picture
from shardsim.views.pictures.tensors import tensor_picture
from shardsim.views.subjects import Findings, Survey
from shardsim.views.text import tally

DEFAULT_CHIP = "tpu-v5p"
_MOST_LISTED = 1_000
"""Rows in each of a plan's lists, once repeats are folded."""
_PICTURES: dict[type, Callable[[Any], Picture]] = {
    Tensor: tensor_picture,
    Mesh: mesh_picture,
    Step: step_picture,
    Report: check_picture,
    Memory: memory_picture,
    Estimate: time_picture,
    Sweep: sweep_picture,
    Counterexample: counterexample_picture,
}
_FOLDERS = re.compile(r"""(?<![^\s"'(`=])(?:[A-Za-z]:)?[/\\](?:[^/\\"':]+[/\\])+""")


class Section(NamedTuple):
    title: str
    template: str
    context: dict[str, Any]
    is_searchable: bool = False


def picture_of(subject: Any) -> Picture | None:
    if isinstance(subject, RuleReport):
        subject = subject.counterexample
    if isinstance(subject, Tensor) and subject.mesh is None:
        return None
    return next((draw(subject) for kind, draw in _PICTURES.items() if isinstance(subject, kind)), None)


def section_of(subject: Any, chip: Chip | None, most_drawn: int) -> Section | None:
    """Long lists get pictures for their first `most_drawn` rows, which keeps a page small."""
    if isinstance(subject, Plan):
        return _plan(estimate(subject, chip or chip_of(DEFAULT_CHIP)), most_drawn, is_chip_assumed=not chip)
    if isinstance(subject, Survey):
        return _survey(subject, 3 * most_drawn)
    if isinstance(subject, Findings):
        return Section("Findings", "findings.html", {"findings": subject.findings})
    picture = picture_of(subject)
    if isinstance(subject, Report):
        return Section("Check against XLA", "check.html", {"report": subject, "picture": picture})
    if isinstance(subject, Sweep):
        # JAX's errors can quote the path of the user's file.
        reasons = [(Mesh(out.mesh), _FOLDERS.sub("", out.reason), out.row) for out in subject.rejected]
        context = {"sweep": subject, "picture": picture, "rejected": reasons, "Mesh": Mesh}
        return Section(f"Meshes for {subject.name}", "sweep.html", context)
    return picture and Section(picture.description, "picture.html", {"picture": picture})


def text_section(subject: Any, shown: RenderableType) -> Section:
    """For a result that reads best as the terminal shows it."""
    Console(file=(page := io.StringIO()), width=120, color_system=None, force_jupyter=False).print(shown)
    text = "\n".join(line.rstrip() for line in page.getvalue().splitlines())
    return Section(text.partition("\n")[0], "text.html", {"text": text, "picture": picture_of(subject)})


def _plan(timed: Estimate, most_drawn: int, is_chip_assumed: bool) -> Section:
    plan, outline = timed.plan, Outline(timed.plan)
    context = {
        "plan": plan,
        "estimate": timed,
        "is_chip_assumed": is_chip_assumed,
        "outline": outline,
        "files": listing_of(outline.ops),
        "findings": plan.findings,
        "most_drawn": most_drawn,
        "most_listed": _MOST_LISTED,
        "step_picture": step_picture,
        "tensor_svg": functools.cache(lambda tensor: svg_of(tensor_picture(tensor))),
        "memory_picture": memory_picture(plan.memory, timed.chip),
        "time_picture": time_picture(timed),
        "folded_paths": folded_paths,
        "looks_same": looks_same,
    }
    return Section(f"{plan.program.name or 'Plan'} on {plan.mesh}", "plan.html", context, is_searchable=True)


def _survey(survey: Survey, most_drawn: int) -> Section:
    """Failures are drawn first, then differences from XLA."""
    reports = [row.report for row in survey.rows]
    ranked = sorted(range(len(reports)), key=lambda at: (reports[at].ok, not reports[at].differences))
    pictures = {at: [picture_of(reports[at].subject), picture_of(reports[at])] for at in ranked[:most_drawn]}
    context = {
        "rows": survey.rows,
        "pictures": pictures,
        "tally": tally(survey.rows),
        "looks_same": looks_same,
    }
    return Section("Checks against NumPy and XLA", "survey.html", context, is_searchable=True)

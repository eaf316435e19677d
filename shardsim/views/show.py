"""`show` and `save`: any result as HTML in a notebook, as text in a terminal, or as a file."""

import sys
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType

from shardsim.cost.chip_files import ChipLike, chip_of
from shardsim.cost.estimate import Estimate, estimate
from shardsim.cost.memory import Memory
from shardsim.errors import ShardsimError
from shardsim.explore.diff import Diff
from shardsim.explore.rows import Row, Sweep
from shardsim.explore.search import Found, Suggestions
from shardsim.files import write_whole
from shardsim.garbage import collecting_rarely
from shardsim.layout.mesh import Mesh, MeshLike
from shardsim.layout.tensor import Tensor
from shardsim.planning.plan import Plan
from shardsim.planning.step import Step
from shardsim.verify.report import Report
from shardsim.verify.rule_check import Counterexample, RuleReport
from shardsim.views import cost_text, markup, search_text, terminal, text
from shardsim.views.listing import listing_of
from shardsim.views.lookup import found_text
from shardsim.views.outline import Outline
from shardsim.views.sections import Section, picture_of, section_of, text_section
from shardsim.views.subjects import Findings, Survey, subjects_of

_MOST_DRAWN_IN_NOTEBOOK, _MOST_DRAWN_ON_PAGE = 3, 8


def show(
    obj: Any, *, mesh: MeshLike | None = None, chip: ChipLike | None = None, find: str | None = None
) -> None:
    """Draws a result or a `jax.Array` in a notebook, and prints it anywhere else.

    `mesh` binds a tensor that has none, and `chip` times a plan. With `find`, only those of a plan's
    tensors and lines are listed that match it: part of a path, a variable, or `train.py:12`.
    """
    if find is not None:
        if not isinstance(obj, Plan) or not isinstance(find, str):
            raise ShardsimError("find takes text, and looks in a Plan: show(plan, find='blocks/0/q').")
        Console(highlight=False).print(found_text(obj, find))
    elif _is_in_notebook() and (html := html_of(obj, mesh=mesh, chip=chip)):
        sys.modules["IPython"].display.display({"text/html": html, "text/plain": repr(obj)}, raw=True)
    else:
        for subject in subjects_of(obj, mesh) or [obj]:
            if (shown := _text(subject, chip)) is None:
                raise _cannot_show(subject)
            Console(highlight=False).print(shown)


def save(obj: Any, path: str | Path, *, mesh: MeshLike | None = None, chip: ChipLike | None = None) -> None:
    """Writes one picture to a `.svg` file, or a page that needs no network to a `.html` file."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".svg", ".html", ".htm"):
        raise ShardsimError(f"Cannot tell what to write to {path}. End its name in .svg or .html.")
    write_whole(path, svg_of(obj, mesh=mesh) if suffix == ".svg" else page_of(obj, mesh=mesh, chip=chip))


def svg_of(obj: Any, *, mesh: MeshLike | None = None) -> str:
    subjects = subjects_of(obj, mesh)
    if len(subjects) != 1 or isinstance(subjects[0], Plan | Row | Survey | Findings):
        raise ShardsimError(
            "That is more than one picture. Save it as .html, or save a part, such as plan.steps[0], "
            "plan.memory or estimate(plan, chip)."
        )
    if (picture := picture_of(subjects[0])) is None:
        raise _cannot_show(subjects[0])
    return markup.svg_of(picture).file


@collecting_rarely()
def html_of(obj: Any, *, mesh: MeshLike | None = None, chip: ChipLike | None = None) -> str | None:
    """A fragment for a notebook, or None where there is nothing to draw, as for a tensor with no mesh."""
    sections = [_section(subject, chip, _MOST_DRAWN_IN_NOTEBOOK) for subject in subjects_of(obj, mesh)]
    if not sections or None in sections:
        return None
    return str(markup.render("fragment.html", sections=sections, is_page=False))


@collecting_rarely()
def page_of(obj: Any, *, mesh: MeshLike | None = None, chip: ChipLike | None = None) -> str:
    """One self-contained page, of one result or a list. A sweep or a search brings its best plan."""
    subjects, sections = subjects_of(obj, mesh), []
    subjects += [subject[0] for subject in subjects if isinstance(subject, Sweep) and subject.rows]
    subjects += [Row(x.mesh, x.plan, x.estimate) for x in subjects if isinstance(x, Found)]
    for subject in subjects or [obj]:
        if (section := _section(subject, chip, _MOST_DRAWN_ON_PAGE)) is None:
            raise _cannot_show(subject)
        sections.append(section)
    return str(markup.render("page.html", sections=sections, is_page=True))


def text_of(obj: Any) -> RenderableType:
    """For rich. What has no table of its own is shown by its `repr`."""
    parts = [_text(subject, None) or text.plain(repr(subject)) for subject in subjects_of(obj)]
    return parts[0] if len(parts) == 1 else terminal.spaced(parts)


def _section(subject: Any, chip: ChipLike | None, most_drawn: int) -> Section | None:
    if isinstance(subject, Row):
        subject, chip = subject.plan, chip or subject.estimate.chip
    if isinstance(subject, Diff | RuleReport | Found | Suggestions):
        return text_section(subject, text_of(subject))
    return section_of(subject, None if chip is None else chip_of(chip), most_drawn)


def _text(subject: Any, chip: ChipLike | None) -> RenderableType | None:
    match subject:
        case Tensor(mesh=Mesh()):
            return terminal.tensor_text(subject)
        case Mesh():
            return terminal.mesh_text(subject)
        case Step():
            return terminal.step_text(subject)
        case Plan():
            return _plan_text(subject, chip)
        case Report():
            return Group(
                text.plain(repr(subject.subject)), terminal.sides_text(subject), text.plan_check(subject)
            )
        case Survey():
            return text.check_table(subject.rows)
        case Findings():
            return cost_text.findings_list(subject.findings)
        case Memory():
            return cost_text.memory_summary(subject)
        case Estimate():
            return cost_text.estimate_summary(subject)
        case Sweep():
            return cost_text.sweep_table(subject)
        case Row():
            return cost_text.row_summary(subject, subject.plan.program.name)
        case RuleReport() | Counterexample():
            return text.plain(repr(subject) if isinstance(subject, RuleReport) else subject)
        case Found():
            return search_text.search_summary(subject)
        case Suggestions():
            return search_text.suggestions_table(subject)
        case Diff():
            return cost_text.diff_table(subject)
    return None


def _plan_text(plan: Plan, chip: ChipLike | None) -> RenderableType:
    parts = [
        text.plan_summary(plan),
        *map(terminal.listing_text, listing_of(Outline(plan).ops)),
        cost_text.findings_list(plan.findings),
        cost_text.memory_summary(plan.memory, 4),
        *([] if chip is None else [cost_text.estimate_summary(estimate(plan, chip))]),
    ]
    return terminal.spaced(parts)


def _is_in_notebook() -> bool:
    """IPython in a terminal has a shell too, but no kernel."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _cannot_show(subject: Any) -> ShardsimError:
    if isinstance(subject, Tensor | str):
        return ShardsimError(
            f"{subject} has no mesh to be drawn on. Pass one, as in mesh={{'x': 2, 'y': 3}}."
        )
    return ShardsimError(
        f"Cannot draw a {type(subject).__name__}. Pass a jax.Array, a tensor, mesh, step, plan, report or "
        "sweep, or a list of them."
    )

"""Finds a plan's tensors by name or line, as the search box of its page does."""

import re
from collections.abc import Iterable

from rich.console import RenderableType

from shardsim.planning.plan import Plan
from shardsim.views.listing import listing_of
from shardsim.views.outline import Outline
from shardsim.views.terminal import listing_text, spaced, tensors_text
from shardsim.views.text import plain


def found_text(plan: Plan, query: str) -> RenderableType:
    """Every word must occur. One that ends in a digit ends there, so `:1` does not find line 17."""
    words = [
        re.compile(re.escape(word) + r"(?!\d)" * word[-1].isdigit(), re.IGNORECASE) for word in query.split()
    ]

    def matches(parts: Iterable[object]) -> bool:
        text = " ".join(map(str, parts))
        return all(word.search(text) for word in words)

    outline, parts = Outline(plan), []
    for role, every in outline.tensors.items():
        if folds := [fold for fold in every if matches([fold.name, fold.tensor, *fold.paths])]:
            parts.append(tensors_text(role, folds))
    for file in listing_of(outline.ops):
        found = [
            line._replace(follows_gap=False)
            for line in file.lines
            if any(matches([line.code, *ops.keywords]) for ops in line.ops)
        ]
        parts += [listing_text(file._replace(lines=found))] * bool(found)
    return spaced(parts) if parts else plain(f"Nothing matches {query!r}. Try part of a path, or file.py:12.")

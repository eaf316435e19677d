"""The user's source beside the plan: the lines that made ops, and their nearest neighbours."""

import ast
import linecache
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardsim.views.outline import Ops

_CONTEXT, _MOST_CHARACTERS = 2, 200


class Line(NamedTuple):
    number: int
    code: str
    ops: Sequence[Ops]
    follows_gap: bool

    @property
    def layout(self) -> str:
        """Of what the line computes: the last result of its forward pass, if it has one."""
        making = [ops for ops in self.ops if ops.step.results]
        last = ([ops for ops in making if not ops.is_backward] or making)[-1:]
        return str(last[0].step.results[0]) if last else ""

    @property
    def sent(self) -> Counter[str]:
        return sum((ops.sent for ops in self.ops), Counter())


class File(NamedTuple):
    name: str
    """Without its folders, which are nobody else's business."""
    lines: list[Line]


def listing_of(every: Iterable[Ops]) -> list[File]:
    by_file: defaultdict[str, defaultdict[int, list[Ops]]] = defaultdict(lambda: defaultdict(list))
    for ops in every:
        by_file[ops.step.source.file][ops.step.source.line].append(ops)
    return [_file(path, by_line) for path, by_line in by_file.items()]


def _file(path: str, by_line: dict[int, list[Ops]]) -> File:
    linecache.checkcache(path)  # a module may have been edited and reloaded
    text = linecache.getlines(path) if path else []
    numbers = sorted(_with_context(by_line, text))
    codes = [text[number - 1].rstrip().expandtabs(4) if 0 < number <= len(text) else "" for number in numbers]
    codes = textwrap.dedent("\n".join(codes)).split("\n")
    lines = [
        Line(number, _clipped(code), by_line.get(number, ()), at > 0 and numbers[at - 1] < number - 1)
        for at, (number, code) in enumerate(zip(numbers, codes))
    ]
    first = next(iter(by_line.values()))[0].step.source
    return File(first.rpartition(":")[0] or "no source", lines)


def _clipped(code: str) -> str:
    return code if len(code) <= _MOST_CHARACTERS else code[:_MOST_CHARACTERS] + "…"


def _with_context(numbers: Iterable[int], text: Sequence[str]) -> set[int]:
    """Context stops at the function's edge, since what lies beyond it was never traced."""
    functions, shown = _functions(text), set(numbers)
    for number in list(shown):
        if around := [span for span in functions if number in span]:
            span = min(around, key=len)
            shown.update(near for near in span if near == span.start or abs(near - number) <= _CONTEXT)
    return shown


def _functions(text: Sequence[str]) -> list[range]:
    try:
        tree = ast.parse("".join(text))
    except (SyntaxError, ValueError):
        return []
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
    return [range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in functions]

"""Stopwatches, and the rows of the table."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardsim.words import format_seconds

Work = Callable[[], object]


class Row(NamedTuple):
    what: str
    ours: float
    baseline: str
    theirs: float

    def __str__(self) -> str:
        ratio = self.theirs / self.ours
        verdict = f"{ratio:,.{int(ratio < 20)}f}x faster" if ratio >= 1.5 else f"{1 / ratio:.2f}x the time"
        cells = self.what, format_seconds(self.ours), self.baseline, format_seconds(self.theirs), verdict
        return f"| {' | '.join(cells)} |"


Rows = Iterator[Row | str]


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def side_by_side(ours: Work, theirs: Work, repeats: int, calls: int = 1) -> list[float]:
    """Each one's median time per call, once warm. They take turns, so that they share the machine's moods."""
    rounds = [
        [seconds(lambda work=work: [work() for _ in range(calls)]) / calls for work in (ours, theirs)]
        for _ in range(repeats + 1)
    ]
    return [statistics.median(times) for times in zip(*rounds[1:])]


def contest(what: str, ours: Work, baseline: str, theirs: Work, repeats: int, calls: int = 1) -> Row:
    own, other = side_by_side(ours, theirs, repeats, calls)
    return Row(what, own, baseline, other)

"""`diff`: what changed between two plans, by source line."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardsim.cost.chip_files import ChipLike
from shardsim.cost.estimate import Estimate, estimate
from shardsim.cost.findings import Finding, findings_of
from shardsim.cost.memory import memory_of
from shardsim.errors import ShardsimError
from shardsim.layout.axes import effective
from shardsim.planning.plan import FORMAT_VERSION, Plan
from shardsim.program.graph import Value
from shardsim.program.source import Source
from shardsim.shown import Shown
from shardsim.words import format_bytes


@dataclass
class Line:
    """What one plan does on one line of source."""

    tensors: set[str] = field(default_factory=set)
    """Its results, as in `f32[64/x,32]`."""
    collectives: Counter[str] = field(default_factory=Counter)
    """Bytes sent, under names such as `all-gather(x)`."""
    seconds: float | None = field(default=None, compare=False)

    @property
    def bytes_sent(self) -> int:
        return self.collectives.total()

    def to_dict(self) -> dict[str, Any]:
        return {
            "tensors": sorted(self.tensors),
            "collectives": dict(self.collectives),
            "seconds": self.seconds,
        }


class Change(NamedTuple):
    """A line's two sides. Tensors that both have are left out."""

    source: Source
    before: Line
    after: Line

    def to_dict(self) -> dict[str, Any]:
        return {"source": str(self.source), "before": self.before.to_dict(), "after": self.after.to_dict()}


@dataclass(frozen=True, repr=False)
class Diff(Shown):
    before: Plan
    after: Plan
    arguments: dict[str, tuple[str | None, str | None]]
    """By path, those whose type or layout differs."""
    lines: tuple[Change, ...]
    """The largest change first: in time if there is a chip, else in traffic."""
    estimates: tuple[Estimate, ...] = ()

    @property
    def totals(self) -> dict[str, tuple[float, ...]]:
        plans = self.before, self.after
        totals: dict[str, tuple[float, ...]] = {
            "bytes_sent": tuple(plan.bytes_sent for plan in plans),
            "peak_memory": tuple(memory_of(plan).peak for plan in plans),
        }
        return (
            totals | {"seconds": tuple(found.seconds for found in self.estimates)}
            if self.estimates
            else totals
        )

    @property
    def fixed(self) -> list[Finding]:
        return _findings_only_in(self.before, self.after)

    @property
    def introduced(self) -> list[Finding]:
        return _findings_only_in(self.after, self.before)

    def __bool__(self) -> bool:
        return bool(self.arguments or self.lines) or any(old != new for old, new in self.totals.values())

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "meshes": [dict(plan.mesh.shape) for plan in (self.before, self.after)],
            **{name: list(pair) for name, pair in self.totals.items()},
            "arguments": {path: list(pair) for path, pair in self.arguments.items()},
            "lines": [change.to_dict() for change in self.lines],
            "fixed": [found.to_dict() for found in self.fixed],
            "introduced": [found.to_dict() for found in self.introduced],
        }

    def __repr__(self) -> str:
        sent = " to ".join(map(format_bytes, self.totals["bytes_sent"]))
        return f"<Diff: {len(self.arguments):,} arguments, {len(self.lines):,} lines; sends go from {sent}>"


def diff(before: Plan, after: Plan, chip: ChipLike | None = None) -> Diff:
    """The plans may be of one program or of two; lines are matched by file and number."""
    if not (isinstance(before, Plan) and isinstance(after, Plan)):
        raise ShardsimError("diff takes two Plans. Call predict first, or pass a sweep's row.plan.")
    estimates = () if chip is None else (estimate(before, chip), estimate(after, chip))
    old, new = _by_line(before), _by_line(after)
    for lines, found in zip((old, new), estimates):
        for source in old.keys() | new.keys():
            lines[source].seconds = found.by_source.get(source, 0.0)
    changes = [
        Change(source, _apart(old[source], new[source]), _apart(new[source], old[source]))
        for source in sorted(old.keys() | new.keys(), key=lambda source: (source.file, source.line))
        if old[source] != new[source] or old[source].seconds != new[source].seconds
    ]
    changes.sort(key=_size, reverse=True)
    given = [{a.path: _text(plan, a.value) for a in plan.program.arguments} for plan in (before, after)]
    pairs = {path: (given[0].get(path), given[1].get(path)) for path in given[0] | given[1]}
    arguments = {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}
    return Diff(before, after, arguments, tuple(changes), estimates)


def _by_line(plan: Plan) -> defaultdict[Source, Line]:
    lines: defaultdict[Source, Line] = defaultdict(Line)
    program = plan.program
    distinct = {
        (node.origin.source, program.types[value], plan.numbers[program.slots[value]]): value
        for node in program.nodes
        for value in node.outputs
    }
    for (source, _, _), value in distinct.items():
        lines[source].tensors.add(_text(plan, value))
    for found in plan.collectives:
        lines[found.source].collectives[found.name] += found.total_bytes
    return lines


def _text(plan: Plan, value: Value) -> str:
    return str(plan.tensor(value, effective(plan.layout_of(value))))


def _apart(line: Line, other: Line) -> Line:
    return Line(line.tensors - other.tensors, line.collectives, line.seconds)


def _size(change: Change) -> tuple[float, int]:
    _, old, new = change
    return abs((new.seconds or 0) - (old.seconds or 0)), abs(new.bytes_sent - old.bytes_sent)


def _findings_only_in(plan: Plan, other: Plan) -> list[Finding]:
    shared = {(found.kind, found.source) for found in findings_of(other)}
    return [found for found in findings_of(plan) if (found.kind, found.source) not in shared]

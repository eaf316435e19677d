"""What a finding is, and when it matters."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shardsim.program.source import Source
from shardsim.words import format_bytes

LEAST_SHARE = 0.1
"""A kind of trouble is reported once it makes up this much of the memory, the traffic or the FLOPs."""

MEMORY, TRAFFIC, FLOPS, VALUES = "memory", "traffic", "flops", "values"


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    source: Source
    fix: str
    resource: str
    """What it costs: `memory`, `traffic`, `flops`, or the correctness of `values`."""
    amount: float
    """Bytes or FLOPs, for one device and one call."""
    share: float
    """`amount`, relative to the whole program."""
    count: int = 1
    """How many tensors or ops on this line have the trouble. The message tells of the costliest."""

    @property
    def cost(self) -> str:
        share = f"{self.share:.0%}"
        return {
            MEMORY: f"{format_bytes(self.amount)} per device, {share} of the peak",
            TRAFFIC: f"{format_bytes(self.amount)} sent per device",
            FLOPS: f"{self.amount:.3g} FLOPs per device, {share} of all",
            VALUES: "wrong results, with no error",
        }[self.resource]

    def to_dict(self) -> dict[str, Any]:
        where = {"source": str(self.source), "file": self.source.file, "line": self.source.line}
        return vars(self) | where | {"cost": self.cost}

    def __str__(self) -> str:
        more = f" (and {self.count - 1:,} more like it)" if self.count > 1 else ""
        where = f"{self.source}: " if self.source else ""
        return f"{where}{self.kind}: {self.message}{more}. Cost: {self.cost}. Fix: {self.fix}."


def gathered_up(cases: Iterable[Finding]) -> tuple[Finding, ...]:
    """One finding for each kind and line. A trouble spread thinly over many lines still counts."""
    kinds: defaultdict[tuple[str, str], defaultdict[object, list[Finding]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for case in cases:
        kinds[case.kind, case.resource][case.source.file, case.source.line].append(case)
    findings = []
    for lines in kinds.values():
        merged = list(map(_merged, lines.values()))
        if sum(found.share for found in merged) >= LEAST_SHARE:
            largest = max(found.share for found in merged)
            findings += [found for found in merged if found.share >= LEAST_SHARE * largest]
    return tuple(sorted(findings, key=lambda found: -found.share))


def _merged(cases: list[Finding]) -> Finding:
    amount, share = sum(case.amount for case in cases), sum(case.share for case in cases)
    worst = max(cases, key=lambda case: case.share)
    return dataclasses.replace(worst, amount=amount, share=min(share, 1.0), count=len(cases))

"""What a search hands back."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jax.sharding import PartitionSpec

from shardsim.cost.estimate import Estimate
from shardsim.explore.search.constraints import Constraint, short_spec
from shardsim.explore.search.runners_up import RunnerUp
from shardsim.layout.mesh import Mesh
from shardsim.planning.plan import FORMAT_VERSION, Plan
from shardsim.shown import Shown
from shardsim.words import format_bytes


@dataclass(frozen=True, repr=False)
class Found(Shown):
    mesh: dict[str, int]
    in_specs: tuple[Any, ...]
    """Shaped like the arguments."""
    fn: Callable[..., Any]
    """The function with its constraints, for arguments of the shapes that were searched."""
    plan: Plan
    """The prediction for `fn` and `in_specs`."""
    estimate: Estimate
    traffic: int
    """`plan.bytes_sent`, but with each reduce-scatter counted as an all-reduce."""
    constraints: tuple[Constraint, ...]
    """Those inside the function. `fn` also constrains the results that must keep a layout."""
    runners_up: tuple[RunnerUp, ...]
    is_complete: bool
    """False if the time limit cut the search short."""

    @property
    def patterns(self) -> list[tuple[str, PartitionSpec]]:
        """`in_specs` as regular expressions on paths, which `predict` also takes."""
        return patterns_for({path: short_spec(x) for path, x in self.plan.arguments.items() if x.shape})

    def to_code(self) -> str:
        """Python to paste. The constraints are comments, each naming its line."""
        lines = [f"mesh = {self.mesh!r}", "in_specs = ["]
        lines += [f"    ({_literal(pattern)}, {spec_code(spec)})," for pattern, spec in self.patterns]
        lines.append("]")
        for constraint in self.constraints:
            where = f"# {constraint.source}, on {constraint.place}, {constraint.tensor}:"
            lines += [
                " ".join(where.split()),
                f"#     jax.lax.with_sharding_constraint(..., {spec_code(constraint.spec)})",
            ]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "name": self.plan.program.name,
            "mesh": self.mesh,
            "in_specs": {path: list(short_spec(x)) for path, x in self.plan.arguments.items()},
            "patterns": [[pattern, list(spec)] for pattern, spec in self.patterns],
            "constraints": [constraint.to_dict() for constraint in self.constraints],
            "estimate": self.estimate.to_dict(),
            "bytes_sent": self.plan.bytes_sent,
            "traffic": self.traffic,
            "runners_up": [runner._asdict() for runner in self.runners_up],
            "is_complete": self.is_complete,
        }

    def __str__(self) -> str:
        return self.to_code()

    def __repr__(self) -> str:
        sent = f"{format_bytes(self.plan.bytes_sent)} sent per device"
        return (
            f"<Found {Mesh(self.mesh)} with {len(self.constraints)} constraints, {sent}: {self.estimate!r}>"
        )


def spec_code(spec: PartitionSpec) -> str:
    return f"P({', '.join(map(repr, spec))})"


def _literal(pattern: str) -> str:
    return f"r'{pattern}'" if pattern.isprintable() and "'" not in pattern else repr(pattern)


def patterns_for(specs: Mapping[str, PartitionSpec]) -> list[tuple[str, PartitionSpec]]:
    """One pattern for each spec, made of the shortest endings that tell its paths from the others."""
    endings = {path: _endings(path) for path in specs}
    meanings: defaultdict[str, set[PartitionSpec]] = defaultdict(set)
    for path, spec in specs.items():
        for ending in endings[path]:
            meanings[ending].add(spec)
    chosen: defaultdict[PartitionSpec, dict[str, None]] = defaultdict(dict)
    for path, spec in specs.items():
        chosen[spec][next(ending for ending in endings[path] if len(meanings[ending]) == 1)] = None
    return [(f"(^|/)({'|'.join(found)})$", spec) for spec, found in chosen.items()]


def _endings(path: str) -> list[str]:
    """Most general first: with any numbers, then with its own, then the whole path alone."""
    keys = [re.escape(key) for key in path.split("/")]
    general = [re.sub(r"\d+", r"\\d+", key) for key in keys]
    return [
        *("/".join(x[-n:]) for x in (general, keys) for n in range(1, len(keys) + 1)),
        f"^{'/'.join(keys)}",
    ]

"""What a prediction says about one op."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shardsim.layout.dtypes import DType, short_name
from shardsim.layout.tensor import Tensor
from shardsim.planning.resharding.hops import REDUCE_SCATTER
from shardsim.program.source import Source
from shardsim.shown import Shown
from shardsim.words import format_bytes

if TYPE_CHECKING:
    from shardsim.planning.plan import Plan

Tensors = tuple[Tensor, ...]


@dataclass(frozen=True)
class Collective:
    kind: str
    """`all-reduce`, `all-gather`, `reduce-scatter`, `all-to-all` or `collective-permute`."""
    axes: tuple[str, ...]
    dtype: DType
    bytes_sent: int
    """By one device in one call, with ring algorithms."""
    count: int = 1
    """Calls, with loops multiplied out: 1 where the trip count is unknown, 0 in a cheaper branch."""
    source: Source = field(default_factory=Source)
    reason: str = ""
    direction: str = "forward"
    """`backward` if differentiation made the op that causes it."""

    @property
    def name(self) -> str:
        """Such as `all-gather(data)`."""
        return f"{self.kind}({','.join(self.axes)})"

    @property
    def whole_axes(self) -> tuple[str, ...]:
        """The mesh axes that it runs over, in whole or in part."""
        return tuple(dict.fromkeys(axis.partition(":(")[0] for axis in self.axes))

    @property
    def total_bytes(self) -> int:
        return self.bytes_sent * self.count

    @property
    def as_all_reduce(self) -> int:
        """`total_bytes` on the CPU, which emits an all-reduce for a reduce-scatter."""
        return self.total_bytes * (2 if self.kind == REDUCE_SCATTER else 1)

    def to_dict(self) -> dict[str, Any]:
        fields = vars(self) | {"axes": list(self.axes), "dtype": short_name(self.dtype)}
        return fields | {"source": str(self.source), "file": self.source.file, "line": self.source.line}

    def __str__(self) -> str:
        times = f" x{self.count}" if self.count != 1 else ""
        return f"{self.name} {format_bytes(self.bytes_sent)}{times}"


class Step(Shown):
    """One op in four stages, with the collectives between them.

    The tensors are `given` in some layouts, and resharded to the `inputs` that the op needs. It
    computes `outputs`, which may be partial, and those are reduced and resharded to the `results`.
    """

    op: str
    given: Tensors
    inputs: Tensors
    outputs: Tensors
    results: Tensors
    plan: "Plan"
    """The plan that it is part of. For a step from `infer`, that holds this op alone."""
    source: Source
    collectives: tuple[Collective, ...]
    doubt: str | None = None
    """Why its cost is unknown or only rough."""

    @property
    def bytes_sent(self) -> int:
        return sum(collective.total_bytes for collective in self.collectives)

    def to_dict(self) -> dict[str, Any]:
        stages = {
            stage: list(map(str, getattr(self, stage))) for stage in ("given", "inputs", "outputs", "results")
        }
        collectives = [collective.to_dict() for collective in self.collectives]
        return {
            "op": self.op,
            "source": str(self.source),
            **stages,
            "collectives": collectives,
            "doubt": self.doubt,
        }

    def __repr__(self) -> str:
        def changes(before: Tensors, after: Tensors) -> str:
            return ", ".join(str(a) if a == b else f"{a} => {b}" for a, b in zip(before, after))

        sends = f"  with {', '.join(map(str, self.collectives))}" if self.collectives else ""
        return (
            f"{self.op}({changes(self.given, self.inputs)}) -> {changes(self.outputs, self.results)}{sends}"
        )

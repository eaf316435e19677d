"""What a check found."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp

from shardsim.planning.infer import OpStep
from shardsim.planning.plan import FORMAT_VERSION, Plan
from shardsim.planning.resharding.hops import ALL_REDUCE, REDUCE_SCATTER
from shardsim.planning.step import Collective, Step, Tensors
from shardsim.program.source import Source
from shardsim.shown import Shown
from shardsim.words import first_of, format_bytes

TRAFFIC_TOLERANCE, TRAFFIC_SLACK = 0.1, 64


class Difference(NamedTuple):
    what: str
    """`values`, `layout` or `traffic`."""
    cause: str
    source: Source = Source()

    def __str__(self) -> str:
        return f"{self.what}{f' at {self.source}' if self.source else ''}: {self.cause}"


class Flow(NamedTuple):
    """The bytes of one kind of collective over some axes, as this platform emits them."""

    kind: str
    axes: str
    predicted: int
    compiled: int

    @property
    def matches(self) -> bool:
        return _is_close(self.predicted, self.compiled)


class Side(NamedTuple):
    """The prediction, or XLA's own choice."""

    layouts: Tensors = ()
    """The results'; for a step inferred in reverse, the inputs'."""
    collectives: tuple[Collective, ...] = ()

    @property
    def bytes_sent(self) -> int:
        return sum(collective.total_bytes for collective in self.collectives)

    def to_dict(self) -> dict[str, Any]:
        collectives = [collective.to_dict() for collective in self.collectives]
        return {
            "layouts": list(map(str, self.layouts)),
            "collectives": collectives,
            "bytes_sent": self.bytes_sent,
        }


@dataclass(repr=False)
class Report(Shown):
    """Each verdict is None where that was not tried, and `notes` then says why."""

    subject: Step | Plan
    policy: str
    devices: str = ""
    values_match: bool | None = None
    layouts_match: bool | None = None
    traffic_matches: bool | None = None
    predicted: Side = field(default_factory=Side)
    xla: Side = field(default_factory=Side)
    flows: list[Flow] = field(default_factory=list)
    values_compared: int = 0
    """How many values had their layouts compared, intermediates included."""
    differences: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """The values match and, under the `xla` policy, the layouts too. Something must have been tried."""
        verdicts = [self.values_match, self.layouts_match if self.policy == "xla" else None]
        return True in verdicts and False not in verdicts

    def __bool__(self) -> bool:
        return self.ok

    @property
    def step(self) -> OpStep:
        """The subject, where it is known to be a single op."""
        assert isinstance(self.subject, OpStep)
        return self.subject

    def compare_traffic(self, on_cpu: bool) -> None:
        """Compares the totals, and names each kind and axis on which the two sides part."""
        ours, theirs = (self._by_kind(side.collectives, on_cpu) for side in (self.predicted, self.xla))
        self.flows = [Flow(*key, ours[key], theirs[key]) for key in ours | theirs]
        self.traffic_matches = _is_close(*self.bytes_compared)
        widest_first = sorted(self.flows, key=lambda flow: -abs(flow.predicted - flow.compiled))
        for rank, flow in enumerate(widest_first):
            if not flow.matches or not (rank or self.traffic_matches):  # small gaps can add up
                sizes = format_bytes(flow.predicted), format_bytes(flow.compiled)
                cause = f"{flow.kind} over {flow.axes}: {sizes[0]} predicted, XLA sends {sizes[1]}"
                line = self._parting_line(flow.kind, flow.axes, on_cpu)
                self.differences.append(Difference("traffic", cause, line))

    @property
    def bytes_compared(self) -> tuple[int, int]:
        """Predicted and compiled, as this platform emits them."""
        return sum(flow.predicted for flow in self.flows), sum(flow.compiled for flow in self.flows)

    def _by_kind(self, collectives: Sequence[Collective], on_cpu: bool) -> Counter[tuple[str, str]]:
        sent: Counter[tuple[str, str]] = Counter()
        for collective in collectives:
            kind, axes, size = self._as_emitted(collective, on_cpu)
            sent[kind, axes] += size
        return sent

    def _as_emitted(self, collective: Collective, on_cpu: bool) -> tuple[str, str, int]:
        """Its kind, whole axes and bytes, with the CPU's own artefacts applied to both sides alike."""
        kind, size = collective.kind, collective.total_bytes
        if on_cpu and kind == REDUCE_SCATTER:
            kind, size = ALL_REDUCE, 2 * size
            self.note(
                "The CPU has no reduce-scatter, so each is compared as an all-reduce of twice the bytes."
            )
        if on_cpu and (width := _width_on_cpu(collective)) != collective.dtype.itemsize:
            size = size * width // collective.dtype.itemsize
            self.note(f"The CPU widens {collective.dtype} collectives, so they are compared at its width.")
        return kind, ",".join(collective.whole_axes), size

    def _parting_line(self, kind: str, axes: str, on_cpu: bool) -> Source:
        """The first line on which the two sides send different amounts of this."""
        balance: Counter[Source] = Counter()
        for sign, side in ((1, self.predicted), (-1, self.xla)):
            for collective in side.collectives:
                *key, size = self._as_emitted(collective, on_cpu)
                balance[collective.source] += sign * size * (key == [kind, axes])
        return next(
            (source for source, size in balance.items() if source and abs(size) > TRAFFIC_SLACK), Source()
        )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def to_dict(self) -> dict[str, Any]:
        verdicts = ("ok", "values_match", "layouts_match", "traffic_matches")
        return {
            "format": FORMAT_VERSION,
            "subject": repr(self.subject),
            "policy": self.policy,
            "devices": self.devices,
            **{name: getattr(self, name) for name in verdicts},
            "predicted": self.predicted.to_dict(),
            "xla": self.xla.to_dict(),
            "differences": [difference._asdict() for difference in self.differences],
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        words = {True: "match", False: "DIFFER", None: "not tried"}
        verdicts = {
            "values": self.values_match,
            "layouts": self.layouts_match,
            "traffic": self.traffic_matches,
        }
        head = f"{'ok' if self.ok else 'NOT OK'} on {self.devices}: " + ", ".join(
            f"{k} {words[v]}" for k, v in verdicts.items()
        )
        differences = first_of(self.differences, 10, "differences")
        return "\n  ".join([head, repr(self.subject), *differences, *self.notes])


def _is_close(ours: float, theirs: float) -> bool:
    return abs(ours - theirs) <= TRAFFIC_TOLERANCE * theirs + TRAFFIC_SLACK


def _width_on_cpu(collective: Collective) -> int:
    dtype = collective.dtype
    if dtype == jnp.bfloat16:
        return 4
    return 2 if dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating) else dtype.itemsize

"""How long a plan's collectives take, and how much of that compute hides."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from shardsim.cost.chips import Chip
from shardsim.cost.network import Price, price_of
from shardsim.cost.roles import awaited_values, computed_values
from shardsim.cost.sizes import once_per_plan
from shardsim.cost.topology import Placement
from shardsim.layout.axes import Axes
from shardsim.planning.plan import Plan
from shardsim.program.graph import Scope

_COMBINED_BYTES = 256 * 2**20
"""XLA merges alike collectives that nothing is waiting for. This is the size taken for one merged call."""


@dataclass(eq=False)
class Stream:
    """Alike collectives in one scope."""

    scope: Scope
    kind: str
    axes: Axes
    can_hide: bool
    """Weights can be fetched early and gradients sent late. Activations hold up the next product."""
    nodes: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)

    @functools.cached_property
    def bytes(self) -> int:
        return sum(self.sizes)

    @property
    def calls(self) -> int:
        merged = math.ceil(self.bytes / _COMBINED_BYTES)
        return min(len(self.sizes), merged) if self.can_hide else len(self.sizes)


@once_per_plan
def streams_of(plan: Plan) -> list[Stream]:
    program = plan.program
    computed, awaited = computed_values(program), awaited_values(program)
    streams: dict[tuple[Scope, str, Axes, bool], Stream] = {}
    for index, is_before, position, message, scope in plan.traffic.transfers:
        node = program.nodes[index]
        value = (node.inputs if is_before else node.outputs)[position]
        key = scope, message.send.kind, message.send.axes, value not in computed or value not in awaited
        stream = streams.get(key) or streams.setdefault(key, Stream(*key))
        stream.nodes.append(index)
        stream.sizes.append(message.send.elements * message.dtype.itemsize)
    return list(streams.values())


def time_streams(plan: Plan, chip: Chip, busy: Mapping[Scope, float]) -> dict[Stream, tuple[float, float]]:
    """Each stream's seconds in one run of its scope: in all, and exposed.

    `busy` has each scope's own compute. XLA overlaps nothing across the edge of a loop.
    """
    placement = Placement(plan.mesh.axes, chip)

    @functools.cache
    def price(kind: str, axes: Axes) -> Price:
        return price_of(kind, placement.spread(axes), chip)

    times: dict[Stream, tuple[float, float]] = {}
    offered: defaultdict[Scope, float] = defaultdict(float)
    for stream in streams_of(plan):
        latency, per_byte, per_byte_blocking = price(stream.kind, stream.axes)
        seconds = latency * stream.calls + per_byte * stream.bytes
        times[stream] = seconds + per_byte_blocking * stream.bytes, seconds * stream.can_hide
        offered[stream.scope] += seconds * stream.can_hide
    saved = {
        scope: chip.efficiency.overlap * min(1, busy[scope] / seconds) if seconds else 0
        for scope, seconds in offered.items()
    }
    return {stream: (total, total - free * saved[stream.scope]) for stream, (total, free) in times.items()}

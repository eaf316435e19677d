"""How long a plan's collectives take, and how much of that compute hides."""

import functools
from collections import defaultdict
from collections.abc import Mapping

from shardsim.cost.chips import Chip
from shardsim.cost.network import Price, price_of
from shardsim.cost.streams import Stream, streams_of
from shardsim.cost.topology import Placement
from shardsim.layout.axes import Axes
from shardsim.planning.plan import Plan
from shardsim.program.graph import Scope


def time_streams(plan: Plan, chip: Chip, busy: Mapping[Scope, float]) -> dict[Stream, tuple[float, float]]:
    """Each stream's seconds in one run of its scope: in all, and exposed.

    `busy` has each scope's own compute. XLA overlaps nothing across the edge of a loop.
    """
    placement, efficiency = Placement(plan.mesh.axes, chip), chip.efficiency

    @functools.cache
    def price(kind: str, axes: Axes) -> Price:
        return price_of(kind, placement.spread(axes), chip)

    times: dict[Stream, tuple[float, float]] = {}
    beside: defaultdict[Scope, float] = defaultdict(float)
    for stream in streams_of(plan):
        latency, per_byte, per_byte_blocking = price(stream.kind, stream.axes)
        waiting, moving = latency * stream.calls, per_byte * stream.bytes
        overlapping = moving * efficiency.pipelining if stream.is_awaited else waiting + moving
        times[stream] = waiting + moving + per_byte_blocking * stream.bytes, overlapping
        beside[stream.scope] += overlapping
    saved = {
        scope: efficiency.overlap * min(1, busy[scope] / seconds)
        for scope, seconds in beside.items()
        if seconds
    }
    return {
        stream: (total, total - overlapping * saved.get(stream.scope, 0))
        for stream, (total, overlapping) in times.items()
    }

"""The cost model, taken apart into terms that a solver can add up."""

import functools
from typing import NamedTuple

import numpy as np

from shardsim.cost.chips import Chip
from shardsim.cost.network import Price, price_of
from shardsim.cost.roofline import work_of
from shardsim.cost.streams import COMBINED_BYTES
from shardsim.cost.topology import Placement
from shardsim.layout.axes import Axes
from shardsim.layout.mesh import Mesh
from shardsim.planning.partitioning import Partition
from shardsim.planning.plan import Plan
from shardsim.planning.resharding.hops import ALL_REDUCE, REDUCE_SCATTER, Hops
from shardsim.rules.op import Op

BUSY, FLOPS, SENDING, OVERLAPPING, TRAFFIC = range(5)
"""Kernels' seconds and FLOPs; collectives' seconds, those that can run beside kernels, and their bytes."""
MOMENTS = 4
"""The terms after those are the bytes in memory at this many moments of the program."""
MEMORY = slice(TRAFFIC + 1, TERMS := TRAFFIC + 1 + MOMENTS)
_LEAST_SHARE_OF_A_CALL = 0.25

Terms = tuple[float, float, float, float, float]


class Sharing(NamedTuple):
    """How many nodes, this one included, pay for one sum across devices."""

    terms: int = 1
    """Their partial results are added up first."""
    calls: int = 1
    """Their sums are sent in one call."""


ALONE = Sharing()


def traffic_of(plan: Plan) -> int:
    """Bytes sent, with a reduce-scatter as the all-reduce that XLA emits and only some backends fuse."""
    counts = plan.traffic.counts
    return sum(
        round(t.message.bytes_sent) * counts[t.scope] * _passes(t.message.send.kind)
        for t in plan.traffic.transfers
    )


def _passes(kind: str) -> int:
    return 2 if kind == REDUCE_SCATTER else 1


def time_forms(chip: Chip) -> np.ndarray:
    """Two rows of weights. The step time is the larger sum: overlap ends where either side runs out."""
    forms = np.zeros((2, TERMS))
    forms[:, [BUSY, SENDING]] = 1
    forms[[0, 1], [OVERLAPPING, BUSY]] -= chip.efficiency.overlap
    return forms


class Prices:
    def __init__(self, mesh: Mesh, chip: Chip) -> None:
        self.chip, placement = chip, Placement(mesh.axes, chip)
        self.seconds_per_byte = 1 / (chip.memory_bandwidth * chip.efficiency.memory)

        @functools.cache
        def price(kind: str, axes: Axes) -> Price:
            return price_of(kind, placement.spread(axes), chip)

        self._price = price

    def of_work(self, op: Op, part: Partition) -> tuple[float, float]:
        """The seconds and FLOPs of a product."""
        flops, computing, size = work_of(self.chip, op, part)
        return max(computing, size * self.seconds_per_byte), flops

    def of_hops(self, hops: Hops, itemsize: int, is_awaited: bool, sharing: Sharing = ALONE) -> Terms:
        sending = overlapping = traffic = 0.0
        for hop in hops:
            for send in hop.sends():
                width = itemsize if send.dtype is None else send.dtype.itemsize
                size = send.elements * width
                share, company = sharing if send.kind in (ALL_REDUCE, REDUCE_SCATTER) else ALONE
                latency, per_byte, per_byte_blocking = self._price(send.kind, send.axes)
                least = share / max(share, company) if is_awaited else _LEAST_SHARE_OF_A_CALL
                calls = min(1, max(size / COMBINED_BYTES, least))
                waiting, moving = latency * calls, per_byte * size
                sending += (waiting + moving + per_byte_blocking * size) / share
                overlapping += (
                    moving * self.chip.efficiency.pipelining if is_awaited else waiting + moving
                ) / share
                traffic += send.bytes_sent(width) * _passes(send.kind)
        return 0, 0, sending, overlapping, traffic

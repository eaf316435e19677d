"""How long one collective takes, given where its group of devices sits."""

import math
from typing import NamedTuple

from shardsim.cost.chips import Chip
from shardsim.cost.topology import Spread
from shardsim.planning.resharding.hops import ALL_REDUCE, ALL_TO_ALL, PERMUTE


class Price(NamedTuple):
    """Seconds: once per call, and per byte of the larger of the operand and the result."""

    latency: float
    per_byte: float
    per_byte_blocking: float = 0.0
    """Between slices the hosts carry the bytes, and that is taken to overlap with nothing."""


def price_of(kind: str, spread: Spread, chip: Chip) -> Price:
    passes = 2 if kind == ALL_REDUCE else 1
    inside = passes * _link_load(kind, spread, chip) / (chip.link_bandwidth * chip.efficiency.link)
    between = passes * _network_load(kind, spread) / (chip.network_bandwidth * chip.efficiency.network)
    latency = chip.launch_seconds + passes * _latency(kind, spread, chip)
    return Price(latency, inside, between) if chip.torus else Price(latency, max(inside, between))


def _link_load(kind: str, spread: Spread, chip: Chip) -> float:
    """The share of the buffer that crosses the busiest link."""
    if not spread.runs:
        return 0
    sent = 1 if kind == PERMUTE else 1 - 1 / spread.inside
    if not chip.torus:
        return sent
    if kind == PERMUTE:
        return max(run.spacing for run in spread.runs)
    if kind == ALL_TO_ALL:  # a quarter of all the bytes cross the middle of each line, each way
        return max(run.length * run.spacing / (8 if run.is_ring else 4) for run in spread.runs)
    return sent / sum((2 if run.is_ring else 1) / run.spacing for run in spread.runs)


def _network_load(kind: str, spread: Spread) -> float:
    """The share that leaves each chip's domain. Gathers and sums split it among the members there."""
    if kind == PERMUTE:
        return (spread.domains > 1) / spread.inside
    return (1 - 1 / spread.domains) / (1 if kind == ALL_TO_ALL else spread.inside)


def _latency(kind: str, spread: Spread, chip: Chip) -> float:
    if chip.torus:
        hops = sum(run.spacing * (run.length // 2 if run.is_ring else run.length - 1) for run in spread.runs)
    else:
        hops = spread.inside - 1
    crossings: float = spread.domains - 1
    if kind == PERMUTE:
        hops, crossings = min(hops, 1), min(crossings, 1)
    elif kind == ALL_TO_ALL and not chip.torus:  # a chip posts to each peer in turn, and nothing is passed on
        crossings = min(crossings, 1)
    elif kind == ALL_REDUCE or chip.torus:  # a tree joins the domains
        crossings = math.log2(spread.domains)
    else:  # one ring passes through every chip of every node
        hops *= spread.domains
    return hops * chip.hop_seconds + crossings * chip.network_seconds

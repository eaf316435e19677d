"""`estimate`: how long one call of a plan takes on a chip, and whether it fits."""

import functools
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from shardsim.cost.chip_files import ChipLike, chip_of
from shardsim.cost.chips import Chip
from shardsim.cost.flops import is_heavy
from shardsim.cost.fusion import is_rename
from shardsim.cost.kernels import kernels_of
from shardsim.cost.memory import memory_of
from shardsim.cost.overlap import time_streams
from shardsim.cost.roofline import needed_flops, roofline
from shardsim.errors import ShardsimError
from shardsim.planning.plan import FORMAT_VERSION, Plan
from shardsim.program.scopes import runs_of
from shardsim.program.source import Source
from shardsim.rules.op import Family
from shardsim.shown import Shown
from shardsim.words import format_bytes, format_seconds

_UNCOUNTED = (Family.BY_RULE, Family.FFT, Family.REPLICATED, Family.SORT)
_SAFE_SHARE = 0.75
_TIGHT = "under a quarter of the memory is left, and XLA may need that much more than the predicted peak"


class Estimate(Shown):
    """`seconds` is the sum of `compute`, `memory_traffic` and `exposed_communication`."""

    compute: float
    """Seconds in kernels that wait for the matrix unit."""
    memory_traffic: float
    """Seconds in kernels that wait for memory."""
    exposed_communication: float
    communication: float
    """Seconds of all collectives, hidden or not."""
    flops: float
    """Done by one device."""
    model_flops: float
    """Of all devices, less padding, repeated work and rematerialisation."""

    def __init__(self, plan: Plan, chip: Chip) -> None:
        self.plan, self.chip = plan, chip
        kernels = kernels_of(plan.program)
        flops, computing, moving = roofline(plan, chip)
        seconds = np.maximum(computing, moving)
        busy = dict(zip(kernels.scopes, np.bincount(kernels.scope_numbers, seconds, len(kernels.scopes))))
        streams = time_streams(plan, chip, busy)
        for stream, (_, exposed) in streams.items():
            busy[stream.scope] += exposed
        runs = runs_of(plan.program, busy)
        counts = np.array([runs[scope] for scope in kernels.scopes], float)[kernels.scope_numbers]

        self._kernel_seconds = seconds * counts
        self._exposed = {stream: exposed * runs[stream.scope] for stream, (_, exposed) in streams.items()}
        self.compute = float(self._kernel_seconds[computing >= moving].sum())
        self.memory_traffic = float(self._kernel_seconds[computing < moving].sum())
        self.exposed_communication = float(sum(self._exposed.values()))
        self.communication = float(sum(total * runs[stream.scope] for stream, (total, _) in streams.items()))
        self.flops, self.model_flops = float(flops @ counts), float(needed_flops(plan) @ counts)

    @property
    def parts(self) -> dict[str, float]:
        return {
            "compute": self.compute,
            "memory": self.memory_traffic,
            "communication": self.exposed_communication,
        }

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def bound(self) -> str:
        """`compute`, `memory` or `communication`. Collectives that outlast the compute bound the step."""
        if self.communication > self.compute + self.memory_traffic:
            return "communication"
        return max(self.parts, key=self.parts.__getitem__)

    @property
    def peak_memory(self) -> int:
        return memory_of(self.plan).peak

    @property
    def fits(self) -> bool:
        return self.peak_memory <= self.chip.memory

    @property
    def mfu(self) -> float:
        """`model_flops` as a share of what the chips could do in the time."""
        return self.model_flops / (self.seconds * self.plan.mesh.size * self.chip.flops or 1)

    @property
    def by_collective(self) -> dict[str, float]:
        """Exposed seconds, most first, under names such as `all-gather(fsdp)`."""
        found: defaultdict[str, float] = defaultdict(float)
        for stream, seconds in self._exposed.items():
            found[f"{stream.kind}({','.join(map(str, self.plan.mesh.in_order(stream.axes)))})"] += seconds
        return dict(Counter(found).most_common())

    @functools.cached_property
    def by_source(self) -> dict[Source, float]:
        """Seconds by line, most first. A fused group counts towards the line of its last op."""
        nodes = self.plan.program.nodes
        found: defaultdict[Source, float] = defaultdict(float)
        for index, seconds in zip(kernels_of(self.plan.program).nodes, self._kernel_seconds.tolist()):
            found[nodes[index].origin.source] += seconds
        for stream, seconds in self._exposed.items():
            for index, size in zip(stream.nodes, stream.sizes):
                found[nodes[index].origin.source] += seconds * size / (stream.bytes or 1)
        return dict(Counter(found).most_common())

    @functools.cached_property
    def caveats(self) -> tuple[str, ...]:
        """What the estimate leaves out or only guesses."""
        found = [_TIGHT] * (self.fits and self.peak_memory > _SAFE_SHARE * self.chip.memory)
        found += [f"{step.source}: {step.doubt}" for step in self.plan.unknown]
        for node in self.plan.program.nodes:
            op = node.op
            if any(region.nodes and region.nodes[0].scope.trips is None for region in node.regions):
                found.append(f"{node.origin.source}: the loop's trip count is unknown, so one trip is timed")
            elif op.family in _UNCOUNTED and any(op.shapes) and not (is_heavy(op) or is_rename(op)):
                found.append(f"{node.origin.source}: {op.name} is timed by its bytes, not its arithmetic")
        return tuple(dict.fromkeys(found))

    def to_dict(self) -> dict[str, Any]:
        names = (
            "seconds compute memory_traffic exposed_communication communication bound mfu fits peak_memory"
        )
        figures = {name: getattr(self, name) for name in [*names.split(), "flops", "model_flops"]}
        return {
            "format": FORMAT_VERSION,
            "chip": self.chip.name,
            **figures,
            "by_collective": self.by_collective,
            "caveats": [*self.caveats],
        }

    def __repr__(self) -> str:
        room = f"{format_bytes(self.peak_memory)} of {format_bytes(self.chip.memory)}"
        return (
            f"<Estimate on {self.chip.name}: {format_seconds(self.seconds)}, bound by {self.bound}, "
            f"MFU {self.mfu:.0%}, {'fits in' if self.fits else 'does not fit:'} {room}>"
        )


def estimate(plan: Plan, chip: ChipLike) -> Estimate:
    """The time of one call on `chip`: a name such as `"tpu-v5p"`, a JSON file, or a `Chip`."""
    if not isinstance(plan, Plan):
        raise ShardsimError(f"estimate takes a Plan, not a {type(plan).__name__}. Call predict first.")
    return Estimate(plan, chip_of(chip))

"""Work and room that go to padding, or to doing the same thing on several devices."""

import functools
from collections.abc import Iterator
from math import prod

from shardsim.cost.findings.base import FLOPS, MEMORY, Finding
from shardsim.cost.flops import flops_of, local_shapes
from shardsim.cost.kernels import kernels_of
from shardsim.cost.memory import memory_of
from shardsim.layout.axes import Axes, count, without
from shardsim.planning.partitioning import Partition
from shardsim.planning.plan import Plan, PlanStep
from shardsim.rules.op import Op

_PAD = "make the dimension a multiple of the axis size, or split another"


def wasted_flops(plan: Plan) -> Iterator[Finding]:
    nodes, counts = plan.program.nodes, plan.traffic.counts

    @functools.cache
    def work(op: Op, part: Partition, manual: frozenset[str]) -> tuple[float, float, Axes]:
        """One device's FLOPs, those of them that are not padding, and the axes that split nothing."""
        free = tuple(axis for axis in plan.mesh.spanning_axes if axis.name not in manual)
        layouts = (*(held.overall_layout for held in part.inputs), *part.outputs)
        idle = without(free, [axis for layout in layouts for axes in layout for axis in axes])
        return flops_of(op, local_shapes(op, part)), flops_of(op, op.shapes) * count(idle) / count(free), idle

    heavy = [
        (
            index,
            counts[nodes[index].scope],
            *work(nodes[index].op, plan.partitions[index], nodes[index].manual),
        )
        for _, index in kernels_of(plan.program).heavy
    ]
    total = sum(runs * flops for _, runs, flops, _, _ in heavy) or 1
    for index, runs, flops, unpadded, idle in heavy:
        if not idle and flops <= unpadded * 1.001:
            continue
        step = PlanStep(plan, index)
        what = f"{step.op} of {' and '.join(map(str, step.inputs[:2]))}"
        if idle:
            axes, extra = ",".join(map(str, idle)), runs * unpadded * (1 - 1 / count(idle))
            fix = f"split the batch or a weight over {axes} too, or give its devices to another axis"
            message = f"{what} is repeated by the {count(idle):,} devices along {axes}"
            yield Finding("repeated-compute", message, step.source, fix, FLOPS, extra, extra / total)
        if flops > unpadded * 1.001:
            message, extra = f"{what} is {1 - unpadded / flops:.0%} padding", runs * (flops - unpadded)
            yield Finding("padding", message, step.source, _PAD, FLOPS, extra, extra / total)


def padded_storage(plan: Plan) -> Iterator[Finding]:
    memory = memory_of(plan)
    for buffer in memory.live:
        tensor = buffer.tensor
        if not tensor.is_even:
            padding = 1 - prod(tensor.shape) / (prod(tensor.local_shape) * prod(tensor.shards) or 1)
            message, extra = f"{tensor} ({buffer.name}) is {padding:.0%} padding", buffer.bytes * padding
            yield Finding("padding", message, buffer.source, _PAD, MEMORY, extra, extra / (memory.peak or 1))

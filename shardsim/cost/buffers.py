"""The buffers that a plan's collectives fill, which the program itself never names."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardsim.cost.flops import local_shapes
from shardsim.cost.fusion import fusion_of, is_rename
from shardsim.cost.lifetimes import BRING, DELIVER, TICKS, WORK, lifetimes_of
from shardsim.cost.sizes import bytes_of
from shardsim.layout.axes import Layout
from shardsim.planning.partitioning import Partition, with_hops
from shardsim.planning.plan import Plan
from shardsim.planning.resharding.grouping import tiles
from shardsim.planning.resharding.held import Held
from shardsim.program.graph import Value
from shardsim.rules.op import Family, Op


class Copy(NamedTuple):
    """A value in another layout or buffer than its own, from one tick to another."""

    start: int
    end: int
    bytes: int
    value: Value
    node: int
    layout: Layout
    is_gathered: bool = False
    """An operand, joined from its pieces."""


class _Move(NamedTuple):
    position: int
    layout: Layout
    bytes: int
    passing: int
    """The largest block on the way, if that is larger than both ends."""


def copies_of(plan: Plan) -> list[Copy]:
    program, fusion, lifetimes = plan.program, fusion_of(plan.program), lifetimes_of(plan.program)
    moves = functools.cache(_moves)
    brought: dict[object, Copy] = {}
    copies = []
    for index, part in with_hops(plan.partitions):
        node, tick = program.nodes[index], TICKS * index
        before, after = moves(node.op, part)
        for position, layout, size, passing in before:
            value = node.inputs[position]
            is_gathered = tiles(layout) < tiles(plan.layout_of(value))
            if passing:
                copies.append(Copy(tick + BRING, tick + BRING, passing, value, index, layout))
            if node.op.family is Family.HANDOVER and not is_rename(node.op):
                continue  # it lands in the result's own buffer
            scope = node.scope.hoisted(program.homes[value])
            end = lifetimes.last_read[node.outputs[0]] if index in fusion.fused else tick + WORK
            end = lifetimes.held_until(max(end, tick + WORK), node.scope, scope)
            start = min([tick, *(lifetimes.spans[s][0] for s in node.scope.outwards() if s.parent is scope)])
            # XLA makes each copy once, and keeps it for its last reader.
            key = program.twins[value], layout, scope
            first = brought.get(key) or Copy(start, end, size, value, index, layout, is_gathered)
            brought[key] = first._replace(end=max(first.end, end))
        for position, layout, size, passing in after:
            value = node.outputs[position]
            if index in fusion.fused:
                held = part.results[position]
                end = max(lifetimes.last_read[value], tick + DELIVER)
                copies.append(Copy(tick + DELIVER, end, held.block_bytes, value, index, held.layout))
            copies.append(Copy(tick + WORK, tick + DELIVER, max(size, passing), value, index, layout))
    return [*copies, *brought.values()]


def _moves(op: Op, part: Partition) -> tuple[list[_Move], list[_Move]]:
    """Operands as they are brought, and results as they are before delivery."""
    before = [
        _Move(position, held.overall_layout, held.block_bytes, largest * (largest > held.block_bytes))
        for position, held, largest in _sent(part.inputs)
    ]
    after = []
    for position, held, largest in _sent(part.results):
        size = bytes_of(local_shapes(op, part)[len(op.operands) + position], op.results[position].dtype)
        passing = largest * (largest > max(size, held.block_bytes))
        after.append(_Move(position, part.outputs[position], size, passing))
    return before, after


def _sent(tensors: Sequence[Held]) -> Iterator[tuple[int, Held, int]]:
    """Those that take part in a collective, each with the largest block that one handles."""
    for position, held in enumerate(tensors):
        if sizes := [send.elements for hop in held.hops for send in hop.sends()]:
            yield position, held, max(sizes) * held.itemsize

"""A plan's collectives as an accelerator runs them: reordered, merged, and sorted by what waits for them."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, field

from shardsim.cost.fusion import fusion_of, is_rename
from shardsim.cost.roles import awaited_values, computed_values, is_reduction, stages_of
from shardsim.cost.sizes import once_per_plan
from shardsim.layout.axes import Axes, count
from shardsim.planning.plan import Plan
from shardsim.planning.resharding.hops import ALL_REDUCE, REDUCE_SCATTER
from shardsim.program.graph import Program, Scope, Value

COMBINED_BYTES = 256 * 2**20
"""XLA merges alike collectives that nothing is waiting for. This is the size taken for one merged call."""


@dataclass(eq=False)
class Stream:
    """Alike collectives in one scope."""

    scope: Scope
    kind: str
    axes: Axes
    is_awaited: bool
    """Activations hold up the next product. Weights can be fetched early, and gradients sent late."""
    nodes: list[int] = field(default_factory=list)
    sizes: list[float] = field(default_factory=list)
    rounds: set[object] = field(default_factory=set)
    """XLA sends sums together if they do not wait for each other, as a batch's mean and variance."""

    @functools.cached_property
    def bytes(self) -> float:
        return sum(self.sizes)

    @property
    def calls(self) -> int:
        merged = min(len(self.sizes), math.ceil(self.bytes / COMBINED_BYTES))
        return max(len(self.rounds), merged) if self.is_awaited else merged


@once_per_plan
def streams_of(plan: Plan) -> list[Stream]:
    program, transfers = plan.program, plan.traffic.transfers
    computed, awaited, totals = computed_values(program), awaited_values(program), totals_of(program)
    scattered = {
        t[:3]: count(t.message.send.axes) for t in transfers if t.message.send.kind == REDUCE_SCATTER
    }
    streams: dict[tuple[Scope, str, Axes, bool], Stream] = {}
    summed, stages = set(), stages_of(program)
    for index, is_before, position, message, scope in transfers:
        node, (kind, axes, elements, _) = program.nodes[index], message.send
        value = (node.inputs if is_before else node.outputs)[position]
        size: float = elements * message.dtype.itemsize
        if kind == REDUCE_SCATTER:  # an all-reduce that follows it is sized for the piece already
            scattered.pop((index, is_before, position), None)
        if is_sum := kind in (ALL_REDUCE, REDUCE_SCATTER) and not is_before:
            # Partial terms of one total are added first, and reduced once.
            if (reduction := (totals.get(value, value), kind, axes, elements)) in summed:
                continue
            summed.add(reduction)
            if kind == ALL_REDUCE:  # it runs after the scatter, on that one's piece
                size /= scattered.get((index, is_before, position), 1)
        key = scope, kind, axes, value in computed and value in awaited
        stream = streams.get(key) or streams.setdefault(key, Stream(*key))
        stream.nodes.append(index)
        stream.sizes.append(size)
        stream.rounds.add(stages[index] if is_sum and is_reduction(node.op) else object())
    return list(streams.values())


@Program.derives
def totals_of(program: Program) -> dict[Value, Value]:
    """For each value that is only ever added to others, the total that it ends up in."""
    fusion = fusion_of(program)
    nodes = [program.nodes[index] for index in fusion.nodes]
    uses = Counter(fusion.same[value] for node in nodes for value in node.inputs)
    totals: dict[Value, Value] = {}
    for node in reversed(nodes):
        if node.op.name in ("add", "add_any") or is_rename(node.op):
            total = totals.get(node.outputs[0], node.outputs[0])
            totals.update((value, total) for value in fusion.inputs(node) if uses[value] == 1)
    return totals

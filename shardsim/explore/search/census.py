"""Counts the distinct pieces of work in a grouped program, so that each is priced once."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardsim.cost.fusion import fusion_of
from shardsim.cost.kernels import kernels_of
from shardsim.cost.lifetimes import TICKS, lifetimes_of
from shardsim.cost.roles import awaited_values, computed_values, is_reduction, stages_of
from shardsim.cost.sizes import bytes_of
from shardsim.cost.streams import totals_of
from shardsim.explore.search.groups import Groups, is_junction, tensors_of
from shardsim.explore.search.prices import MOMENTS, Sharing
from shardsim.program.graph import Program, Value
from shardsim.program.scopes import scopes_of
from shardsim.rules.op import Family, Op, Type


class Kind(NamedTuple):
    """Nodes that cost the same under any choices. Each tuple covers the operands, then the results."""

    op: Op
    views: tuple[int | None, ...]
    is_uniform: tuple[bool, ...]
    is_awaited: tuple[bool, ...]
    sharing: Sharing
    manual: frozenset[str]


class Reading(NamedTuple):
    """A value that junctions read. XLA reshards it once for all that need the same layout."""

    view: int
    type: Type
    is_awaited: bool
    readers: tuple[tuple[Kind, int], ...]


@dataclass
class Tally:
    runs: float = 0
    live: np.ndarray = field(default_factory=lambda: np.zeros(MOMENTS))
    """How many are in memory at each moment."""


class Census:
    def __init__(self, program: Program, groups: Groups, overwriting: set[Value]) -> None:
        """`overwriting` are the results that reuse a donated argument's memory."""
        self.program, self.groups = program, groups
        self.nodes: defaultdict[Kind, list[int]] = defaultdict(list)
        self.work: defaultdict[Kind, Tally] = defaultdict(Tally)
        self.readings: defaultdict[Reading, Tally] = defaultdict(Tally)
        self.values: defaultdict[tuple[int, Type], Tally] = defaultdict(Tally)
        """Here `runs` counts trips to memory, outside the products."""
        # Any branch of a cond may turn out the costliest, so all of them count.
        self._runs = {scope: scope.most_runs for scope in scopes_of(program)}
        self._moments = self._count_values(overwriting)
        self._count_nodes()

    def _count_values(self, overwriting: set[Value]) -> np.ndarray:
        """Returns the fullest tick of each part of the program."""
        program, view_of = self.program, self.groups.view_of
        kernels, lifetimes = kernels_of(program), lifetimes_of(program)
        runs = [self._runs[kernels.scopes[number]] for number in kernels.scope_numbers]
        for kernel, value in zip(kernels.movers.tolist(), kernels.moved.tolist()):
            if (view := view_of[value]) is not None:
                self.values[view, program.types[value]].runs += runs[kernel]

        ticks, results = TICKS * max(len(program.nodes), MOMENTS), set(program.body.results)
        rows = zip(
            *(x.tolist() for x in (lifetimes.stored, lifetimes.hosts, lifetimes.starts, lifetimes.ends))
        )
        spans = [
            (value, start, end) for value, host, start, end in rows if value == host and value not in results
        ]
        spans += [
            (value, 0, ticks - 1) for value in (*program.body.parameters, *sorted(results - overwriting))
        ]
        changes = np.zeros(ticks + 1)
        for value, start, end in spans:
            size = bytes_of(*program.types[value])
            changes[start] += size
            changes[end + 1] -= size
        totals = np.cumsum(changes)
        moments = [int(part[totals[part].argmax()]) for part in np.array_split(np.arange(ticks), MOMENTS)]
        for value, start, end in spans:
            if (view := view_of[value]) is not None:
                for index, moment in enumerate(moments):
                    if start <= moment <= end:
                        self.values[view, program.types[value]].live[index] += 1
        return np.array(moments)

    def _count_nodes(self) -> None:
        program, view_of, fusion = self.program, self.groups.view_of, fusion_of(self.program)
        urgent, totals = computed_values(program) & awaited_values(program), totals_of(program)
        uniform = {value for value, constant in program.constants.items() if constant.is_uniform}
        junctions = [
            index for index in fusion.nodes if is_junction((x := program.nodes[index]).op) and x.outputs
        ]
        sharers = Counter(totals.get(program.nodes[index].outputs[0]) for index in junctions)
        stages = stages_of(program)
        together = Counter(
            (stages[index], x.op.results)
            for index in fusion.nodes
            if is_reduction((x := program.nodes[index]).op)
        )
        # Buffers in transit last for one node, so each moment is charged those of the junction nearest to it.
        nearest = np.array(
            [min(junctions, key=lambda i: abs(TICKS * i - at), default=-1) for at in self._moments]
        )
        distinct = set(fusion.nodes)
        reads: defaultdict[Value, list[tuple[int, Kind, int]]] = defaultdict(list)
        for index, node in enumerate(program.nodes):
            values = tensors_of(node)
            views = tuple([view_of[value] for value in values])
            seen = set(views) - {None}
            if node.regions or not seen or (len(seen) == 1 and node.op.family is Family.ELEMENTWISE):
                continue
            total = totals.get(node.outputs[0]) if is_junction(node.op) and node.outputs else None
            kind = Kind(
                node.op,
                views,
                tuple([value in uniform for value in values]),
                tuple([value in urgent for value in values]),
                Sharing(
                    1 if total is None else max(sharers[total], 1),
                    max(together[stages[index], node.op.results], 1) if is_reduction(node.op) else 1,
                ),
                node.manual,
            )
            self.nodes[kind].append(index)
            if index not in distinct:
                continue
            self.work[kind].runs += self._runs[node.scope]
            self.work[kind].live += nearest == index
            for position, value in enumerate(node.inputs if is_junction(node.op) else ()):
                if views[position] is not None:
                    reads[fusion.same[value]].append((index, kind, position))
        for value, readers in reads.items():
            (first, kind, position), last = readers[0], readers[-1][0]
            view = kind.views[position]
            assert view is not None
            who = tuple(dict.fromkeys((kind, position) for _, kind, position in readers))
            tally = self.readings[Reading(view, program.types[value], value in urgent, who)]
            tally.runs += self._runs[program.nodes[first].scope.hoisted(program.homes[value])]
            tally.live += (first <= nearest) & (nearest <= last)

"""Finds few constraints that make XLA's propagation arrive at a candidate's layouts."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import prod
from typing import NamedTuple, TypeVar

from shardsim.explore.search.candidates import Candidate, Reread, Score
from shardsim.explore.search.constraints import Constraint, constraints_at, merged
from shardsim.explore.search.prices import traffic_of
from shardsim.explore.search.task import Clock, Task
from shardsim.layout.axes import nameable
from shardsim.layout.mesh import Mesh
from shardsim.planning.like_xla import plan_like_xla
from shardsim.planning.partitioning.base import Handler, partition
from shardsim.planning.plan import Plan
from shardsim.planning.propagation.network import network_of
from shardsim.program.constraining import Site, can_constrain, with_constrained_operands
from shardsim.program.graph import Pin, Program

_MOST_NODES_TO_REBUILD = 3000
"""Trying without an operand's constraint needs a new graph, which is slow for larger programs."""
Item = TypeVar("Item")


class Trials:
    """Plans a program under constraints, without tracing it again."""

    def __init__(
        self, task: Task, mesh: Mesh, in_pins: Sequence[Pin | None], out_pins: Sequence[Pin | None]
    ) -> None:
        self.task, self.mesh, self.in_pins, self.out_pins = task, mesh, in_pins, out_pins
        self._rereading = functools.lru_cache(maxsize=4)(self._with_operands)
        self._partition: Handler = functools.cache(partition)

    def plan(self, constraints: Sequence[Constraint]) -> Plan:
        """A constraint on a result is also copied onto that result, so it acts as a pin."""
        program = self._rereading(tuple(c for c in constraints if c.operand is not None))
        pins = {
            site.value(self.task.program): Pin(c.tensor.layout)
            for c in constraints
            if c.operand is None
            for site in c.sites
        }
        program = dataclasses.replace(program, pins=program.pins | pins)
        return plan_like_xla(program, self.mesh, self.in_pins, self.out_pins, handler=self._partition)

    def _with_operands(self, constraints: tuple[Constraint, ...]) -> Program:
        pins = {site: Pin(c.tensor.layout) for c in constraints for site in c.sites}
        program = with_constrained_operands(self.task.program, pins) if pins else self.task.program
        network_of(program)  # copies share it, so it must not be worked out from one that has more pins
        return program


class Placed(NamedTuple):
    candidate: Candidate
    trials: Trials
    constraints: list[Constraint]
    score: Score


def place(candidate: Candidate, clock: Clock) -> Placed:
    """Adds constraints until propagation no longer strays, or no constraint can reach where it does."""
    task = candidate.task
    trials = Trials(task, candidate.mesh, candidate.in_pins, candidate.out_pins)

    def suffice(groups: Iterable[list[Reread]]) -> bool:
        return _is_as_good(candidate.plan_with(itertools.chain(*groups)), candidate.score, task)

    of_one_view = _grouped(candidate.rereads, lambda reread: reread.kind.views[reread.position])
    constraints = operand_constraints(candidate, itertools.chain(*_fewest(of_one_view, suffice, clock)))
    while not _is_as_good(plan := trials.plan(constraints), candidate.score, task):
        more = [constraint for constraint in corrections(candidate, plan) if constraint not in constraints]
        if not more:
            break
        constraints += more
    return Placed(candidate, trials, merged(constraints), Score.of(plan, task))


def needed_constraints(placed: Placed, clock: Clock) -> list[Constraint]:
    """In program order, without those that turn out not to matter."""
    trials, task = placed.trials, placed.candidate.task
    on_operands = [constraint for constraint in placed.constraints if constraint.operand is not None]
    on_results = [constraint for constraint in placed.constraints if constraint.operand is None]

    def suffice(constraints: Sequence[Constraint]) -> bool:
        return _is_as_good(trials.plan(constraints), placed.score, task)

    if len(task.program.nodes) > _MOST_NODES_TO_REBUILD:
        needed = on_operands + _fewest(on_results, lambda some: suffice([*on_operands, *some]), clock)
    else:  # twice, since dropping one can free another
        needed = _fewest(_fewest(on_results + on_operands, suffice, clock), suffice, clock)
    return sorted(needed, key=lambda constraint: constraint.sites[0].node)


def _fewest(items: Sequence[Item], suffice: Callable[[Sequence[Item]], bool], clock: Clock) -> list[Item]:
    if not items or suffice([]):
        return []
    kept = list(items)
    for item in reversed(items):
        others = [other for other in kept if other is not item]
        if others and not clock.is_up() and suffice(others):
            kept = others
    return kept


def operand_constraints(candidate: Candidate, rereads: Iterable[Reread]) -> list[Constraint]:
    task = candidate.task
    return merged(
        constraint
        for kind, position, layout in rereads
        for constraint in constraints_at(
            task.program, candidate.mesh, [Site(node, position) for node in task.census.nodes[kind]], layout
        )
    )


def corrections(candidate: Candidate, plan: Plan, most_per_group: int = 1) -> list[Constraint]:
    """In each group that `plan` lays out otherwise, a constraint on the first of its largest values."""
    task, program, targets = candidate.task, candidate.task.program, candidate.targets
    strays = []
    for index, node in enumerate(program.nodes):
        value = node.outputs[0] if node.outputs else None
        if value in targets and plan.layout_of(value) != targets[value] and value not in task.fixed:
            is_nameable = nameable(program.types[value].shape, targets[value]) == targets[value]
            if is_nameable and node.op.name != "output" and can_constrain(program, Site(index)):
                strays.append(Site(index))

    def view(site: Site) -> int:
        return task.groups.view_of[site.value(program)] or 0

    found = []
    for sites in _grouped(strays, lambda site: task.groups.views[view(site)].choice):
        alike = _grouped(
            sites, lambda site: (program.nodes[site.node].op, view(site), targets[site.value(program)])
        )
        alike.sort(key=lambda sites: -prod(program.types[sites[0].value(program)].shape))
        for chosen in alike[:most_per_group]:
            layout = targets[chosen[0].value(program)]
            found += constraints_at(program, candidate.mesh, chosen, layout)[:most_per_group]
    return found


def _is_as_good(plan: Plan, aim: Score, task: Task) -> bool:
    """Traffic is the quickest to work out, and fails most often."""
    if not aim._replace(traffic=traffic_of(plan)).is_near(aim):
        return False
    score = Score.of(plan, task)
    return score.is_near(aim) and score.peak <= max(aim.peak, task.chip.memory)


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())

"""Finds few constraints that make XLA's propagation arrive at a candidate's layouts."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import prod
from typing import TypeVar

from shardsim.explore.search.candidates import Candidate, Reread, Score
from shardsim.explore.search.constraints import Constraint, constraints_at
from shardsim.explore.search.task import Clock, Task
from shardsim.layout.axes import nameable
from shardsim.layout.mesh import Mesh
from shardsim.planning.like_xla import plan_like_xla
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
        self._scores: dict[frozenset[Constraint], Score] = {}
        self._rereading = functools.lru_cache(maxsize=4)(self._with_operands)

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
        return plan_like_xla(program, self.mesh, self.in_pins, self.out_pins)

    def score(self, constraints: Sequence[Constraint]) -> Score:
        if (key := frozenset(constraints)) not in self._scores:
            self._scores[key] = Score.of(self.plan(constraints), self.task)
        return self._scores[key]

    def _with_operands(self, constraints: tuple[Constraint, ...]) -> Program:
        pins = {site: Pin(c.tensor.layout) for c in constraints for site in c.sites}
        program = with_constrained_operands(self.task.program, pins) if pins else self.task.program
        network_of(program)  # copies share it, so it must not be worked out from one that has more pins
        return program


def place(candidate: Candidate, trials: Trials, clock: Clock) -> tuple[list[Constraint], Score]:
    """Adds constraints where propagation strays, then drops each that turns out not to matter."""
    task = candidate.task

    def fewest(items: Sequence[Item], score_of: Callable[[Sequence[Item]], Score], aim: Score) -> list[Item]:
        if not items or _is_as_good(score_of([]), aim, task):
            return []
        kept = list(items)
        for item in reversed(items):
            others = [other for other in kept if other is not item]
            if others and not clock.is_up() and _is_as_good(score_of(others), aim, task):
                kept = others
        return kept

    def by_rereads(groups: Iterable[list[Reread]]) -> Score:
        return Score.of(candidate.plan_with(reread for group in groups for reread in group), task)

    of_one_view = _grouped(candidate.rereads, lambda reread: reread.kind.views[reread.position])
    needed = [reread for group in fewest(of_one_view, by_rereads, candidate.score) for reread in group]
    on_operands, on_results = operand_constraints(candidate, needed), list[Constraint]()
    while True:
        plan = trials.plan(on_operands + on_results)
        score = Score.of(plan, task)
        more = [] if _is_as_good(score, candidate.score, task) else corrections(candidate, plan)
        if set(more) <= set(on_results):
            break
        on_results = list(dict.fromkeys(on_results + more))
    if len(task.program.nodes) > _MOST_NODES_TO_REBUILD:
        constraints = on_operands + fewest(
            on_results, lambda some: trials.score([*on_operands, *some]), score
        )
    else:  # twice, since dropping one can free another
        constraints = fewest(fewest(on_results + on_operands, trials.score, score), trials.score, score)
    constraints.sort(key=lambda constraint: constraint.sites[0].node)
    return constraints, trials.score(constraints)


def operand_constraints(candidate: Candidate, rereads: Iterable[Reread]) -> list[Constraint]:
    task = candidate.task
    return [
        constraint
        for kind, position, layout in rereads
        for constraint in constraints_at(
            task.program, candidate.mesh, [Site(node, position) for node in task.census.nodes[kind]], layout
        )
    ]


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


def _is_as_good(score: Score, aim: Score, task: Task) -> bool:
    return score.is_near(aim) and score.peak <= max(aim.peak, task.chip.memory)


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())

"""Turns the solver's answer into a plan, so that the full cost model can judge it."""

import dataclasses
import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol, TypeVar

from shardsim.cost.estimate import Estimate
from shardsim.explore.search.census import Kind
from shardsim.explore.search.groups import tensors_of
from shardsim.explore.search.model import Model, Solution
from shardsim.explore.search.options import partition_of
from shardsim.explore.search.prices import traffic_of
from shardsim.explore.search.task import Task
from shardsim.layout.axes import Layout, nameable
from shardsim.planning.like_xla import plan_like_xla
from shardsim.planning.plan import Plan
from shardsim.program.constraining import Site, can_constrain
from shardsim.program.graph import Pin, Value

_NOTICEABLE = 1.02
_UNNOTICED_SECONDS = 50e-6
"""A few collectives' latency, which the estimate only assumes. Dispatching a call takes longer."""
_TIME_MARGIN, _TRAFFIC_MARGIN = 1.002, 1.01


class Score(NamedTuple):
    seconds: float
    traffic: int
    peak: int

    @staticmethod
    def of(plan: Plan, task: Task) -> "Score":
        plan.donated = task.donated
        return Score(Estimate(plan, task.chip).seconds, traffic_of(plan), plan.memory.peak)

    def is_near(self, aim: "Score") -> bool:
        """Whether it falls short by too little to be worth another constraint, or another mesh axis."""
        return self.seconds <= aim.seconds * _TIME_MARGIN and self.traffic <= aim.traffic * _TRAFFIC_MARGIN


class Reread(NamedTuple):
    """An operand that a kind of junction must read in another layout than its own."""

    kind: Kind
    position: int
    layout: Layout


class Candidate:
    """A solution, as if every value had a constraint."""

    def __init__(self, task: Task, model: Model, solution: Solution) -> None:
        self.task, self.mesh, self.solution = task, model.mesh, solution
        program, layouts = task.program, solution.layouts
        edges = {*program.body.parameters, *program.body.results}
        self.targets: dict[Value, Layout] = {
            value: nameable(program.types[value].shape, layouts[view])
            if value in edges and value not in task.fixed
            else layouts[view]
            for value, view in enumerate(task.groups.view_of)
            if view is not None
        }
        self.rereads: list[Reread] = []
        for kind, split in solution.splits.items():
            nodes = task.census.nodes[kind]
            self.rereads += [
                Reread(kind, position, layout)
                for position, (view, layout) in enumerate(zip(kind.views, split.operands))
                if view is not None
                and layouts[view] != layout == nameable(kind.op.shapes[position], layout)
                and can_constrain(program, Site(nodes[0], position))
            ]
            if len(split.results) == 1 and self._is_led_astray(model, kind):
                outputs = [program.nodes[index].outputs[0] for index in nodes]
                self.targets.update((value, split.results[0]) for value in outputs if value not in task.fixed)

        pin = functools.cache(Pin)
        self.in_pins = [pin(self.targets.get(value, ())) for value in program.body.parameters]
        self.out_pins = [
            pin(self.targets[value]) if value in task.kept and value in self.targets else None
            for value in program.body.results
        ]
        pinned = dataclasses.replace(
            program, pins={value: pin(layout) for value, layout in self.targets.items()}
        )
        self._plan = plan_like_xla(pinned, self.mesh, self.in_pins, self.out_pins)
        self.plan = self.plan_with(self.rereads)
        self.score = Score.of(self.plan, task)

    def plan_with(self, rereads: Iterable[Reread]) -> Plan:
        plan, partitions = self._plan, list(self._plan.partitions)
        read_as: dict[Kind, list[Layout | None]] = {}
        for kind, position, layout in rereads:
            read_as.setdefault(kind, [None] * len(kind.op.operands))[position] = layout
        for kind, layouts in read_as.items():
            partition = functools.cache(functools.partial(partition_of, kind, self.mesh, read_as=layouts))
            for index in self.task.census.nodes[kind]:
                partitions[index] = partition(
                    tuple(map(plan.layout_of, tensors_of(plan.program.nodes[index])))
                )
        return dataclasses.replace(plan, partitions=partitions)

    def _is_led_astray(self, model: Model, kind: Kind) -> bool:
        """Whether XLA, told the result's final layout, would split the work in a costlier way."""
        split, view = self.solution.splits[kind], kind.views[-1]
        if view is None or (target := self.solution.layouts[view]) == split.results[0]:
            return False
        direct, planned = (
            partition_of(kind, self.mesh, (*split.operands, result)) for result in (target, split.results[0])
        )
        planned = dataclasses.replace(planned, results=[planned.results[0].to(target)])
        return bool((model.terms_of(kind, direct) > _NOTICEABLE * model.terms_of(kind, planned)).any())


class _Scored(Protocol):
    @property
    def score(self) -> Score: ...


Scored = TypeVar("Scored", bound=_Scored)


def near_enough(seconds: float, tolerance: float) -> float:
    """The longest time that counts as equal to `seconds`."""
    return seconds + max(tolerance * seconds, _UNNOTICED_SECONDS) if tolerance else seconds


def ranked(entrants: Collection[Scored], tolerance: float) -> list[Scored]:
    """By time, but those within `tolerance` of the fastest by traffic, where 1% of it is worth 1% of time."""
    allowed = near_enough(min((entrant.score.seconds for entrant in entrants), default=0), tolerance)

    def rank(entrant: Scored) -> tuple[float, ...]:
        seconds, traffic, _ = entrant.score
        return 0 if seconds <= allowed else seconds, traffic * seconds, seconds

    return sorted(entrants, key=rank)

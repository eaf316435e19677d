"""Solves each mesh for the least time, then for the least traffic that costs little more."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from shardsim.explore.search.candidates import Candidate
from shardsim.explore.search.model import Model, Solution
from shardsim.explore.search.prices import BUSY, MEMORY, OVERLAPPING, TERMS, TRAFFIC, time_forms
from shardsim.explore.search.solver import Goal
from shardsim.explore.search.task import Clock, Task
from shardsim.layout.mesh import Mesh

_TERM = np.eye(TERMS)
_SECONDS_PER_TIED_BYTE = 1e-15
"""Too little to trade time for, but it settles ties."""
_ATTEMPTS_TO_FIT = 5
_LONGEST_SOLVE = 20.0
_WORTH_A_LOOK = 0.99


class Contest:
    def __init__(self, task: Task, tolerance: float, clock: Clock) -> None:
        self.task, self.tolerance, self.clock = task, tolerance, clock
        self.fitting: list[Candidate] = []
        self.too_large: list[Candidate] = []
        self.failures: dict[Mesh, str] = {}
        """For each mesh without a candidate, why."""
        self._forms = time_forms(task.chip)
        self._rooms: dict[Mesh, float] = {}
        """The memory that the model may use, once corrected for the buffers that it leaves out."""

    def run(self, meshes: Sequence[Mesh], report: Callable[[int, int], None]) -> None:
        models = []
        for done, mesh in enumerate(meshes):
            report(done, 2 * len(meshes))
            if self.fitting and self.clock.is_up():
                self.failures[mesh] = "the time limit came first"
                continue
            if reason := self.task.unevenness(mesh):
                self.failures[mesh] = reason
                continue
            model = Model(self.task.census, mesh, self.task.chip, self._longest())
            if fastest := self.fastest(model):
                models.append((model, fastest))
        for done, (model, fastest) in enumerate(models, 2 * len(meshes) - len(models)):
            report(done, 2 * len(meshes))
            if self.tolerance and not self.clock.is_up():
                self._leanest(model, fastest)

    def fastest(self, model: Model) -> Candidate | None:
        forms = self._forms + _SECONDS_PER_TIED_BYTE * _TERM[TRAFFIC]
        known = len(self.fitting)
        found = self._fit(model, Goal(forms[:1]))
        if found and found.solution.terms[OVERLAPPING] > found.solution.terms[BUSY]:
            self._fit(model, Goal(forms))  # there was too little compute to hide the collectives behind
        if not self.fitting:
            self._judge(model, self._solve(model, Goal(_TERM[MEMORY] + self._forms[0])))
        if len(self.fitting) == known:
            self.failures[model.mesh] = (
                "no layout both fits and comes near the best" if known else "no layout fits"
            )
        return min(self.fitting[known:], key=lambda candidate: candidate.score.seconds, default=None)

    def _leanest(self, model: Model, fastest: Candidate) -> None:
        """The model's time leaves out what no choice changes, so its limit is set by difference."""
        seconds, traffic, _ = fastest.score
        allowed = min(candidate.score.seconds for candidate in self.fitting) * (1 + self.tolerance)
        if seconds > allowed or not traffic:
            return
        spare = allowed - seconds
        form = _TERM[TRAFFIC] / traffic + self._forms[0] / seconds
        for _ in range(2):
            limit = self._seconds(fastest.solution) + spare
            least = min(c.solution.terms[TRAFFIC] for c in self.fitting if c.score.seconds <= allowed)
            found = self._fit(model, Goal(form[None], [(row, limit) for row in self._forms]), least)
            if found is None or found.score.seconds <= allowed:
                return
            spare = (
                (self._seconds(found.solution) - self._seconds(fastest.solution))
                * 0.9
                * (allowed - seconds)
                / (found.score.seconds - seconds)
            )

    def _fit(self, model: Model, goal: Goal, traffic_to_beat: float = math.inf) -> Candidate | None:
        """Tightens the model's limit on memory until the full account agrees that a solution fits."""
        memory = self.task.chip.memory
        for attempt in range(_ATTEMPTS_TO_FIT):
            room = self._rooms.get(model.mesh, memory)
            solution = self._solve(
                model, Goal(goal.forms, [*goal.limits, *((row, room) for row in _TERM[MEMORY])])
            )
            if solution is None or solution.terms[TRAFFIC] > _WORTH_A_LOOK * traffic_to_beat:
                return None
            found = self._judge(model, solution)
            if found is None or found.score.peak <= memory:
                return found
            self._rooms[model.mesh] = (
                solution.terms[MEMORY].max() * memory / found.score.peak * (1 - 0.01 * attempt)
            )
        return None

    def _solve(self, model: Model, goal: Goal) -> Solution | None:
        if self.fitting and self.clock.is_up():
            return None
        return model.solve(goal, min(_LONGEST_SOLVE, self.clock.left if self.fitting else math.inf))

    def _judge(self, model: Model, solution: Solution | None) -> Candidate | None:
        if solution is None:
            return None
        candidate = Candidate(self.task, model, solution)
        (self.fitting if candidate.score.peak <= self.task.chip.memory else self.too_large).append(candidate)
        return candidate

    def _seconds(self, solution: Solution) -> float:
        return (self._forms @ solution.terms).max()

    def _longest(self) -> float:
        """In the model's terms, the time past which a solution is of no interest."""
        return min(
            (
                self._seconds(c.solution) + 2 * max(self.tolerance, 0.025) * c.score.seconds
                for c in self.fitting
            ),
            default=math.inf,
        )

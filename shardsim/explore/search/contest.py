"""Solves each mesh for the least time, then for the least traffic that costs little more."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from shardsim.explore.search.candidates import Candidate, near_enough, ranked
from shardsim.explore.search.model import Model, Solution
from shardsim.explore.search.prices import BUSY, FLOPS, MEMORY, OVERLAPPING, TERMS, TRAFFIC, time_forms
from shardsim.explore.search.solver import Goal
from shardsim.explore.search.task import Clock, Task
from shardsim.layout.mesh import Mesh

_TERM = np.eye(TERMS)
_SECONDS_PER_TIED_BYTE = 1e-15
"""Too little to trade time for, but it settles ties."""
_WEIGHT_OF_MEMORY = 0.005
"""Beside traffic and time. An argument that is only read in pieces is then also stored so."""
_MODEL_ERROR = 0.02
_ATTEMPTS_TO_FIT = 6
_SHARES_OF_TRAFFIC_HELD = (0.5, 0.1, 0.03, 0)
"""The model misses most buffers of collectives, so the least memory is sought with traffic standing in."""
_OUT_OF_TIME = "the time limit came first"
_WORTH_A_LOOK, _LEAN_GAP = 0.02, 0.01
"""For less traffic: the least gain that is worth branching for, and how near the best is near enough."""


class Contest:
    def __init__(self, task: Task, tolerance: float, clock: Clock) -> None:
        self.task, self.tolerance, self.clock = task, tolerance, clock
        self.fitting: list[Candidate] = []
        self.too_large: list[Candidate] = []
        self.frugal: list[Candidate] = []
        """Those that were solved for the least memory, which no limit changes."""
        self.failures: dict[Mesh, str] = {}
        """For each mesh without a candidate, why."""
        self._forms = time_forms(task.chip)
        self._rooms: dict[Mesh, float] = {}
        """The memory that the model may use, once corrected for the buffers that it leaves out."""

    def run(self, meshes: Sequence[Mesh], report: Callable[[int, int], None]) -> None:
        models = []
        for done, mesh in enumerate(meshes):
            report(done, 2 * len(meshes))
            if self._must_stop():
                self.failures[mesh] = _OUT_OF_TIME
                continue
            if reason := self.task.unevenness(mesh):
                self.failures[mesh] = reason
                continue
            model = Model(self.task.census, mesh, self.task.chip, self._longest())
            if fastest := self._fastest(model):
                models.append((model, fastest))
        for done, (model, fastest) in enumerate(models, 2 * len(meshes) - len(models)):
            report(done, 2 * len(meshes))
            if self.tolerance and not self._must_stop():
                self._leanest(model, fastest)

    def _fastest(self, model: Model) -> Candidate | None:
        forms = self._forms + _SECONDS_PER_TIED_BYTE * (_TERM[TRAFFIC] + _TERM[MEMORY].sum(0))
        known = len(self.fitting)
        found = self._fit(model, Goal(forms[:1]))
        if found and found.solution.terms[OVERLAPPING] > found.solution.terms[BUSY]:
            self._fit(model, Goal(forms))  # there was too little compute to hide the collectives behind
        for weight in _SHARES_OF_TRAFFIC_HELD:
            goal = Goal(_TERM[MEMORY] + weight * _TERM[TRAFFIC] + self._forms[0], gap=_LEAN_GAP)
            if not self.fitting and (found := self._judge(model, self._solve(model, goal))):
                self.frugal.append(found)
        if len(self.fitting) == known:
            reason = "no layout both fits and comes near the best" if known else "no layout fits"
            self.failures[model.mesh] = _OUT_OF_TIME if self._must_stop() else reason
        return min(self.fitting[known:], key=lambda candidate: candidate.score.seconds, default=None)

    def _leanest(self, model: Model, fastest: Candidate) -> None:
        """The model's time leaves out what no choice changes, so its limit is set by difference."""
        allowed = near_enough(min(candidate.score.seconds for candidate in self.fitting), self.tolerance)
        leader, spare = ranked(self.fitting, self.tolerance)[0], allowed - fastest.score.seconds
        if spare < 0 or not leader.score.traffic:
            return
        form = _TERM[TRAFFIC] / leader.score.traffic + self._forms[0] / leader.score.seconds
        form += _WEIGHT_OF_MEMORY * _TERM[MEMORY].mean(0) / (leader.score.peak or 1)
        start = self._seconds(fastest.solution)
        # Repeating the work on every device sends nothing, and is not what is wanted.
        most_work = _TERM[FLOPS], fastest.solution.terms[FLOPS] * (1 + self.tolerance)
        for _ in range(2):
            limits = [most_work, *((row, start + spare) for row in self._forms)]
            found = self._fit(
                model, Goal(form[None], limits, form @ leader.solution.terms - _WORTH_A_LOOK, _LEAN_GAP)
            )
            if found is None or found.score.seconds <= allowed:
                return
            overshoot = (found.score.seconds - fastest.score.seconds) / (allowed - fastest.score.seconds or 1)
            spare = 0.9 * (self._seconds(found.solution) - start) / overshoot

    def _fit(self, model: Model, goal: Goal) -> Candidate | None:
        """Tightens the model's limit on memory until the full account agrees that a solution fits."""
        memory = self.task.chip.memory
        for attempt in range(_ATTEMPTS_TO_FIT):
            room = self._rooms.get(model.mesh, memory)
            # These rows slow the solver, so they wait until memory has been short once.
            limits = [(row, room) for row in _TERM[MEMORY] if self.too_large]
            found = self._judge(model, self._solve(model, goal._replace(limits=[*goal.limits, *limits])))
            if found is None or found.score.peak <= memory:
                return found
            counted = found.solution.terms[MEMORY].max() / found.score.peak
            self._rooms[model.mesh] = memory * counted * (1 - 0.01 * attempt)
        return None

    def _solve(self, model: Model, goal: Goal) -> Solution | None:
        if self._must_stop():
            return None
        return model.solve(goal, self.clock.left if self.fitting or self.frugal else math.inf)

    def _must_stop(self) -> bool:
        """Not before there is something to report."""
        return bool(self.fitting or self.frugal) and self.clock.is_up()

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
                self._seconds(c.solution)
                + near_enough(c.score.seconds, self.tolerance)
                - (1 - _MODEL_ERROR) * c.score.seconds
                for c in self.fitting
            ),
            default=math.inf,
        )

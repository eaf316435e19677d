"""A mixed-integer program with several linear costs, solved by HiGHS."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse

_MOST_COLUMNS_TO_PROVE = 1000
"""Larger problems branch only among the options that the linear relaxation uses."""
_MOST_NODES = 500
"""Of the branching tree. Unlike a limit on time, this gives the same answer on every machine."""
_NEARLY_ZERO = 1e-6
_SCALE = 100
"""Each sum is scaled to about this, since the solver's tolerances are absolute."""

Keyed = Iterable[tuple[Hashable, int]]
"""Columns, each with the key of the row that it counts in."""


class Goal(NamedTuple):
    """Minimise the largest of some weighted sums of the terms, while others keep within limits."""

    forms: np.ndarray
    limits: Sequence[tuple[np.ndarray, float]] = ()
    to_beat: float = math.inf
    """A solution that is no lower than this is of no use."""
    gap: float = 1e-3
    """A solution that is proved within this share of the best will do."""


class Problem:
    """Each column is 0 or 1, and has a row of cost terms."""

    def __init__(self, terms: int) -> None:
        self._costs = [np.zeros((0, terms))]
        self._size = 0
        self._choices: list[range] = []
        self._entries: list[tuple[int, int, int]] = []
        self._bounds: list[tuple[float, float]] = []
        self._taken_before: list[np.ndarray] = []

    def columns(self, costs: np.ndarray) -> range:
        """These need no branching: once the choices are whole, the rows settle them."""
        self._costs.append(costs)
        self._size += len(costs)
        return range(self._size - len(costs), self._size)

    def choice(self, costs: np.ndarray) -> range:
        """Columns of which exactly one is taken."""
        self._choices.append(columns := self.columns(costs))
        self._entries += [(len(self._bounds), column, 1) for column in columns]
        self._bounds.append((1, 1))
        return columns

    def match(self, left: Keyed, right: Keyed, at_most: bool = False) -> None:
        """For each key, as many columns are taken on the left as on the right."""
        rows: defaultdict[Hashable, int] = defaultdict(lambda: len(self._bounds) + len(rows))
        self._entries += [(rows[key], column, 1) for key, column in left]
        self._entries += [(rows[key], column, -1) for key, column in right if key in rows or not at_most]
        self._bounds += [(-np.inf if at_most else 0, 0)] * len(rows)

    def solve(self, goal: Goal, seconds: float) -> tuple[np.ndarray, np.ndarray] | None:
        """Which columns are taken, and their total terms. None if nothing was found in time."""
        costs = np.vstack(self._costs)
        if not self._size:
            return np.zeros(0, bool), costs.sum(0)
        is_choice, usable = np.zeros(self._size, bool), np.ones(self._size, bool)
        is_choice[np.concatenate(self._choices)] = True
        for weights, limit in goal.limits:
            floor, excess = self._above_floor(costs @ weights)
            usable &= excess <= limit - floor
        shares = self._run(costs, goal, usable, np.zeros_like(is_choice), seconds)
        if shares is None or (goal.forms @ (shares @ costs)).max() >= goal.to_beat:
            return None
        if np.abs(shares - shares.round())[is_choice].max() > _NEARLY_ZERO:
            shares = self._branch(costs, goal, usable, is_choice, shares > _NEARLY_ZERO, seconds)
        if shares is None:
            return None
        self._taken_before.append(taken := shares > 0.5)
        return taken, shares @ costs

    def _branch(
        self,
        costs: np.ndarray,
        goal: Goal,
        usable: np.ndarray,
        is_choice: np.ndarray,
        relaxed: np.ndarray,
        seconds: float,
    ) -> np.ndarray | None:
        def among_those_used() -> np.ndarray | None:
            used = np.any([relaxed, ~is_choice, *self._taken_before], 0)
            return self._run(costs, goal, usable & used, is_choice, seconds)

        if usable.sum() > _MOST_COLUMNS_TO_PROVE:
            if (shares := among_those_used()) is not None:
                return shares
            if goal.limits:  # trying all would take minutes, so add what strains the limits least
                strain = np.array([row / (limit or 1) for row, limit in goal.limits])
                return among_those_used() if self.solve(Goal(strain, to_beat=1, gap=0.01), seconds) else None
        return self._run(costs, goal, usable, is_choice, seconds)

    def _run(
        self, costs: np.ndarray, goal: Goal, usable: np.ndarray, is_whole: np.ndarray, seconds: float
    ) -> np.ndarray | None:
        """A last column, after those that are `usable`, holds the largest of the goal's sums."""
        sums, is_single = goal.forms @ costs.T, len(goal.forms) == 1
        sums *= _SCALE / (max(self._above_floor(row)[0] for row in sums) or sums.mean() or 1)
        blocks: list[tuple[Any, ...]] = [(self._matrix, 0, *np.array(self._bounds).T)]
        blocks += [
            (_cleaned((costs @ row)[None] * _SCALE / (limit or 1)), 0, -np.inf, _SCALE)
            for row, limit in goal.limits
        ]
        blocks += [] if is_single else [(_cleaned(sums), -1, -np.inf, 0)]
        found = optimize.milp(
            np.append(sums[0, usable] * is_single, not is_single),
            constraints=[
                (
                    sparse.hstack([sparse.csc_array(block[:, usable]), np.full((block.shape[0], 1), last)]),
                    low,
                    high,
                )
                for block, last, low, high in blocks
            ],
            integrality=np.append(is_whole[usable], False),
            bounds=(0, np.append(np.ones(usable.sum()), np.inf)),
            options={
                "mip_rel_gap": goal.gap,
                "time_limit": seconds,
                "node_limit": _MOST_NODES,
                "presolve": bool(is_whole.any()),  # a relaxation is solved sooner without it
            },
        )
        if found.x is None:
            return None
        shares = np.zeros(self._size)
        shares[usable] = found.x[:-1]
        return shares

    @functools.cached_property
    def _matrix(self) -> sparse.csc_array:
        """Nothing is added once solving has begun."""
        rows, columns, signs = np.array(self._entries).T
        return sparse.csc_array((signs, (rows, columns)), (len(self._bounds), self._size))

    def _above_floor(self, costs: np.ndarray) -> tuple[float, np.ndarray]:
        """A cost that no solution is below, and the least that each column adds to it."""
        floor, excess = 0.0, costs.copy()
        for columns in self._choices:
            least = costs[columns.start : columns.stop].min()
            floor += least
            excess[columns.start : columns.stop] -= least
        return floor, excess


def _cleaned(rows: np.ndarray) -> np.ndarray:
    """Entries that are too small to matter would spoil the solver's scaling, and stall it for good."""
    return np.where(np.abs(rows) < _NEARLY_ZERO, 0, rows)

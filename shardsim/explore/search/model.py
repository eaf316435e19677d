"""The layouts of one program on one mesh, as a problem for the solver."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from shardsim.cost.chips import Chip
from shardsim.cost.flops import is_heavy
from shardsim.cost.sizes import bytes_of
from shardsim.explore.search.census import Census, Kind, Reading, Tally
from shardsim.explore.search.groups import is_junction
from shardsim.explore.search.options import (
    Split,
    automatic_axes,
    is_simple_move,
    layouts_of,
    partition_of,
    splits_of,
)
from shardsim.explore.search.prices import (
    ALONE,
    BUSY,
    FLOPS,
    MEMORY,
    TERMS,
    TRAFFIC,
    Prices,
    Sharing,
    Terms,
    time_forms,
)
from shardsim.explore.search.solver import Goal, Problem
from shardsim.layout.axes import Layout, block_shape, replicated
from shardsim.layout.mesh import Mesh
from shardsim.planning.partitioning import Partition
from shardsim.planning.resharding.held import Held, fused
from shardsim.rules.op import Type

Key = TypeVar("Key")
_PER_LATER_DIMENSION = 1e-4
"""A tie goes to the leading dimensions, which are the ones that people split."""


class Solution(NamedTuple):
    layouts: list[Layout]
    """For each view."""
    splits: dict[Kind, Split]
    terms: np.ndarray


class Model:
    """Junctions pay for their work, for delivering results, and for at most one copy of each operand."""

    def __init__(self, census: Census, mesh: Mesh, chip: Chip, longest: float = math.inf) -> None:
        """Options that alone would make the step take more than `longest` seconds are left out."""
        self.census, self.mesh, self.prices = census, mesh, Prices(mesh, chip)
        self._views, self._layouts = census.groups.views, layouts_of(census.groups, mesh)
        self._problem, self._seconds = Problem(TERMS), time_forms(chip)[0]
        self._partitions: dict[object, Partition] = {}
        self._moves, self._deliveries = (
            functools.cache(self._price_move),
            functools.cache(self._price_deliveries),
        )

        costs = self._price_values()
        junctions = {kind: self._price_splits(kind) for kind in census.work if is_junction(kind.op)}
        floor = sum(
            terms[:, BUSY].min() for terms in (*costs, *(terms for _, _, terms in junctions.values()))
        )
        self._slack = max(longest - floor, 0)
        promising = [self._promising(terms) for terms in costs]
        self._layouts = [
            [own[i] for i in promising[view.choice]] for view, own in zip(self._views, self._layouts)
        ]
        tables: dict[tuple[int, ...], np.ndarray] = {
            (choice,): terms[promising[choice]] for choice, terms in enumerate(costs)
        }
        for kind, tally in census.work.items():
            if kind not in junctions:
                choices, table = self._table(kind, list(map(len, promising)))
                tables[choices] = tables.get(choices, 0) + _padded(table) * tally.runs

        self._columns = [self._problem.choice(tables.pop((choice,))) for choice in range(len(costs))]
        for choices, terms in tables.items():
            self._add_table(choices, terms)
        self._splits = {kind: self._add_junction(kind, *priced) for kind, priced in junctions.items()}
        for reading, tally in census.readings.items():
            self._add_reading(reading, tally)

    def solve(self, goal: Goal, seconds: float) -> Solution | None:
        if (found := self._problem.solve(goal, seconds)) is None:
            return None
        taken, terms = found
        chosen = [int(taken[columns].argmax()) for columns in self._columns]
        return Solution(
            [layouts[chosen[view.choice]] for view, layouts in zip(self._views, self._layouts)],
            {kind: next(s for s, column in splits if taken[column]) for kind, splits in self._splits.items()},
            terms,
        )

    def terms_of(self, kind: Kind, part: Partition) -> np.ndarray:
        """Of one node, less its memory."""
        moves = [(held, held.hops, ALONE) for held in part.inputs]
        moves += [(held, fused(held.hops), kind.sharing) for held in part.results]
        terms = np.zeros(TRAFFIC + 1)
        for (held, hops, sharing), is_awaited in zip(moves, kind.is_awaited):
            if hops:
                terms += self.prices.of_hops(hops, held.itemsize, is_awaited, sharing)
        if is_heavy(kind.op):
            terms[BUSY], terms[FLOPS] = self.prices.of_work(kind.op, part)
        return terms

    def _partition(self, kind: Kind, layouts: tuple[Layout, ...]) -> Partition:
        if (key := (kind.op, kind.is_uniform, kind.manual, layouts)) not in self._partitions:
            self._partitions[key] = partition_of(kind, self.mesh, layouts)
        return self._partitions[key]

    def _price_values(self) -> list[np.ndarray]:
        """For each choice and option: the memory that its values fill, and their time in transit to it."""
        leaders = [layouts for view, layouts in zip(self._views, self._layouts) if view.parent is None]
        costs = [np.zeros((len(layouts), TERMS)) for layouts in leaders]
        for (view, kind), tally in self.census.values.items():
            sizes = np.array([_block_bytes(kind, layout) for layout in self._layouts[view]], float)
            costs[self._views[view].choice][:, BUSY] += sizes * tally.runs * self.prices.seconds_per_byte
            costs[self._views[view].choice][:, MEMORY] += np.outer(sizes, tally.live)
        for terms, layouts in zip(costs, leaders):
            depths = [sum(dim * len(axes) for dim, axes in enumerate(layout)) for layout in layouts]
            terms[:, BUSY] *= 1 + _PER_LATER_DIMENSION * np.array(depths)
        return costs

    def _price_splits(self, kind: Kind) -> tuple[list[Split], list[Partition], np.ndarray]:
        """Less the delivery of the results, which depends on where they go."""
        splits = splits_of(kind.op, automatic_axes(kind, self.mesh))
        parts = [self._partition(kind, (*split.operands, *split.results)) for split in splits]
        costs = [self.terms_of(kind, dataclasses.replace(part, results=())) for part in parts]
        return splits, parts, _padded(costs) * self.census.work[kind].runs

    def _promising(self, costs: np.ndarray) -> list[int]:
        return np.flatnonzero(costs[:, BUSY] - costs[:, BUSY].min() <= self._slack).tolist()

    def _affordable(self, keys: Iterable[Key], costs: np.ndarray) -> list[tuple[Key, int]]:
        """Adds columns for the moves that are not too slow."""
        kept = costs @ self._seconds <= self._slack
        return list(zip(itertools.compress(keys, kept), self._problem.columns(costs[kept])))

    def _options(self, view: int) -> list[tuple[Layout, int]]:
        return list(zip(self._layouts[view], self._columns[self._views[view].choice]))

    def _table(self, kind: Kind, counts: Sequence[int]) -> tuple[tuple[int, ...], list[np.ndarray]]:
        """The cost of an op under every combination of the choices that it depends on."""
        owners = [None if view is None else self._views[view].choice for view in kind.views]
        choices = tuple(sorted({choice for choice in owners if choice is not None}))
        whole = [replicated(len(shape)) for shape in kind.op.shapes]
        price = functools.cache(lambda layouts: self.terms_of(kind, self._partition(kind, layouts)))
        costs = []
        for options in itertools.product(*(range(counts[choice]) for choice in choices)):
            chosen = dict(zip(choices, options))
            layouts = tuple(
                default if view is None else self._layouts[view][chosen[self._views[view].choice]]
                for view, default in zip(kind.views, whole)
            )
            costs.append(price(layouts))
        return choices, costs

    def _add_table(self, choices: tuple[int, ...], costs: np.ndarray) -> None:
        if costs.any():
            columns = self._problem.columns(costs)
            combinations = list(itertools.product(*(self._columns[choice] for choice in choices)))
            for choice, options in zip(choices, zip(*combinations)):
                self._problem.match(zip(options, columns), zip(self._columns[choice], self._columns[choice]))

    def _add_junction(
        self, kind: Kind, splits: Sequence[Split], parts: Sequence[Partition], costs: np.ndarray
    ) -> list[tuple[Split, int]]:
        problem, first, kept = self._problem, len(kind.op.operands), self._promising(costs)
        columns, tally = dict(zip(kept, problem.choice(costs[kept]))), self.census.work[kind]
        for position, (view, is_awaited) in enumerate(zip(kind.views[first:], kind.is_awaited[first:])):
            targets = ((),) if view is None else tuple(dict.fromkeys(self._layouts[view]))
            ways = {
                (number, target): terms
                for number in kept
                for target, terms in self._deliveries(
                    parts[number].results[position], targets, is_awaited, kind.sharing
                )
            }
            moves = _padded(list(ways.values())) * tally.runs
            if tally.live.any():
                held = [parts[number].results[position] for number, _ in ways]
                sizes = [x.block_bytes * (x.layout != target) for x, (_, target) in zip(held, ways)]
                moves[:, MEMORY] = np.outer(sizes, tally.live)
            taken = self._affordable(ways, moves)
            problem.match([(number, column) for (number, _), column in taken], columns.items())
            if view is not None:
                problem.match([(target, column) for (_, target), column in taken], self._options(view))
        return [(splits[number], column) for number, column in columns.items()]

    def _add_reading(self, reading: Reading, tally: Tally) -> None:
        problem, options = self._problem, self._options(reading.view)
        needs = [
            [(split.operands[position], column) for split, column in self._splits[kind]]
            for kind, position in reading.readers
        ]
        sources, targets = dict(options), dict(itertools.chain(*needs))
        moves = {
            (source, target): self._moves(reading.type, reading.is_awaited, source, target)
            for source in sources
            for target in targets
            if len(sources) == 1 or is_simple_move(source, target)
        }
        free = [move for move, terms in moves.items() if not any(terms)]
        paid = [move for move, terms in moves.items() if any(terms)]
        costs = _padded([moves[move] for move in paid]) * tally.runs
        costs[:, MEMORY] = np.outer([_block_bytes(reading.type, target) for _, target in paid], tally.live)
        copies = self._affordable(paid, costs)
        if len(sources) > 1:  # a fixed layout may need more copies than one
            problem.match([(source, column) for (source, _), column in copies], options, at_most=True)
        for need in needs:
            slices = list(zip(free, problem.columns(np.zeros((len(free), TERMS)))))
            problem.match([(source, column) for (source, _), column in slices], options, at_most=True)
            problem.match(
                need, [(target, column) for (_, target), column in (*slices, *copies)], at_most=True
            )

    def _price_deliveries(
        self, result: Held, targets: Sequence[Layout], is_awaited: bool, sharing: Sharing
    ) -> list[tuple[Layout, Terms]]:
        return [
            (target, self.prices.of_hops(fused(result.to(target).hops), result.itemsize, is_awaited, sharing))
            for target in targets
            if len(targets) == 1 or is_simple_move(result.layout, target)
        ]

    def _price_move(self, kind: Type, is_awaited: bool, source: Layout, target: Layout) -> Terms:
        hops = Held(kind.shape, source, self.mesh.spanning_axes).to(target).hops
        return self.prices.of_hops(hops, kind.dtype.itemsize, is_awaited)


def _block_bytes(kind: Type, layout: Layout) -> int:
    return bytes_of(block_shape(kind.shape, layout), kind.dtype)


def _padded(costs: Sequence[Terms | np.ndarray]) -> np.ndarray:
    """With the terms of memory, which are zero."""
    padded = np.zeros((len(costs), TERMS))
    padded[:, : TRAFFIC + 1] = np.array(costs).reshape(-1, TRAFFIC + 1)
    return padded

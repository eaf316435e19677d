"""Gathers and scatters. XLA groups the devices by one kind of dimension at a time, cheapest first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import gcd, inf, isqrt, prod

from shardsim.layout.axes import Layout, count, deal, joined, replicated, shards, with_dims
from shardsim.planning.partitioning.base import Outcome, Partition, handles
from shardsim.planning.resharding.grouping import Grouping, combined, retiled
from shardsim.planning.resharding.held import Held
from shardsim.planning.resharding.hops import ALL_GATHER, ALL_REDUCE, Hop, Hops
from shardsim.rules.indexing import SCATTERS, Lookup, lookup_of
from shardsim.rules.op import Family, Op
from shardsim.rules.registry import JAX_VERSION


@dataclass(frozen=True)
class Access:
    """A gather or scatter to partition among one group of devices."""

    table: Held
    indices: Held
    slices: Held
    """A gather's wanted result, or a scatter's updates."""
    lookup: Lookup
    scattered: Held | None = None
    """A scatter's wanted result."""
    reduction: str | None = None

    @property
    def wanted(self) -> Held:
        return self.scattered or self.slices

    def to_slices(self, indices: Layout, pairs: Sequence[tuple[int, int]] | None = None) -> Layout:
        return _carried(indices, self.index_pairs if pairs is None else pairs, len(self.slices.shape))

    def to_indices(self, slices: Layout, pairs: Sequence[tuple[int, int]] | None = None) -> Layout:
        flipped = [(s, i) for i, s in (self.index_pairs if pairs is None else pairs)]
        return _carried(slices, flipped, len(self.indices.shape))

    @property
    def index_pairs(self) -> list[tuple[int, int]]:
        return [*self.lookup.picks, *((i, s) for _, i, s in self.lookup.batch)]

    @property
    def index_priority(self) -> list[int]:
        """The order in which the indices' dimensions are given up when their axes are needed."""
        return [len(self.indices.shape) - 1, *(i for i, _ in self.index_pairs)]


Solver = Callable[[Access], Outcome]


@handles(Family.GATHER, Family.SCATTER)
def _access(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    table, indices, slices, *scattered = *operands, *wanted
    if scattered and any(size % count(axes) for size, axes in zip(indices.shape, indices.layout)):
        indices = indices.replicated()._replace(stops=()).to(indices.layout)  # XLA's way to pad them with -1
    access = Access(table, indices, slices, lookup_of(op), next(iter(scattered), None), SCATTERS.get(op.name))
    return _solve(access).as_partition()


def _solve(access: Access) -> Outcome:
    if outcome := _along_batch(access, _solve):
        return outcome
    methods = (
        (_along_windows, _along_picks, _along_table)
        if access.scattered
        else (_along_windows, _along_table, _along_picks)
    )
    costs = [_cost(access, method(access, _replicated)) for method in methods]
    return methods[costs.index(min(costs))](access, _solve) or _replicated(access)


def hops_weighed(gather: Op, table: Held, indices: Held, result: Held) -> list[Hop]:
    """Those of each method that XLA builds in order to price it."""
    access = Access(table, indices, result, lookup_of(gather))
    outcomes = (method(access, _replicated) for method in (_along_windows, _along_table, _along_picks))
    return [
        hop for outcome in outcomes if outcome for x in (*outcome.inputs, outcome.result) for hop in x.hops
    ]


def _cost(access: Access, outcome: Outcome | None) -> tuple[float, float]:
    """The most memory that any step of the outcome needs, then its traffic."""
    if outcome is None:
        return inf, inf
    memory: list[float] = [sum(x.block_bytes for x in outcome.inputs)]
    memory[0] += 0 if access.scattered else prod(outcome.output_block()) * access.wanted.itemsize
    traffic = 0.0
    before: list[Hops] = [
        x.hops for x in (access.table, access.indices, access.slices)[: len(outcome.inputs)]
    ]
    for tensor, earlier in zip((*outcome.inputs, outcome.result), (*before, ())):
        for send in (send for hop in tensor.hops[len(earlier) :] for send in hop.sends()):
            size = send.elements * tensor.itemsize
            memory.append(size * {ALL_REDUCE: 1, ALL_GATHER: 1 + 1 / count(send.axes)}.get(send.kind, 2))
            traffic += 2 * size if send.kind == ALL_REDUCE else send.bytes_sent(tensor.itemsize)
    return max(memory), traffic


def _replicated(access: Access) -> Outcome:
    operands = [access.table, access.indices, access.slices][: 3 if access.scattered else 2]
    whole = replicated(len(access.wanted.shape))
    return Outcome.local([x.replicated() for x in operands], whole, access.wanted).delivered(access.wanted)


def _in_groups(
    access: Access, solve: Solver, table: Grouping, indices: Grouping, slices: Grouping
) -> Outcome:
    inner = replace(access, table=access.table.inside(table), indices=access.indices.inside(indices))
    if access.scattered:
        wanted = access.scattered.inside(table)._replace(hops=())
        inner = replace(inner, slices=access.slices.inside(slices), scattered=wanted)
    else:
        inner = replace(inner, slices=access.slices.inside(slices)._replace(hops=()))
    return solve(inner).outside(table if access.scattered else slices, access.wanted)


def _delivered(outcome: Outcome, access: Access) -> Outcome:
    """Newer XLA names the axes of the wanted layout, but numbers the devices of what comes out of groups."""
    return outcome._replace(result=outcome.result._replace(is_mixed=True).to(access.wanted.layout))


def _along_batch(access: Access, solve: Solver) -> Outcome | None:
    """Dimensions that the table and the indices share, as `vmap` makes them."""
    table, indices, batch = access.table, access.indices, access.lookup.batch
    table_dims, index_dims, slice_dims = ([dims[role] for dims in batch] for role in range(3))
    if table.pieces(table_dims) == indices.pieces(index_dims) == 1:
        return None
    is_led_by_table = table.pieces(table_dims) > indices.pieces(index_dims)
    (leader, leading), (follower, following) = [(indices, index_dims), (table, table_dims)][
        :: -1 if is_led_by_table else 1
    ]
    groups = leader.grouped_on(leading)
    pieces = list(shards(follower.layout))
    for dim, axes in zip(following, groups.outer):
        if leader.pieces(leading) > follower.pieces(following) and count(axes) % pieces[dim]:
            return None
        pieces[dim] = count(axes)
    if count(follower.devices) % prod(pieces):
        return None
    followed = Grouping.on(
        retiled(follower.layout, pieces, follower.devices), following, follower.devices
    ).like(groups)
    by_table, by_index = (groups, followed) if is_led_by_table else (followed, groups)
    layout = access.to_slices(by_index.layout)
    layout = combined(layout, _carried(by_table.layout, access.lookup.full, len(layout))) or layout
    slices = Grouping.on(layout, slice_dims, table.devices).like(by_index)
    return _delivered(
        _in_groups(access, solve, by_table.like(by_index), by_index.like(by_index), slices), access
    )


def _along_windows(access: Access, solve: Solver) -> Outcome | None:
    """Dimensions of the table that every lookup covers in full, such as an embedding's width."""
    table = access.table
    full = [(t, s) for t, s in access.lookup.full if table.layout[t]]
    if not full:
        return None
    layout = _carried(table.layout, full, len(access.slices.shape))
    slices = Grouping.on(
        combined(layout, access.slices.layout) or layout, [s for _, s in full], table.devices
    )
    by_table = table.grouped_on([t for t, _ in full]).like(slices)
    by_index = _copied(access.indices, slices, access.index_priority)
    outcome = _in_groups(access, solve, by_table, by_index, slices)
    return _delivered(outcome, access) if access.scattered else outcome.delivered(access.wanted)


def _along_table(access: Access, solve: Solver) -> Outcome | None:
    """The indexed dimension itself: each group serves the lookups that fall in its rows."""
    groups, lookup = access.table.grouped_on(access.lookup.single), access.lookup
    if not groups.axes:
        return None
    passed = [s for _, s in lookup.full]
    priority = [*(dim for dim in range(len(access.slices.shape)) if dim not in passed), *passed]
    by_index = _copied(access.indices, groups, access.index_priority)
    slices = _copied(access.slices, groups, priority)
    if any(by_index.inner) and not any(slices.inner):
        slices = _copied(
            access.slices._replace(layout=access.to_slices(access.indices.layout)), groups, priority
        )
    if any(slices.inner) and not any(by_index.inner):
        wanted = access.indices._replace(layout=access.to_indices(access.slices.layout))
        by_index = _copied(wanted, groups, access.index_priority)
    outcome = _in_groups(access, solve, groups, by_index, slices)
    return _delivered((outcome if access.scattered else outcome.reduced(groups.outer)), access)


def _along_picks(access: Access, solve: Solver) -> Outcome | None:
    """The dimensions that count the lookups: each group does its share of them."""
    indices, lookup = access.indices, access.lookup
    if not (access.reduction if access.scattered else any(indices.layout)):
        return None
    if access.scattered and solve is _solve and JAX_VERSION >= (0, 11):
        # Newer XLA first gathers the updates wherever they share an axis with the indexed dimensions.
        indexed = joined(*(access.table.layout[dim] for dim in lookup.indexed))
        shared = [s for _, s in lookup.picks if set(access.slices.layout[s]) & set(indexed)]
        access = replace(access, slices=access.slices.whole_on(shared))
    indices = indices.to(
        combined(indices.layout, access.to_indices(access.slices.layout, lookup.picks)) or indices.layout
    )
    layout = access.to_slices(indices.layout, lookup.picks)
    if not any(layout):
        return None
    index_dims, slice_dims = zip(*lookup.picks)
    merged = combined(layout, access.slices.layout) or layout
    slices = Grouping.on(
        with_dims(merged, slice_dims, [layout[s] for s in slice_dims]), slice_dims, indices.devices
    )
    by_table = _copied(access.table, slices, [*lookup.single, *(t for t, _ in lookup.full)])
    by_index = indices.grouped_on(index_dims).like(slices)
    if not access.reduction:
        inner = replace(access, indices=indices)
        return _in_groups(inner, solve, by_table, by_index, slices).delivered(access.wanted)
    # The largest integer is out of range, so the updates that only pad a block are dropped.
    outcome = _in_groups(
        replace(access, indices=indices.masked(index_dims, "min")), solve, by_table, by_index, slices
    )
    return _delivered(outcome.reduced(by_index.outer, access.reduction), access)


def _copied(tensor: Held, groups: Grouping, priority: Sequence[int]) -> Grouping:
    """A complete copy in each group. If replicas are too few, dimensions give up pieces in `priority`."""
    size, layout, devices = count(groups.axes), tensor.layout, tensor.devices
    if tensor.replicas % size:
        pieces, lacking = list(shards(layout)), size // gcd(size, tensor.replicas)
        for dim in priority:
            given = gcd(lacking, _lendable(pieces[dim]))
            pieces[dim], lacking = pieces[dim] // given, lacking // given
        is_enough = lacking == 1 and size % tensor.replicas == 0
        layout = deal(devices, pieces) if is_enough else replicated(len(layout))
    return Grouping.of_replicas(layout, size, devices).like(groups)


def _lendable(pieces: int) -> int:
    """XLA factorises `pieces` by trial division, and forgets the odd prime that may be left over."""
    left = pieces // (pieces & -pieces)
    for divisor in range(3, isqrt(left) + 1, 2):
        if divisor**2 <= left:
            left //= gcd(left, divisor ** left.bit_length())
    return pieces // left


def _carried(layout: Layout, pairs: Sequence[tuple[int, int]], rank: int) -> Layout:
    return with_dims(
        replicated(rank), [target for _, target in pairs], [layout[source] for source, _ in pairs]
    )

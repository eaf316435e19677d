"""The one reshard planner: the hops that take a tensor from one layout to another.

It tries XLA's strategies in XLA's order. They look at how many pieces each dimension has; which
axes make those pieces decides only whether a permute is needed as well.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

from shardsim.layout.axes import (
    Axes,
    Layout,
    Shape,
    block_shape,
    ceil_div,
    count,
    deal,
    is_prefix,
    joined,
    replicated,
    shards,
    whole_on,
    with_dims,
    without,
)
from shardsim.planning.resharding.grouping import Grouping, spare, with_replicas
from shardsim.planning.resharding.halos import halo
from shardsim.planning.resharding.hops import Exchange, Gather, Hop, Hops, Permute, Reshape, Slice, View


@functools.lru_cache(maxsize=1 << 14)
def route(
    shape: Shape, source: Layout, target: Layout, devices: Axes, groups: Hashable = (), is_mixed: bool = False
) -> Hops:
    """`groups` identifies the groups of devices inside each of which this happens.

    `is_mixed` says that XLA holds one layout by axis names and the other by device numbers. It then
    overlooks an all-to-all between them, unless they use every device.
    """
    return _Router(shape, devices, groups).route(source, target, not (is_mixed and spare(source, devices)))


class _Router(NamedTuple):
    shape: Shape
    devices: Axes
    groups: Hashable = None
    """None inside a strategy, whose intermediate results no other reshard can reuse."""

    def route(self, source: Layout, target: Layout, may_exchange: bool = True) -> Hops:
        hops = self.direct(source, target, may_exchange)
        if hops is None:
            whole = replicated(len(source))
            gathers = [
                dataclasses.replace(hop, is_last_resort=True) if isinstance(hop, Gather) else hop
                for hop in self.route(source, whole)
            ]
            hops = (*gathers, *self.slice(whole, target))
        if self.groups is None:
            return hops
        return tuple(
            [hop if hop.purpose else dataclasses.replace(hop, purpose=(self.groups, target)) for hop in hops]
        )

    def direct(self, source: Layout, target: Layout, may_exchange: bool = True) -> Hops | None:
        """None where XLA finds no better way than to replicate the tensor."""
        have, want = shards(source), shards(target)
        if have == want:
            return self.permute(source, target)
        if may_exchange and (swaps := _swaps(have, want)) is not None:
            return self.exchange(source, target, swaps)
        if all(wanted % held == 0 for held, wanted in zip(have, want)):
            finer = self.refined(source, target)
            return (*self.slice(source, finer), *self.permute(finer, target))
        if all(held % wanted == 0 for held, wanted in zip(have, want)):
            finer = self.refined(target, source)
            return (*self.permute(source, finer), *self.gather(finer, target))
        for strategy in (self.by_shifting, self.by_pattern, self.by_groups):
            if (hops := strategy(source, target)) is not None:
                return hops
        return None

    def refined(self, coarse: Layout, fine: Layout) -> Layout:
        """`coarse`, split further into as many pieces as `fine` has."""
        if all(map(is_prefix, coarse, fine)):
            return fine
        extra = deal(spare(coarse, self.devices), [count(f) // count(c) for c, f in zip(coarse, fine)])
        return tuple(map(joined, coarse, extra))

    def permute(self, source: Layout, target: Layout, is_reordering: bool = False) -> Hops:
        if source == target:
            return ()
        before, after = (joined(*with_replicas(layout, self.devices)) for layout in (source, target))
        return (Permute(before, after, block_shape(self.shape, source), is_reordering),)

    def slice(self, coarse: Layout, fine: Layout) -> Hops:
        hops: list[Hop] = []
        for dim, (held, wanted) in enumerate(zip(coarse, fine)):
            if held != wanted:
                hops += [*self.aligned(coarse, dim, wanted), Slice(dim, without(wanted, held))]
                coarse = with_dims(coarse, [dim], [wanted])
        return tuple(hops)

    def gather(self, fine: Layout, coarse: Layout) -> Hops:
        hops: list[Hop] = []
        for dim in reversed(range(len(fine))):
            if fine[dim] != coarse[dim]:
                block, size = block_shape(self.shape, fine), self.span(dim, coarse[dim], fine[dim])
                hops.append(Gather(dim, without(fine[dim], coarse[dim]), size, block))
                fine = with_dims(fine, [dim], [coarse[dim]])
                hops += self.realigned(fine, dim, size)
        return tuple(hops)

    # With uneven shards, a coarse block is not the union of its fine ones: each rounds up on its own.

    def span(self, dim: int, coarse: Axes, fine: Axes) -> int:
        """How much of `dim` the fine blocks of one coarse block cover."""
        size = self.shape[dim]
        return ceil_div(size, count(fine)) * count(fine) // count(coarse) if coarse else size

    def aligned(self, coarse: Layout, dim: int, fine: Axes) -> Hops:
        block = block_shape(self.shape, coarse)
        return self.resized(block, dim, coarse[dim], self.span(dim, coarse[dim], fine))

    def realigned(self, coarse: Layout, dim: int, span: int) -> Hops:
        block = block_shape(self.shape, coarse)
        return self.resized((*block[:dim], span, *block[dim + 1 :]), dim, coarse[dim], block[dim])

    def resized(self, block: Shape, dim: int, axes: Axes, size: int) -> Hops:
        return () if block[dim] == size else (halo(dim, axes, self.shape[dim], block, View(0, size, size)),)

    def exchange(self, source: Layout, target: Layout, swaps: list[tuple[int, int]]) -> Hops:
        """One all-to-all per swap of piece counts; swaps of unrelated, even dimensions share one."""
        if not swaps or source == target:
            return self.permute(source, target)
        together: list[tuple[int, int]] = []
        for giver, taker in sorted(swaps, key=lambda swap: swap[1]):
            is_even = (
                self.shape[giver] % count(source[giver]) == self.shape[taker] % count(target[taker]) == 0
            )
            is_ready = (
                count(source[giver]) == count(target[taker])
                and count(source[giver]) % count(source[taker]) == 0
            )
            if is_even and is_ready and not {giver, taker} & {dim for swap in together for dim in swap}:
                together.append((giver, taker))
        together = together if len(together) > 1 else swaps[:1]

        before: list[Hop] = []
        after, moves, block = source, [], list(block_shape(self.shape, source))
        for giver, taker in together:
            kept = count(source[taker])
            staying, moving = deal(source[giver], [kept, count(source[giver]) // kept])
            if (reordered := joined(staying, moving)) != source[giver]:
                ready = with_dims(source, [giver], [reordered])
                return *self.permute(source, ready, True), *self.exchange(ready, target, swaps)
            after = with_dims(after, [giver, taker], [staying, joined(source[taker], moving)])
            before += self.aligned(source, taker, after[taker])
            block[taker] = ceil_div(self.shape[taker], count(after[taker])) * count(moving)
            moves.append((giver, taker, moving))
        result, later = list(block_shape(self.shape, after)), list[Hop]()
        for giver, _ in together:
            result[giver] = self.span(giver, after[giver], source[giver])
            later += self.realigned(after, giver, result[giver])
        rest = self.exchange(after, target, [swap for swap in swaps if swap not in together])
        return (*before, Exchange(tuple(moves), tuple(block), tuple(result)), *later, *rest)

    def by_shifting(self, source: Layout, target: Layout) -> Hops | None:
        """[x, y] and [-, x] with y spare: gather or slice the last dimension, and shift the others."""
        is_gathering = not spare(source, self.devices)
        full, partial = (source, target) if is_gathering else (target, source)
        if spare(full, self.devices) or ((), *full) != with_replicas(partial, self.devices) or not full[-1]:
            return None
        middle = whole_on(full, [-1])
        swaps = _swaps(*map(shards, (middle, target) if is_gathering else (source, middle)))
        return None if swaps is None else (*self.route(source, middle), *self.route(middle, target))

    def by_pattern(self, source: Layout, target: Layout) -> Hops | None:
        have, want = shards(source), shards(target)
        replicas, wanted_replicas = spare(source, self.devices), count(spare(target, self.devices))
        if count(replicas) == wanted_replicas and (dim := self.dim_to_split(have, want)) is not None:
            return self.by_splitting(source, target, dim)
        gathered = [
            dim for dim, held in enumerate(have) if held > 1 and held * count(replicas) == wanted_replicas
        ]
        sliced = [
            dim for dim, held in enumerate(have) if held == 1 < want[dim] and want[dim] % count(replicas) == 0
        ]
        if gathered:
            middle = whole_on(source, gathered[:1])
        elif sliced and replicas and wanted_replicas == 1:
            middle = with_dims(source, sliced[:1], [replicas])
        else:
            return None
        rest = self.direct(middle, target)
        return None if rest is None else (*self.route(source, middle), *rest)

    def dim_to_split(self, have: Shape, want: Shape) -> int | None:
        """A dimension that keeps some of its pieces, and trades the rest with another."""
        ends = [sorted(pair) for pair in zip(have, want)]
        emptied = [dim for dim, (few, many) in enumerate(ends) if few == 1 < many]
        refined = [
            dim
            for dim, (few, many) in enumerate(ends)
            if 1 < few < many and many % few == 0 and ceil_div(self.shape[dim], few) * few % many == 0
        ]
        trading = [i for i in refined for j in emptied if have[i] * have[j] == want[i] * want[j]]
        return next(iter(trading + [dim for dim in refined if have[dim] > want[dim]]), None)

    def by_splitting(self, source: Layout, target: Layout, dim: int) -> Hops | None:
        kept = min(count(source[dim]), count(target[dim]))
        shape = (*self.shape[:dim], kept, ceil_div(self.shape[dim], kept), *self.shape[dim + 1 :])
        start, end = (
            (*layout[:dim], *deal(layout[dim], [kept, count(layout[dim]) // kept]), *layout[dim + 1 :])
            for layout in (source, target)
        )
        hops = _Router(shape, self.devices).direct(start, end)
        if hops is None:
            return None
        # Axes of sizes 3 and 2 cannot be cut into 2 pieces and 3 without changing places.
        first, last = ((*x[:dim], joined(x[dim], x[dim + 1]), *x[dim + 2 :]) for x in (start, end))
        split, merge = Reshape(block_shape(shape, start)), Reshape(block_shape(self.shape, target))
        return *self.permute(source, first, True), split, *hops, merge, *self.permute(last, target, True)

    def by_groups(self, source: Layout, target: Layout) -> Hops | None:
        """Leaves alone the dimensions that have the right number of pieces already."""
        dims = [dim for dim, axes in enumerate(source) if axes and count(axes) == count(target[dim])]
        if not dims:
            return None
        start = Grouping.on(source, dims, self.devices)
        end = Grouping.on(target, dims, self.devices).like(start)
        inside = _Router(block_shape(self.shape, start.around(replicated(len(source)))), start.devices)
        return (*inside.route(start.inner, end.inner), *self.permute(end.layout, target))


def _swaps(have: Shape, want: Shape) -> list[tuple[int, int]] | None:
    """(giver, taker) dimensions whose piece counts, swapped in turn, make `have` into `want`."""
    if sorted(have) != sorted(want):
        return None
    holders: dict[int, list[int]] = {}
    for dim, pieces in enumerate(have):
        if pieces != want[dim]:
            holders.setdefault(pieces, []).append(dim)
    swaps = []
    while holders := {pieces: dims for pieces, dims in holders.items() if dims}:
        fewest = min(holders)
        taker = holders[fewest].pop()
        if want[taker] == fewest:
            continue
        if want[taker] % fewest:
            return None
        givers = holders[want[taker]]
        suits = (lambda dim: want[dim] != 1) if fewest == 1 else (lambda dim, few=fewest: want[dim] == few)
        giver = next(filter(suits, givers), givers[-1])
        givers.remove(giver)
        holders[fewest].append(giver)
        swaps.append((giver, taker))
    return swaps

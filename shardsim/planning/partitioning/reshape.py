"""Reshapes: free where the blocks of one shape are blocks of the other."""

from collections.abc import Sequence
from math import gcd, prod

from shardsim.layout.axes import Layout, Shape, count, deal, joined, replicated, shards, with_dims
from shardsim.planning.partitioning.base import Partition, computed_as, handles
from shardsim.planning.partitioning.windows import with_views
from shardsim.planning.resharding.grouping import combined, tiles
from shardsim.planning.resharding.halos import halo
from shardsim.planning.resharding.held import Held
from shardsim.planning.resharding.hops import View
from shardsim.rules.op import Family, Op


@handles(Family.RESHAPE)
def _reshape(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    (operand,), (result,) = operands, wanted
    for layout in (result.layout, carried(operand.shape, result.shape, operand.layout)):
        needed = None if layout is None else carried(result.shape, operand.shape, layout)
        if layout is not None and needed is not None and tiles(needed) == tiles(layout):
            # If the axes had to change places to fit the operand, the result comes out in that order.
            if joined(*needed) != joined(*layout):
                layout = deal(joined(*needed), shards(layout))
            if joined(*needed) == joined(*layout):
                return computed_as([operand.to(needed)], [layout], wanted)
    if realigned := _realigned(operand, result):
        return realigned
    kept, layout = replicated(len(operand.shape)), replicated(len(result.shape))
    for dim, axes in enumerate(operand.layout):
        alone = with_dims(replicated(len(kept)), [dim], [axes])
        after = carried(operand.shape, result.shape, alone)
        if (
            after
            and carried(result.shape, operand.shape, after) == alone
            and (both := combined(layout, after))
        ):
            kept, layout = with_dims(kept, [dim], [axes]), both
    return computed_as([operand.to(kept)], [layout], wanted)


def carried(source: Shape, target: Shape, layout: Layout) -> Layout | None:
    """As much of `layout` as survives the reshape, from the major end; None if that is nothing."""
    if not any(layout):
        return replicated(len(target))
    pieces = [1] * len(target)
    old = [[size, count(axes)] for size, axes in zip(source, layout)]
    new = list(target)
    i = j = 0
    while i < len(old) and j < len(new):
        skipped = 1
        while i < len(old) and old[i][1] == 1:
            skipped, i = skipped * old[i][0], i + 1
        while j < len(new) and skipped > 1 and skipped % new[j] == 0:
            skipped, j = skipped // new[j], j + 1
        if i == len(old) or j == len(new) or skipped > 1:
            break
        size, split = old[i]
        if size == new[j] and size > 1:
            is_misaligned = size % split and (size != target[j] or size != source[i])
            pieces[j] *= gcd(size, split) if is_misaligned else split
            if is_misaligned:
                break
            i, j = i + 1, j + 1
        elif size == new[j] == source[i] == target[j]:
            pieces[j], i, j = split, i + 1, j + 1
        elif new[j] == 1:
            j += 1
        elif size == 1:
            layout, i = with_dims(layout, [i], [()]), i + 1
        elif size % split:
            return None
        elif (shared := gcd(split, new[j])) > 1:
            old[i], new[j], pieces[j] = (
                [size // shared, split // shared],
                new[j] // shared,
                pieces[j] * shared,
            )
        else:
            break
    return deal(joined(*layout), pieces) if prod(pieces) > 1 else None


def _realigned(operand: Held, result: Held) -> Partition | None:
    """One uneven dimension is split or merged, so the blocks' borders shift between neighbours."""
    split = [[dim for dim, axes in enumerate(tensor.layout) if axes] for tensor in (operand, result)]
    if list(map(len, split)) != [1, 1] or operand.tiles != result.tiles:
        return None
    ((before,), (after,)), axes = split, joined(*result.layout)
    old, new = operand.shape[before], result.shape[after]
    if prod(operand.shape[:before]) != prod(result.shape[:after]) or (old % new and new % old):
        return None
    operand = operand.to(with_dims(operand.layout, [before], [axes]))
    if old % new == 0:
        size = result.block[after] * (old // new)
        return Partition(
            [with_views(operand, operand.layout, {before: View(0, size, size)})], [result.layout], [result]
        )
    block = (*result.block[:after], operand.block[before] * (new // old), *result.block[after + 1 :])
    hop = halo(after, axes, new, block, View(0, result.block[after], result.block[after]))
    return Partition([operand], [result.layout], [result.then(hop)], blocks=[block])

"""Ops that need one dimension whole, or write into part of one: concatenate, sort, dynamic slices."""

from collections import Counter
from collections.abc import Sequence
from math import prod

from shardsim.layout.axes import Axes, Layout, Shape, count, is_prefix, joined, up_to, whole_on, with_dims
from shardsim.planning.partitioning.base import Partition, computed_as, handles, on_every_device
from shardsim.planning.resharding.held import Held
from shardsim.rules.indexing import shortened_dims
from shardsim.rules.op import Family, Op


def moved_off(dim: int, layout: Layout, shape: Shape) -> Layout:
    """`layout` with the axes of `dim` on the first other dimension that they divide, or else dropped."""
    for other, size in enumerate(shape):
        if other != dim and shape[dim] > 1 and size % (count(layout[dim]) * count(layout[other])) == 0:
            return with_dims(layout, [dim, other], [(), joined(layout[other], layout[dim])])
    return whole_on(layout, [dim])


@handles(Family.SORT)
def _sort(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    if any(result.layout != wanted[0].layout for result in wanted):
        return on_every_device(op, operands, wanted)
    layout = moved_off(op.params["dimension"], wanted[0].layout, wanted[0].shape)
    return computed_as([x.to(layout) for x in operands], [layout] * len(wanted), wanted)


@handles(Family.CONCATENATE)
def _concatenate(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    (result,), dim = wanted, op.params["dimension"]
    agreed = result.layout
    if any(x.layout != agreed for x in operands):
        agreed = _vote([*operands, result], dim, op.params["of_slices"])
    working = moved_off(dim, agreed, result.shape)
    inputs = [x.to(agreed)._replace(stops=()).to(working) for x in operands]
    delivered = result._replace(layout=working).to(agreed)
    if agreed != result.layout:  # Shardy's reshard is an op of its own, so XLA cannot see back past it
        delivered = delivered._replace(stops=()).to(result.layout)
    return Partition(inputs, [working], [delivered])


def _vote(tensors: Sequence[Held], joined_dim: int, may_stay_split: bool) -> Layout:
    """Shardy's choice among mismatched layouts: each tensor backs its own with its element count."""
    votes: Counter[tuple[int, Axes]] = Counter()
    for tensor in tensors:
        for dim, axes in enumerate(tensor.layout):
            votes.update({(dim, axes[:length]): prod(tensor.shape) for length in range(1, len(axes) + 1)})
    shape = tensors[-1].shape
    chosen: list[Axes] = [()] * len(shape)
    candidates = [(weight, dim, axes) for (dim, axes), weight in votes.items()]
    while candidates:
        _, best, axes = max(candidates, key=lambda c: (c[0], c[1] != joined_dim, count(c[2]), c[1], c[2]))
        chosen[best] = axes
        trimmed = [(weight, dim, own if dim == best else up_to(own, axes)) for weight, dim, own in candidates]
        candidates = [
            (w, dim, own) for w, dim, own in trimmed if own != chosen[dim] and is_prefix(chosen[dim], own)
        ]
    if not may_stay_split:
        homeless, chosen[joined_dim] = list(chosen[joined_dim]), ()
        for dim, size in enumerate(shape):
            while dim != joined_dim and homeless and size % (count(chosen[dim]) * homeless[0].size) == 0:
                chosen[dim] = joined(chosen[dim], [homeless.pop(0)])
    return tuple(chosen)


@handles(Family.DYNAMIC_SLICE)
def _dynamic_slice(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    layout = wanted[0].layout
    if any(layout[dim] for dim in shortened_dims(op)):
        return on_every_device(op, operands, wanted)
    return computed_as([operands[0].to(layout), *operands[1:]], [layout], wanted)


@handles(Family.DYNAMIC_UPDATE)
def _dynamic_update(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    (operand, update, *starts), (result,) = operands, wanted
    cut = shortened_dims(op)

    def is_within_one_block(dim: int) -> bool:
        start, length, block = op.params["starts"][dim], update.shape[dim], result.block[dim]
        if start is None:
            return length == 1
        start = min(max(start, 0), result.shape[dim] - length)
        return start // block == (start + length - 1) // block

    split = [dim for dim in cut if result.layout[dim]]
    if not any(result.layout):
        return on_every_device(op, operands, wanted)
    if split and all(map(is_within_one_block, split)):
        layout = result.layout
    else:
        layout = whole_on(operand.layout if operand.tiles > result.tiles else result.layout, cut)
    return computed_as([operand.to(layout), update.to(whole_on(layout, cut)), *starts], [layout], wanted)

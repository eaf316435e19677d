"""Ops whose blocks reach into their neighbours: slices, pads, pooling, rolls and reversals."""

import dataclasses
from collections.abc import Mapping, Sequence

from shardsim.layout.axes import Axes, Layout, ceil_div, count, is_prefix, joined, whole_on
from shardsim.planning.partitioning.base import MISCOMPILED, Partition, computed_as, handles, on_every_device
from shardsim.planning.partitioning.moving import moved_off
from shardsim.planning.resharding.halos import halo, is_worth_it
from shardsim.planning.resharding.held import Held
from shardsim.planning.resharding.hops import Gather, Halo, Permute, View
from shardsim.rules.op import Family, Op
from shardsim.rules.registry import JAX_VERSION
from shardsim.rules.windows import POOLING, Window, extreme_of, windowed_dims, windows_of


def view_for(window: Window, windows: int, pieces: int) -> View:
    """What one of `pieces` devices must see in order to compute its share of the windows."""
    each = ceil_div(windows, pieces)
    return View(
        -window.low, each * window.stride, (each - 1) * window.stride + window.span, window.base_dilation
    )


def with_views(
    tensor: Held,
    layout: Layout,
    views: Mapping[int, View],
    padding: str = "sum",
    active: Mapping[int, int] = {},
) -> Held:
    """`tensor` in `layout`, with each block along the dimensions of `views` replaced by that view."""
    unsplit = whole_on(layout, views)
    is_whole = tensor.layout == unsplit or (bool(views) and not any(tensor.layout))
    if not is_whole:
        tensor = tensor.to(layout)
        is_whole = not all(
            view.is_cyclic or dim in active or is_worth_it(view, tensor.block[dim], count(layout[dim]))
            for dim, view in views.items()
        )
    tensor = tensor.to(unsplit) if is_whole else tensor
    block = list(tensor.block)
    for dim, view in views.items():
        place = dim, layout[dim], tensor.shape[dim], tuple(block), view
        hop = Halo(*place, (), padding, is_whole=True) if is_whole else halo(*place, padding, active.get(dim))
        tensor, block[dim] = tensor.then(hop), view.width
    return tensor._replace(layout=layout, is_uniform=tensor.is_uniform and not views)


def _windowed(op: Op, operand: Held, layout: Layout) -> Held:
    windows, counts = windows_of(op), op.shapes[-1]
    dims = [dim for dim in windowed_dims(op) if layout[dim]]
    views = {dim: view_for(windows[dim], counts[dim], count(layout[dim])) for dim in dims}
    active = {dim: counts[dim] for dim in dims if counts[dim] < count(layout[dim])}
    return with_views(operand, layout, views, POOLING.get(op.name, "sum"), active)


@handles(Family.SLICE)
def _slice(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    (operand,), (result,) = operands, wanted
    layout = operand.layout if operand.tiles > result.tiles else result.layout
    return computed_as([_windowed(op, operand.to(layout), layout)], [layout], wanted)


@handles(Family.WINDOW)
def _window(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    assert op.rule
    layout = wanted[0].layout
    if not op.rule.whole:
        return computed_as([_windowed(op, operands[0], layout), *operands[1:]], [layout], wanted)
    working = whole_on(layout, op.rule.whole)
    inputs = [x if not x.shape or x.layout == working else x.to(layout).to(working) for x in operands]
    found = computed_as(inputs, [working] * len(wanted), wanted)
    # XLA's own blocks are only ever their share of the windows, so the whole is not there to be reused.
    return dataclasses.replace(found, results=[result._replace(stops=()) for result in found.results])


@handles(Family.WINDOW_SCATTER)
def _unpool(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    """Each device sees the windows that touch its block: their cotangents, and all that they cover."""
    (cotangent, pooled), (result,) = operands, wanted
    if op.results[0].dtype.name not in ("float32", "bfloat16"):
        return on_every_device(op, operands, wanted)
    layout, windows = result.layout, windows_of(op)
    sources, covered = {}, {}
    for dim in (dim for dim in windowed_dims(op) if layout[dim]):
        sources[dim], covered[dim] = _unpooling_views(windows[dim], result.block[dim], count(layout[dim]))
    inputs = [
        with_views(cotangent.to(layout), layout, sources),
        with_views(pooled.to(layout), layout, covered, extreme_of(op.params)).unshared("unpool", Halo),
    ]
    found = computed_as(inputs, [layout], wanted)
    if JAX_VERSION < (0, 11) and any(windows[dim].size >= 2 * windows[dim].stride for dim in covered):
        doubt = MISCOMPILED.format(
            "the gradient of a pool whose windows span two strides of a split dimension"
        )
        return dataclasses.replace(found, doubt=doubt)
    return found


def _unpooling_views(window: Window, size: int, pieces: int) -> tuple[View, View]:
    """Of the cotangent, spread over the places where a window may start, and of the pooled tensor."""
    starts = window.touching(size)
    step, stride = starts.step, window.stride
    # Only real windows count for the halo. Their places repeat after `stride` blocks.
    phases = [piece * size + window.low for piece in range(1, min(pieces, stride + 1))]
    unread = (
        min(-(phase + starts[0]) % stride for phase in phases),
        min((phase + starts[-1] - size) % stride for phase in phases),
    )
    return (
        View((starts[0] + window.low) // step, size // step, len(starts), stride // step),
        View(starts[0], size, starts[-1] - starts[0] + window.size, unread=unread),
    )


@handles(Family.REVERSE)
def _reverse(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    """Each device reverses the block from the opposite end, once the padding has moved to the front."""
    (operand,), (result,) = operands, wanted
    layout, shape, block = result.layout, result.shape, result.block
    split = [dim for dim in op.params["dimensions"] if layout[dim]]
    moved, unsplit = operand.to(layout), whole_on(layout, split)
    if operand.is_uniform or any(isinstance(hop, Gather) and hop.is_last_resort for hop in moved.hops):
        operand = operand.replicated()
    if split and all(map(is_prefix, operand.layout, unsplit)):
        views = {dim: View(shape[dim] - block[dim], -block[dim], block[dim]) for dim in split}
        moved = with_views(operand.to(unsplit), layout, views)
    elif split:
        padding = {dim: block[dim] * count(layout[dim]) - shape[dim] for dim in split}
        views = {dim: View(-padding[dim], block[dim], block[dim]) for dim in split if padding[dim]}
        moved = _mirrored(with_views(moved, layout, views), joined(*(layout[dim] for dim in split)))
    return computed_as([moved], [layout], wanted)


def _mirrored(tensor: Held, axes: Axes) -> Held:
    """A permute that ends the reshard can do this as well."""
    if tensor.hops and isinstance(last := tensor.hops[-1], Permute):
        return tensor._replace(hops=tensor.hops[:-1]).then(dataclasses.replace(last, mirrored=axes))
    return tensor.then(Permute(axes, axes, tensor.block, mirrored=axes))


@handles(Family.ROLL)
def _roll(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    """XLA sees a roll only if the layout stays. Otherwise it is two slices and a concatenation."""
    (operand,), (result,), dim = operands, wanted, op.params["dimension"]
    layout, size = result.layout, result.block[dim]
    if operand.layout == layout:
        views = {dim: View(-op.params["shift"], size, size, is_cyclic=True)} if layout[dim] else {}
        return computed_as([with_views(operand, layout, views)], [layout], wanted)
    working = moved_off(dim, layout, result.shape)
    moved = operand.to(layout)._replace(stops=()).to(working)
    is_cut_first = operand.tiles > result.tiles  # so it is the slices that move, and not the operand
    return computed_as([moved.unshared("roll") if is_cut_first else moved], [working], wanted)

"""Ops whose blocks reach into their neighbours: slices, pads, pooling, rolls and reversals."""

import dataclasses
from collections.abc import Mapping, Sequence

from shardsim.layout.axes import Layout, ceil_div, count, whole_on
from shardsim.planning.partitioning.base import Partition, computed_as, handles
from shardsim.planning.resharding.halos import halo, is_worth_it
from shardsim.planning.resharding.held import Held
from shardsim.planning.resharding.hops import Halo, View
from shardsim.rules.op import Family, Op
from shardsim.rules.windows import POOLING, Window, windowed_dims, windows_of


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
            view.is_cyclic
            or view.direction < 0
            or dim in active
            or is_worth_it(view, tensor.block[dim], count(layout[dim]))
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
    layout = whole_on(wanted[0].layout, windowed_dims(op))
    found = computed_as([x.to(layout) for x in operands], [layout], wanted)
    if layout == wanted[0].layout:
        return found
    return dataclasses.replace(found, doubt="a pooling gradient is costed as gathers, where XLA sends halos")


@handles(Family.REVERSE)
def _reverse(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    (result,) = wanted
    views = {
        dim: View(result.shape[dim] - 1, -result.block[dim], result.block[dim], direction=-1)
        for dim in op.params["dimensions"]
        if result.layout[dim]
    }
    return computed_as([with_views(operands[0], result.layout, views)], [result.layout], wanted)


@handles(Family.ROLL)
def _roll(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    (result,), dim = wanted, op.params["dimension"]
    size = result.block[dim]
    views = {dim: View(-op.params["shift"], size, size, is_cyclic=True)} if result.layout[dim] else {}
    return computed_as(
        [with_views(operands[0].to(result.layout), result.layout, views)], [result.layout], wanted
    )

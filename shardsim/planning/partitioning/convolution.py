"""Convolutions: products whose spatial dimensions need halos."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from shardsim.layout.axes import Layout, count, joined, replicated, up_to, with_dims
from shardsim.planning.partitioning.base import Outcome, Partition, handles
from shardsim.planning.partitioning.dot import LHS, OUT, RHS, Dim, Dims, Product, at, solve
from shardsim.planning.partitioning.windows import view_for, with_views
from shardsim.planning.resharding.held import Held
from shardsim.planning.resharding.hops import Halo, View
from shardsim.rules.contraction import convolution_windows
from shardsim.rules.op import Family, Op
from shardsim.rules.windows import Window


@handles(Family.CONVOLUTION)
def _convolution(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    image, kernel, result = op.params["dimension_numbers"]
    windows = dict(zip(zip(image[2:], kernel[2:], result[2:]), convolution_windows(op)))
    batch, features = (image[0], -1, result[0]), (-1, kernel[0], result[1])
    channels = image[1], kernel[1], -1
    pointwise = [dim for dim, window in windows.items() if window == Window()]
    covered = [
        dim
        for dim, window in windows.items()
        if window._replace(stride=1) == Window(size=op.shapes[0][dim[LHS]]) and dim not in pointwise
    ]
    spatial = {dim: window for dim, window in windows.items() if dim not in pointwise + covered}
    dims = Dims([], ([batch, *pointwise], [features]), [channels, *covered], list(spatial))
    product = Product(
        (operands[0], operands[1], wanted[0]), dims, lambda inner: _split_spatially(inner, spatial)
    )
    if op.params["feature_group_count"] > 1 or op.params["batch_group_count"] > 1:
        return _grouped(op, product, spatial)
    return solve(product).as_partition()


def _split_spatially(product: Product, windows: dict[Dim, Window]) -> Outcome | None:
    (image, kernel, wanted), dims = product.tensors, product.dims
    if all(product.pieces(side, dims.spatial) == 1 for side in (LHS, RHS, OUT)):
        return None
    if product.pieces(LHS, dims.contracted) > 1 and product.pieces(RHS, dims.contracted) > 1:
        return None
    if (
        any(image.layout)
        and any(kernel.layout)
        and all(window.base_dilation == 1 for window in windows.values())
    ):
        side = RHS if prod(image.shape) * image.itemsize < prod(kernel.shape) * kernel.itemsize else LHS
        if product.pieces(side, dims.free[side]) == 1:
            outcome = _split_window(product, windows, side)
            # A small kernel's parts would each need most of the image, and XLA gives up on such halos.
            if not any(isinstance(hop, Halo) and hop.is_whole for hop in outcome.inputs[LHS].hops):
                return outcome
    if (
        any(wanted.layout)
        and product.pieces(OUT, dims.free[RHS]) == 1
        and product.pieces(OUT, dims.contracted[1:]) == 1
    ):
        layout = product.carried(OUT, LHS, [*dims.free[LHS], *dims.spatial])
        inputs = [_with_halos(product, image.to(layout), windows), kernel.replicated()]
        return Outcome.local(inputs, wanted.layout, wanted)
    return None


def _with_halos(product: Product, image: Held, windows: dict[Dim, Window]) -> Held:
    counts = product.tensors[OUT].shape
    views = {
        dim[LHS]: view_for(window, counts[dim[OUT]], count(image.layout[dim[LHS]]))
        for dim, window in windows.items()
        if image.layout[dim[LHS]]
    }
    return with_views(image, image.layout, views)


def _split_window(
    product: Product, windows: dict[Dim, Window], side: int, groups: Sequence[Layout] | None = None
) -> Outcome:
    """Each device takes a part of the kernel, as in a weight gradient, and the results are summed."""
    summed, wanted = [*product.dims.contracted, *windows], product.tensors[OUT]
    groups = groups or [replicated(len(wanted.shape))] * 3
    image, kernel = (
        product.tensors[s].to(tuple(map(joined, groups[s], product.carried(side, s, summed))))
        for s in (LHS, RHS)
    )
    views = {}
    for dim, window in windows.items():
        if kernel.layout[dim[RHS]]:
            part = window._replace(size=kernel.block[dim[RHS]])
            width = part.span + (wanted.shape[dim[OUT]] - 1) * window.stride
            views[dim[LHS]] = View(
                -window.low, part.size * window.window_dilation, width, window.base_dilation
            )
    image = with_views(image.masked(at(LHS, product.dims.contracted)), image.layout, views)
    fresh = [replace(hop, purpose="split window") if isinstance(hop, Halo) else hop for hop in image.hops]
    image = image._replace(hops=tuple(fresh))  # XLA does not share these with the forward pass's halos
    axes = joined(*(kernel.layout[dim] for dim in at(RHS, summed)))
    return Outcome.local([image, kernel.masked(at(RHS, summed))], groups[OUT], wanted).reduced([axes])


def _grouped(op: Op, product: Product, windows: dict[Dim, Window]) -> Partition:
    """Groups are independent, so they split like a batch. This follows the result, not XLA's search."""
    (image, kernel, wanted), dims = product.tensors, product.dims
    specs, is_gradient = op.params["dimension_numbers"], op.params["batch_group_count"] > 1
    places = specs[LHS][0 if is_gradient else 1], specs[RHS][0], specs[OUT][1]
    axes = wanted.layout[places[OUT]] or image.layout[places[LHS]]
    if max(op.params["batch_group_count"], op.params["feature_group_count"]) % count(axes):
        axes = ()
    groups = [with_dims(replicated(len(wanted.shape)), [place], [axes]) for place in places]

    def besides_groups(tensor: Held) -> Held:
        return tensor._replace(layout=tuple(up_to(own, axes) for own in tensor.layout))

    if is_gradient:
        source = product.with_tensors(
            LHS, image.to(tuple(map(max, groups[LHS], besides_groups(image).layout))), kernel, wanted
        )
        outcome = _split_window(source, windows, LHS, groups)
    else:
        kept, usable = [*dims.free[LHS], *windows], besides_groups(wanted).layout
        layouts = [tuple(map(joined, groups[s], product.carried(OUT, s, kept, usable))) for s in (LHS, OUT)]
        inputs = [_with_halos(product, image.to(layouts[0]), windows), kernel.to(groups[RHS])]
        outcome = Outcome.local(inputs, layouts[1], wanted)
    outcome = outcome.delivered(wanted)
    is_undisputed = outcome.inputs[LHS].layout == image.layout and outcome.output == wanted.layout
    return outcome.as_partition(
        None if is_undisputed else "XLA may reshard this grouped convolution otherwise"
    )

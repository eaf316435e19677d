"""Convolutions: products whose spatial dimensions need halos."""

from collections.abc import Sequence
from functools import partial
from math import prod

from shardsim.layout.axes import count, joined, replicated, without
from shardsim.planning.partitioning.base import MISCOMPILED, Outcome, Partition, handles
from shardsim.planning.partitioning.dot import (
    LHS,
    OUT,
    RHS,
    STRATEGIES,
    Dim,
    Dims,
    Product,
    Strategy,
    at,
    group_on_batch,
    solve,
)
from shardsim.planning.partitioning.windows import view_for, with_views
from shardsim.planning.resharding.held import Held
from shardsim.planning.resharding.hops import Halo, Reduce, View
from shardsim.rules.contraction import convolution_windows
from shardsim.rules.op import Family, Op
from shardsim.rules.registry import JAX_VERSION
from shardsim.rules.windows import Window

Windows = dict[Dim, Window]
_SUMS_REPLICAS = MISCOMPILED.format("a convolution split like this, whose replicas it also adds up")


@handles(Family.CONVOLUTION)
def _convolution(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    image, kernel, result = op.params["dimension_numbers"]
    windows = dict(zip(zip(image[2:], kernel[2:], result[2:]), convolution_windows(op)))
    batch, features = (image[0], -1, result[0]), (-1, kernel[0], result[1])
    channels = image[1], kernel[1], -1
    strategies: list[Strategy] = [partial(_grouped, op, windows)]
    pointwise = [dim for dim, window in windows.items() if window == Window()]
    if op.params["feature_group_count"] > 1:
        dims = Dims([(image[1], kernel[0], result[1])], ([batch], []), [], list(windows))
        strategies += [partial(_like_the_result, op)] if len(pointwise) == len(windows) else []
    elif op.params["batch_group_count"] > 1:
        dims = Dims([(image[0], kernel[0], result[1])], ([], []), [channels], list(windows))
    else:
        covered = [
            dim
            for dim, window in windows.items()
            if window._replace(stride=1) == Window(size=op.shapes[LHS][dim[LHS]]) and dim not in pointwise
        ]
        spatial = {dim: window for dim, window in windows.items() if dim not in pointwise + covered}
        dims = Dims([], ([batch, *pointwise], [features]), [channels, *covered], list(spatial))
        strategies = [partial(_split_spatially, spatial), *STRATEGIES]
    outcome = solve(Product((operands[0], operands[1], wanted[0]), dims, strategies))
    is_miscompiled = any(isinstance(hop, Reduce) and hop.copies for hop in outcome.result.hops)
    return outcome.as_partition(_SUMS_REPLICAS if is_miscompiled else None)


def _split_spatially(windows: Windows, product: Product, _: bool) -> Outcome | None:
    dims = product.dims
    if all(product.pieces(side, dims.spatial) == 1 for side in (LHS, RHS, OUT)):
        return None
    if product.pieces(LHS, dims.contracted) > 1 and product.pieces(RHS, dims.contracted) > 1:
        return None
    return _split_window(product, windows) or _split_result(product, windows)


def _grouped(op: Op, windows: Windows, product: Product, same_devices: bool) -> Outcome | None:
    """Groups are independent, so they split like a batch."""
    (dim,), groups = product.dims.batch, _groups_left(op, product)
    channels = product.tensors[RHS].block[op.params["dimension_numbers"].rhs_spec[1]]
    if op.params["feature_group_count"] > 1 and channels > 1:
        return None  # XLA splits groups only if a device has one input channel of each
    pieces = [product.pieces(side, [dim]) for side in (LHS, RHS, OUT)]
    most = max(pieces)
    by_groups = product.computed_in(product.carried(pieces.index(most), OUT, [dim]))
    is_even = groups % most == 0
    if product.devices in pieces[:OUT] and is_even:
        return by_groups
    outcome = _split_window(product, windows) or (_split_result(product, windows) if most == 1 else None)
    is_one_to_one = all(product.tensors[side].shape[dim[side]] == groups for side in (LHS, RHS))
    if not outcome and (is_one_to_one or is_even):
        outcome = group_on_batch(product, same_devices)
        if not outcome and not same_devices and most > 1 and is_even:
            return by_groups
    return outcome


def _groups_left(op: Op, product: Product) -> int:
    """How many of the convolution's groups these devices have."""
    (dim,) = at(RHS, product.dims.batch)
    groups = op.params["feature_group_count"] * op.params["batch_group_count"]
    return groups * product.tensors[RHS].shape[dim] // op.shapes[RHS][dim]


def _like_the_result(op: Op, product: Product, same_devices: bool) -> Outcome | None:
    """The last resort of a grouped convolution with no window, as of any product."""
    (image, kernel, wanted), dims = product.tensors, product.dims
    if same_devices:
        return None
    groups = dims.batch if _groups_left(op, product) % product.pieces(OUT, dims.batch) == 0 else []
    kept = [*dims.free[LHS], *dims.spatial, *groups]
    inputs = [image.to(product.carried(OUT, LHS, kept)), kernel.to(product.carried(OUT, RHS, groups))]
    return Outcome.local(inputs, product.carried(OUT, OUT, kept), wanted)


def _split_result(product: Product, windows: Windows) -> Outcome | None:
    """Each device computes its own block of the result, from the whole kernel and a halo of the image."""
    (image, kernel, wanted), dims = product.tensors, product.dims
    kept = [*dims.free[LHS], *dims.spatial]
    if not 1 < wanted.tiles == product.pieces(OUT, kept):
        return None
    inputs = [_with_halos(product, image.to(product.carried(OUT, LHS, kept)), windows), kernel.replicated()]
    return Outcome.local(inputs, wanted.layout, wanted)


def _with_halos(product: Product, image: Held, windows: Windows) -> Held:
    counts = product.tensors[OUT].shape
    views = {
        dim[LHS]: view_for(window, counts[dim[OUT]], count(image.layout[dim[LHS]]))
        for dim, window in windows.items()
        if image.layout[dim[LHS]]
    }
    return with_views(image, image.layout, views)


def _split_window(product: Product, windows: Windows) -> Outcome | None:
    """Each device takes a part of the kernel, as in a weight gradient, and the results are summed."""
    (image, kernel, wanted), summed = product.tensors, [*product.dims.contracted, *windows]
    side = RHS if prod(image.shape) * image.itemsize < prod(kernel.shape) * kernel.itemsize else LHS
    if 1 in (image.tiles, kernel.tiles) or product.pieces(side, product.kept(side)) > 1:
        return None
    if any(window.base_dilation > 1 for window in windows.values()):
        return None
    image, kernel = (product.tensors[s].to(product.carried(side, s, summed)) for s in (LHS, RHS))
    views = {}
    for dim, window in windows.items():
        if kernel.layout[dim[RHS]]:
            part = window._replace(size=kernel.block[dim[RHS]])
            width = part.span + (wanted.shape[dim[OUT]] - 1) * window.stride
            views[dim[LHS]] = View(
                -window.low, part.size * window.window_dilation, width, window.base_dilation
            )
    image = with_views(image.masked(at(LHS, product.dims.contracted)), image.layout, views)
    if any(isinstance(hop, Halo) and hop.is_whole for hop in image.hops):
        return None  # a small kernel's parts would each need most of the image
    image = image.unshared("split window", Halo)  # the forward pass's halos are not reused
    axes = [kernel.layout[dim] for dim in sorted(at(RHS, summed))]
    outcome = Outcome.local([image, kernel.masked(at(RHS, summed))], replicated(len(wanted.shape)), wanted)
    if JAX_VERSION >= (0, 11) or not any(axes):
        return outcome.reduced(axes)
    owed = joined(*axes)
    total = Reduce(owed, "sum", outcome.result.block, copies=without(outcome.result.spare, owed))
    return outcome._replace(result=outcome.result.then(total), owed=owed)

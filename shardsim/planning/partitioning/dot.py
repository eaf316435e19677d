"""Matrix products. XLA peels off one group of matching dimensions at a time, and recurses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from shardsim.layout.axes import (
    Axis,
    Layout,
    count,
    is_prefix,
    joined,
    overlap,
    replicated,
    shards,
    with_dims,
    without,
)
from shardsim.planning.partitioning.base import Outcome, Partition, handles
from shardsim.planning.resharding.grouping import Grouping, combined, retiled, tiles, with_replicas
from shardsim.planning.resharding.held import Held
from shardsim.rules.op import Family, Op

LHS, RHS, OUT = range(3)
Dim = tuple[int, int, int]
"""One dimension's position in the left operand, the right operand and the result; -1 where absent."""


class Dims(NamedTuple):
    batch: Sequence[Dim]
    free: tuple[Sequence[Dim], Sequence[Dim]]
    contracted: Sequence[Dim]
    spatial: Sequence[Dim] = ()


@handles(Family.DOT)
def _dot(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    assert op.rule
    places = [{dim[0]: d for d, dim in enumerate(dims)} for dims in (*op.rule.operands, *op.rule.results)]
    every = [
        (places[0].get(f, -1), places[1].get(f, -1), places[2].get(f, -1)) for f in range(len(op.rule.sizes))
    ]
    lhs_free, rhs_free, summed = ([dim for dim in every if dim[absent] < 0] for absent in (RHS, LHS, OUT))
    dims = Dims([dim for dim in every if min(dim) >= 0], (lhs_free, rhs_free), summed)
    return solve(Product((operands[0], operands[1], wanted[0]), dims, STRATEGIES)).as_partition()


def layout_before_reshard(op: Op, operands: Sequence[Held], result: Held) -> Layout | None:
    """Where a result has the contraction's axes in place of an operand's own, Shardy steps in.

    It has the product keep the operand's axes, and reshards the result afterwards.
    """
    assert op.rule
    rule, conflict, summed, free = op.rule, None, list[Axis](), list[Axis]()
    held = [
        dict(zip(dims, x.layout)) for dims, x in zip((*rule.operands, *rule.results), (*operands, result))
    ]
    for factor in ((index,) for index in range(len(rule.sizes))):
        sides = [side for side in (LHS, RHS) if factor in held[side]]
        axes = held[sides[0]][factor]
        if axes != held[sides[-1]][factor] or (len(sides) == 1 and overlap(axes, free)):
            return None
        free += axes if len(sides) == 1 else ()
        if factor not in held[OUT]:
            summed += axes
        elif held[OUT][factor] != axes:
            if conflict or not axes or prod(result.shape) > max(prod(operands[side].shape) for side in sides):
                return None
            conflict = factor, axes
    if not conflict or not summed or held[OUT][conflict[0]] != tuple(summed):
        return None
    return tuple((held[OUT] | dict([conflict])).values())


@dataclass(frozen=True)
class Product:
    """A product to partition among one group of devices. The last tensor is the wanted result."""

    tensors: tuple[Held, Held, Held]
    dims: Dims
    strategies: "Sequence[Strategy]"
    """What to try, in order."""

    @property
    def devices(self) -> int:
        return count(self.tensors[OUT].devices)

    def pieces(self, side: int, dims: Sequence[Dim]) -> int:
        return self.tensors[side].pieces(at(side, dims))

    def carried(self, source: int, target: int, dims: Sequence[Dim], layout: Layout | None = None) -> Layout:
        """The layout of `target` that agrees with `source` on `dims`, and is otherwise replicated."""
        layout = self.tensors[source].layout if layout is None else layout
        return with_dims(
            replicated(len(self.tensors[target].shape)), at(target, dims), [layout[d[source]] for d in dims]
        )

    def kept(self, side: int) -> list[Dim]:
        """The dimensions that an operand shares with the result."""
        return [*self.dims.batch, *self.dims.free[side]]

    def with_tensors(self, side: int, this: Held, other: Held, result: Held) -> "Product":
        return replace(self, tensors=(this, other, result) if side == LHS else (other, this, result))

    def computed_in(self, layout: Layout) -> Outcome:
        """Both operands are brought to what a result in `layout` needs, with nothing left to sum."""
        inputs = [
            self.tensors[side].to(self.carried(OUT, side, self.kept(side), layout)) for side in (LHS, RHS)
        ]
        return Outcome.local(inputs, layout, self.tensors[OUT])


def at(side: int, dims: Sequence[Dim]) -> list[int]:
    return [dim[side] for dim in dims]


Strategy = Callable[[Product, bool], Outcome | None]
"""Its second argument says that the operands must stay on the devices that they are on."""


def solve(product: Product) -> Outcome:
    wanted = product.tensors[OUT]
    for same_devices in (True, False) if product.devices > 1 else ():
        for strategy in product.strategies:
            if outcome := strategy(product, same_devices):
                return outcome.delivered(wanted)
    # A convolution that no strategy suits runs whole.
    layout = replicated(len(wanted.shape)) if product.dims.spatial else wanted.layout
    return product.computed_in(layout).delivered(wanted)


def _follow_result(product: Product, _: bool) -> Outcome | None:
    """One kind of the result's dimensions uses every device, or all that whole operands need."""
    lhs, rhs, wanted = product.tensors
    needed = product.devices if any(lhs.layout + rhs.layout) else wanted.tiles
    if any(product.pieces(OUT, dims) == needed for dims in (product.dims.batch, *product.dims.free)):
        return product.computed_in(wanted.layout)
    return None


def _across_all_devices(product: Product, _: bool) -> Outcome | None:
    """One kind of dimension uses every device."""
    dims, wanted = product.dims, product.tensors[OUT]
    if any(wanted.layout) and wanted.replicas > 1:
        return None
    batches = [product.carried(side, OUT, dims.batch) for side in (LHS, RHS)]
    if batches[LHS] == batches[RHS] and tiles(batches[LHS]) == product.devices:
        return product.computed_in(batches[LHS])
    frees = [product.carried(side, OUT, dims.free[side]) for side in (LHS, RHS)]
    if wanted.replicas == 1 and wanted.layout in (*batches, *frees):
        return product.computed_in(wanted.layout)
    return None


def group_on_batch(product: Product, same_devices: bool) -> Outcome | None:
    (lhs, rhs, wanted), batch = product.tensors, product.dims.batch
    groups = product.pieces(OUT, batch)
    if groups == 1 or groups not in (product.pieces(LHS, batch), product.pieces(RHS, batch)):
        return None
    left, right, result = (tensor.grouped_on(at(side, batch)) for side, tensor in enumerate(product.tensors))
    if shards(left.outer) == shards(right.outer) and not (same_devices and left.axes != right.axes):
        if lhs.block_bytes > rhs.block_bytes:
            right = right.like(left)
        else:
            left = left.like(right)
        result = _recut(wanted, at(OUT, batch), shards(left.outer)).like(left)
    else:
        first, second = (_follow_batch(product, side, result, same_devices) for side in (LHS, RHS))
        if first is None or second is None:
            return None
        left, right = first, second
    inner = replace(
        product, tensors=(lhs.inside(left), rhs.inside(right), wanted.inside(result)._replace(hops=()))
    )
    return solve(inner).outside(result, wanted)


def _recut(tensor: Held, dims: Sequence[int], counts: Sequence[int]) -> Grouping:
    """`tensor` grouped on `dims`, once those have `counts` pieces."""
    pieces = list(shards(tensor.layout))
    for dim, wanted in zip(dims, counts):
        pieces[dim] = wanted
    return Grouping.on(retiled(tensor.layout, pieces, tensor.devices), dims, tensor.devices)


def _follow_batch(product: Product, side: int, result: Grouping, same_devices: bool) -> Grouping | None:
    """An operand with the result's batch layout, paid for by its replicas or its other dimensions."""
    operand, dims = product.tensors[side], product.dims
    batch = at(side, dims.batch)
    if not any(operand.layout):
        return Grouping(tuple(batch), result.outer, operand.layout, result.devices)
    pieces = list(shards(operand.layout))
    for dim, axes in zip(batch, result.outer):
        pieces[dim] = count(axes)
    excess, remainder = divmod(prod(pieces), operand.tiles)
    if remainder or not excess:
        return None
    if operand.replicas % excess:
        free, contracted = product.pieces(side, dims.free[side]), product.pieces(side, dims.contracted)
        if excess == free and (
            excess != contracted or contracted == product.pieces(1 - side, dims.contracted)
        ):
            given_up = dims.free[side]
        elif excess == contracted:
            given_up = dims.contracted
        else:
            return None
        for dim in at(side, given_up):
            pieces[dim] = 1
    grouping = Grouping.on(retiled(operand.layout, pieces, operand.devices), batch, operand.devices).like(
        result
    )
    return None if same_devices and grouping.layout != operand.layout else grouping


def _group_on_free(product: Product, same_devices: bool) -> Outcome | None:
    side, dims = _matching_free_dims(product)
    if not dims:
        return None
    matching, other, wanted = product.tensors[side], product.tensors[1 - side], product.tensors[OUT]
    result = wanted.grouped_on(at(OUT, dims))
    grouping = _recut(matching, at(side, dims), shards(result.outer)).like(result)
    if same_devices and grouping.layout != matching.layout:
        return None
    shared = _shared_by_groups(product, 1 - side, other, result)
    if shared is None and any(other.layout) and not product.dims.spatial:
        shared = _shared_by_groups(product, 1 - side, other.to(_expected_layout(product, 1 - side)), result)
    shared = shared or other.replicated()
    everywhere = Grouping((len(other.shape),), (result.axes,), shared.layout, result.devices)
    inner = product.with_tensors(
        side, matching.inside(grouping), shared.inside(everywhere), wanted.inside(result)
    )
    return solve(inner).outside(result, wanted)


def _matching_free_dims(product: Product) -> tuple[int, Sequence[Dim]]:
    """The operand whose free dimensions are split like the result's, and those dimensions."""
    free, (lhs, rhs, _) = product.dims.free, product.tensors
    own = [product.pieces(side, free[side]) for side in (LHS, RHS)]
    wanted = [product.pieces(OUT, dims) for dims in free]
    matches = [own[side] == wanted[side] > 1 for side in (LHS, RHS)]
    if any(matches):
        # The other operand is gathered, so that should be the cheaper one to gather.
        is_left = matches[LHS] and (
            not matches[RHS] or own[LHS] * rhs.block_bytes < own[RHS] * lhs.block_bytes
        )
        return (LHS, free[LHS]) if is_left else (RHS, free[RHS])
    for side in (LHS, RHS):
        if own[side] > 1 and wanted[side] > 1:
            return side, [
                dim for dim in free[side] if product.pieces(side, [dim]) == product.pieces(OUT, [dim]) > 1
            ]
    return LHS, []


def _shared_by_groups(product: Product, side: int, other: Held, groups: Grouping) -> Held | None:
    """`other`, with a complete copy in each of the groups; None if XLA sees no way to that."""
    if not any(other.layout):
        return None
    size, full, rank = count(groups.axes), with_replicas(other.layout, other.devices), len(other.shape)
    if other.replicas % size == 0:
        for dim in reversed(range(rank + 1)):
            if count(without(full[dim], groups.axes)) * size == count(full[dim]):
                return other if dim == rank else other.to(with_dims(other.layout, [dim], [other.spare]))
        return other.to(Grouping.of_replicas(other.layout, size, other.devices).like(groups, True).inner)

    dims = product.dims
    free, contracted = product.pieces(side, dims.free[side]), product.pieces(side, dims.contracted)
    may_gather_contracted = contracted == size and free == product.pieces(OUT, dims.free[side])
    may_gather_free = free == size and contracted == product.pieces(1 - side, dims.contracted)
    gathered = groups.matching_dims(other.layout, other.devices)
    if gathered is None:
        if may_gather_contracted and (
            not may_gather_free or other.block_bytes <= product.tensors[OUT].block_bytes
        ):
            gathered = at(side, dims.contracted)
        elif may_gather_free:
            gathered = at(side, dims.free[side])
        else:
            return None
    grouping = other.grouped_on(gathered)
    if count(grouping.axes) != size:
        return None
    grouping = grouping.like(groups, in_any_order=True)
    if other.replicas == 1:
        other = other.to(grouping.layout)
    return other.whole_on([dim for dim in gathered if dim < rank]).to(grouping.inner)


def _expected_layout(product: Product, side: int) -> Layout:
    """What the result and the other operand together ask of this one."""
    by_result = product.carried(OUT, side, product.kept(side))
    by_operand = product.carried(1 - side, side, [*product.dims.batch, *product.dims.contracted])
    return combined(by_result, by_operand) or (
        by_operand if tiles(by_operand) > tiles(by_result) else by_result
    )


def _group_on_contracted(product: Product, same_devices: bool) -> Outcome | None:
    every = product.dims.contracted
    alike = [dim for dim in every if product.pieces(LHS, [dim]) == product.pieces(RHS, [dim]) > 1]
    for dims in (every, alike):
        is_matched = product.pieces(LHS, dims) == product.pieces(RHS, dims) > 1
        if is_matched and (outcome := _sum_over_groups(product, dims, same_devices)):
            return outcome
    return None


def _sum_over_groups(product: Product, dims: Sequence[Dim], same_devices: bool) -> Outcome | None:
    lhs, rhs, wanted = product.tensors
    side = LHS if lhs.block_bytes > rhs.block_bytes else RHS
    larger, smaller = product.tensors[side], product.tensors[1 - side]
    groups = larger.grouped_on(at(side, dims))
    following = _recut(smaller, at(1 - side, dims), shards(groups.outer)).like(groups)
    if same_devices and following.layout != smaller.layout:
        return None
    this = larger.masked(at(side, dims)).inside(groups)
    other = smaller.to(following.layout).masked(at(1 - side, dims)).inside(following)
    left = groups if side == LHS else following
    result = _summed_layout(
        product.with_tensors(side, this, other, wanted), left._replace(devices=groups.devices)
    )
    outcome = solve(
        product.with_tensors(side, this, other, wanted._replace(layout=result.inner, devices=groups.devices))
    )

    # The sum comes straight after the local product, ahead of whatever the groups did to its result.
    # Groups that the result does not slice are summed last, when there is less to send.
    sliced = [axes for dim, axes in zip(result.dims, result.outer) if dim < len(wanted.shape)]
    late = [axes for axes in result.outer if sliced and axes not in sliced]
    sums = wanted._replace(layout=outcome.output).reduced(sliced or groups.outer)
    summed = wanted._replace(layout=result.inner, hops=(*sums.hops, *outcome.result.hops))
    summed = summed.to(result.layout).reduced(late)
    return Outcome(
        outcome.inputs, outcome.output, summed._replace(stops=()), joined(outcome.owed, groups.axes)
    )


def _summed_layout(inner: Product, groups: Grouping) -> Grouping:
    """The result's layout in each group, and the dimensions that the groups slice after their sum."""
    wanted, size = inner.tensors[OUT], count(groups.axes)
    layout, devices = wanted.layout, wanted.devices
    split = [side for side in (LHS, RHS) if any(inner.tensors[side].layout)]
    if any(layout) and wanted.replicas % size and len(split) == 1:
        natural = inner.carried(split[0], OUT, [*inner.kept(split[0]), *inner.dims.spatial])
        layout = natural if all(map(is_prefix, natural, layout)) else layout
    if any(layout) and count(devices) // tiles(layout) % size == 0:
        return Grouping.of_replicas(layout, size, devices).like(groups, in_any_order=True)
    if (dims := groups.matching_dims(layout, devices)) is not None:
        return Grouping.on(layout, dims, devices)
    for candidates in (*inner.dims.free, inner.dims.batch) if any(layout) else ():
        grouping = Grouping.on(layout, at(OUT, candidates), devices)
        if inner.pieces(OUT, candidates) == size == count(grouping.axes):
            return grouping.like(groups)
    return Grouping((), (), replicated(len(layout)), groups.devices)


def _sum_into_replicas(product: Product, _: bool) -> Outcome | None:
    """One operand is split along the contraction alone, and is larger than the replicated result."""
    wanted, contracted = product.tensors[OUT], product.dims.contracted
    for side in (RHS, LHS):
        operand, other = product.tensors[side], product.tensors[1 - side]
        if (
            not any(wanted.layout + other.layout)
            and product.pieces(side, contracted) == product.devices
            and prod(operand.shape) > prod(wanted.shape)
        ):
            other = other.to(product.carried(side, 1 - side, contracted))
            return _sum_over_groups(product.with_tensors(side, operand, other, wanted), contracted, True)
    return None


STRATEGIES: Sequence[Strategy] = (
    _across_all_devices,
    group_on_batch,
    _group_on_free,
    _group_on_contracted,
    _follow_result,
    _sum_into_replicas,
)

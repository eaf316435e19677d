"""What can be chosen on one mesh: each group's layouts, and each junction's ways to split its work."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardsim.explore.search.census import Kind
from shardsim.explore.search.groups import Choice, Groups
from shardsim.layout.axes import Axes, Layout, Shape, count, effective, replicated
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import resolve
from shardsim.planning.partitioning import Partition, partition
from shardsim.planning.propagation.projection import by_dimension, by_factor
from shardsim.planning.resharding.held import Held
from shardsim.rules.op import Op
from shardsim.rules.rule import Rule


class Split(NamedTuple):
    """One way to divide an op's work: the layouts in which it reads and writes with no reshard."""

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]


def even_layouts(shape: Shape, axes: Axes) -> Iterator[Layout]:
    """Each axis splits one dimension or none. Axes that share a dimension keep the mesh's order."""
    for dims in itertools.product(range(-1, len(shape)), repeat=len(axes)):
        layout = tuple(tuple(axis for axis, at in zip(axes, dims) if at == dim) for dim in range(len(shape)))
        if all(size % count(own) == 0 and (size or not own) for size, own in zip(shape, layout)):
            yield layout


def layouts_of(groups: Groups, mesh: Mesh) -> list[list[Layout]]:
    """For each view, its layout under each option of its choice."""
    found: list[list[Layout]] = []
    for view in groups.views:
        if view.parent is None or view.rule is None:
            found.append(_options(groups.choices[view.choice], mesh))
        else:
            found.append([_across(view.rule, view.source, view.target, x) for x in found[view.parent]])
    return found


def _options(choice: Choice, mesh: Mesh) -> list[Layout]:
    if choice.pin is None:
        return list(even_layouts(choice.type.shape, mesh.spanning_axes))
    given = effective(resolve(choice.pin.dims, mesh))
    grown = (
        layout
        for layout in even_layouts(choice.type.shape, mesh.spanning_axes)
        if all(
            new == old or (dim in choice.pin.open and not old)
            for dim, (new, old) in enumerate(zip(layout, given))
        )
        and not any(
            axis.name in choice.pin.barred for new, old in zip(layout, given) if new != old for axis in new
        )
    )
    return list(dict.fromkeys([given, *grown]))


@functools.lru_cache(maxsize=1 << 14)
def _across(rule: Rule, source: int, target: int, layout: Layout) -> Layout:
    tensors = (*rule.operands, *rule.results)
    found = by_factor(layout, tensors[source], rule.sizes)[0]
    passing = {factor: axes for factor, axes in found.items() if factor not in rule.blocked}
    return by_dimension(passing, tensors[target], rule.sizes)


def splits_of(op: Op, axes: Axes) -> list[Split]:
    rule = op.rule
    if rule is None:
        return [Split(*(tuple(replicated(len(x.shape)) for x in side) for side in (op.operands, op.results)))]
    sizes = tuple(1 if factor in rule.whole else size for factor, size in enumerate(rule.sizes))

    def split(factors: Layout) -> Split:
        chosen = dict(enumerate(factors))
        sides = rule.operands, rule.results
        return Split(*(tuple(by_dimension(chosen, dims, rule.sizes) for dims in side) for side in sides))

    return list(dict.fromkeys(map(split, even_layouts(sizes, axes))))


@functools.lru_cache(maxsize=1 << 14)
def is_simple_move(source: Layout, target: Layout) -> bool:
    """Axes are only gathered, or they all go from one dimension to another. Slicing is free besides."""
    places = {axis: dim for dim, axes in enumerate(target) for axis in axes}
    moves = {
        (dim, places.get(axis)) for dim, axes in enumerate(source) for axis in axes if places.get(axis) != dim
    }
    return len(moves) <= 1 or all(to is None for _, to in moves)


def automatic_axes(kind: Kind, mesh: Mesh) -> Axes:
    return tuple(axis for axis in mesh.spanning_axes if axis.name not in kind.manual)


def partition_of(
    kind: Kind, mesh: Mesh, layouts: Sequence[Layout], read_as: Sequence[Layout | None] = ()
) -> Partition:
    """What XLA makes of an op whose operands and results have `layouts`. Constraints give it `read_as`."""
    op, devices = kind.op, automatic_axes(kind, mesh)
    manual = tuple(axis for axis in mesh.axes if axis.name in kind.manual)
    tensors = [
        Held(shape, layout, devices, dtype.itemsize, is_uniform, manual=manual)
        for (shape, dtype), layout, is_uniform in zip((*op.operands, *op.results), layouts, kind.is_uniform)
    ]
    operands = tensors[: len(op.operands)]
    for position, layout in enumerate(read_as):
        if layout is not None:
            operands[position] = operands[position].to(layout)._replace(stops=())
    return partition(op, operands, tensors[len(op.operands) :]).starting_from(layouts[: len(operands)])

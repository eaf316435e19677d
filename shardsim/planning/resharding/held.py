"""A tensor as the devices hold it, with the hops that have brought it there."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from shardsim.layout.axes import (
    Axes,
    Layout,
    Shape,
    block_shape,
    count,
    replicated,
    same_axes,
    whole_on,
)
from shardsim.planning.resharding.grouping import Grouping, spare, tiles
from shardsim.planning.resharding.hops import Fill, Hop, Hops, Mask, Reduce, ReduceScatter, Slice
from shardsim.planning.resharding.routes import route
from shardsim.rules.registry import JAX_VERSION


class Held(NamedTuple):
    """Inside a group of devices, `shape` and `layout` are those of the group's share."""

    shape: Shape
    layout: Layout
    devices: Axes
    itemsize: int = 4
    is_uniform: bool = False
    hops: Hops = ()
    groupings: tuple[Grouping, ...] = ()
    """The groups that it is inside, outermost first."""
    stops: tuple[tuple[Layout, int], ...] = ()
    """Each layout that it has left, and how many hops it had made by then."""
    manual: Axes = ()
    """The axes that an enclosing `shard_map` has taken over. They are not among `devices`."""
    is_mixed: bool = False
    """Of its layout and the next that it is asked for, XLA names the axes of one and numbers the other."""

    @property
    def block(self) -> Shape:
        return block_shape(self.shape, self.layout)

    @property
    def block_bytes(self) -> int:
        return prod(self.block) * self.itemsize

    @property
    def tiles(self) -> int:
        return tiles(self.layout)

    @property
    def replicas(self) -> int:
        return count(self.devices) // self.tiles

    @property
    def spare(self) -> Axes:
        return spare(self.layout, self.devices)

    @property
    def overall_layout(self) -> Layout:
        layout = self.layout
        for grouping in reversed(self.groupings):
            layout = grouping.around(layout)
        return layout

    def pieces(self, dims: Iterable[int]) -> int:
        return count([axis for dim in dims for axis in self.layout[dim]])

    def then(self, *hops: Hop) -> "Held":
        return self._replace(hops=(*self.hops, *hops), stops=()) if hops else self

    def to(self, layout: Layout) -> "Held":
        if layout == self.layout:
            return self
        if self.is_uniform:
            return self._replace(layout=layout, hops=(Fill(block_shape(self.shape, layout)),))
        if self.stops and self.stops[-1][0] == layout:  # XLA remembers where it came from
            return self._replace(layout=layout, hops=self.hops[: self.stops[-1][1]], stops=self.stops[:-1])
        groups = tuple([(grouping.axes, grouping.devices) for grouping in self.groupings])
        is_mixed = self.is_mixed and not groups and JAX_VERSION >= (0, 11)
        hops = (*self.hops, *route(self.shape, self.layout, layout, self.devices, groups, is_mixed))
        stops = (*self.stops, (self.layout, len(self.hops)))
        return self._replace(layout=layout, hops=hops, stops=stops, is_mixed=False)

    def unshared(self, purpose: str, kind: type[Hop] = Hop) -> "Held":
        """With its hops of this `kind` made anew, even if another op has made the same ones."""
        hops = [dataclasses.replace(x, purpose=purpose) if isinstance(x, kind) else x for x in self.hops]
        return self._replace(hops=tuple(hops))

    def whole_on(self, dims: Iterable[int]) -> "Held":
        return self.to(whole_on(self.layout, dims))

    def replicated(self) -> "Held":
        return self.to(replicated(len(self.shape)))

    def masked(self, dims: Iterable[int], reduction: str = "sum") -> "Held":
        """With the padding of uneven `dims` made harmless to `reduction`."""
        uneven = [dim for dim in dims if self.shape[dim] % count(self.layout[dim])]
        masked = self.then(*(Mask(dim, self.layout[dim], self.shape[dim], reduction) for dim in uneven))
        return masked._replace(is_uniform=False) if uneven else self

    def reduced(self, groups: Iterable[Axes], reduction: str = "sum") -> "Held":
        """XLA emits one all-reduce for each reduced dimension, the last first."""
        return self.then(*(Reduce(axes, reduction, self.block) for axes in reversed(list(groups)) if axes))

    def grouped_on(self, dims: Sequence[int]) -> Grouping:
        return Grouping.on(self.layout, dims, self.devices)

    def inside(self, grouping: Grouping) -> "Held":
        """One group's share, once the tensor is laid out as `grouping` says."""
        shape = block_shape(self.shape, grouping.around(replicated(len(self.shape))))
        hops = self.to(grouping.layout).hops
        groupings = (*self.groupings, grouping)
        return Held(shape, grouping.inner, grouping.devices, self.itemsize, self.is_uniform, hops, groupings)


def fused(hops: Hops) -> Hops:
    """Makes a reduce-scatter of a sum whose axes then slice one dimension."""
    for index, hop in enumerate(hops):
        if isinstance(hop, Reduce) and hop.reduction == "sum" and not hop.copies:
            following = hops[index + 1 :]
            for cut in itertools.takewhile(lambda later: isinstance(later, Slice), following):
                assert isinstance(cut, Slice)
                if same_axes(cut.axes, hop.axes) and hop.block[cut.dim] % count(cut.axes) == 0:
                    rest = [later for later in following if later is not cut]
                    return *hops[:index], ReduceScatter(cut.dim, cut.axes, hop.block), *rest
                if any(
                    isinstance(later, Slice) and later is not cut and later.dim == cut.dim
                    for later in following
                ):
                    break
    return hops

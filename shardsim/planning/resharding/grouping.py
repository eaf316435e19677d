"""Splits the devices into groups, so that a smaller problem can be solved inside each.

`devices` is always the list of axes along which the current group's devices differ, in the order
that numbers them. XLA does the same with arrays of device ids.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shardsim.layout.axes import (
    Axes,
    Layout,
    count,
    deal,
    joined,
    overlap,
    same_axes,
    shards,
    with_dims,
    without,
)


def spare(layout: Layout, devices: Axes) -> Axes:
    """The axes along which a layout is replicated."""
    return without(devices, [axis for axes in layout for axis in axes])


def with_replicas(layout: Layout, devices: Axes) -> Layout:
    """`layout` with one more dimension, which stands for its replicas."""
    return (*layout, spare(layout, devices))


def tiles(layout: Layout) -> int:
    return count([axis for axes in layout for axis in axes])


def retiled(layout: Layout, counts: Sequence[int], devices: Axes) -> Layout:
    """The same devices in the same order, cut into other numbers of pieces."""
    return deal(joined(*with_replicas(layout, devices)), counts)


def combined(first: Layout, second: Layout) -> Layout | None:
    """The layout that has the axes of both, if they agree wherever both split a dimension."""
    if any(a and b and a != b for a, b in zip(first, second)):
        return None
    added = [axis for a, b in zip(first, second) if not a for axis in b]
    return None if overlap(added, joined(*first)) else tuple(a or b for a, b in zip(first, second))


class Grouping(NamedTuple):
    """A layout, as groups that differ along `dims`, and the layout inside each of them."""

    dims: tuple[int, ...]
    """The tensor's rank among these stands for its replicas."""
    outer: Layout
    """The axes of each of `dims`."""
    inner: Layout
    devices: Axes

    @staticmethod
    def on(layout: Layout, dims: Sequence[int], devices: Axes) -> "Grouping":
        full = with_replicas(layout, devices)
        inner = tuple(() if dim in dims else axes for dim, axes in enumerate(full))
        return Grouping(tuple(dims), tuple(full[dim] for dim in dims), inner[:-1], joined(*inner))

    @staticmethod
    def of_replicas(layout: Layout, groups: int, devices: Axes) -> "Grouping":
        """Every group holds all of the tensor."""
        replicas = spare(layout, devices)
        outer, rest = deal(replicas, [groups, count(replicas) // groups])
        return Grouping((len(layout),), (outer,), layout, joined(*layout, rest))

    @property
    def axes(self) -> Axes:
        return joined(*self.outer)

    @property
    def layout(self) -> Layout:
        return self.around(self.inner)

    def around(self, inner: Layout) -> Layout:
        """The layout over all groups of a tensor that is laid out as `inner` in each."""
        full = (*inner, ())
        return with_dims(
            full, self.dims, [joined(axes, full[dim]) for dim, axes in zip(self.dims, self.outer)]
        )[:-1]

    def like(self, other: "Grouping", in_any_order: bool = False) -> "Grouping":
        """The same cuts, on the groups of `other`."""
        keeps_devices = same_axes(self.axes, other.axes) if in_any_order else self.axes == other.axes
        inner = self.inner if keeps_devices else deal(other.devices, shards(self.inner))
        return Grouping(self.dims, deal(other.axes, shards(self.outer)), inner, other.devices)

    def matching_dims(self, layout: Layout, devices: Axes) -> list[int] | None:
        """Dimensions of `layout` that form these same groups.

        XLA tries one candidate only: those on which a group's first two devices agree.
        """
        if not any(layout):
            return None
        full = with_replicas(layout, devices)
        fastest = self.devices[-1] if self.devices else None
        dims = [
            dim
            for dim, axes in enumerate(full)
            if axes
            and not (fastest and any((a.name, a.after) == (fastest.name, fastest.after) for a in axes))
        ]
        return dims if same_axes(joined(*(full[dim] for dim in dims)), self.axes) else None

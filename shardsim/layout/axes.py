"""Mesh axes, their parts, and the arithmetic of lists of them.

A device's index along a list of axes is a mixed-radix number whose digits are those axes, major
first. Everything here manipulates the digits, so no cost depends on the number of devices.
"""

from collections.abc import Iterable, Sequence
from math import gcd
from typing import NamedTuple


class Axis(NamedTuple):
    """A mesh axis, or the part of one that lies between parts of size `before` and `after`."""

    name: str
    size: int
    before: int = 1
    after: int = 1

    @property
    def is_whole(self) -> bool:
        return self.before == self.after == 1

    def split(self, major: int) -> tuple["Axis", "Axis"]:
        minor = self.size // major
        return (
            Axis(self.name, major, self.before, self.after * minor),
            Axis(self.name, minor, self.before * major, self.after),
        )

    def overlaps(self, other: "Axis") -> bool:
        """False when both can shard one tensor: they are different digits of the device index."""
        return (
            self.name == other.name
            and other.before % (self.before * self.size) != 0
            and self.before % (other.before * other.size) != 0
        )

    def __str__(self) -> str:
        return self.name if self.is_whole else f"{self.name}:({self.before}){self.size}"


Axes = tuple[Axis, ...]
Shape = tuple[int, ...]
Layout = tuple[Axes, ...]
"""For each dimension of a tensor, the axes that split it, major first."""


def count(axes: Iterable[Axis]) -> int:
    """How many pieces `axes` make."""
    pieces = 1
    for axis in axes:
        pieces *= axis.size
    return pieces


def shards(layout: Layout) -> Shape:
    return tuple([count(axes) if axes else 1 for axes in layout])


def ceil_div(size: int, pieces: int) -> int:
    return -(-size // pieces)


def block_shape(shape: Shape, layout: Layout) -> Shape:
    """The shape that one device holds, rounded up."""
    return tuple([-(-size // count(axes)) if axes else size for size, axes in zip(shape, layout)])


def replicated(rank: int) -> Layout:
    return ((),) * rank


def joined(*lists: Iterable[Axis]) -> Axes:
    """The lists end to end, with neighbouring parts of one axis made one again."""
    out: list[Axis] = []
    for axes in lists:
        for axis in axes:
            if out and (last := out[-1]).name == axis.name and last.before * last.size == axis.before:
                out[-1] = Axis(axis.name, last.size * axis.size, last.before, axis.after)
            else:
                out.append(axis)
    return tuple(out)


def overlap(first: Iterable[Axis], second: Sequence[Axis]) -> bool:
    return any(a.overlaps(b) for a in first for b in second)


def same_axes(first: Iterable[Axis], second: Iterable[Axis]) -> bool:
    """Whether two lists hold the same axes, in any order."""
    first, second = (sorted(axes, key=lambda a: (a.name, a.before)) for axes in (first, second))
    return joined(first) == joined(second)


def without(axes: Axes, taken: Iterable[Axis]) -> Axes:
    """What is left of `axes`, in their order, once `taken` is cut out."""
    for cut in taken:
        axes = tuple([part for axis in axes for part in _around(axis, cut)])
    return axes


def _around(axis: Axis, cut: Axis) -> Axes:
    if not axis.overlaps(cut):
        return (axis,)
    parts = []
    if cut.before > axis.before and cut.before % axis.before == 0:
        parts.append(axis.split(gcd(axis.size, cut.before // axis.before))[0])
    if cut.after > axis.after and cut.after % axis.after == 0:
        parts.append(axis.split(axis.size // gcd(axis.size, cut.after // axis.after))[1])
    return tuple([part for part in parts if part.size > 1])


def up_to(axes: Axes, taken: Sequence[Axis]) -> Axes:
    """The longest prefix of `axes` that uses nothing of `taken`."""
    for index, axis in enumerate(axes):
        for cut in taken:
            if axis.name == cut.name and axis.overlaps(cut):
                major = [part for part in without((axis,), taken) if part.before == axis.before]
                return (*axes[:index], *major)
    return axes


def dividing(axes: Axes, size: int) -> tuple[Axes, Axes]:
    """The longest prefix of `axes` that divides `size`, and the rest. The last axis may be split."""
    for index, axis in enumerate(axes):
        shared = gcd(axis.size, size)
        if shared == axis.size:
            size //= shared
        elif shared == 1:
            return axes[:index], axes[index:]
        else:
            major, minor = axis.split(shared)
            return (*axes[:index], major), (minor, *axes[index + 1 :])
    return axes, ()


def common_prefix(first: Axes, second: Axes) -> Axes:
    for index, (a, b) in enumerate(zip(first, second)):
        if a != b:
            small, large = (a, b) if a.size < b.size else (b, a)
            nested = (a.name, a.before) == (b.name, b.before) and large.size % small.size == 0
            return (*first[:index], small) if nested else first[:index]
    return first[: len(second)]


def is_prefix(prefix: Axes, axes: Axes) -> bool:
    return not prefix or prefix == axes or common_prefix(prefix, axes) == prefix


def deal(axes: Axes, counts: Iterable[int]) -> Layout:
    """Hands out `axes` in order, so that dimension i gets `counts[i]` pieces.

    An axis that cannot help a dimension (3 pieces wanted, size 2) waits for a later one.
    """
    layout = []
    for wanted in counts:
        taken, left = [], []
        for axis in axes:
            shared = gcd(axis.size, wanted)
            wanted //= shared
            major, minor = axis.split(shared)
            taken += [major] if major.size > 1 else []
            left += [minor] if minor.size > 1 else []
        layout.append(joined(taken))
        axes = tuple(left)
    return tuple(layout)


def with_dims(layout: Layout, dims: Iterable[int], axes: Iterable[Axes]) -> Layout:
    changed = list(layout)
    for dim, new in zip(dims, axes):
        changed[dim] = new
    return tuple(changed)


def whole_on(layout: Layout, dims: Iterable[int]) -> Layout:
    """`layout`, with `dims` replicated."""
    return with_dims(layout, dims, replicated(len(layout)))


def effective(layout: Layout) -> Layout:
    """`layout` less its axes of size 1, which move nothing."""
    return tuple([tuple([axis for axis in axes if axis.size > 1]) for axes in layout])


def nameable(shape: Shape, layout: Layout) -> Layout:
    """The part of `layout` that a `jax.Array` can have: whole axes that divide their dimension."""
    kept = []
    for size, axes in zip(shape, layout):
        even = dividing(axes, size)[0]
        kept.append(even[: next((i for i, axis in enumerate(even) if not axis.is_whole), len(even))])
    return tuple(kept)

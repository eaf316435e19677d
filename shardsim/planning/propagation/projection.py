"""Converts between a layout by dimension and the same layout by factor."""

from collections.abc import Mapping

from shardsim.layout.axes import Axes, Layout, Shape, count, dividing, joined
from shardsim.rules.rule import Dims


def by_factor(layout: Layout, dims: Dims, sizes: Shape) -> tuple[dict[int, Axes], dict[int, Axes]]:
    """Each factor's axes, and the axes that overflow: those that fit no factor of their dimension."""
    found: dict[int, Axes] = {}
    overflow: dict[int, Axes] = {}
    for axes, factors in zip(layout, dims):
        for factor in factors[:-1]:
            found[factor], axes = dividing(axes, sizes[factor])
            if axes and count(found[factor]) != sizes[factor]:
                overflow[factor], axes = axes, ()
        found[factors[-1]] = axes
    return found, overflow


def by_dimension(
    found: Mapping[int, Axes], dims: Dims, sizes: Shape, overflow: Mapping[int, Axes] = {}
) -> Layout:
    """A minor factor's axes count only once the factors before it are split all the way."""
    layout = []
    for factors in dims:
        axes = found.get(factors[0], ())
        for major, minor in zip(factors, factors[1:]):  # noqa: RUF007
            if count(found.get(major, ())) != sizes[major]:
                axes = joined(axes, overflow.get(major, ()))
                break
            axes = joined(axes, found.get(minor, ()))
        layout.append(axes)
    return tuple(layout)

"""Every way to lay tensors out on a mesh, and what a rule claims about one of those ways."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardsim.layout.axes import Axes, Layout, replicated, with_dims
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.planning.step import Tensors
from shardsim.rules.op import Type

Placements = tuple[tuple[Layout, Axes, str], ...]
"""For each of some tensors, its layout, the axes along which it is partial, and the reduction."""


class Claim(NamedTuple):
    """Given its blocks of `inputs`, each device computes its blocks of `outputs`, and sends nothing."""

    mesh: Mesh
    inputs: Tensors
    outputs: Tensors = ()

    @property
    def is_even(self) -> bool:
        return all(tensor.is_even for tensor in (*self.inputs, *self.outputs))

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"{inputs} -> {outputs} on {self.mesh}"


def dealings(axes: Axes, places: int) -> list[Layout]:
    """Every way to put some of `axes` on so many dimensions or factors, in every order."""
    found = [replicated(places)]
    for axis in axes:
        found += [
            with_dims(layout, [place], [(*there[:at], axis, *there[at:])])
            for layout in found
            for place, there in enumerate(layout)
            for at in range(len(there) + 1)
        ]
    return found


def count_dealings(axes: int, places: int, reductions: int = 0) -> int:
    """With `reductions`, the axes that are left may also hold partial results of one of those kinds."""
    return sum(
        math.comb(axes, used)
        * math.prod(range(places, places + used))
        * (1 + reductions * (2 ** (axes - used) - 1))
        for used in range(axes + 1)
    )


def every_tensor(kind: Type, mesh: Mesh, reductions: Sequence[str] = ()) -> Iterator[Tensor]:
    """`kind` in each layout: complete, and then as a partial result of each of `reductions`."""
    for layout in dealings(mesh.spanning_axes, len(kind.shape)):
        yield Tensor.bound(mesh, kind.shape, layout, kind.dtype)
        free = [axis for axis in mesh.spanning_axes if not any(axis in axes for axes in layout)]
        for reduction, count in itertools.product(reductions, range(1, len(free) + 1)):
            for owed in itertools.combinations(free, count):
                yield Tensor.bound(mesh, kind.shape, layout, kind.dtype, owed, reduction)


def placements(tensors: Iterable[Tensor]) -> Placements:
    return tuple((tensor.layout, tensor.owed, tensor.reduction or "sum") for tensor in tensors)


def placed(types: Sequence[Type], where: Placements, mesh: Mesh) -> Tensors:
    return tuple(
        Tensor.bound(mesh, shape, layout, dtype, owed, reduction)
        for (shape, dtype), (layout, owed, reduction) in zip(types, where)
    )


def axes_used(tensors: Sequence[Tensor]) -> int:
    return sum(len(axes) for tensor in tensors for axes in (*tensor.layout, tensor.owed))

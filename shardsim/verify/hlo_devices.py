"""Reads HLO's shardings and device groups, and gives them back the mesh's axis names."""

import math
import re

import numpy as np

from shardsim.layout.axes import Axes, Axis, Layout, joined, replicated
from shardsim.layout.mesh import Mesh
from shardsim.verify.hlo import HloError, integers

_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_MESH = r"mesh\[([^]]*)\](?:,? ?device_ids=\((.*?\)?)\))?"


def read_sharding(text: str, rank: int, mesh: Mesh) -> Layout | None:
    """`text` starts inside `sharding={`. None if the devices' order is not made of the mesh's axes."""
    if re.match(rf"(?:{_MESH},? ?)?(?:replicated|manual|maximal|unreduced)", text):
        return replicated(rank)
    if tiled := re.match(rf"devices=\[([\d,]+)\](?:<={_IOTA}|([\d,]+))", text):
        positions = np.array(integers(tiled[4])) if tiled[4] else _iota(tiled[2], tiled[3])
        tiles = positions.reshape(integers(tiled[1]))
        lines = [np.moveaxis(tiles, dim, 0).reshape(tiles.shape[dim], -1)[:, 0] for dim in range(rank)]
    elif named := re.match(rf"{_MESH},? \[(.*?)\]", text):
        theirs, order = _mesh(named[1], named[2])
        lines = [order[theirs.groups(_axes(dim, theirs))[0]] for dim in re.findall(r"\{(.*?)\}", named[3])]
    else:
        raise HloError("a sharding", text)
    layout = [axes_along(line, mesh) for line in lines]
    return None if None in layout else tuple(axes or () for axes in layout)


def read_groups(text: str, mesh: Mesh) -> np.ndarray:
    """`text` starts after `replica_groups=`. Gives the positions of the first group."""
    if text.startswith("{}"):
        return np.arange(mesh.size)
    if listed := re.match(r"\{\{([\d,]+)\}", text):
        return np.array(integers(listed[1]))
    if iota := re.match(rf"\[\d+,(\d+)\]<={_IOTA}", text):
        return _iota(iota[2], iota[3])[: int(iota[1])]
    if named := re.match(rf"{_MESH},? \{{(.*?)\}}", text):
        theirs, order = _mesh(named[1], named[2])
        return order[theirs.groups(_axes(named[3], theirs))[0]]
    raise HloError("device groups", text)


def axes_along(positions: np.ndarray, mesh: Mesh) -> Axes | None:
    """The axes that count through `positions` in order, if any do."""
    offsets, found = positions - positions[0], list[Axis]()
    while len(rest := offsets[:: math.prod(axis.size for axis in found)]) > 1:
        stride = int(rest[1])
        whole = next((axis for axis in mesh.spanning_axes if 0 < mesh.stride(axis) <= stride), None)
        if (
            whole is None
            or stride % mesh.stride(whole)
            or whole.size % (after := stride // mesh.stride(whole))
        ):
            return None
        run = next((i for i, offset in enumerate(rest) if offset != i * stride), len(rest))
        size = math.gcd(run, whole.size // after)
        if size == 1:
            return None
        found.insert(0, Axis(whole.name, size, whole.size // (after * size), after))
    return joined(found) if np.array_equal(mesh.groups(found)[0], offsets) else None


def axes_crossed(sources: np.ndarray, targets: np.ndarray, mesh: Mesh) -> Axes:
    """The whole axes along which some source and its target differ."""
    return tuple(
        axis
        for axis in mesh.axes
        if (mesh.index_along([axis], sources) != mesh.index_along([axis], targets)).any()
    )


def _iota(shape: str, order: str | None) -> np.ndarray:
    sizes = integers(shape)
    return (
        np.arange(math.prod(sizes))
        .reshape(sizes)
        .transpose(integers(order) if order else range(len(sizes)))
        .ravel()
    )


def _mesh(axes: str, ids: str | None) -> tuple[Mesh, np.ndarray]:
    theirs = Mesh({name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", axes)})
    if ids and (iota := re.search(_IOTA, ids)):
        return theirs, _iota(iota[1], iota[2])
    return theirs, np.array(integers(ids)) if ids else np.arange(theirs.size)


def _axes(text: str, mesh: Mesh) -> Axes:
    parts = []
    for name, before, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", text):
        whole = mesh.axis(name)
        parts.append(
            Axis(name, int(size), int(before), whole.size // int(before) // int(size)) if size else whole
        )
    return tuple(parts)

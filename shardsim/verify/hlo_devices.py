"""Reads HLO's shardings and device groups, and gives them back the mesh's axis names."""

import math
import re

import numpy as np

from shardsim.layout.axes import Axes, Axis, Layout, joined, replicated
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import resolve
from shardsim.verify.hlo import HloError, integers, reading

_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_NAME = r"'[^']*'"
_MESH = rf"mesh\[((?:{_NAME}=\d+,? ?)*)\](?:,? ?device_ids=\((.*?\)?)\))?"
_AXES = rf"\{{(?:{_NAME}(?::\(\d+\)\d+)?,? ?)*\??\}}"


def read_sharding(text: str, rank: int, mesh: Mesh) -> Layout | None:
    """`text` starts inside `sharding={`. None if the devices' order is not made of the mesh's axes."""
    if re.match(rf"(?:{_MESH},? ?)?(?:replicated|manual|maximal|unreduced)", text):
        return replicated(rank)
    with reading("a sharding", text):
        if tiled := re.match(rf"devices=\[([\d,]+)\](?:<={_IOTA}|([\d,]+))", text):
            positions = np.array(integers(tiled[4])) if tiled[4] else _iota(tiled[2], tiled[3], mesh)
            tiles = _each_once(positions, mesh).reshape(integers(tiled[1]))
            lines = [np.moveaxis(tiles, dim, 0).reshape(tiles.shape[dim], -1)[:, 0] for dim in range(rank)]
        elif named := re.match(rf"{_MESH},? \[((?:{_AXES},? ?){{{rank}}})\]", text):
            lines = [_along(named[1], named[2], dim, mesh) for dim in re.findall(_AXES, named[3])]
        else:
            raise HloError("a sharding", text)
    layout = [axes_along(line, mesh) for line in lines]
    return None if None in layout else tuple(axes or () for axes in layout)


def read_groups(text: str, mesh: Mesh) -> np.ndarray:
    """`text` starts after `replica_groups=`. Gives the positions of the first of the largest groups."""
    if text.startswith("{}"):
        return np.arange(mesh.size)
    if listed := re.match(r"\{(?:\{[\d, ]+\},? ?)+\}", text):
        _each_once(np.array(integers(listed[0])), mesh)
        return np.array(max(map(integers, listed[0].split("}")), key=len))
    if iota := re.match(rf"\[(\d+),(\d+)\]<={_IOTA}(?![^,\s])", text):
        return _iota(iota[3], iota[4], mesh).reshape(int(iota[1]), int(iota[2]))[0]
    if named := re.match(rf"{_MESH},? ({_AXES})", text):
        return _along(named[1], named[2], named[3], mesh)
    raise HloError("device groups", text)


def read_pairs(text: str, mesh: Mesh) -> np.ndarray:
    """`text` starts after `source_target_pairs=`. Gives a row of sources and a row of targets."""
    listed = re.match(r"\{(?:\{\d+, ?\d+\},? ?)*\}", text)
    if not listed or max(integers(listed[0]), default=0) >= mesh.size:
        raise HloError("pairs of devices", text)
    return np.array(integers(listed[0]), int).reshape(-1, 2).T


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


def _each_once(positions: np.ndarray, mesh: Mesh) -> np.ndarray:
    if not np.array_equal(np.sort(positions), np.arange(mesh.size)):
        raise ValueError(f"These are not the {mesh.size} devices of the mesh.")
    return positions


def _iota(shape: str, order: str | None, mesh: Mesh) -> np.ndarray:
    sizes = integers(shape)
    return (
        np.arange(mesh.size).reshape(sizes).transpose(integers(order) if order else range(len(sizes))).ravel()
    )


def _along(sizes: str, ids: str | None, axes: str, mesh: Mesh) -> np.ndarray:
    """The first group of positions along some axes of a mesh of XLA's own."""
    theirs = Mesh({name: int(size) for name, size in re.findall(rf"({_NAME})=(\d+)", sizes)})
    if theirs.size != mesh.size:
        raise ValueError(f"The mesh has {mesh.size} devices, not {theirs.size}.")
    iota = re.search(_IOTA, ids or f"[{mesh.size}]")
    order = _iota(iota[1], iota[2], mesh) if iota else _each_once(np.array(integers(ids or "")), mesh)
    parts = [
        Axis(name, int(size), int(before), after=0) if size else name
        for name, before, size in re.findall(rf"({_NAME})(?::\((\d+)\)(\d+))?", axes)
    ]
    return order[theirs.groups(resolve([tuple(parts)], theirs)[0])[0]]

"""Reads what a user hands to `show` and `save`: arrays become tensors, and lists are taken apart."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding

from shardsim.cost.findings import Finding
from shardsim.errors import ShardsimError
from shardsim.layout.mesh import Mesh, MeshLike
from shardsim.layout.tensor import Tensor
from shardsim.verify.survey import Row

_MOST_SUBJECTS = 1_000


class Survey(NamedTuple):
    rows: Sequence[Row]


class Findings(NamedTuple):
    findings: Sequence[Finding]


def subjects_of(obj: Any, mesh: MeshLike | None = None) -> list[Any]:
    """Single things to show, in order. Tensors are bound to `mesh`, if there is one."""
    if isinstance(obj, jax.Array | jax.ShapeDtypeStruct):
        obj = tensor_of(obj)
    if isinstance(obj, str) and mesh is not None:
        obj = Tensor(obj)
    if isinstance(obj, Tensor) and mesh is not None:
        obj = obj.on(mesh)
    if isinstance(obj, jax.sharding.Mesh | AbstractMesh):
        obj = Mesh.of(obj)
    if isinstance(obj, Row | Finding):
        obj = [obj]
    if type(obj) not in (list, tuple):
        return [obj]
    if obj != [] and all(isinstance(item, Finding) for item in obj):
        return [Findings(obj)]
    if obj and all(isinstance(item, Row) for item in obj):
        return [Survey(obj)]
    found: list[Any] = []
    for item in obj:
        found += [] if item is None else subjects_of(item, mesh)
        if len(found) > _MOST_SUBJECTS:
            raise ShardsimError(
                f"That is over {_MOST_SUBJECTS:,} things to show at once. Pass a part of the list, or the "
                "plan or sweep that they came from."
            )
    return found


def tensor_of(array: jax.Array | jax.ShapeDtypeStruct) -> Tensor:
    """A sharding that names no mesh gets one, with an axis for each split dimension."""
    if isinstance(array, jax.core.Tracer):
        raise ShardsimError(
            "A traced value has no devices yet. Show predict(fn, ...), or the function's result."
        )
    if array.sharding is None or isinstance(array.sharding, NamedSharding):
        return Tensor.of(array)
    indices = array.sharding.devices_indices_map(array.shape)
    corners = {device.id: tuple(part.start or 0 for part in index) for device, index in indices.items()}
    pieces = [len(set(starts)) for starts in zip(*corners.values())]
    sizes = {f"dim{dim}": count for dim, count in enumerate(pieces) if count > 1}
    layout = [f"dim{dim}" if count > 1 else None for dim, count in enumerate(pieces)]
    if (copies := len(corners) // math.prod(pieces)) > 1 or not sizes:
        sizes["device"] = copies
    ids = sorted(corners, key=lambda device: (corners[device], device))
    return Tensor(array.shape, layout, array.dtype, mesh=Mesh(sizes, ids))

"""A named grid of devices. It needs none to exist."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from shardsim.errors import ShardingError, unknown
from shardsim.layout.axes import Axes, Axis, joined
from shardsim.shown import Shown


@dataclass(frozen=True, init=False, repr=False)
class Mesh(Shown):
    """Axis sizes by name, major first: `Mesh({"x": 2, "y": 3})`.

    `process_ids` says which process sits at each position, flat or nested like the mesh.
    `explicit` names the axes that JAX is to treat as `AxisType.Explicit`.
    """

    axes: Axes
    explicit: frozenset[str]
    _ids: tuple[int, ...] | None
    concrete: jax.sharding.Mesh | None = field(default=None)
    """The JAX mesh that this one was made from, if that had devices."""

    def __init__(
        self, sizes: Mapping[str, int], process_ids: Any = None, explicit: Sequence[str] = ()
    ) -> None:
        axes = tuple(_checked_axis(name, size) for name, size in sizes.items())
        if not axes:
            raise ShardingError('A mesh needs at least one axis. For one device, pass {"x": 1}.')
        vars(self).update(axes=axes, explicit=frozenset(explicit), _ids=_checked_ids(process_ids, axes))
        for name in explicit:
            self.axis(name)

    @staticmethod
    def of(mesh: "MeshLike") -> "Mesh":
        """Whatever `mesh=` accepts, as a `Mesh`."""
        if isinstance(mesh, Mesh):
            return mesh
        if type(mesh) is dict and set(map(type, mesh.values())) == {int}:
            return _shared_mesh(*mesh.items())
        if isinstance(mesh, jax.sharding.Mesh | AbstractMesh):
            kinds = zip(mesh.axis_names, mesh.axis_types or ())
            explicit = [name for name, kind in kinds if kind == AxisType.Explicit]
            if isinstance(mesh, AbstractMesh):
                return Mesh(mesh.shape, explicit=explicit)
            ours = Mesh(mesh.shape, mesh.device_ids, explicit)
            vars(ours)["concrete"] = mesh
            return ours
        if isinstance(mesh, Mapping):
            return Mesh(mesh)
        raise ShardingError(f'{mesh!r} is not a mesh. Pass axis sizes, as in mesh={{"x": 2, "y": 3}}.')

    @functools.cached_property
    def shape(self) -> Mapping[str, int]:
        return {axis.name: axis.size for axis in self.axes}

    @functools.cached_property
    def axis_names(self) -> tuple[str, ...]:
        return tuple(self.shape)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape.values())

    @functools.cached_property
    def spanning_axes(self) -> Axes:
        """The axes of more than one device."""
        return tuple(axis for axis in self.axes if axis.size > 1)

    @property
    def process_ids(self) -> tuple[int, ...]:
        """The process at each position, in row-major order."""
        return self._ids or tuple(range(self.size))

    def axis(self, key: str | int) -> Axis:
        """The axis of that name, or at that index."""
        if isinstance(key, int):
            if 0 <= key < len(self.axes):
                return self.axes[key]
            raise ShardingError(
                f"Mesh {self} has no axis {key}. A dims_mapping holds an axis index from 0 to "
                f"{len(self.axes) - 1}, or -1 for a replicated dimension."
            )
        if key not in self.shape:
            raise ShardingError(unknown("mesh axis", key, self.axis_names))
        return Axis(key, self.shape[key])

    def in_order(self, axes: Sequence[Axis]) -> Axes:
        """`axes` in the mesh's own order."""
        if len(axes) < 2:
            return tuple(axes)
        return joined(sorted(axes, key=lambda axis: (self.axis_names.index(axis.name), axis.before)))

    def stride(self, axis: Axis) -> int:
        """How far apart, in row-major order, neighbours along `axis` are."""
        return axis.after * math.prod(a.size for a in self.axes[self.axis_names.index(axis.name) + 1 :])

    def index_along(self, axes: Sequence[Axis], position: Any) -> Any:
        """Which piece of a dimension split by `axes` the device at `position` holds. Works on arrays."""
        index = position * 0
        for axis in axes:
            index = index * axis.size + position // self.stride(axis) % axis.size
        return index

    def groups(self, axes: Sequence[Axis]) -> np.ndarray:
        """One row of positions for each group of devices that differ only along `axes`."""
        offsets = np.zeros(1, int)
        for axis in axes:
            offsets = np.add.outer(offsets, np.arange(axis.size) * self.stride(axis)).ravel()
        return np.add.outer(np.flatnonzero(self.index_along(axes, np.arange(self.size)) == 0), offsets)

    @property
    def axis_types(self) -> tuple[AxisType, ...]:
        return tuple(AxisType.Explicit if name in self.explicit else AxisType.Auto for name in self.shape)

    def abstract(self) -> AbstractMesh:
        return AbstractMesh(tuple(self.shape.values()), self.axis_names, self.axis_types)

    def __str__(self) -> str:
        return ",".join(f"{axis.name}={axis.size}" for axis in self.axes)

    def __repr__(self) -> str:
        ids = f", process_ids={list(self._ids)}" if self._ids else ""
        explicit = f", explicit={sorted(self.explicit)}" if self.explicit else ""
        return f"Mesh({self.shape}{ids}{explicit})"


MeshLike = Mesh | Mapping[str, int] | jax.sharding.Mesh | AbstractMesh


def mesh_shapes(devices: int, axes: Sequence[str]) -> list[dict[str, int]]:
    """Every way to arrange `devices` on the named axes, sizes of 1 included."""
    if devices < 1 or not axes:
        raise ShardingError(
            f"Cannot arrange {devices} devices on {len(axes)} axes; give at least one of each."
        )
    first, *others = axes
    if not others:
        return [{first: devices}]
    small = [size for size in range(1, math.isqrt(devices) + 1) if devices % size == 0]
    sizes = sorted({*small, *(devices // size for size in small)})
    return [{first: size} | rest for size in sizes for rest in mesh_shapes(devices // size, others)]


@functools.lru_cache(maxsize=256)
def _shared_mesh(*sizes: tuple[str, int]) -> Mesh:
    """Making a mesh would take a fifth of an `infer`."""
    return Mesh(dict(sizes))


def _checked_axis(name: object, size: Any) -> Axis:
    if not isinstance(name, str) or not name:
        raise ShardingError(f"A mesh axis is named {name!r}; name each with a non-empty string.")
    if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
        raise ShardingError(f"Mesh axis {name!r} has size {size!r}; give a whole number of 1 or more.")
    return Axis(name, operator.index(size))


def _checked_ids(process_ids: Any, axes: Axes) -> tuple[int, ...] | None:
    if process_ids is None:
        return None
    ids, shape = np.asarray(process_ids), tuple(axis.size for axis in axes)
    size = math.prod(shape)
    if ids.shape not in (shape, (size,)):
        raise ShardingError(f"process_ids has shape {ids.shape}; give {size} ids, flat or shaped {shape}.")
    if ids.dtype.kind not in "iu" or ids.min() < 0 or len(np.unique(ids)) < size:
        raise ShardingError(f"process_ids {ids.tolist()} must be distinct whole numbers, none negative.")
    flat = tuple(ids.ravel().tolist())
    return None if flat == tuple(range(size)) else flat

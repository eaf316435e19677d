"""A named grid of devices. It needs none to exist."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from shardsim.errors import ShardingError, unknown
from shardsim.layout.axes import Axes, Axis, count, joined
from shardsim.layout.notation import format_axis, parse_mesh
from shardsim.shown import Shown

MOST_DEVICES = 2**24
MOST_AXES = 32
"""NumPy iterates over no more dimensions, so a JAX mesh can have no more."""
MOST_SHAPES = 100_000


@dataclass(frozen=True, init=False, repr=False)
class Mesh(Shown):
    """Axis sizes by name, major first: `Mesh({"x": 2, "y": 3})` or `Mesh("x=2,y=3")`.

    `process_ids` says which process sits at each position, flat or nested like the mesh.
    `explicit` names the axes that JAX is to treat as `AxisType.Explicit`.
    """

    axes: Axes
    explicit: frozenset[str]
    _ids: tuple[int, ...] | None
    concrete: jax.sharding.Mesh | None = field(default=None)
    """The JAX mesh that this one was made from, if that had devices."""

    def __init__(
        self, sizes: Mapping[str, int] | str, process_ids: Any = None, explicit: Sequence[str] = ()
    ) -> None:
        axes, explicit = _checked_axes(sizes), _names(explicit)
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
        return Mesh(mesh)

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
        return ",".join(f"{format_axis(axis.name)}={axis.size}" for axis in self.axes)

    def __repr__(self) -> str:
        ids = f", process_ids={list(self._ids)}" if self._ids else ""
        explicit = f", explicit={sorted(self.explicit)}" if self.explicit else ""
        return f"Mesh({self.shape}{ids}{explicit})"


MeshLike = Mesh | Mapping[str, int] | str | jax.sharding.Mesh | AbstractMesh


def mesh_shapes(devices: int, axes: Sequence[str]) -> list[dict[str, int]]:
    """Every way to arrange `devices` on the named axes, sizes of 1 included."""
    names, total = _names(axes), count_mesh_shapes(devices, axes)
    if total > MOST_SHAPES:
        raise ShardingError(
            f"{devices:,} devices on {len(names)} axes make {total:,} meshes, and the limit is "
            f"{MOST_SHAPES:,}. Use fewer axes."
        )
    started: list[tuple[tuple[int, ...], int]] = [((), operator.index(devices))]
    for _ in names[1:]:
        started = [((*sizes, size), left // size) for sizes, left in started for size in divisors(left)]
    return [dict(zip(names, (*sizes, left))) for sizes, left in started]


def count_mesh_shapes(devices: int, axes: Sequence[str]) -> int:
    """How many `mesh_shapes` there are, found without listing them. Checks both arguments."""
    names, number = _names(axes), _whole_number(devices)
    if not 1 <= number <= MOST_DEVICES:
        raise ShardingError(f"devices is {devices!r}; give a whole number from 1 to {MOST_DEVICES:,}.")
    if len(_checked_axes(dict.fromkeys(names, 1))) < len(names):
        raise ShardingError(f"The axes {names} repeat a name; give each once.")
    ways = dict.fromkeys(divisors(number), 1)
    for _ in names[1:]:
        ways = {left: sum(ways[size] for size in divisors(left)) for left in ways}
    return ways[number]


@functools.lru_cache(maxsize=1024)
def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


@functools.lru_cache(maxsize=256)
def _shared_mesh(*sizes: tuple[str, int]) -> Mesh:
    """Making a mesh would take a fifth of an `infer`."""
    return Mesh(dict(sizes))


def _names(names: Iterable[str]) -> list[str]:
    """A string is names with commas between them, never letters."""
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)


def _whole_number(value: Any) -> int:
    """0 if it is none."""
    try:
        return 0 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return 0


def _checked_axes(sizes: object) -> Axes:
    sizes = parse_mesh(sizes) if isinstance(sizes, str) else sizes
    if not isinstance(sizes, Mapping):
        raise ShardingError(f'{sizes!r} is not a mesh. Pass axis sizes, as in {{"x": 2, "y": 3}} or "2x3".')
    if not 1 <= len(sizes) <= MOST_AXES:
        raise ShardingError(
            f'A mesh has 1 to {MOST_AXES} axes, not {len(sizes)}. For one device, pass {{"x": 1}}.'
        )
    for name, size in sizes.items():
        if not isinstance(name, str) or not name:
            raise ShardingError(f"A mesh axis is named {name!r}; name each with a non-empty string.")
        if _whole_number(size) < 1:
            raise ShardingError(f"Mesh axis {name!r} has size {size!r}; give a whole number of 1 or more.")
    axes = tuple(Axis(str(name), operator.index(size)) for name, size in sizes.items())
    if count(axes) > MOST_DEVICES:
        raise ShardingError(
            f"This mesh has {count(axes):,} devices, and the limit is {MOST_DEVICES:,}. "
            "Give each axis a count of devices, not the size of what it splits."
        )
    return axes


def _checked_ids(process_ids: Any, axes: Axes) -> tuple[int, ...] | None:
    if process_ids is None:
        return None
    ids, shape, size = np.asarray(process_ids, object), tuple(axis.size for axis in axes), count(axes)
    if ids.shape not in (shape, (size,)):
        raise ShardingError(f"process_ids has shape {ids.shape}; give {size} ids, flat or shaped {shape}.")
    if len({each for each in ids.flat if isinstance(each, int | np.integer) and each >= 0}) < size:
        raise ShardingError(f"process_ids {ids.tolist()} must be distinct whole numbers, none negative.")
    flat = tuple(map(int, ids.flat))
    return None if flat == tuple(range(size)) else flat

"""A shape, an element type and a layout, in every notation that JAX and Paddle use for them."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NoReturn

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardsim.errors import ShapeError, ShardingError, unknown
from shardsim.layout import axes as algebra
from shardsim.layout.axes import Axes, Axis, Layout, Shape
from shardsim.layout.dtypes import DType, as_dtype
from shardsim.layout.mesh import Mesh, MeshLike
from shardsim.layout.notation import AxisRef, format_axis, format_tensor, parse_tensor
from shardsim.shown import Shown

REDUCTIONS = ("sum", "max", "min", "prod", "and", "or", "xor")
Refs = tuple[AxisRef, ...]


class Tensor(Shown):
    """An array's type and how it is laid out: `Tensor((64, 32), P("x"))` or `Tensor("f32[64/x,32]")`.

    `layout` is a dims_mapping, a `PartitionSpec` or a `NamedSharding`; none means replicated.
    `partial` names the axes along which each device holds only a term of the `reduction`.
    Sizes per device exist once the tensor is bound to a mesh, as all tensors in results are.
    """

    __slots__ = ("_dims", "_hash", "_owed", "dtype", "mesh", "reduction", "shape")
    shape: Shape
    dtype: DType
    reduction: str | None
    mesh: Mesh | None

    def __init__(
        self,
        shape: Sequence[int] | str,
        layout: Any = None,
        dtype: Any = "float32",
        partial: Iterable[AxisRef] | AxisRef = (),
        *,
        reduction: str = "sum",
        mesh: MeshLike | None = None,
    ) -> None:
        if isinstance(shape, str):
            if layout is not None or _read_refs(partial) or (dtype, reduction) != ("float32", "sum"):
                raise ShardingError(f"{shape!r} already gives the layout and dtype; pass the text alone.")
            shape, dims, dtype, partial, reduction = parse_tensor(shape)
        else:
            shape = _read_shape(shape)
            if isinstance(layout, NamedSharding):
                layout, mesh = layout.spec, layout.mesh if mesh is None else mesh
            dims = read_layout(layout, shape)
            partial = _read_refs(partial) or sorted(getattr(layout, "unreduced", ()))
        if reduction not in REDUCTIONS:
            raise ShardingError(unknown("reduction", reduction, REDUCTIONS))
        self.shape, self.dtype = shape, as_dtype(dtype)
        self._dims: tuple[Refs, ...] = dims
        self._owed: Refs = _read_refs(partial)
        self.reduction = reduction if self._owed else None
        self.mesh = None if mesh is None else Mesh.of(mesh)
        self._hash: int | None = None
        if self.mesh:
            self._dims, self._owed = self._resolve(self.mesh)

    @staticmethod
    def bound(
        mesh: Mesh, shape: Shape, layout: Layout, dtype: DType, owed: Axes = (), reduction: str = "sum"
    ) -> "Tensor":
        """A tensor from parts that are known to be valid."""
        self = object.__new__(Tensor)
        self.shape, self.dtype, self.mesh, self._dims, self._owed = shape, dtype, mesh, layout, owed
        self.reduction, self._hash = reduction if owed else None, None
        return self

    @staticmethod
    def of(array: Any) -> "Tensor":
        """The type and layout of an array or a `ShapeDtypeStruct`."""
        sharding = getattr(array, "sharding", None)
        return Tensor(array.shape, sharding if isinstance(sharding, NamedSharding) else None, array.dtype)

    def on(self, mesh: MeshLike) -> "Tensor":
        """This tensor, bound to `mesh`. Axes are matched by name."""
        mesh = Mesh.of(mesh)
        if self.mesh is mesh:
            return self
        layout, owed = self._resolve(mesh)
        return Tensor.bound(mesh, self.shape, layout, self.dtype, owed, self.reduction or "sum")

    @property
    def layout(self) -> Layout:
        """For each dimension, the `Axis` objects that split it, major first."""
        if self.mesh is None and any(self._dims):
            self._needs_mesh()
        return self._dims  # type: ignore[return-value]

    @property
    def owed(self) -> Axes:
        """`partial`, as `Axis` objects."""
        if self.mesh is None and self._owed:
            self._needs_mesh()
        return self._owed  # type: ignore[return-value]

    @property
    def partial(self) -> tuple[str, ...]:
        return tuple(format_axis(ref) if isinstance(ref, int) else str(ref) for ref in self._owed)

    @property
    def shards(self) -> Shape:
        return algebra.shards(self.layout)

    @property
    def local_shape(self) -> Shape:
        return algebra.block_shape(self.shape, self.layout)

    @property
    def local_bytes(self) -> int:
        return math.prod(self.local_shape) * self.dtype.itemsize

    @property
    def is_even(self) -> bool:
        return all(size % pieces == 0 for size, pieces in zip(self.shape, self.shards))

    @property
    def spec(self) -> PartitionSpec:
        names = [tuple(self._name(ref, "a PartitionSpec") for ref in refs) for refs in self._dims]
        return PartitionSpec(*(dim[0] if len(dim) == 1 else dim or None for dim in names))

    @property
    def dims_mapping(self) -> tuple[int, ...]:
        if any(len(refs) > 1 for refs in self._dims):
            raise ShardingError(
                f"{self} has several axes on one dimension, which a dims_mapping cannot express. Use .spec."
            )
        return tuple(self._index(refs[0]) if refs else -1 for refs in self._dims)

    def sharding(self, mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh | None = None) -> NamedSharding:
        """This layout on a JAX mesh: `mesh`, else the one that it came from, else an abstract one."""
        ours = Mesh.of(mesh) if mesh is not None else self.mesh or self._needs_mesh()
        tensor = self.on(ours)
        spec = tensor.spec
        if tensor.partial:
            if self.reduction != "sum" or not ours.explicit.issuperset(tensor.partial):
                raise ShardingError(
                    f"{self} is partial, and a NamedSharding can say so only of sums over Explicit axes. "
                    "Use the step's .results, which owe nothing."
                )
            spec = PartitionSpec(*spec, unreduced=set(tensor.partial))
        return NamedSharding(mesh or ours.concrete or ours.abstract(), spec)

    def index_ranges(self, position: int) -> tuple[range, ...]:
        """The indices that the device at a mesh `position` holds. Uneven shards leave some short."""
        mesh = self.mesh or self._needs_mesh()
        starts = [mesh.index_along(axes, position) * n for axes, n in zip(self.layout, self.local_shape)]
        return tuple(
            range(min(start, size), min(start + block, size))
            for start, block, size in zip(starts, self.local_shape, self.shape)
        )

    def _name(self, ref: AxisRef, view: str) -> str:
        if isinstance(ref, int):
            self._needs_mesh()
        if isinstance(ref, Axis) and not ref.is_whole:
            raise ShardingError(
                f"{self} uses only part of axis {ref.name!r}, which {view} cannot express. "
                "Use .layout, .shards or the text form."
            )
        return ref if isinstance(ref, str) else ref.name

    def _index(self, ref: AxisRef) -> int:
        if isinstance(ref, int):
            return ref
        return (self.mesh or self._needs_mesh()).axis_names.index(self._name(ref, "a dims_mapping"))

    def _needs_mesh(self) -> NoReturn:
        raise ShardingError(f"{self} is not bound to a mesh, which this needs. Call .on(mesh) first.")

    def _resolve(self, mesh: Mesh) -> tuple[Layout, Axes]:
        try:
            return _resolved(self._dims, self._owed, mesh)
        except ShardingError as error:
            raise ShardingError(f"In {self}: {error}") from None

    def _key(self) -> tuple[object, ...]:
        return self.shape, self._dims, self.dtype, self._owed, self.reduction, self.mesh

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and self._key() == other._key()

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.shape, self._dims))
        return self._hash

    def __str__(self) -> str:
        return format_tensor(self.shape, self._dims, self.dtype, self._owed, self.reduction)

    def __repr__(self) -> str:
        return f"Tensor({str(self)!r})"


def read_layout(layout: Any, shape: Shape) -> tuple[Refs, ...]:
    """A dims_mapping or a `PartitionSpec`, as the axes that each dimension refers to."""
    if layout is None:
        return algebra.replicated(len(shape))
    is_spec = isinstance(layout, PartitionSpec)
    if not is_spec and (isinstance(layout, str | Mapping | Set) or not isinstance(layout, Iterable)):
        raise ShardingError(
            f"{layout!r} is not a layout. Pass a dims_mapping, as in [0, -1], or P('x', None)."
        )
    dims = [_read_refs(entry) for entry in (layout.partitions if is_spec else layout)]
    if len(dims) > len(shape) or (len(dims) < len(shape) and not is_spec):
        raise ShardingError(
            f"Layout {layout} has {len(dims)} entries, but shape {shape} has {len(shape)} dimensions. "
            "Give one entry per dimension."
        )
    return (*dims, *algebra.replicated(len(shape) - len(dims)))


def resolve(dims: Iterable[Refs], mesh: Mesh) -> Layout:
    """Looks up each axis in `mesh`, and checks that none is used twice."""
    layout: list[Axes] = []
    used: list[Axis] = []
    for refs in dims:
        start = len(used)
        for ref in refs:
            axis = _resolve_part(ref, mesh) if isinstance(ref, Axis) else mesh.axis(ref)
            if used and (axis in used or algebra.overlap([axis], used)):
                raise ShardingError(
                    f"Mesh axis {axis.name!r} is used twice. An axis can split one dimension or hold "
                    "partial results, not more; remove one use."
                )
            used.append(axis)
        layout.append(algebra.joined(used[start:]) if len(refs) > 1 else tuple(used[start:]))
    return tuple(layout)


@functools.lru_cache(maxsize=1024)
def _resolved(dims: tuple[Refs, ...], partial: Refs, mesh: Mesh) -> tuple[Layout, Axes]:
    *layout, owed = resolve((*dims, partial), mesh)
    return tuple(layout), mesh.in_order(owed)


def _resolve_part(part: Axis, mesh: Mesh) -> Axis:
    whole = mesh.axis(part.name)
    if part.is_whole:
        return whole
    if part.size < 2 or part.before < 1 or whole.size % (part.before * part.size):
        raise ShardingError(
            f"{part} is no part of an axis of size {whole.size}. In name:(before)size, "
            "before times size must divide the axis."
        )
    return part._replace(after=whole.size // (part.before * part.size))


def _read_refs(entry: Any) -> Refs:
    if isinstance(entry, Axis | str):
        return (entry,)
    if entry is None:
        return ()
    if isinstance(entry, tuple | list | set | frozenset) or getattr(entry, "ndim", 0) > 0:
        return tuple([ref for item in entry for ref in _read_refs(item)])
    if isinstance(entry, bool) or not hasattr(entry, "__index__"):
        raise ShardingError(f"{entry!r} is not a mesh axis. Give its name or index, or None or -1 for none.")
    return () if entry == -1 else (operator.index(entry),)


def _read_shape(shape: Any) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        sizes = (-1,)
    if sizes and min(sizes) < 0:
        raise ShapeError(f"{shape!r} is not a shape. Give whole numbers, none negative, as in (64, 32).")
    return sizes

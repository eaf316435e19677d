"""`sweep`: one program on every mesh shape of some devices."""

from collections.abc import Callable, Sequence
from typing import Any

from shardsim.cost.chip_files import ChipLike, limited_chip
from shardsim.cost.estimate import estimate
from shardsim.cost.memory import memory_of
from shardsim.errors import ShardsimError
from shardsim.explore.rows import Rejected, Row, Sweep
from shardsim.garbage import collecting_rarely
from shardsim.layout.mesh import MOST_SHAPES, Mesh, count_mesh_shapes, mesh_shapes
from shardsim.layout.tensor import Tensor
from shardsim.planning.predict import predict
from shardsim.program.annotations import argument_pins
from shardsim.program.graph import Program
from shardsim.program.tracing import for_mesh, trace
from shardsim.words import format_bytes

MOST_MESHES = 5_000
MOST_OPS_IN_ALL = 50_000_000
"""Over all the plans of a sweep, which keeps them."""


@collecting_rarely()
def sweep(
    fn: Callable[..., Any] | Program,
    *args: Any,
    devices: int,
    axes: Sequence[str],
    chip: ChipLike,
    in_specs: Any = None,
    out_specs: Any = None,
    donate_argnums: int | Sequence[int] = (),
    memory_limit: float | str | None = None,
    where: Callable[[dict[str, int]], bool] | None = None,
) -> Sweep:
    """Ranks the meshes of `devices` on `axes` by step time, among those that fit.

    Axes are given major first, so the last gets the fastest wires. `memory_limit` replaces the chip's
    capacity, and `where` picks the mesh shapes to try. The other arguments are those of `predict`.
    """
    chip = limited_chip(chip, memory_limit)
    axes = (axes,) if isinstance(axes, str) else tuple(axes)
    meshes = _meshes(devices, axes, where)
    if isinstance(fn, Program) and args:
        raise ShardsimError("A Program already knows its arguments; pass it alone.")
    alone = Mesh(dict.fromkeys(axes, 1))
    program = for_mesh(fn, alone) if isinstance(fn, Program) else trace(fn, *args, mesh=alone)
    if len(meshes) * len(program.nodes) > MOST_OPS_IN_ALL:
        raise ShardsimError(
            f"{len(meshes):,} meshes of {len(program.nodes):,} ops each exceed the {MOST_OPS_IN_ALL:,} "
            "ops that a sweep takes. Use fewer axes, pick meshes with where=, or scan over the layers."
        )
    options: dict[str, Any] = {"in_specs": in_specs, "out_specs": out_specs, "donate_argnums": donate_argnums}
    predict(program, mesh=alone, **options)  # a mistake in the specs is an error, not a fault of each mesh
    pinned = _pinned_arguments(program, in_specs)

    rows, rejected = [], []
    for mesh in meshes:
        if reason := unevenness(pinned, Mesh(mesh)):
            rejected.append(Rejected(mesh, reason))
            continue
        try:
            traced = for_mesh(program, Mesh(mesh))
        except (TypeError, ValueError) as error:  # as JAX reports shapes that shard_map cannot split
            rejected.append(Rejected(mesh, f"tracing fails: {' '.join(str(error).split())[:300]}"))
            continue
        row = Row(mesh, plan := predict(traced, mesh=mesh, **options), estimate(plan, chip))
        if row.estimate.fits:
            rows.append(row)
        else:
            needs = f"needs {format_bytes(memory_of(plan).peak)} per device, over {format_bytes(chip.memory)}"
            rejected.append(Rejected(mesh, needs, row))
    rows.sort(key=lambda row: (row.estimate.seconds, row.estimate.peak_memory))
    rejected.sort(key=lambda out: out.row.estimate.peak_memory if out.row else float("inf"))
    return Sweep(program.name, chip, devices, axes, tuple(rows), tuple(rejected))


def _meshes(
    devices: int, axes: Sequence[str], where: Callable[[dict[str, int]], bool] | None
) -> list[dict[str, int]]:
    count = count_mesh_shapes(devices, axes)
    meshes = mesh_shapes(devices, axes) if count <= (MOST_SHAPES if where else MOST_MESHES) else None
    if meshes is not None and where:
        meshes = list(filter(where, meshes))
    if meshes is None or len(meshes) > MOST_MESHES:
        raise ShardsimError(
            f"{devices:,} devices on {len(axes)} axes make {count:,} meshes, and a sweep takes at most "
            f"{MOST_MESHES:,}. Use fewer axes."
        )
    if not meshes:
        raise ShardsimError(f"No mesh of {devices:,} devices meets the condition. Loosen it.")
    return meshes


def _pinned_arguments(program: Program, in_specs: Any) -> dict[Tensor, str]:
    """The path of the first argument with each shape and layout."""
    pinned: dict[Tensor, str] = {}
    for argument, pin in zip(program.arguments, argument_pins(program, in_specs)):
        if pin:
            shape, dtype = program.types[argument.value]
            pinned.setdefault(Tensor(shape, pin.dims, dtype), argument.path)
    return pinned


def unevenness(pinned: dict[Tensor, str], mesh: Mesh) -> str | None:
    """`jit` refuses an argument that its axes do not divide."""
    for unbound, path in pinned.items():
        tensor = unbound.on(mesh)
        for size, pieces, axes in zip(tensor.shape, tensor.shards, tensor.layout):
            if size % pieces:
                names = ",".join(str(axis) for axis in axes if axis.size > 1)
                return f"{path} has a dimension of {size:,}, which {names} cannot split {pieces:,} ways"
    return None

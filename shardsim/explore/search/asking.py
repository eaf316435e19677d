"""Checks what a user asks of `search` and `suggest`, and turns it into meshes and a task."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from shardsim.errors import ShardingError, ShardsimError
from shardsim.layout.mesh import Mesh, MeshLike, count_mesh_shapes, mesh_shapes
from shardsim.program.arguments import is_array
from shardsim.program.constraining import without_constraints
from shardsim.program.graph import Program
from shardsim.program.tracing import trace

OWN_AXES = ("x", "y")
MOST_AXES, MOST_MESHES = 3, 200


def meshes_to_try(devices: int | None, mesh: MeshLike | None, axes: Sequence[str] | None) -> list[Mesh]:
    """Those with fewer axes first: they are quick to solve, and their times bound the others'."""
    if (devices is None) == (mesh is None) or (mesh is not None and axes is not None):
        raise ShardsimError("Give either devices=, with axes= if you like, or mesh= for one mesh alone.")
    if mesh is not None:
        return [_within_limits(Mesh.of(mesh))]
    assert devices is not None
    names = OWN_AXES if axes is None else axes
    if (meshes := count_mesh_shapes(devices, names)) > MOST_MESHES:
        raise ShardsimError(
            f"{devices:,} devices on those axes make {meshes:,} meshes, and a search takes at most "
            f"{MOST_MESHES}. Use fewer axes, or pass mesh=."
        )
    shapes = mesh_shapes(devices, names)[::-1]
    if len(shapes[0]) > MOST_AXES:
        raise ShardsimError(f"axes is {list(shapes[0])}; give at most {MOST_AXES} names.")
    if axes is None:  # nothing else refers to these names, so an axis of size 1 can go
        shapes = [{OWN_AXES[0]: devices}, *(shape for shape in shapes if 1 not in shape.values())]
    return sorted(map(Mesh, shapes), key=lambda mesh: len(mesh.spanning_axes))


def _within_limits(mesh: Mesh) -> Mesh:
    if len(mesh.spanning_axes) > MOST_AXES:
        raise ShardsimError(
            f"Mesh {mesh} has {len(mesh.spanning_axes)} axes larger than 1, and a search takes at most "
            f"{MOST_AXES}. Merge two of them."
        )
    return mesh


def traced_for(
    fn: Callable[..., Any],
    args: Sequence[Any],
    mesh: Mesh,
    is_only_mesh: bool = True,
    keep_constraints: bool = True,
) -> Program:
    try:
        program = trace(fn, *args, mesh=mesh)
    except ValueError as error:
        if "is not found in mesh" not in str(error):
            raise
        raise ShardingError(f"{error} Name the function's own axes, in axes= or mesh=.") from error
    if not keep_constraints and program.pins:
        program = trace(without_constraints(program), *args, mesh=mesh)
    assert program.traced
    if program.traced.mesh.explicit:
        raise ShardsimError(
            "On Explicit axes the program's types decide every layout, so there is nothing to search. "
            'Pass the mesh as sizes, such as {"x": 8}, and arguments without Explicit shardings.'
        )
    if program.traced.is_tied_to_mesh and not is_only_mesh:
        raise ShardsimError(
            f"{program.name} uses shard_map or names a mesh of its own, so it cannot move to another. "
            "Pass mesh= in place of devices=."
        )
    return program


def shaped_like(args: Sequence[Any], specs: Sequence[Any]) -> tuple[Any, ...]:
    """One spec for each array, in the structure of the arguments."""
    remaining = iter(specs)
    return jax.tree.map(lambda leaf: next(remaining) if is_array(leaf) else None, tuple(args))

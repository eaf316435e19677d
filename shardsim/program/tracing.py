"""Traces a JAX function into a `Program`, with no devices and no compile."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from shardsim.errors import ShardingError, ShardsimError
from shardsim.garbage import collecting_rarely
from shardsim.layout.mesh import Mesh, MeshLike
from shardsim.private import make_shard_maps_forget
from shardsim.program import calls, concatenation, control, simplifying  # noqa: F401  (they register their lowerings)
from shardsim.program.arguments import abstract, filled, is_number, named_arrays
from shardsim.program.flax_specs import keeping_its_rules
from shardsim.program.graph import Argument, Program, Traced
from shardsim.program.jitted import edges_of, static_arguments
from shardsim.program.lowering import Lowering, pin_of_sharding, type_of
from shardsim.program.size import require_small_enough
from shardsim.program.source import Origin, Source, unwrapped
from shardsim.program.updates import call_with_updates

_ONE_AT_A_TIME = threading.RLock()
"""While a function is traced, its `shard_map`s hold the mesh, and would refuse another thread's."""


@collecting_rarely()
def trace(fn: Callable[..., Any], *args: Any, mesh: MeshLike) -> Program:
    """Traces `fn(*args)` once, for `predict` to lay out on any mesh with the same axis names.

    `args` are pytrees of arrays or `ShapeDtypeStruct`s. Their other leaves, such as the functions
    in an Equinox module, are passed through as they are. Python numbers are traced, unless `fn` was
    jitted with them static or cannot do without their values.
    """
    if not callable(fn):
        raise ShardsimError(f"{fn!r} is not a function. Pass the function itself, then its arguments.")
    fn, mesh = keeping_its_rules(fn), Mesh.of(mesh)
    with _ONE_AT_A_TIME:
        try:
            return _trace(fn, abstract(args, static_arguments(fn, len(args))), mesh)
        except Exception as error:
            if isinstance(error, ShardsimError) or not any(map(is_number, jax.tree.leaves(args))):
                raise
        return _trace(fn, abstract(args, range(len(args))), mesh)


def _trace(fn: Callable[..., Any], args: tuple[Any, ...], mesh: Mesh) -> Program:
    named = named_arrays(fn, args)
    paths, arrays = [path for path, _ in named], [array for _, array in named]
    mesh = _typed_like(mesh, arrays)
    low = Lowering(Origin(None, None, Source.of(fn)), mesh.explicit, mesh.axis_names)
    may_use_shard_map = True
    try:
        closed, shapes = _make_jaxpr(lambda *xs: call_with_updates(fn, filled(args, xs)), arrays, mesh)
        edges = edges_of(fn, closed)
        jaxpr, _ = partial_eval.dce_jaxpr(edges.jaxpr, [True] * len(edges.jaxpr.outvars), instantiate=True)
        require_small_enough(jaxpr)
        parameters = [low.new_value(type_of(var)) for var in jaxpr.invars]
        with jax.set_mesh(None):
            program = low.finish(parameters, low.inline(jaxpr, parameters, edges.consts))
        may_use_shard_map = low.uses_shard_map
    finally:
        if may_use_shard_map:
            make_shard_maps_forget(_context(mesh).abstract_mesh)
    in_pins = [
        pin_of_sharding(given, array.shape) or pin_of_sharding(array.sharding, array.shape)
        for given, array in zip(edges.in_shardings, arrays)
    ]
    program.arguments = list(map(Argument, parameters, paths, in_pins, edges.donated))
    program.name = getattr(fn, "__name__", None) or getattr(
        unwrapped(fn), "__name__", type(unwrapped(fn)).__name__
    )
    program.x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
    shardings = [*low.shardings, *edges.in_shardings, *edges.out_shardings]
    program.traced = Traced(
        fn,
        args,
        mesh,
        jaxpr,
        edges.consts,
        jax.tree.structure(shapes),
        [pin_of_sharding(given, type_of(x).shape) for given, x in zip(edges.out_shardings, jaxpr.outvars)],
        uses_shard_map=low.uses_shard_map,
        named_mesh=_concrete_mesh(shardings),
        argument_mesh=_concrete_mesh([array.sharding for array in arrays]),
        holds_its_mesh=bool(mesh.explicit)
        or any(isinstance(getattr(x, "mesh", None), jax.sharding.Mesh) for x in shardings),
    )
    return program


def _concrete_mesh(shardings: Sequence[Any]) -> jax.sharding.Mesh | None:
    meshes = (getattr(sharding, "mesh", None) for sharding in shardings)
    concrete = (mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh) and mesh.size)
    return next((mesh for mesh in concrete if isinstance(mesh.devices.flat[0], jax.Device)), None)


def on_own_devices(program: Program, mesh: Mesh) -> Mesh:
    """`mesh`, with the devices that the program's own shardings name if it has none and they fit."""
    own = program.traced and (program.traced.named_mesh or program.traced.argument_mesh)
    return Mesh.of(own) if own and mesh == Mesh(own.shape) else mesh


def for_mesh(program: Program, mesh: Mesh) -> Program:
    """`program`, traced again if it has the axis sizes of another mesh baked in."""
    traced = program.traced
    if traced is None:
        return program
    if set(traced.mesh.axis_names) != set(mesh.axis_names):
        raise ShardingError(
            f"This program was traced for axes {traced.mesh.axis_names}, and mesh {mesh} has others. "
            "Keep the names (an axis may have size 1), or trace again."
        )
    if (traced.uses_shard_map or traced.mesh.explicit) and traced.mesh.axes != mesh.axes:
        with jax.enable_x64(program.x64):
            return trace(
                traced.function, *traced.args, mesh=Mesh(mesh.shape, explicit=[*traced.mesh.explicit])
            )
    return program


def _typed_like(mesh: Mesh, arrays: Sequence[Any]) -> Mesh:
    """Axes are Explicit if the mesh says so, or if the arguments' own shardings do."""
    meshes = {array.sharding.mesh for array in arrays if isinstance(array.sharding, NamedSharding)}
    explicit = mesh.explicit.union(*(theirs.explicit_axes for theirs in meshes)) & set(mesh.axis_names)
    return mesh if explicit == mesh.explicit else Mesh(mesh.shape, explicit=[*explicit])


def _make_jaxpr(function: Callable[..., Any], arrays: Sequence[Any], mesh: Mesh) -> Any:
    def under(context: Any) -> Any:
        with _under(context):
            typed = [_as_traced(array, context) for array in arrays]
            return jax.make_jaxpr(function, return_shape=True)(*typed)

    try:
        return under(_context(mesh))
    except ValueError as error:
        if "should match the mesh passed to shard_map" not in str(error):
            raise
        raise ShardingError(
            f"This function's shard_map belongs to another mesh than {mesh}: it names one, or keeps the "
            "first that it was called under. Call jax.shard_map inside the function, without a mesh."
        ) from error
    except RuntimeError as error:
        if "requires a non-empty mesh" not in str(error):
            raise
    # A jit whose shardings are bare PartitionSpecs insists on devices, though tracing never uses them.
    stand_ins = np.array([_StandIn(index) for index in range(mesh.size)]).reshape(*mesh.shape.values())
    return under(jax.sharding.Mesh(stand_ins, mesh.axis_names, mesh.axis_types))


def _context(mesh: Mesh) -> jax.sharding.Mesh | AbstractMesh:
    if mesh.concrete:
        return mesh.concrete
    # Device kind is part of a mesh's identity, and the user's `shard_map` may have run on CPUs before.
    cpu = jax.sharding.Mesh(np.array([_StandIn(0)]), ("one",)).abstract_mesh.abstract_device
    return AbstractMesh(tuple(mesh.shape.values()), mesh.axis_names, mesh.axis_types, abstract_device=cpu)


@dataclass(frozen=True)
class _StandIn:
    id: int
    platform: str = "cpu"
    device_kind: str = "cpu"
    process_index: int = 0


def _as_traced(array: jax.ShapeDtypeStruct, mesh: Any) -> jax.ShapeDtypeStruct:
    """Only Explicit axes show in types, so other shardings must not tie the trace to their mesh."""
    sharding = None
    if mesh.explicit_axes:
        spec = array.sharding.spec if isinstance(array.sharding, NamedSharding) else PartitionSpec()
        sharding = NamedSharding(mesh, spec)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding, weak_type=array.weak_type)


@contextlib.contextmanager
def _under(mesh: jax.sharding.Mesh | AbstractMesh) -> Iterator[None]:
    # JAX refuses to swap the user's own mesh for one of another size, except by way of none.
    enter: Any = jax.sharding.use_abstract_mesh if isinstance(mesh, AbstractMesh) else jax.set_mesh
    with jax.set_mesh(None), enter(mesh):
        yield

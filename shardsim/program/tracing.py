"""Traces a JAX function into a `Program`, with no devices and no compile."""

import contextlib
import inspect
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
from shardsim.program import calls, concatenation, control  # noqa: F401  (they register their lowerings)
from shardsim.program.graph import Argument, Pin, Program, Traced
from shardsim.program.lowering import Lowering, pin_of_sharding, type_of
from shardsim.program.source import Origin, Source


@collecting_rarely()
def trace(fn: Callable[..., Any], *args: Any, mesh: MeshLike) -> Program:
    """Traces `fn(*args)` once, for `predict` to lay out on any mesh with the same axis names.

    `args` are pytrees of arrays or `ShapeDtypeStruct`s. Their other leaves, such as the functions
    in an Equinox module, are passed through as they are.
    """
    if not callable(fn):
        raise ShardsimError(f"{fn!r} is not a function. Pass the function itself, then its arguments.")
    args = jax.tree.map(lambda leaf: _abstract(leaf) if is_array(leaf) else leaf, args)
    paths, arrays = array_leaves(fn, args)
    mesh = _typed_like(Mesh.of(mesh), arrays)
    try:
        closed, shapes = _make_jaxpr(_on_arrays(fn, args), arrays, mesh)
    except Exception:
        make_shard_maps_forget(_context(mesh).abstract_mesh)
        raise
    consts, jaxpr = list(closed.consts), closed.jaxpr
    in_pins = [pin_of_sharding(array.sharding, array.shape) for array in arrays]
    out_pins: list[Pin | None] = [None] * len(jaxpr.outvars)
    donated: Sequence[bool] = [False] * len(arrays)
    if (own := _own_jit(fn, jaxpr)) is not None:
        in_pins = [new or old for new, old in zip(_pins(own["in_shardings"], jaxpr.invars), in_pins)]
        out_pins, donated = _pins(own["out_shardings"], jaxpr.outvars), own["donated_invars"]
        consts, jaxpr = list(own["jaxpr"].consts), own["jaxpr"].jaxpr
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)

    low = Lowering(Origin(None, None, Source.of(fn)), mesh.explicit, mesh.axis_names)
    parameters = [low.new_value(type_of(var)) for var in jaxpr.invars]
    with jax.set_mesh(None):
        program = low.finish(parameters, low.inline(jaxpr, parameters, consts))
    if low.uses_shard_map:
        make_shard_maps_forget(_context(mesh).abstract_mesh)
    program.arguments = list(map(Argument, parameters, paths, in_pins, donated))
    program.name = getattr(fn, "__name__", None) or Source.of(fn).function
    program.x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
    named = [*low.shardings, *((*own["in_shardings"], *own["out_shardings"]) if own else ())]
    program.traced = Traced(
        fn,
        args,
        mesh,
        jaxpr,
        consts,
        jax.tree.structure(shapes),
        out_pins,
        uses_shard_map=low.uses_shard_map,
        named_mesh=_concrete_mesh(named),
        argument_mesh=_concrete_mesh([array.sharding for array in arrays]),
        holds_its_mesh=bool(mesh.explicit)
        or any(isinstance(getattr(x, "mesh", None), jax.sharding.Mesh) for x in named),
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


def is_array(leaf: Any) -> bool:
    return isinstance(
        leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic | int | float | complex
    )


def path_name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # some built-in callables have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"arg{index}" for index in range(len(names), count))][:count]


def array_leaves(fn: Callable[..., Any], args: tuple[Any, ...]) -> tuple[list[str], list[Any]]:
    """The arrays among the arguments, and their paths: `params/blocks/0/q`."""
    found = [
        (f"{name}/{path_name(path)}".rstrip("/"), leaf)
        for name, arg in zip(argument_names(fn, len(args)), args)
        for path, leaf in jax.tree.leaves_with_path(arg)
        if is_array(leaf)
    ]
    return [path for path, _ in found], [leaf for _, leaf in found]


def _on_arrays(fn: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any]:
    leaves = jax.tree.leaves(args)
    tree: Any = jax.tree.structure(args)

    def call(*arrays: Any) -> Any:
        remaining = iter(arrays)
        return fn(*tree.unflatten([next(remaining) if is_array(leaf) else leaf for leaf in leaves]))

    return call


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    aval, sharding = jax.typeof(leaf), getattr(leaf, "sharding", None)
    named = sharding if isinstance(sharding, NamedSharding) else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=named, weak_type=aval.weak_type)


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


def _own_jit(fn: Callable[..., Any], jaxpr: Any) -> Any:
    """The parameters of `jax.jit`, if `fn` is a jitted function."""
    if not isinstance(fn, jax.stages.Wrapped) or len(jaxpr.eqns) != 1:
        return None
    (equation,) = jaxpr.eqns
    is_whole = (list(equation.invars), list(equation.outvars)) == (list(jaxpr.invars), list(jaxpr.outvars))
    return equation.params if equation.primitive.name == "jit" and is_whole else None


def _pins(shardings: Sequence[Any], atoms: Sequence[Any]) -> list[Pin | None]:
    return [pin_of_sharding(sharding, type_of(atom).shape) for sharding, atom in zip(shardings, atoms)]

"""Adds sharding constraints to a traced function, at places that its graph names."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var, jaxprs_in_params
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from shardsim.errors import ShapeError, ShardingError
from shardsim.layout.mesh import Mesh
from shardsim.program.arguments import Static, is_array, is_number
from shardsim.program.graph import Node, Pin, Program, Traced, Value
from shardsim.program.lowering import type_of
from shardsim.program.rewriting import Path, path_of, rewritten, unconstrained
from shardsim.program.tracing import trace
from shardsim.program.updates import apply_updates
from shardsim.rules.op import Op
from shardsim.rules.registry import describe

Flat = Callable[..., Sequence[Any]]
"""A function from arrays to arrays."""
_AGAIN = "Search again with the new arguments."


class Site(NamedTuple):
    """One operand of a node, as that node alone reads it, or else its result."""

    node: int
    operand: int | None = None

    def value(self, program: Program) -> Value:
        node = program.nodes[self.node]
        return node.outputs[0] if self.operand is None else node.inputs[self.operand]


def can_constrain(program: Program, site: Site) -> bool:
    """Lowering makes values that the jaxpr has no name for, and those are out of reach."""
    node, value = program.nodes[site.node], site.value(program)
    equation = node.origin.equation
    if node.manual or node.regions or id(equation) not in _own_equations(program):
        return False
    if site.operand is None:
        atoms = equation.outvars if _last_nodes(program).get(node.origin) is node else []
    else:
        atoms = equation.invars[site.operand :][:1] if equation.primitive.name == node.op.name else []
    return len(atoms) == 1 and type_of(atoms[0]) == program.types[value]


@Program.derives
def _own_equations(program: Program) -> set[int]:
    """Their ids. Lowering brings in others, from the JAX functions that spell some primitives out."""
    found: set[int] = set()
    waiting = [_traced(program).jaxpr]
    while waiting:
        for equation in waiting.pop().eqns:
            if id(equation) not in found:
                found.add(id(equation))
                waiting += jaxprs_in_params(equation.params)
    return found


@Program.derives
def _last_nodes(program: Program) -> dict[object, Node]:
    """For each call of an equation, the node that gives its result."""
    return {node.origin: node for node in program.nodes if node.op.name != "output"}


def constrained(
    program: Program, inside: Mapping[Site, PartitionSpec], results: Sequence[PartitionSpec | None]
) -> Callable[..., Any]:
    """The program's function, with constraints at the sites `inside` and on its flat `results`."""
    return _like_original(program, lambda program: _constrained(program, inside, results))


def without_constraints(program: Program) -> Callable[..., Any]:
    return _like_original(program, lambda program: unconstrained(_traced(program)))


def _traced(program: Program) -> Traced:
    assert program.traced
    return program.traced


def _constrained(
    program: Program, inside: Mapping[Site, PartitionSpec], results: Sequence[PartitionSpec | None]
) -> Flat:
    traced = _traced(program)
    mesh = traced.named_mesh or traced.mesh.abstract()
    wanted: defaultdict[Path, dict[int | None, PartitionSpec]] = defaultdict(dict)
    for site, spec in inside.items():
        wanted[path_of(program.nodes[site.node].origin)][site.operand] = spec

    def constrain(array: Any, spec: PartitionSpec | None) -> Any:
        return array if spec is None else jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

    @functools.cache
    def template(aval: Any, spec: PartitionSpec) -> Any:
        return jax.make_jaxpr(lambda array: constrain(array, spec))(aval).eqns[0]

    def change(equation: Any, path: Path) -> list[Any]:
        def between(source: Any, target: Any, spec: PartitionSpec) -> Any:
            made = template(source.aval, spec)
            return equation.replace(
                invars=[source],
                outvars=[target],
                primitive=made.primitive,
                params=made.params,
                effects=made.effects,
            )

        before, after, operands, outputs = [], [], list(equation.invars), list(equation.outvars)
        for position, spec in wanted.get(path, {}).items():
            if position is None:
                outputs[0] = Var(outputs[0].aval)
                after.append(between(outputs[0], equation.outvars[0], spec))
            else:
                operands[position] = Var(operands[position].aval)
                before.append(between(equation.invars[position], operands[position], spec))
        if not before and not after:
            return [equation]
        return [*before, equation.replace(invars=operands, outvars=outputs), *after]

    jaxpr = rewritten(traced.jaxpr, change) if wanted else traced.jaxpr

    def on_arrays(*arrays: Any) -> list[Any]:
        return list(map(constrain, jax.core.eval_jaxpr(jaxpr, traced.consts, *arrays), results))

    return on_arrays


def _like_original(program: Program, rewrite: Callable[[Program], Flat]) -> Callable[..., Any]:
    """Gives the rewritten function the name, arguments and results of the program's own."""
    traced = _traced(program)
    needs_devices = traced.holds_its_mesh and not traced.named_mesh  # its trace has only stand-ins

    @functools.cache
    def for_mesh(around: AbstractMesh | jax.sharding.Mesh) -> Flat:
        """A jaxpr has its mesh's sizes in it, so another mesh needs another trace."""
        mesh = traced.mesh if around.empty else Mesh.of(around)
        if mesh.explicit or not set(traced.mesh.axis_names) <= set(mesh.axis_names):
            raise ShardingError(
                f"This function was made for a mesh of Auto axes named {traced.mesh.axis_names}, and runs "
                f"under {mesh!r}. Make the mesh with jax.sharding.Mesh, whose axes are Auto."
            )
        if mesh.axes == traced.mesh.axes and not (needs_devices and mesh.concrete):
            return rewrite(program)
        return rewrite(retraced(program, trace(traced.function, *traced.args, mesh=mesh)))

    @functools.wraps(traced.function, updated=())
    def function(*args: Any) -> Any:
        arrays = [leaf for leaf in jax.tree.leaves(args) if is_array(leaf)]
        _require_same_arguments(program, arrays)
        with jax.core.eval_context():  # this runs inside the caller's own trace
            devices = jax.sharding.get_mesh() if needs_devices else None
            on_arrays = for_mesh(
                devices if devices and not devices.empty else jax.sharding.get_abstract_mesh()
            )
        return apply_updates(traced.function, args, traced.out_tree.unflatten(on_arrays(*arrays)))

    return function


def _require_same_arguments(program: Program, arrays: Sequence[Any]) -> None:
    originals = [leaf for leaf in jax.tree.leaves(_traced(program).args) if is_array(leaf)]
    if len(arrays) != len(originals):
        raise ShapeError(
            f"This function was made for {len(originals)} arrays, and got {len(arrays)}. {_AGAIN}"
        )
    for (value, path, *_), original, array in zip(program.arguments, originals, arrays):
        kind, found = program.types[value], jax.typeof(array)
        if (found.shape, found.dtype) != kind:
            raise ShapeError(
                f"This function was made for {path} of {kind.dtype}{list(kind.shape)}, "
                f"and got {found.dtype}{list(found.shape)}. {_AGAIN}"
            )
        if isinstance(original, Static) and is_number(array) and array != original.value:
            raise ShapeError(f"This function was made for {path}={original.value}, and got {array}. {_AGAIN}")


def moved_to(program: Program, mesh: Mesh) -> Program:
    """The same trace, for another mesh. The function must know nothing of either one's axes."""
    return dataclasses.replace(program, traced=dataclasses.replace(_traced(program), mesh=mesh))


def retraced(program: Program, again: Program) -> Program:
    """`again`, a trace on another mesh, if sites mean in it what they mean in `program`."""
    if [node.op.results for node in again.nodes] != [node.op.results for node in program.nodes]:
        raise ShardingError(
            f"{program.name} does other work on mesh {_traced(again).mesh} than on {_traced(program).mesh}. "
            "Search each mesh on its own, with mesh=."
        )
    return again


def with_constrained_operands(program: Program, pins: Mapping[Site, Pin]) -> Program:
    """The graph that `constrained` would trace to, for trying constraints without tracing.

    Values keep their numbers. The result can be planned and costed, but not run: its regions are unchanged.
    """
    types, slots, twins, homes = [*program.types], [*program.slots], [*program.twins], [*program.homes]
    own_pins, firsts = dict(program.pins), dict[object, Value]()
    op_for = functools.cache(
        lambda kind, pin: describe(Op("sharding_constraint", {"pin": pin}, (kind,), (kind,)))
    )
    runs = [[node] for node in program.nodes]
    for site, pin in pins.items():
        *added, node = runs[site.node]
        source, value = site.value(program), len(types)
        types.append(types[source])
        slots.append(value)
        twins.append(firsts.setdefault((twins[source], pin), value))
        homes.append(node.scope.hoisted(homes[source]))
        own_pins[value] = pin
        inputs = tuple(value if at == site.operand else old for at, old in enumerate(node.inputs))
        constraint = Node(op_for(types[source], pin), (source,), (value,), node.origin, node.scope)
        runs[site.node] = [*added, constraint, dataclasses.replace(node, inputs=inputs)]
    nodes = [node for run in runs for node in run]
    position = {node: index for index, node in enumerate(nodes)}
    post_order = [position[node] for index in program.post_order for node in runs[index]]
    return dataclasses.replace(
        program, types=types, slots=slots, twins=twins, homes=homes, pins=own_pins, nodes=nodes,
        post_order=post_order, _derived={},
    )  # fmt: skip

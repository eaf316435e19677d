"""Runs a plan on one device's blocks: each op's local work, and the plan's own hops between them."""

from collections import ChainMap, Counter
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shardsim.cost.fusion import is_in_place
from shardsim.layout.axes import Axes, Layout, Shape, block_shape, replicated
from shardsim.layout.mesh import Mesh
from shardsim.planning.plan import Plan
from shardsim.planning.resharding.hops import Fill, Hops
from shardsim.planning.resharding.routes import route
from shardsim.program.graph import Constant, Node, Program, Region, Value
from shardsim.program.rewriting import rewritten
from shardsim.rules.op import Op, identity_of
from shardsim.rules.opaque import TRACED_WHOLE
from shardsim.rules.registry import JAX_VERSION
from shardsim.runtime.moves import Mover, index_along

Blocks = MutableMapping[object, Any]
"""Each value's block, and under (key, hop) what a hop has made of the block at that key."""
Tap = Callable[[int, str, Sequence[Any], Any], None]
"""Is shown a node's index, a stage, the blocks at that stage, and the device's position."""


@dataclass
class DeviceBlock:
    """What a kernel may know of its place on the mesh."""

    op: Op
    shapes: Sequence[Shape]
    layouts: Sequence[Layout]
    owed: Axes
    mesh: Mesh
    position: Any

    def is_split(self, tensor: int, dim: int) -> bool:
        return bool(self.layouts[tensor][dim])

    def offset(self, tensor: int, dim: int) -> Any:
        layout = self.layouts[tensor]
        return (
            index_along(self.mesh, layout[dim], self.position)
            * block_shape(self.op.shapes[tensor], layout)[dim]
        )

    def is_first_partial(self) -> Any:
        return index_along(self.mesh, self.owed, self.position) == 0


class Executor:
    """Make and call one inside `shard_map`, over all axes of the plan's mesh."""

    def __init__(self, plan: Plan, tap: Tap | None = None) -> None:
        self.plan, self.tap, self.mover = plan, tap, Mover(plan.mesh)
        self.indices = {node: index for index, node in enumerate(plan.program.nodes)}

    def __call__(self, *arguments: Any) -> list[Any]:
        body, blocks = self.plan.program.body, list(arguments)
        for position, value in enumerate(body.parameters):
            if feed := self.plan.partial.get(value):  # one device holds the whole term, the others none of it
                nothing = identity_of(feed.reduction or "sum", feed.dtype)
                blocks[position] = jnp.where(self.mover.index(feed.owed) == 0, blocks[position], nothing)
        return self.region(body, blocks, ChainMap())

    def region(self, region: Region, parameters: Sequence[Any], outer: ChainMap[object, Any]) -> list[Any]:
        blocks = outer.new_child(dict(zip(region.parameters, parameters)))
        for node in region.nodes:
            self.node(node, blocks)
        return [self.read(value, blocks) for value in region.results]

    def read(self, value: Value, blocks: Blocks) -> Any:
        if value not in blocks:
            constant, layout = self.plan.program.constants[value], self.plan.layout_of(value)
            shape = constant.type.shape
            hops = route(shape, replicated(len(shape)), layout, self.plan.mesh.spanning_axes)
            blocks[constant] = _evaluate(constant, blocks, self.plan.mesh)
            blocks[value] = self.after(
                constant,
                (Fill(block_shape(shape, layout)),) if hops and constant.is_uniform else hops,
                blocks,
            )[1]
        return blocks[value]

    def after(self, key: object, hops: Hops, blocks: Blocks) -> tuple[object, Any]:
        """What `hops` make of the block at `key`. A hop that was made before is not made again."""
        for hop in hops:
            if (key, hop) not in blocks:
                blocks[key, hop] = self.mover.perform(hop, blocks[key])
            key = key, hop
        return key, blocks[key]

    def node(self, node: Node, blocks: ChainMap[object, Any]) -> None:
        index, traffic = self.indices[node], self.plan.traffic
        part = self.plan.partitions[index]
        given = [self.read(value, blocks) for value in node.inputs]
        inputs = []
        for position, (value, held) in enumerate(zip(node.inputs, part.inputs)):
            key: object = value
            made, saved = traffic.shortcuts.get((index, position), (0, 0))
            if saved:
                key = self.after((value, "output"), traffic.deliveries[value][:made], blocks)[0]
            inputs.append(self.after(key, held.hops[saved:], blocks)[1])
        if JAX_VERSION < (0, 11) and node in _may_read_what_they_overwrite(self.plan.program):
            inputs[0] = _copy(inputs[0])
        if node.regions:
            outputs = self.control(node, inputs, blocks)
        else:
            assert node.op.kernel
            layouts = [*(held.overall_layout for held in part.inputs), *part.outputs]
            shapes = part.output_blocks(node.op)
            op = _as_if_traced_here(node.op) if node.op.name in TRACED_WHOLE else node.op
            computed = node.op.kernel(
                DeviceBlock(op, shapes, layouts, part.owed_by(0), self.plan.mesh, self.mover.position),
                *inputs,
            )
            outputs = list(computed) if isinstance(computed, list | tuple) else [computed]
        for value, output in zip(node.outputs, outputs, strict=True):
            blocks[value, "output"] = output
            blocks[value] = self.after((value, "output"), traffic.deliveries.get(value, ()), blocks)[1]
        if self.tap:
            results = [blocks[value] for value in node.outputs]
            for stage, seen in {
                "given": given,
                "inputs": inputs,
                "outputs": outputs,
                "results": results,
            }.items():
                self.tap(index, stage, seen, self.mover.position)

    def control(self, node: Node, inputs: list[Any], blocks: ChainMap[object, Any]) -> list[Any]:
        runs = [
            lambda carries=(), region=region: self.region(region, carries, blocks) for region in node.regions
        ]
        if node.op.name == "cond":
            return lax.switch(inputs[0], runs)
        test, body = runs
        return lax.while_loop(lambda carries: test(carries)[0], body, inputs)


@Program.derives
def _may_read_what_they_overwrite(program: Program) -> set[Node]:
    """As `x.at[1:].add(x[:-1])` does, which JAX 0.10 may fuse into one kernel that works in place."""
    readers = Counter(value for node in program.nodes for value in node.inputs)
    carries = {value for node in program.nodes for region in node.regions for value in region.parameters}
    unshared = {value for value in carries if readers[value] == 1}
    return {node for node in program.nodes if is_in_place(node.op) and node.inputs[0] not in unshared}


def _copy(block: jax.Array) -> jax.Array:
    """One that the compiler cannot see through. A barrier alone is gone before it fuses."""
    return lax.select(lax.optimization_barrier(True), block, jnp.zeros_like(block))


def _as_if_traced_here(op: Op) -> Op:
    """An equation remembers the mesh that it was traced under, and refuses `shard_map`'s manual one."""
    here = jax.make_jaxpr(lax.neg)(0).eqns[0].ctx
    params = {
        name: rewritten(param, lambda equation, _: [equation.replace(ctx=here)])
        for name, param in op.params.items()
    }
    return replace(op, params=params)


def _evaluate(constant: Constant, known: Blocks, mesh: Mesh) -> Any:
    """The whole of a constant."""
    if constant not in known:
        op, operands = constant.op, [_evaluate(operand, known, mesh) for operand in constant.operands]
        if op is None:
            known[constant] = jnp.asarray(constant.literal, constant.type.dtype)
        else:
            assert op.kernel
            whole = [replicated(len(shape)) for shape in op.shapes]
            known[constant] = op.kernel(DeviceBlock(op, [constant.type.shape], whole, (), mesh, 0), *operands)
    return known[constant]

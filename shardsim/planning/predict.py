"""`predict`: from a function or a graph to its plan."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from shardsim.errors import ShardsimError, unknown
from shardsim.garbage import collecting_rarely
from shardsim.layout.axes import effective
from shardsim.layout.mesh import Mesh, MeshLike
from shardsim.layout.tensor import Tensor
from shardsim.planning.like_xla import plan_like_xla
from shardsim.planning.plan import Plan
from shardsim.planning.resharding.held import fused
from shardsim.planning.resharding.hops import Reduce
from shardsim.planning.strict import plan_strictly
from shardsim.program import annotations
from shardsim.program.graph import Pin, Program
from shardsim.program.handmade import Graph
from shardsim.program.tracing import for_mesh, on_own_devices, trace

POLICIES = ("strict", "xla")


@collecting_rarely()
def predict(
    fn: Callable[..., Any] | Program | Graph,
    *args: Any,
    mesh: MeshLike,
    in_specs: Any = None,
    out_specs: Any = None,
    donate_argnums: int | Sequence[int] = (),
    policy: str = "xla",
) -> Plan:
    """What `jax.jit(fn)(*args)` would do on `mesh`, found with no devices and no compile.

    `in_specs` and `out_specs` are prefix pytrees of `PartitionSpec`s, as for `jit`, in which any
    subtree may be an ordered list of `(regex, spec)` pairs. Without them, the arguments' own
    shardings and Flax metadata count. A `Program` or a `Graph` can stand for `fn, *args`; only a
    `Graph` can take the `strict` policy.
    """
    mesh = Mesh.of(mesh)
    require_policy(policy)
    if isinstance(fn, Program | Graph) and args:
        raise ShardsimError(f"A {type(fn).__name__} already knows its arguments; pass it alone.")
    if isinstance(fn, Graph):
        if in_specs is not None or out_specs is not None or donate_argnums:
            raise ShardsimError("A Graph's layouts are those of its feeds; leave out the specs and donation.")
        return plan_graph(fn, mesh, policy)
    if policy == "strict":
        raise ShardsimError("The strict policy is for named ops. Use infer or a Graph, or leave out policy.")
    program = for_mesh(fn, mesh) if isinstance(fn, Program) else trace(fn, *args, mesh=mesh)
    program = annotations.typed_by(program, in_specs)
    in_pins = annotations.argument_pins(program, in_specs)
    out_pins = annotations.result_pins(program, out_specs)
    plan = plan_like_xla(program, on_own_devices(program, mesh), in_pins, out_pins)
    plan.donated = annotations.donated_arguments(program, donate_argnums)
    return plan


def require_policy(policy: str) -> None:
    if policy not in POLICIES:
        raise ShardsimError(unknown("policy", policy, POLICIES))


def plan_graph(graph: Graph, mesh: Mesh, policy: str, wanted: Sequence[Tensor] = ()) -> Plan:
    """With `wanted` outputs, layouts are inferred in reverse."""
    if not graph.outputs:
        raise ShardsimError("The graph has no ops. Add one with graph.op('add', x, y).")
    feeds = [tensor.on(mesh) for tensor in graph.feeds.values()]
    if policy == "strict":
        plan = plan_strictly(graph.as_program(), mesh, feeds, wanted)
    else:
        in_pins = [None if wanted else Pin(tensor.layout) for tensor in feeds]
        out_pins = [Pin(wanted[index].layout) if wanted else None for index in range(len(graph.outputs))]
        # jit takes no uneven arguments, so such a graph can only be part of a larger program.
        plan = plan_like_xla(
            graph.traced(mesh), mesh, in_pins, out_pins, all(tensor.is_even for tensor in feeds)
        )
    plan.graph, plan.donated = graph, [False] * len(feeds)
    plan.partial = {
        value: tensor for value, tensor in zip(plan.program.body.parameters, feeds) if tensor.partial
    }
    return _settling_partial_feeds(plan) if plan.partial else plan


def _settling_partial_feeds(plan: Plan) -> Plan:
    """Each reader of a partial feed first reduces it."""
    partitions = list(plan.partitions)
    for index, (node, part) in enumerate(zip(plan.program.nodes, partitions)):
        inputs = list(part.inputs)
        for position, value in enumerate(node.inputs):
            feed = plan.partial.get(value)
            is_read = position not in getattr(node.op.primitive, "shape_only", ())
            if feed and is_read and (axes := effective((feed.owed,))[0]):
                hops = Reduce(axes, feed.reduction or "sum", feed.local_shape), *inputs[position].hops
                inputs[position] = inputs[position]._replace(hops=fused(hops))
        partitions[index] = dataclasses.replace(part, inputs=inputs)
    return dataclasses.replace(plan, partitions=partitions)

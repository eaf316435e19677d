"""Checks a whole plan: every value's layout and the traffic against XLA, and values three ways."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from shardsim.layout.axes import Layout, Shape
from shardsim.layout.tensor import Tensor
from shardsim.planning.plan import PLUMBING, Plan
from shardsim.program import rewriting
from shardsim.program.arguments import is_array
from shardsim.program.graph import Pin
from shardsim.program.source import Source
from shardsim.program.tracing import trace
from shardsim.runtime.devices import Placement
from shardsim.verify.compiler import Compiled, Specs, compile_on, tensor_like
from shardsim.verify.hlo import Instruction, Module, shape_of
from shardsim.verify.hlo_devices import read_sharding
from shardsim.verify.hlo_traffic import TrafficReader
from shardsim.verify.report import Difference, Report, Side
from shardsim.verify.steps import compare_layouts

_LAST_TAG = rf'op_name="[^"]*{rewriting.TAG}(\d+)'
_EDGES = (*PLUMBING, "shard_map_in", "shard_map_out")
_NOT_RESULTS = ("constant", "iota", "parameter", "get-tuple-element")


class XlaProgram:
    """The user's function and annotations, as `jit` is to be given them."""

    def __init__(self, plan: Plan, placement: Placement) -> None:
        self.plan, traced = plan, plan.program.traced
        kinds = (
            traced.mesh.axis_types
            if traced and traced.mesh.axis_names == plan.mesh.axis_names
            else placement.mesh.axis_types
        )
        self.mesh = jax.sharding.Mesh(placement.mesh.devices, plan.mesh.axis_names, kinds)
        self.program, self.is_tied_to_mesh = plan.program, bool(traced and traced.is_tied_to_mesh)
        # Types in a jaxpr name the mesh of their trace, and JAX lowers a loop on no other.
        if traced and (traced.holds_its_mesh or traced.mesh.axes != plan.mesh.axes):
            self.program = trace(traced.function, *traced.args, mesh=self.mesh)
        body = plan.program.body
        if plan.propagated is None:
            self.types: list[Any] = list(plan.arguments.values())
            pins: list[Pin | None] = [
                *(Pin(tensor.layout) for tensor in self.types),
                *[None] * len(body.results),
            ]
        else:
            assert traced
            self.types = list(filter(is_array, jax.tree.leaves(traced.args)))
            pins = [plan.propagated.given.get(value) for value in (*body.parameters, *body.results)]
        tensors = [*plan.arguments.values(), *plan.results]
        specs = [pin and _spec(pin, tensor) for pin, tensor in zip(pins, tensors)]
        # jit refuses an uneven or open layout at its edges, and takes it as a constraint just inside.
        self.inside = [
            spec if pin and (pin.open or not x.is_even) else None
            for spec, pin, x in zip(specs, pins, tensors)
        ]
        edge: list[Any] = [None if inner is not None else spec for spec, inner in zip(specs, self.inside)]
        self.in_specs, self.out_specs = edge[: len(self.types)], edge[len(self.types) :]

    def compile(
        self, function: Callable[..., Any], has_own_results: bool = True, keep_layouts: bool = False
    ) -> Compiled:
        def constrained(arrays: Sequence[Any], specs: Specs) -> list[Any]:
            return [
                x if spec is None else jax.lax.with_sharding_constraint(x, spec)
                for x, spec in zip(arrays, specs)
            ]

        def whole(*arrays: Any) -> list[Any]:
            results = function(*constrained(arrays, self.inside))
            return constrained(results, self.inside[len(arrays) :]) if has_own_results else results

        return compile_on(
            self.mesh,
            whole,
            self.types,
            self.in_specs,
            self.out_specs if has_own_results else None,
            keep_layouts,
        )


def _spec(pin: Pin, tensor: Tensor) -> PartitionSpec:
    entries = Tensor(tensor.shape, pin.dims, mesh=tensor.mesh).spec
    return PartitionSpec(
        *(PartitionSpec.UNCONSTRAINED if dim in pin.open else entry for dim, entry in enumerate(entries))
    )


def compare_with_xla(report: Report, program: XlaProgram, placement: Placement) -> Compiled:
    plan, again = program.plan, program.program
    function, numbers = rewriting.tagged(again.traced) if again.traced else (plan.graph, {})
    assert function
    compiled = program.compile(function, keep_layouts=bool(numbers))
    tags = [numbers.get(rewriting.path_of(node.origin)) for node in again.nodes]
    if [node.op.name for node in again.nodes] != [node.op.name for node in plan.program.nodes]:
        report.note(
            "The function traces differently on real devices, so only its outputs' layouts are compared."
        )
        tags = []
    origins = {tag: node.origin for tag, node in zip(tags, plan.program.nodes)}

    def locate(instruction: Instruction) -> Source:
        origin = origins.get(int(instruction.find(_LAST_TAG) or -1))
        return origin.source if origin else Source()

    module = compiled.module()
    chosen = [
        tensor_like(x, sharding, plan.mesh)
        for x, sharding in zip(plan.results, compiled.executable.output_shardings)
    ]
    report.predicted = Side(plan.results, plan.collectives)
    report.xla = Side(tuple(chosen), tuple(TrafficReader(module, plan.mesh, locate).of_module()))
    if plan.uneven_arguments:
        report.note("jit takes no uneven arguments, so XLA is given those as constraints, which it pads.")
    if not all(result.is_even for result in plan.results):
        report.note("jit returns no uneven arrays, so XLA's results and its traffic include gathering them.")
        report.predicted, report.xla = (side._replace(layouts=()) for side in (report.predicted, report.xla))
    parted = _parted_layouts(plan, tags, compiled.propagated) if compiled.propagated else ([], 0)
    report.differences += parted[0]
    compare_layouts(report, "output")
    report.layouts_match = (
        report.layouts_match and not parted[0] if report.values_compared + parted[1] else None
    )
    report.values_compared += parted[1]
    report.compare_traffic(placement.is_cpu)
    calls = (node.op for node in plan.program.nodes if node.op.name in ("pallas_call", "ffi_call"))
    if report.differences and any(op.rule for op in calls):
        report.note("XLA does not know a registered rule. Tell it with custom_partitioning or shard_map.")
    return compiled


def _parted_layouts(plan: Plan, tags: Sequence[int | None], module: Module) -> tuple[list[Difference], int]:
    """An equation may lower to several instructions; those of a value's shape stand for it."""
    theirs: defaultdict[tuple[int, Shape], list[Layout | None]] = defaultdict(list)
    known: dict[tuple[str, int], Layout | None] = {}
    for instruction in (each for computation in module.computations.values() for each in computation):
        named, shape = instruction.find(_LAST_TAG), shape_of(instruction.type)
        if named and shape is not None and instruction.opcode not in _NOT_RESULTS:
            sharding = instruction.find(r"sharding=\{(.*?)(?:, metadata=|, frontend|$)") or "replicated"
            if (sharding, len(shape)) not in known:
                known[sharding, len(shape)] = read_sharding(sharding, len(shape), plan.mesh)
            theirs[int(named), shape].append(known[sharding, len(shape)])
    differences, compared = [], 0
    read = {value for node in plan.program.nodes for value in node.inputs}
    for tag, node in zip(tags, plan.program.nodes):
        is_edge = node.regions or node.op.name in _EDGES
        for value in node.outputs if tag is not None and not is_edge else ():
            if value in read and (found := theirs.get((tag or 0, plan.program.types[value].shape))):
                compared += 1
                if plan.layout_of(value) not in found:
                    other = "another device order" if found[-1] is None else plan.tensor(value, found[-1])
                    cause = f"{node.op.name} gives {plan.tensor(value)}, and XLA makes it {other}"
                    differences.append(Difference("layout", cause, node.origin.source))
    return differences, compared

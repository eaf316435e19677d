"""Gradients, optimizer state and outputs that are split into fewer pieces than their parameters."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from math import prod
from typing import NamedTuple

from shardsim.cost.findings.base import MEMORY, Finding
from shardsim.cost.fusion import fusion_of
from shardsim.cost.memory import memory_of
from shardsim.cost.roles import awaited_values, computed_values
from shardsim.layout.axes import Shape
from shardsim.layout.tensor import Tensor
from shardsim.planning.plan import Plan
from shardsim.planning.resharding.hops import ALL_REDUCE
from shardsim.program.source import Source
from shardsim.rules.op import Family

_PIN_GRADIENT = "give it the parameter's layout, with with_sharding_constraint or jit's out_shardings"


class _Named(NamedTuple):
    path: str
    tensor: Tensor

    def __str__(self) -> str:
        return f"{self.path} is {self.tensor}"


def coarse_arguments(plan: Plan) -> Iterator[Finding]:
    """State is known by its path, which ends as its parameter's does: `state/0/mu/up` and `params/up`."""
    named = _coarsest_by(plan, _name_and_shape)
    source = Source.of(plan.program.traced.function if plan.program.traced else None)
    for path, tensor in plan.arguments.items():
        parameter = _namesake(named, path.split("/")[2:], tensor.shape)
        if parameter and _is_coarser(tensor, parameter.tensor):
            message = f"{path} is given as {tensor}, though {parameter}"
            fix = "give the state its parameter's spec in in_specs"
            yield _finding(plan, "replicated-state", message, source, fix, tensor, parameter.tensor)


def coarse_outputs(plan: Plan) -> Iterator[Finding]:
    program, fusion = plan.program, fusion_of(plan.program)
    named, shaped = _coarsest_by(plan, _name_and_shape), _coarsest_by(plan, lambda _, shape: [shape])
    for path, result, tensor in zip(plan.result_paths, program.body.results, plan.results):
        handover = program.nodes[fusion.producers[result]]
        value = fusion.same[handover.inputs[0]]
        maker = program.nodes[fusion.producers[value]] if value in fusion.producers else None
        inner, is_pinned = plan.tensor(value), maker is not None and maker.op.family is Family.CONSTRAINT
        if _is_coarser(tensor, inner) and not inner.is_even:
            kind = "dropped-constraint" if is_pinned else "replicated-output"
            message = f"output {path!r} is computed as {inner}, but jit returns only even shards: {tensor}"
            fix = "pad the dimension to a multiple of the axis size, or split another"
            yield _finding(plan, kind, message, handover.origin.source, fix, tensor, inner)
        if is_pinned or _is_coarser(tensor, inner):
            continue  # the user asked for this layout
        namesake = _namesake(named, path.split("/"), tensor.shape)
        parameter = namesake or shaped.get(tensor.shape)
        if not (parameter and _is_coarser(tensor, parameter.tensor)):
            continue
        if maker is not None and maker.origin.is_backward:
            kind, fix = "coarse-gradient", _PIN_GRADIENT
        elif namesake:
            is_state = value not in computed_values(program) and path.count("/") >= namesake.path.count("/")
            kind = "replicated-state" if is_state else "replicated-output"
            fix = "give jit that argument's layout in out_shardings"
        else:
            continue
        message = f"output {path!r} comes out as {tensor}, though {parameter}"
        yield _finding(plan, kind, message, handover.origin.source, fix, tensor, parameter.tensor)


def coarse_gradients(plan: Plan) -> Iterator[Finding]:
    """Those that stay inside the step: summed in full, and only then cut up for the update."""
    program, fusion, awaited = plan.program, fusion_of(plan.program), awaited_values(plan.program)
    returned = {fusion.behind_renames(node.inputs[0]) for node in program.nodes if node.op.name == "output"}
    casts = [node for node in program.nodes if node.op.name == "convert_element_type"]
    returned |= {fusion.behind_renames(cast.inputs[0]) for cast in casts if cast.outputs[0] in returned}
    sized = _coarsest_by(plan, _gradient_sizes)
    sums = [t for t in plan.traffic.transfers if t.message.send.kind == ALL_REDUCE and not t.is_before]
    for node, position in dict.fromkeys((program.nodes[t.node], t.position) for t in sums):
        value = node.outputs[position]
        if value in awaited or value in returned or not node.origin.is_backward:
            continue
        tensor = plan.tensor(value)
        if (parameter := sized.get(tuple(sorted(tensor.shape)))) and _is_coarser(tensor, parameter.tensor):
            message, source = f"a gradient is summed as {tensor}, though {parameter}", node.origin.source
            yield _finding(plan, "coarse-gradient", message, source, _PIN_GRADIENT, tensor, parameter.tensor)


def _coarsest_by(plan: Plan, keys: Callable[[str, Shape], Iterable[Hashable]]) -> dict[Hashable, _Named]:
    """Where several arguments could be the parameter, a tensor must be coarser than all of them."""
    found: dict[Hashable, _Named] = {}
    for path, tensor in plan.arguments.items():
        for key in keys(path, tensor.shape):
            if key not in found or _is_coarser(tensor, found[key].tensor):
                found[key] = _Named(path, tensor)
    return found


def _name_and_shape(path: str, shape: Shape) -> list[Hashable]:
    """Outputs and state repeat a parameter's path without the argument's own name."""
    return [(path.partition("/")[2] or path, shape)]


def _gradient_sizes(path: str, shape: Shape) -> list[Hashable]:
    """A gradient may be computed transposed, or for one layer of a stack."""
    return [tuple(sorted(shape)), *[tuple(sorted(shape[1:]))] * (len(shape) > 2)]


def _namesake(named: dict[Hashable, _Named], keys: list[str], shape: Shape) -> _Named | None:
    """The argument that is named by the longest ending of a path."""
    endings = (("/".join(keys[start:]), shape) for start in range(len(keys)))
    return next((named[ending] for ending in endings if ending in named), None)


def _is_coarser(tensor: Tensor, other: Tensor) -> bool:
    return prod(tensor.shards) < prod(other.shards)


def _finding(
    plan: Plan, kind: str, message: str, source: Source, fix: str, has: Tensor, could: Tensor
) -> Finding:
    extra = has.local_bytes * (1 - prod(has.shards) / prod(could.shards))
    return Finding(kind, message, source, fix, MEMORY, extra, extra / (memory_of(plan).peak or 1))

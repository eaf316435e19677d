"""Gradients, optimizer state and outputs that are split into fewer pieces than their parameters."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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


def coarse_arguments(plan: Plan) -> Iterator[Finding]:
    """State is known by its path, which ends as its parameter's does: `state/0/mu/up` and `params/up`."""
    peers, source = _by_shape(plan), Source.of(plan.program.traced.function if plan.program.traced else None)
    for path, tensor in plan.arguments.items():
        shorter = [peer for peer in peers[tensor.shape] if peer.path.count("/") < path.count("/")]
        if parameter := _finer(tensor, _namesakes(path, shorter)):
            message = f"{path} is given as {tensor}, though {parameter.path} is {parameter.tensor}"
            fix = "give the state its parameter's spec in in_specs"
            yield _finding(plan, "replicated-state", message, source, fix, tensor, parameter.tensor)


def coarse_outputs(plan: Plan) -> Iterator[Finding]:
    program, fusion, peers = plan.program, fusion_of(plan.program), _by_shape(plan)
    results = program.body.results
    for path, result, tensor in zip(plan.result_paths, results, plan.results):
        handover = program.nodes[fusion.producers[result]]
        value, name = fusion.same[handover.inputs[0]], f"output {path!r}"
        inner, source = plan.tensor(value), handover.origin.source
        maker = program.nodes[fusion.producers[value]] if value in fusion.producers else None
        is_pinned = maker is not None and maker.op.family is Family.CONSTRAINT
        if _pieces(inner) > _pieces(tensor) and not inner.is_even:
            kind = "dropped-constraint" if is_pinned else "replicated-output"
            message = f"{name} is computed as {inner} but returned as {tensor}: jit returns only even shards"
            fix = "pad the dimension to a multiple of the axis size, or split another"
            yield _finding(plan, kind, message, source, fix, tensor, inner)
        if is_pinned or _pieces(inner) > _pieces(tensor):
            continue  # the user asked for this layout
        is_gradient = maker is not None and maker.origin.is_backward
        namesakes = _namesakes(path, peers[tensor.shape])
        if parameter := _finer(tensor, namesakes or peers[tensor.shape] * is_gradient):
            is_state = value not in computed_values(program) and path.count("/") >= parameter.path.count("/")
            kind = (
                "coarse-gradient" if is_gradient else "replicated-state" if is_state else "replicated-output"
            )
            message = f"{name} comes out as {tensor}, though {parameter.path} is {parameter.tensor}"
            fix = (
                _PIN_GRADIENT if is_gradient else f"give jit the layout of {parameter.path} in out_shardings"
            )
            yield _finding(plan, kind, message, source, fix, tensor, parameter.tensor)


def coarse_gradients(plan: Plan) -> Iterator[Finding]:
    """Those that stay inside the step: summed in full, and only then cut up for the update."""
    program, fusion, awaited = plan.program, fusion_of(plan.program), awaited_values(plan.program)
    returned = {fusion.behind_renames(node.inputs[0]) for node in program.nodes if node.op.name == "output"}
    casts = [node for node in program.nodes if node.op.name == "convert_element_type"]
    returned |= {fusion.behind_renames(cast.inputs[0]) for cast in casts if cast.outputs[0] in returned}
    peers = defaultdict(list)
    for path, tensor in plan.arguments.items():
        # A gradient may be computed transposed, or one layer of a stack at a time.
        for shape in {tensor.shape, tensor.shape[1:] if len(tensor.shape) > 2 else tensor.shape}:
            peers[tuple(sorted(shape))].append(_Named(path, tensor))
    sums = {
        (t.node, t.position)
        for t in plan.traffic.transfers
        if t.message.send.kind == ALL_REDUCE and not t.is_before
    }
    for index, position in sorted(sums):
        node = program.nodes[index]
        value = node.outputs[position]
        if value in awaited or value in returned or not node.origin.is_backward:
            continue
        tensor = plan.tensor(value)
        if parameter := _finer(tensor, peers[tuple(sorted(tensor.shape))]):
            message = f"a gradient is summed as {tensor}, though {parameter.path} is {parameter.tensor}"
            yield _finding(
                plan, "coarse-gradient", message, node.origin.source, _PIN_GRADIENT, tensor, parameter.tensor
            )


def _by_shape(plan: Plan) -> defaultdict[Shape, list[_Named]]:
    peers = defaultdict(list)
    for path, tensor in plan.arguments.items():
        peers[tensor.shape].append(_Named(path, tensor))
    return peers


def _namesakes(path: str, peers: Sequence[_Named]) -> list[_Named]:
    """The arguments whose path, less the argument's own name, is the longest ending of `path`."""
    endings = [peer.path.partition("/")[2] or peer.path for peer in peers]
    lengths = [len(ending) * f"/{path}".endswith(f"/{ending}") for ending in endings]
    longest = max(lengths, default=0)
    return [peer for peer, length in zip(peers, lengths) if length == longest > 0]


def _finer(tensor: Tensor, candidates: Sequence[_Named]) -> _Named | None:
    """The coarsest of the candidates, if even that is split further than `tensor`."""
    coarsest = min(candidates, key=lambda named: _pieces(named.tensor), default=None)
    return coarsest if coarsest and _pieces(coarsest.tensor) > _pieces(tensor) else None


def _pieces(tensor: Tensor) -> int:
    return prod(tensor.shards)


def _finding(
    plan: Plan, kind: str, message: str, source: Source, fix: str, has: Tensor, could: Tensor
) -> Finding:
    extra = has.local_bytes * (1 - _pieces(has) / _pieces(could))
    return Finding(kind, message, source, fix, MEMORY, extra, extra / (memory_of(plan).peak or 1))

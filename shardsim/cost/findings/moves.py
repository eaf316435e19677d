"""Collectives that a small change would avoid, and what XLA does with their results."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from shardsim.cost.findings.base import MEMORY, TRAFFIC, VALUES, Finding
from shardsim.cost.flops import is_heavy
from shardsim.cost.fusion import fusion_of, is_cut, is_in_place
from shardsim.cost.memory import memory_of
from shardsim.cost.roles import computed_values
from shardsim.planning.plan import Plan, PlanStep
from shardsim.planning.resharding.hops import Gather
from shardsim.planning.traffic import Transfer
from shardsim.program.graph import Program, Value
from shardsim.rules.indexing import shortened_dims
from shardsim.rules.op import Family

_BOUNDING = ("clamp", "min", "rem")
_SMALL = 4
"""A part is small if the array is this many times larger."""
_KEEP_WHOLE = "leave the dimension that is indexed or scanned over whole, and split another"
_MASK = "split a dimension that the update covers in full, or write it with jnp.where and a mask"


class _Trouble(NamedTuple):
    kind: str
    message: str
    fix: str


def avoidable_moves(plan: Plan) -> Iterator[Finding]:
    whole = max(plan.bytes_sent, memory_of(plan).peak, 1)
    for transfer in plan.traffic.transfers:
        if trouble := _from_reshape(plan, transfer) or _from_gather(plan, transfer):
            source = plan.program.nodes[transfer.node].origin.source
            sent = transfer.message.bytes_sent * plan.traffic.counts[transfer.scope]
            yield Finding(trouble.kind, trouble.message, source, trouble.fix, TRAFFIC, sent, sent / whole)


def _from_reshape(plan: Plan, transfer: Transfer) -> _Trouble | None:
    """The move shows at the reshape, or at the constraint that follows it."""
    node = reshape = plan.program.nodes[transfer.node]
    if node.op.family is Family.CONSTRAINT:
        reshape = plan.program.nodes[fusion_of(plan.program).producers.get(node.inputs[0], transfer.node)]
    if reshape.op.family is not Family.RESHAPE:
        return None
    before, after = ([size for size in shape if size != 1] for shape in reshape.op.shapes)
    if before == after:
        return None
    message = f"{plan.tensor(reshape.inputs[0])} is reshaped to {plan.tensor(node.outputs[0])}"
    fix = "reshape so that the split dimension stays the major part of its group, then transpose"
    return _Trouble("reshape-moves-data", message, fix)


def _from_gather(plan: Plan, transfer: Transfer) -> _Trouble | None:
    node, hop, position = plan.program.nodes[transfer.node], transfer.message.hop, transfer.position
    if not isinstance(hop, Gather):
        return None
    op, step = node.op, PlanStep(plan, transfer.node)
    stages = (step.given, step.inputs) if transfer.is_before else (step.outputs, step.results)
    old, new = (stage[position] for stage in stages)
    if transfer.is_before and position == 0 and (is_in_place(op) or is_cut(op)):
        part = list(op.shapes[-1 if is_cut(op) else 2 if op.family is Family.SCATTER else 1])
        if prod(part) * _SMALL <= prod(old.shape):
            verb, fix = ("read", _KEEP_WHOLE) if is_cut(op) else ("update", _MASK)
            return _Trouble("avoidable-gather", f"all of {old} is gathered to {verb} {part} of it", fix)
    if hop.is_last_resort:
        fix = "add a constraint in between, so that each step moves one axis"
        return _Trouble("full-rematerialisation", f"{old} is replicated on its way to {new}", fix)
    if not transfer.is_before:
        return None
    value = node.inputs[position]
    if op.family in (Family.REPLICATED, Family.BY_RULE, Family.FFT) and not is_heavy(op):
        kind = "avoidable-gather" if value in computed_values(plan.program) else "replicated-input"
        fix = "split only dimensions that the op treats one by one, and call it inside shard_map"
        return _Trouble(kind, f"{op.name} gathers {old} into {new}, and devices repeat the work", fix)
    if op.family is Family.ELEMENTWISE and value in plan.program.body.parameters:
        fix = "give the op's other operands and its result this input's layout"
        return _Trouble("replicated-input", f"{op.name} gathers the input {old} into {new}", fix)
    return None


def kept_weights(plan: Plan) -> Iterator[Finding]:
    """A layer must be gathered to run. The trouble is when many are, and outweigh the activations."""
    memory = memory_of(plan)
    kept = [buffer for buffer in memory.live if buffer.part == "gathered weights"]
    if len(kept) > 2 and memory.gathered_weights > 1.25 * memory.activations:
        message = (
            f"{len(kept)} weights such as {kept[0].tensor} stay gathered at once, waiting for a later use"
        )
        fix = "scan over the layers, or wrap each in jax.checkpoint, so that the backward pass gathers anew"
        extra = memory.gathered_weights - kept[0].bytes
        yield Finding(
            "weights-stay-gathered", message, kept[0].source, fix, MEMORY, extra, extra / memory.peak
        )


def lost_updates(plan: Plan) -> Iterator[Finding]:
    """One device clamps a start that is out of range. Across several, XLA drops the write instead."""
    for index, (node, part) in enumerate(zip(plan.program.nodes, plan.partitions)):
        if (
            node.op.family is not Family.DYNAMIC_UPDATE
            or node.origin.equation.primitive is not node.op.primitive
        ):
            continue
        for dim in shortened_dims(node.op):
            start = node.inputs[2 + dim]
            if part.outputs[0][dim] and not (
                start in plan.program.constants or _is_bounded(plan.program, start)
            ):
                message = (
                    f"a write into {PlanStep(plan, index).outputs[0]} is dropped if its start along "
                    f"dimension {dim} is out of range, where one device would clamp the start"
                )
                fix = "clamp the start yourself, with jnp.clip"
                yield Finding("lost-update", message, node.origin.source, fix, VALUES, 0, 1)


def _is_bounded(program: Program, start: Value, depth: int = 4) -> bool:
    """Whether the program keeps it in range. JAX wraps a start in a few ops that allow negative ones."""
    fusion = fusion_of(program)
    if not depth or fusion.same[start] not in fusion.producers:
        return False
    node = program.nodes[fusion.producers[fusion.same[start]]]
    return node.op.name in _BOUNDING or any(_is_bounded(program, value, depth - 1) for value in node.inputs)

"""Collectives that a small change would avoid, and what XLA does with their results."""

from collections.abc import Iterator
from math import prod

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


def avoidable_moves(plan: Plan) -> Iterator[Finding]:
    peak = memory_of(plan).peak or 1
    for transfer in plan.traffic.transfers:
        if trouble := _trouble_with(plan, transfer):
            message, source = transfer.message, plan.program.nodes[transfer.node].origin.source
            sent = message.bytes_sent * plan.traffic.counts[transfer.scope]
            yield Finding(*trouble[:2], source, trouble[2], TRAFFIC, sent, sent / max(plan.bytes_sent, peak))


def _trouble_with(plan: Plan, transfer: Transfer) -> tuple[str, str, str] | None:
    """Its kind, what happens, and the fix."""
    node, hop = plan.program.nodes[transfer.node], transfer.message.hop
    op, is_gather = node.op, isinstance(hop, Gather)
    value = (node.inputs if transfer.is_before else node.outputs)[transfer.position]
    reshape = (
        fusion_of(plan.program).producers.get(value) if op.family is Family.CONSTRAINT else transfer.node
    )
    is_reshaped = reshape is not None and plan.program.nodes[reshape].op.family is Family.RESHAPE
    if not (is_gather or is_reshaped):
        return None
    step = PlanStep(plan, transfer.node)
    stages = (step.given, step.inputs) if transfer.is_before else (step.outputs, step.results)
    old, new = (stage[transfer.position] for stage in stages)
    if is_gather and transfer.is_before and transfer.position == 0:
        part = op.operands[2 if op.family is Family.SCATTER else 1] if is_in_place(op) else op.results[0]
        is_small = prod(part.shape) * _SMALL <= prod(old.shape)
        if is_small and is_in_place(op):
            fix = "split a dimension that the update covers in full, or write it with jnp.where and a mask"
            return "avoidable-gather", f"all of {old} is gathered to update {list(part.shape)} of it", fix
        if is_small and is_cut(op):
            fix = "leave the dimension that is indexed or scanned over whole, and split another"
            return "avoidable-gather", f"all of {old} is gathered to read {list(part.shape)} of it", fix
    if is_reshaped and reshape is not None:
        fix = "reshape so that the split dimension stays the major part of its group, then transpose"
        return (
            "reshape-moves-data",
            f"{PlanStep(plan, reshape).given[0]} is reshaped to {step.results[0]}",
            fix,
        )
    if isinstance(hop, Gather) and hop.is_last_resort:
        fix = "add a constraint in between, so that each step moves one axis"
        return "full-rematerialisation", f"{old} is replicated on its way to {new}", fix
    if transfer.is_before and op.family in (Family.REPLICATED, Family.BY_RULE) and not is_heavy(op):
        kind = "avoidable-gather" if value in computed_values(plan.program) else "replicated-input"
        fix = "split only dimensions that the op treats one by one, and call it inside shard_map"
        return kind, f"{op.name} gathers {old} into {new}, and devices repeat the work", fix
    if transfer.is_before and op.family is Family.ELEMENTWISE and value in plan.program.body.parameters:
        fix = "give the op's other operands and its result this input's layout"
        return "replicated-input", f"{op.name} gathers the input {old} into {new}", fix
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

"""Says in plain words why a collective happens."""

from shardsim.planning.resharding.hops import Contest, Gather, Halo, Reduce, ReduceScatter, Written
from shardsim.planning.step import Step
from shardsim.planning.traffic import Transfer

_WANTED_BY = {
    "sharding_constraint": "the constraint asks for",
    "output": "the function returns",
    "capture": "the loop reads",
    "carry": "the loop or branch passes on",
}


def reason_for(transfer: Transfer, step: Step) -> str:
    hop, position = transfer.message.hop, transfer.position
    axes = ",".join(map(str, transfer.message.send.axes))
    stages = (step.given, step.inputs) if transfer.is_before else (step.outputs, step.results)
    old, new = (stage[position] for stage in stages)
    if isinstance(hop, Written):
        return f"{step.op} is written in the program"
    if isinstance(hop, Reduce | ReduceScatter) and transfer.is_before:
        return f"{step.op} is given {old}, which is still partial"
    if isinstance(hop, Reduce | ReduceScatter | Contest):
        return f"{step.op} reduces a dimension split over {axes}, so devices hold only a partial {old}"
    if isinstance(hop, Halo):
        return f"{step.op} needs elements along dimension {hop.dim} of {old} that neighbours on {axes} hold"
    if transfer.is_before:
        reason = f"{_WANTED_BY.get(step.op, f'{step.op} needs')} {new}, but has {old}"
    else:
        reason = f"{step.op} computes {old}, but the result is laid out as {new}"
    if isinstance(hop, Gather) and hop.is_last_resort:
        reason += "; XLA knows no direct way, so it replicates the tensor (a full rematerialisation)"
    return reason

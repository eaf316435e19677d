"""Troubles in a plan that are worth fixing, each with its line, its cost and a fix."""

from shardsim.cost.findings.base import Finding, gathered_up
from shardsim.cost.findings.coarse import coarse_arguments, coarse_gradients, coarse_outputs
from shardsim.cost.findings.moves import avoidable_moves, kept_weights, lost_updates
from shardsim.cost.findings.waste import padded_storage, wasted_flops
from shardsim.cost.sizes import once_per_plan
from shardsim.planning.plan import Plan

__all__ = ["Finding", "findings_of"]

_DETECTORS = (
    *(coarse_arguments, coarse_gradients, coarse_outputs),
    *(avoidable_moves, kept_weights, lost_updates),
    *(wasted_flops, padded_storage),
)


@once_per_plan
def findings_of(plan: Plan) -> tuple[Finding, ...]:
    """The costliest first. One that costs little beside the rest of the program is left out."""
    return gathered_up(found for detect in _DETECTORS for found in detect(plan))

"""Whether the host can run a plan and its references, known before anything is allocated."""

import math

from shardsim.cost.sizes import bytes_of
from shardsim.planning.plan import Plan
from shardsim.words import format_bytes

MOST_BYTES_TO_RUN = 4 * 10**9
_LIVE_VALUES = 64
"""The run on one device is taken to hold this many of the largest values at once."""
_WIDE = 8
"""Inputs are drawn, and results compared, at double precision."""


def too_large_to_run(plan: Plan) -> str | None:
    program, edges = plan.program, [*plan.arguments.values(), *plan.results]
    values = [*program.body.parameters, *(value for node in program.nodes for value in node.outputs)]
    whole = sorted(bytes_of(*program.types[value]) for value in values)
    on_host = 2 * sum(whole[-_LIVE_VALUES:]) + 2 * _WIDE * max((math.prod(x.shape) for x in edges), default=0)
    # A run makes each constant whole on every device. It and XLA's each have their own arguments and results.
    constants = sum(bytes_of(*each.type) for each in set(program.constants.values()) if not each.is_uniform)
    needed = on_host + plan.mesh.size * (plan.memory.peak + constants + 2 * sum(x.local_bytes for x in edges))
    if needed <= MOST_BYTES_TO_RUN:
        return None
    return (
        f"Values were not compared: running would take about {format_bytes(needed)}, and the limit is "
        f"{format_bytes(MOST_BYTES_TO_RUN)}. Check the same program at smaller sizes."
    )


def can_keep_every_value(plan: Plan) -> bool:
    """To find the line at which two runs part, each device keeps all that it computes."""
    kept = (
        plan.tensor(value).local_bytes * node.scope.most_runs
        for node in plan.program.nodes
        for value in node.outputs
    )
    return 2 * plan.mesh.size * sum(kept) <= MOST_BYTES_TO_RUN

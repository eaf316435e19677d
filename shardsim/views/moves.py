"""Where in a step each collective happens: on which operand or result, and among which devices."""

from typing import NamedTuple

from shardsim.layout.axes import Axes, count, effective, is_prefix
from shardsim.layout.tensor import Tensor
from shardsim.planning.infer import OpStep
from shardsim.planning.plan import PlanStep
from shardsim.planning.resharding.hops import Written
from shardsim.planning.step import Collective, Step
from shardsim.planning.traffic import Transfer
from shardsim.words import format_bytes, plural

BEFORE, WITHIN, AFTER = "before", "within", "after"
SHARED = "no extra traffic"
WHY_SHARED = f"{SHARED}: another op's collective serves this one too, or nothing reads the result"


class Move(NamedTuple):
    number: int
    collective: Collective
    axes: Axes
    group: int
    """Devices in each. Fewer than the axes have, if the program gave `axis_index_groups`."""
    place: tuple[str, int]
    """`BEFORE` an input, `AFTER` an output, or `WITHIN` the op."""

    @property
    def name(self) -> str:
        return f"{self.collective.kind} over {','.join(self.collective.axes)}"

    def cost(self, devices: int) -> str:
        groups, calls = devices // self.group, self.collective.count
        sent = f"{format_bytes(self.collective.bytes_sent)} sent per device" + f", {calls:,} calls" * (
            calls != 1
        )
        return f"{sent}, in {plural(groups, 'group')} of {self.group:,}"


def moves_of(step: Step) -> list[Move]:
    plan = step.plan
    transfers = (
        plan.transfers_by_node.get(step.index, []) if isinstance(step, PlanStep) else plan.traffic.transfers
    )
    moves = []
    for number, (collective, transfer) in enumerate(zip(step.collectives, transfers), 1):
        hop, axes = transfer.message.hop, plan.mesh.in_order(transfer.message.send.axes)
        group = hop.group if isinstance(hop, Written) else count(axes)
        moves.append(Move(number, collective, axes, group, _place(step, transfer)))
    return moves


def _place(step: Step, transfer: Transfer) -> tuple[str, int]:
    if isinstance(transfer.message.hop, Written):
        return WITHIN, 0
    if not isinstance(step, OpStep):
        return BEFORE if transfer.is_before else AFTER, transfer.position
    # A named op may be several primitives, and what moves between those is inside it.
    body, node = step.plan.program.body, step.plan.program.nodes[transfer.node]
    if node.op.name == "output":
        return AFTER, body.results.index(node.outputs[0])
    if transfer.is_before:
        value = node.inputs[transfer.position]
        return (BEFORE, body.parameters.index(value)) if value in body.parameters else (WITHIN, 0)
    for output in range(len(step.outputs)):
        producer, position = step.producer(output)
        if (producer.index, position) == (transfer.node, transfer.position):
            return AFTER, output
    return WITHIN, 0


def looks_same(first: Tensor, second: Tensor) -> bool:
    """Axes of size 1 move nothing."""
    return effective((*first.layout, first.owed)) == effective((*second.layout, second.owed))


def is_any_shared(step: Step, moves: list[Move]) -> bool:
    places = {move.place for move in moves}
    sides = {BEFORE: zip(step.given, step.inputs), AFTER: zip(step.outputs, step.results)}
    return any(
        (side, at) not in places and free_change(*pair) == SHARED
        for side, pairs in sides.items()
        for at, pair in enumerate(pairs)
    )


def free_change(before: Tensor, after: Tensor) -> str:
    """What happens between two stages when the step itself sends nothing."""
    if looks_same(before, after):
        return "as is"
    is_slice = not any(effective((before.owed,))) and all(
        is_prefix(old, new) for old, new in zip(effective(before.layout), effective(after.layout))
    )
    return "slice locally" if is_slice else SHARED

"""Follows an axis back through propagation's record, to the annotation that it came from."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from shardsim.errors import ShardsimError
from shardsim.layout.axes import Axis, joined, overlap
from shardsim.layout.tensor import Tensor
from shardsim.planning.propagation.network import network_of
from shardsim.planning.propagation.rounds import Propagated
from shardsim.program.graph import Program, Value
from shardsim.program.source import Source


class Cause(NamedTuple):
    tensor: Tensor
    reason: str
    source: Source

    def __str__(self) -> str:
        return f"{self.tensor} {self.reason}" + (f" at {self.source}" if self.source else "")


def causes_of(
    program: Program, propagated: Propagated | None, value: Value, tensor_of: Callable[[Value], Tensor]
) -> dict[str, list[Cause]]:
    if propagated is None:
        raise ShardsimError(
            "The strict policy propagates nothing: each step's layouts follow from its .given."
        )
    links = network_of(program).links
    history = defaultdict(list)
    for time, (link, slot, state) in enumerate(propagated.changes):
        history[slot].append((time, link, state))

    def arrival(slot: Value, axis: Axis) -> tuple[float, int]:
        """When `slot` got the axis, and through which link."""
        for time, link, state in [(-1, -1, propagated.initial[slot]), *history[slot]]:
            if overlap([axis], joined(*propagated.states[state].layout)):
                return time, link
        return float("inf"), -1

    def chain(slot: Value, axis: Axis) -> list[Cause]:
        found = []
        while (link := arrival(slot, axis)[1]) >= 0:
            node, slots, _ = links[link]
            giver = min(slots, key=lambda other: arrival(other, axis))
            role = "result" if giver in map(program.slots.__getitem__, node.outputs) else "operand"
            found.append(
                Cause(tensor_of(slot), f"has {axis} from the {role} of {node.op.name}", node.origin.source)
            )
            slot = giver
        return [*found, _annotation(program, slot, tensor_of(slot))]

    return {str(axis): chain(program.slots[value], axis) for axis in joined(*tensor_of(value).layout)}


def _annotation(program: Program, value: Value, tensor: Tensor) -> Cause:
    for argument in program.arguments:
        if argument.value == value:
            return Cause(tensor, f"is the layout given for {argument.path}", Source())
    value = network_of(program).borrowed.get(value, value)
    node = next(node for node in program.nodes if value in node.outputs)
    by = "out_specs" if node.op.name == "output" else node.op.name
    return Cause(tensor, f"is the layout asked for by {by}", node.origin.source)

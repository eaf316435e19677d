"""A program as propagation walks it: links between layouts, worked out once for all meshes."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardsim.planning.propagation.offers import Direction, Question
from shardsim.program.graph import Node, Pin, Program, Value
from shardsim.rules.op import Family
from shardsim.rules.rule import Rule

ROUNDS = 5
NONE, FORWARD, BACKWARD, BOTH = Direction

# For each round, the direction of the factors that pass through an op, then that of its others.
_SILENT, _OPEN = (NONE, NONE), (BOTH, BOTH)
_EARLY = (_OPEN,) * ROUNDS
_LATE = (_SILENT, _SILENT, (BOTH, NONE), _OPEN, _OPEN)
_DYNAMIC = ((FORWARD, FORWARD), (FORWARD, FORWARD), (BOTH, FORWARD), _OPEN, _OPEN)
_SCHEDULES = {
    **dict.fromkeys((Family.ELEMENTWISE, Family.CONSTRAINT, Family.RESHAPE, Family.TRANSPOSE), _EARLY),
    **dict.fromkeys((Family.DYNAMIC_SLICE, Family.DYNAMIC_UPDATE), _DYNAMIC),
    Family.BROADCAST: (_SILENT, _SILENT, (BACKWARD, NONE), (BACKWARD, BACKWARD), _OPEN),
    Family.HANDOVER: _EARLY,
}


class Link(NamedTuple):
    """An op's rule, or a handover's identity, between the layouts in `slots`."""

    node: Node
    slots: tuple[Value, ...]
    read: Callable[[Sequence[int]], tuple[int, ...]]


@dataclass(eq=False)
class Network:
    links: list[Link]
    """In Shardy's order. Those beyond the length of `wakes` tie the results to the function's outputs."""
    questions: list[Question]
    asks: list[list[int]]
    """For each round and link, its index in `questions`; -1 if it sits that round out."""
    wakes: list[bytes]
    """For each round, marks the links that ask something new in it."""
    neighbours: list[list[int]]
    """For each slot, its producer's link, then its users' from last to first."""
    borrowed: dict[Value, Value]
    """The constraint that also pins each unannotated value."""
    ranks: list[int]


@Program.derives
def network_of(program: Program) -> Network:
    slots, ranks = program.slots, [len(kind.shape) for kind in program.types]
    nodes = [program.nodes[index] for index in program.post_order]
    uses = Counter([value for node in nodes for value in node.inputs if ranks[value]])
    shared = {value for value, count in uses.items() if count > 1}

    questions: dict[Question, int] = {}
    schedules: dict[Any, list[int]] = {}
    links: list[Link] = []
    asks: list[list[int]] = []
    neighbours: list[list[int]] = [[] for _ in ranks]
    producers: dict[Value, int] = {}
    for node, inputs in _in_shardys_order(nodes, slots):
        op, link = node.op, len(links)
        is_shared = op.family is not Family.HANDOVER and not shared.isdisjoint(inputs)
        operands = [slots[value] for value in inputs if ranks[value]]
        results = [slots[value] for value in node.outputs if ranks[value]]
        if op.rule is None or not operands or len(operands) + len(results) < 2:
            continue
        if (asked := schedules.get(key := (op, len(operands), is_shared))) is None:
            asked = schedules[key] = _schedule(op.rule, op.family, len(operands), is_shared, questions)
        if op.name != "output":
            for slot in results:
                producers[slot] = link
            for slot in operands:
                neighbours[slot].append(link)
        tensors = *operands, *results
        links.append(Link(node, tensors, operator.itemgetter(*tensors)))
        asks.append(asked)
    for slot, link in producers.items():
        neighbours[slot].append(link)
    for around in neighbours:
        around.reverse()

    inner = sum(link.node.op.name != "output" for link in links)
    by_round = [[asked[index] for asked in asks] for index in range(ROUNDS)]
    wakes = [
        bytes(map(operator.ne, now[:inner], before))
        for now, before in zip(by_round, [[-1] * inner, *by_round])
    ]
    return Network(links, list(questions), by_round, wakes, neighbours, _borrowed(program), ranks)


def _in_shardys_order(nodes: Sequence[Node], slots: Sequence[Value]) -> list[tuple[Node, Sequence[Value]]]:
    """Each node with its inputs. All handovers to one slot make one link, after their loop or branch."""
    ordered: list[tuple[Node, Sequence[Value]]] = []
    outputs: list[tuple[Node, Sequence[Value]]] = []
    waiting: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.op.name == "carry":
            waiting[slots[node.outputs[0]]].append(node)
        elif node.regions:
            groups = filter(None, [waiting.pop(slots[value], None) for value in node.outputs])
            ordered += [(group[-1], [source.inputs[0] for source in group]) for group in groups]
        else:
            (outputs if node.op.name == "output" else ordered).append((node, node.inputs))
    return ordered + outputs


def _schedule(
    rule: Rule, family: Family, operands: int, is_shared: bool, known: dict[Question, int]
) -> list[int]:
    tensors = rule.operands * operands if family is Family.HANDOVER else rule.operands
    rule = rule._replace(operands=tuple(filter(None, tensors)), results=tuple(filter(None, rule.results)))
    is_elementwise = family in (Family.ELEMENTWISE, Family.CONSTRAINT)
    if is_elementwise or family is Family.HANDOVER:
        rule = rule._replace(sizes=(1,) * len(rule.sizes))  # they cannot matter, so more ops ask alike
    rounds = list(_SCHEDULES.get(family, _LATE))
    if is_shared:  # the first round leaves out ops whose operands have other users
        rounds[0] = _SILENT
    if not (rule.reduced or rule.whole or rule.shifted):
        rounds = [(passing, passing) for passing, _ in rounds]
    asked = [Question(rule, is_elementwise, *directions) for directions in rounds]
    return [-1 if question.passing is NONE else known.setdefault(question, len(known)) for question in asked]


def _borrowed(program: Program) -> dict[Value, Value]:
    """Shardy copies a closed constraint onto its input, unless another constraint on it disagrees."""
    constraints: defaultdict[Value, dict[Pin, Value]] = defaultdict(dict)
    for node in program.nodes:
        if node.op.family is Family.CONSTRAINT:
            constraints[node.inputs[0]][node.op.params["pin"]._replace(barred=frozenset())] = node.outputs[0]
    carried = {program.slots[node.outputs[0]] for node in program.nodes if node.op.family is Family.HANDOVER}
    return {
        value: result
        for value, pins in constraints.items()
        for pin, result in pins.items()
        if len(pins) == 1
        and not pin.open
        and value not in program.pins
        and program.slots[value] not in carried
    }

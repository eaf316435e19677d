"""When each value is made and last read, and whose buffer it lives in. No mesh changes this.

Time runs in program order, with a loop's body once. Each node takes three ticks: its operands are
brought, it works, and its results are delivered.
"""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from shardsim.cost.flops import is_heavy
from shardsim.cost.fusion import Fusion, fusion_of, is_fusible, is_in_place
from shardsim.program.graph import Node, Program, Scope, Value
from shardsim.rules.op import Family

BRING, WORK, DELIVER = range(TICKS := 3)
Spans = dict[Scope, tuple[int, int]]


@dataclass(frozen=True)
class Lifetimes:
    last_read: list[int]
    """For each value, fused ones included."""
    spans: Spans
    """The first and last tick of each scope."""
    claims: dict[Value, int]
    """For each output, the tick by which a donated argument must be dead to give it its buffer."""
    stored: np.ndarray
    """The values that reach memory, the arguments apart. The arrays below have an entry for each."""
    starts: np.ndarray
    ends: np.ndarray
    hosts: np.ndarray
    """The value whose buffer it is written into, if their sizes agree; else itself."""
    makers: np.ndarray
    """The node to blame."""

    def held_until(self, tick: int, read_in: Scope, made_in: Scope) -> int:
        """What a loop reads from outside must last for all its trips."""
        return _held_until(self.spans, tick, read_in, made_in)


@Program.derives
def lifetimes_of(program: Program) -> Lifetimes:
    fusion, spans = fusion_of(program), _spans(program)
    makers = {value: index for value, index in fusion.producers.items() if index not in fusion.fused}
    last_read = _last_reads(fusion, spans)
    starts = {value: TICKS * index + _first_tick(program.nodes[index]) for value, index in makers.items()}
    ends = {value: max(last_read[value], start) for value, start in starts.items()}
    hosts = _hosts(fusion, last_read)
    for guest, index in _constants_in_memory(fusion).items():
        makers[guest], starts[guest], ends[guest] = index, TICKS * index + BRING, TICKS * index + WORK
    _part_clashing_carries(fusion, hosts, starts, last_read, spans)
    for guest in reversed(starts):  # so that a long chain of updates is followed only once
        while hosts.get(guest) in hosts:
            hosts[guest] = hosts[hosts[guest]]
    for guest in starts:
        if (host := hosts.get(guest)) is not None:
            starts[host], ends[host] = min(starts[host], starts[guest]), max(ends[host], ends[guest])
            maker = program.nodes[makers[guest]]
            if maker.op.family is Family.DYNAMIC_UPDATE:  # a stack is best known by what is stacked in it
                makers[host] = fusion.producers.get(fusion.behind_renames(maker.inputs[1]), makers[guest])
    columns = starts, starts.values(), ends.values(), (hosts.get(v, v) for v in starts), makers.values()
    arguments = set(program.body.parameters)
    claims = {v: _claim(fusion, starts[v], arguments, last_read, spans) for v in program.body.results}
    return Lifetimes(last_read, spans, claims, *(np.fromiter(column, int) for column in columns))


def _constants_in_memory(fusion: Fusion) -> dict[Value, int]:
    """A mask or a table that is worked out on the spot must still be written down for a product to read."""
    program = fusion.program
    return {
        value: index
        for index in fusion.nodes
        if is_heavy(program.nodes[index].op)
        for value in map(fusion.behind_renames, program.nodes[index].inputs)
        if value in program.constants and program.constants[value].literal is None
    }


def _claim(fusion: Fusion, start: int, old: Container[Value], last_read: list[int], spans: Spans) -> int:
    """The first tick at which a value that is begun at `start` cannot share a buffer with one of `old`."""
    index = start // TICKS
    node = fusion.program.nodes[index]
    if is_in_place(node.op) and (updated := fusion.behind_renames(node.inputs[0])) in old:
        return last_read[updated] + 1  # XLA moves the other readers ahead of the update
    if node.op.name == "cond":  # its branches can work in place
        return 1 + max(spans[region.nodes[0].scope][1] for region in node.regions if region.nodes)
    return TICKS * index + (DELIVER if fusion.can_overwrite(node, old) else WORK)


def _part_clashing_carries(
    fusion: Fusion, hosts: dict[Value, Value], starts: dict[Value, int], last_read: list[int], spans: Spans
) -> None:
    """A carry's next value needs a second buffer if it is begun while the present one is still being read."""
    bodies = [node.regions[1] for node in fusion.program.nodes if node.regions and node.op.name != "cond"]
    carries = {new: old for body in bodies for new, old in zip(body.results, body.parameters)}
    begun = dict(starts)
    for guest in starts if carries else ():
        if (host := hosts.get(guest)) in begun:
            begun[host] = min(begun[host], begun[guest])
    for new, old in carries.items():
        if new in begun and _claim(fusion, begun[new], [old], last_read, spans) <= last_read[old]:
            hosts.pop(new, None)


def _first_tick(node: Node) -> int:
    """A result that can overwrite a dying operand is counted only once that is gone."""
    return DELIVER if is_fusible(node.op) or node.op.family is Family.HANDOVER else WORK


def _spans(program: Program) -> Spans:
    firsts: dict[Scope, int] = {}
    lasts: dict[Scope, int] = {}
    for index, node in enumerate(program.nodes):
        for scope in node.scope.outwards():
            firsts.setdefault(scope, index)
            lasts[scope] = index
    return {scope: (TICKS * first, TICKS * lasts[scope] + DELIVER) for scope, first in firsts.items()}


def _held_until(spans: Spans, tick: int, read_in: Scope, made_in: Scope) -> int:
    while read_in is not made_in and read_in.parent is not None:
        tick, read_in = max(tick, spans[read_in][1]), read_in.parent
    return tick


def _last_reads(fusion: Fusion, spans: Spans) -> list[int]:
    program = fusion.program
    last_read = [0] * len(program.types)
    made_in = list(program.homes)
    for value, index in fusion.producers.items():
        made_in[value] = program.nodes[index].scope
    for value in program.body.results:
        last_read[value] = TICKS * len(program.nodes) - 1
    for index in reversed(fusion.nodes):
        node, tick = program.nodes[index], TICKS * index + WORK
        if index in fusion.fused:
            tick = max(tick, last_read[node.outputs[0]])
        for inner in (region.nodes[0].scope for region in node.regions if region.nodes):
            for value in node.outputs:
                last_read[value] = max(last_read[value], spans[inner][1])
        for value in fusion.inputs(node):
            last_read[value] = max(last_read[value], _held_until(spans, tick, node.scope, made_in[value]))
    return last_read


def _hosts(fusion: Fusion, last_read: list[int]) -> dict[Value, Value]:
    """A carry keeps one buffer through its loop, and a value that is handed over or updated is not copied."""
    program = fusion.program
    hosts: dict[Value, Value] = {}
    passed_on = set(program.body.results)
    for node in program.nodes:
        if node.regions:
            is_loop = node.op.name != "cond"
            ends = [node.regions[1].results] if is_loop else [region.results for region in node.regions]
            passed_on.update(*ends)
            for values in (*ends, node.inputs) if is_loop else ends:
                hosts.update(zip(values, node.outputs))
    for index in fusion.nodes:
        node = program.nodes[index]
        if is_in_place(node.op) or node.op.name in ("carry", "output"):
            (result,), source = node.outputs, fusion.behind_renames(node.inputs[0])
            maker = fusion.producers.get(source)
            if maker is None or maker in fusion.fused or program.nodes[maker].scope is not node.scope:
                continue
            if result in passed_on or last_read[source] <= TICKS * index + WORK:
                hosts.setdefault(source, result)
    return hosts

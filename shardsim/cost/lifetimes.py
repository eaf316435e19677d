"""When each value is made and last read, and whose buffer it lives in. No mesh changes this.

Time runs in program order, with a loop's body once. Each node takes three ticks: its operands are
brought, it works, and its results are delivered.
"""

from dataclasses import dataclass

import numpy as np

from shardsim.cost.fusion import Fusion, fusion_of, is_fusible, is_in_place
from shardsim.program.graph import Node, Program, Scope, Value
from shardsim.rules.op import Family

BRING, WORK, DELIVER = range(TICKS := 3)


@dataclass(frozen=True)
class Lifetimes:
    last_read: list[int]
    """For each value, fused ones included."""
    spans: dict[Scope, tuple[int, int]]
    """The first and last tick of each scope."""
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
    for guest in starts:
        host = guest
        while host in hosts:
            host = hosts[host]
        if host != guest:
            hosts[guest] = host
            starts[host], ends[host] = min(starts[host], starts[guest]), max(ends[host], ends[guest])
            maker = program.nodes[makers[guest]]
            if maker.op.family is Family.DYNAMIC_UPDATE:  # a stack is best known by what is stacked in it
                makers[host] = fusion.producers.get(fusion.behind_renames(maker.inputs[1]), makers[guest])
    columns = starts, starts.values(), ends.values(), (hosts.get(v, v) for v in starts), makers.values()
    return Lifetimes(last_read, spans, *(np.fromiter(column, int) for column in columns))


def _first_tick(node: Node) -> int:
    """A result that can overwrite a dying operand is counted only once that is gone."""
    return DELIVER if is_fusible(node.op) or node.op.family is Family.HANDOVER else WORK


def _spans(program: Program) -> dict[Scope, tuple[int, int]]:
    firsts: dict[Scope, int] = {}
    lasts: dict[Scope, int] = {}
    for index, node in enumerate(program.nodes):
        for scope in node.scope.outwards():
            firsts.setdefault(scope, index)
            lasts[scope] = index
    return {scope: (TICKS * first, TICKS * lasts[scope] + DELIVER) for scope, first in firsts.items()}


def _held_until(spans: dict[Scope, tuple[int, int]], tick: int, read_in: Scope, made_in: Scope) -> int:
    while read_in is not made_in and read_in.parent is not None:
        tick, read_in = max(tick, spans[read_in][1]), read_in.parent
    return tick


def _last_reads(fusion: Fusion, spans: dict[Scope, tuple[int, int]]) -> list[int]:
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

"""The kernels of a program: its fused groups of ops, and what each reads and writes. No mesh changes them."""

from collections import Counter
from dataclasses import dataclass, field
from math import prod

import numpy as np

from shardsim.cost.flops import is_heavy
from shardsim.cost.fusion import fusion_of, is_cut, is_fusible, is_in_place
from shardsim.program.graph import Node, Program, Scope, Value
from shardsim.program.scopes import scopes_of
from shardsim.rules.op import Family

_FREE = (Family.HANDOVER, Family.CONTROL, Family.COLLECTIVE)
_JOINING = (Family.REDUCE, Family.ARG_REDUCE)


@dataclass(frozen=True)
class Kernels:
    nodes: np.ndarray
    """The last node of each."""
    scopes: list[Scope]
    """All that the program has, outer ones first."""
    scope_numbers: np.ndarray
    heavy: list[tuple[int, int]]
    """(kernel, node) for those that keep the matrix unit busy."""
    movers: np.ndarray
    moved: np.ndarray
    """Kernel `movers[i]` reads or writes as many bytes as value `moved[i]` has."""


@dataclass(eq=False)
class _Group:
    node: int
    reads: set[Value] = field(default_factory=set)
    writes: list[Value] = field(default_factory=list)


@Program.derives
def kernels_of(program: Program) -> Kernels:
    groups, kept = _groups(program)
    heavy, pairs = [], []
    for kernel, group in enumerate(groups):
        if is_heavy(program.nodes[group.node].op):
            heavy.append((kernel, group.node))
        else:
            inner = {value for value in group.writes if value in group.reads}
            pairs += [(kernel, value) for value in group.reads - inner]
            pairs += [(kernel, value) for value in group.writes if value not in inner or kept[value] > 1]
    nodes = [group.node for group in groups]
    scopes = scopes_of(program)
    numbers = {scope: number for number, scope in enumerate(scopes)}
    scope_numbers = np.array([numbers[program.nodes[index].scope] for index in nodes], int)
    movers, moved = np.array(pairs, int).reshape(-1, 2).T
    return Kernels(np.array(nodes, int), scopes, scope_numbers, heavy, movers, moved)


def _groups(program: Program) -> tuple[list[_Group], Counter[Value]]:
    """The groups, and how many of them or of the handovers read each value.

    Between two products, loops over the same array are joined, as XLA's multi-output fusion does.
    """
    fusion, types = fusion_of(program), program.types
    behind: dict[Value, set[Value]] = {value: set() for value in program.constants}
    touched: dict[Value, _Group] = {}
    groups: list[_Group] = []
    readers: Counter[Value] = Counter()
    uses = Counter(fusion.same[value] for index in fusion.nodes for value in program.nodes[index].inputs)
    for index in fusion.nodes:
        node = program.nodes[index]
        inputs = fusion.inputs(node)
        sources = [behind.get(value, {value}) for value in inputs]
        is_inside = index in fusion.fused or index in fusion.staged
        if is_inside and not is_cut(node.op):
            # An operand that nothing else reads gives up its set, or a long sum would copy it each time.
            spare = (source for value, source in zip(inputs, sources) if uses[value] == 1)
            taken: set[Value] = max(spare, key=len, default=set())
            taken.update(*(source for source in sources if source is not taken))
            behind[node.outputs[0]] = taken
            continue
        reads = set().union(*sources)
        if is_inside:
            behind[node.outputs[0]] = {node.outputs[0]} if sources[0] else reads
            readers.update(reads)
        elif is_fusible(node.op) or node.op.family in _JOINING:
            size = max(prod(shape) for shape in node.op.shapes)
            large = sorted(value for value in (*reads, *node.outputs) if prod(types[value].shape) == size)
            group = next((touched[value] for value in large if value in touched), None)
            if group is None or program.nodes[group.node].scope is not node.scope:
                groups.append(group := _Group(index))
            readers.update(reads - group.reads)
            group.node = index
            group.reads |= reads
            group.writes += node.outputs
            touched.update(dict.fromkeys(large, group))
        else:
            readers.update(reads)
            if is_heavy(node.op):
                touched.clear()
            if node.op.family not in _FREE:
                groups.append(_alone(index, node, sources))
    return groups, readers


def _alone(index: int, node: Node, sources: list[set[Value]]) -> _Group:
    """Lookups and updates touch only the rows that they name."""
    if is_in_place(node.op):
        update = node.inputs[2 if node.op.family is Family.SCATTER else 1]
        return _Group(index, writes=[*set().union(*sources[1:]), update])
    if node.op.family is Family.GATHER:
        return _Group(index, sources[1], [*node.outputs] * 2)
    return _Group(index, set().union(*sources), [*node.outputs])

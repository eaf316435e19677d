"""Shrinks a program to the few layouts that are worth choosing. No mesh changes this.

Values joined by cheap ops form a *group*: one leader's layout is chosen, and the others follow by the
ops' rules. Products and lookups are *junctions*, where groups meet and data may move. Groups that look
alike from the inside and from their neighbours share one choice, which ties repeated layers together.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

from shardsim.cost.flops import is_heavy
from shardsim.program.graph import Node, Pin, Program, Value
from shardsim.rules.op import Family, Op, Type
from shardsim.rules.rule import Rule

_ALIKE = (Family.ELEMENTWISE, Family.HANDOVER, Family.CONSTRAINT)
_SHRINKING = (Family.REDUCE, Family.ARG_REDUCE, Family.BROADCAST)
_JUNCTIONS = (Family.GATHER, Family.SCATTER, Family.BY_RULE, Family.FFT, Family.REPLICATED)
_DIVISIBLE = 2**60
_MOST_UNTIED = 16
"""With no more groups than this, each gets a choice of its own."""
_LIKENESS_DEPTH = 2
"""Groups are compared this many junctions out. Any further, and a stack's ends set each layer apart."""


class Choice(NamedTuple):
    """The layout of a leader. A closed pin leaves one option."""

    type: Type
    pin: Pin | None


class View(NamedTuple):
    """How a layout follows from a choice: it is the leader's, or it crosses a rule from another view."""

    choice: int
    parent: int | None = None
    rule: Rule | None = None
    source: int = 0
    target: int = 0


@dataclass(frozen=True)
class Groups:
    choices: list[Choice]
    views: list[View]
    """Each after its parent."""
    view_of: list[int | None]
    """For each value. Scalars have none, nor do constants that take whatever layout a junction needs."""


def is_junction(op: Op) -> bool:
    is_edge = op.name in ("shard_map_in", "shard_map_out")
    return not is_edge and (is_heavy(op) or op.family in _JUNCTIONS or op.rule is None)


def tensors_of(node: Node) -> tuple[Value, ...]:
    return *node.inputs, *node.outputs


def groups_of(program: Program, fixed: Mapping[Value, Pin], alike: Iterable[tuple[Value, Value]]) -> Groups:
    """`fixed` values keep their layouts, and each pair in `alike` gets one layout."""
    return _Grouper(program, fixed, alike).run()


class _Sets:
    def __init__(self, size: int) -> None:
        self.parents = list(range(size))

    def find(self, item: int) -> int:
        parents = self.parents
        while parents[item] != item:
            parents[item] = item = parents[parents[item]]
        return item

    def join(self, items: Sequence[int]) -> None:
        roots = [self.find(item) for item in items]
        for root in roots:
            self.parents[root] = min(roots)


class _Crossing(NamedTuple):
    op: Op
    source: int
    target: int
    reached: Value


class _Grouper:
    """A *class* is a set of values with the very same layout, and is named by the first of them."""

    def __init__(
        self, program: Program, fixed: Mapping[Value, Pin], alike: Iterable[tuple[Value, Value]]
    ) -> None:
        self.program, self.fixed = program, {program.slots[value]: pin for value, pin in fixed.items()}
        self.nodes = [node for node in program.nodes if not node.regions]
        self.manual = {
            program.slots[x]: node.manual for node in self.nodes if node.manual for x in tensors_of(node)
        }
        same = _Sets(len(program.types))
        for values in (*alike, *(tensors_of(node) for node in self.nodes if node.op.family in _ALIKE)):
            same.join([slot for value in values if self.is_free(slot := program.slots[value])])
        self.classes = [same.find(slot) for slot in program.slots]

        near = _Sets(len(program.types))
        self.crossings: defaultdict[Value, list[_Crossing]] = defaultdict(list)
        for node in self.nodes:
            if node.op.family not in _ALIKE and not is_junction(node.op):
                ends = [(at, self.classes[value]) for at, value in enumerate(tensors_of(node))]
                ends = [(at, end) for at, end in ends if self.is_free(end)]
                for source, end in ends:
                    self.crossings[end] += [
                        _Crossing(node.op, source, *other) for other in ends if other[1] != end
                    ]
                if node.op.family not in _SHRINKING:
                    near.join([end for _, end in ends])
        self.near = near.find

    def is_free(self, slot: Value) -> bool:
        return bool(self.program.types[slot].shape) and slot not in self.fixed

    def choice_for(self, leader: Value) -> Choice:
        """Inside `shard_map`, only the axes that stay automatic are left to choose."""
        kind, pin = self.program.types[leader], self.fixed.get(leader)
        if taken := self.manual.get(leader):
            pin = pin or Pin(((),) * len(kind.shape), frozenset(range(len(kind.shape))), taken)
        return Choice(kind, pin)

    def run(self) -> Groups:
        paths = self.claim()
        leaders = {member: path[0] for member, path in paths.items()}
        looks = self.looks(leaders)
        numbers: dict[Hashable, int] = {}
        choices, views, view_of = list[Choice](), dict[View, int](), dict[Value, int]()
        for member, (leader, parent, crossing) in paths.items():
            choice = numbers.setdefault(looks[leader], len(numbers))
            if choice == len(choices):
                choices.append(self.choice_for(leader))
            view = (
                View(choice, view_of[parent], crossing.op.rule, *crossing[1:3]) if crossing else View(choice)
            )
            view_of[member] = views.setdefault(view, len(views))
        return Groups(choices, list(views), [view_of.get(member) for member in self.classes])

    def claim(self) -> dict[Value, tuple[Value, Value, _Crossing | None]]:
        """For each class: its leader, and the class and crossing that it is reached by. Large ones lead."""
        program, classes = self.program, self.classes
        made = [value for node in self.nodes for value in tensors_of(node) if value not in program.constants]
        parts: defaultdict[Value, list[Value]] = defaultdict(list)
        for member in dict.fromkeys(classes[value] for value in (*program.body.parameters, *made)):
            if program.types[member].shape:
                parts[self.near(member)].append(member)

        def size(member: Value) -> int:
            return prod(program.types[member].shape)

        def freedom(member: Value) -> tuple[int, int]:
            """A padded or trimmed tensor divides less well than the one that it came from."""
            return sum(length > 1 for length in program.types[member].shape), gcd(size(member), _DIVISIBLE)

        # An argument may be stored split where its reader is not, so it never follows a larger tensor.
        independent = {self.near(classes[value]) for value in program.body.parameters}
        paths: dict[Value, tuple[Value, Value, _Crossing | None]] = {}
        for part, members in sorted(parts.items(), key=lambda item: -max(map(size, item[1]))):
            if members[0] in paths:
                continue
            leader = max(members, key=freedom)
            paths[leader], waiting, owned = (leader, leader, None), deque([leader]), {part}
            while waiting:
                member = waiting.popleft()
                for crossing in self.crossings[member]:
                    reached, around = crossing.reached, self.near(crossing.reached)
                    is_smaller = around not in independent and size(reached) <= size(member)
                    if reached not in paths and (
                        around == self.near(member) or (is_smaller and around not in owned)
                    ):
                        paths[reached] = leader, member, crossing
                        waiting.append(reached)
                        owned.add(around)
        return paths

    def looks(self, leaders: Mapping[Value, Value]) -> Mapping[Value, Hashable]:
        """For each leader, something that equals that of the leaders to tie it to."""
        own = set(leaders.values())
        if len(own - self.fixed.keys()) <= _MOST_UNTIED:
            return {leader: leader for leader in own}
        meetings = {
            (node.op, tuple([leaders.get(self.classes[value]) for value in tensors_of(node)]))
            for node in self.nodes
            if node.op.family not in _ALIKE
        }
        looks: dict[Value | None, Hashable] = {leader: self.choice_for(leader) for leader in own}
        for _ in range(_LIKENESS_DEPTH):
            seen: defaultdict[Value | None, set[Hashable]] = defaultdict(set)
            for op, met in meetings:
                company = tuple(map(looks.get, met))
                for position, leader in enumerate(met):
                    seen[leader].add((op, position, company))
            numbers: dict[Hashable, int] = {}
            looks = {x: numbers.setdefault((looks[x], frozenset(seen[x])), len(numbers)) for x in own}
        return {leader: looks[leader] for leader in own}

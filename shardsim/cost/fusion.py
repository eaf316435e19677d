"""Which values reach memory, and which exist only inside a fused kernel. No mesh changes this."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from math import prod

import jax.numpy as jnp

from shardsim.program.graph import Node, Program, Value
from shardsim.rules.op import Family, Op

_RENAMING = (Family.RESHAPE, Family.TRANSPOSE, Family.CONSTRAINT)
_PASSING = ("capture", "shard_map_in", "shard_map_out", "optimization_barrier")
_CUTTING = (Family.SLICE, Family.DYNAMIC_SLICE)
_FUSIBLE = (Family.ELEMENTWISE, Family.BROADCAST, Family.CONCATENATE, Family.REVERSE, Family.ROLL)
_ABSORBING = (*_FUSIBLE, Family.REDUCE, Family.ARG_REDUCE, Family.DYNAMIC_UPDATE, Family.GATHER)
_COSTLY = frozenset(
    """atan2 cbrt digamma div erf erf_inv erfc exp exp2 expm1 lgamma log log1p logistic pow random_bits
    rem rsqrt sqrt tan tanh threefry2x32""".split()  # noqa: SIM905
)
"""XLA never computes these twice to save a trip to memory."""

# Where a value is read, if not in one kernel alone.
_SEVERAL, _FROM_MEMORY = -1, -2


@dataclass(frozen=True)
class Fusion:
    program: Program
    same: Sequence[Value]
    """For each value, itself, or the earlier one that XLA keeps in its place."""
    producers: dict[Value, int]
    """Indices into the program's nodes, like all the nodes here."""
    nodes: Sequence[int]
    """Those that repeat no earlier one."""
    fused: frozenset[int]
    """Those whose result is never stored: each reader works it out, or reads through it."""
    staged: frozenset[int]
    """Slices and transposes that a product or a loop reads. Some chips copy them: room, but no time."""

    def inputs(self, node: Node) -> list[Value]:
        return [self.same[value] for value in node.inputs]

    def behind_renames(self, value: Value) -> Value:
        """The value whose bytes this one is another name for."""
        value = self.same[value]
        while value in self.producers and is_rename((node := self.program.nodes[self.producers[value]]).op):
            value = self.same[node.inputs[0]]
        return value

    def can_overwrite(self, node: Node, old: Container[Value]) -> bool:
        """Whether the kernel that ends in `node` reads each element of `old` only to replace it."""
        if not (is_fusible(node.op) or node.op.family is Family.HANDOVER):
            return False
        waiting, seen = [(node, False)], set()
        while waiting:
            node, is_moved = waiting.pop()
            is_moved = is_moved or not _keeps_places(node.op)
            for value in self.inputs(node):
                if is_moved and value in old and self.program.types[value].shape:
                    return False
                if (maker := self.producers.get(value, -1)) in self.fused and (maker, is_moved) not in seen:
                    seen.add((maker, is_moved))
                    waiting.append((self.program.nodes[maker], is_moved))
        return True


def _keeps_places(op: Op) -> bool:
    is_copy = op.family is Family.HANDOVER or (is_rename(op) and op.family is not Family.TRANSPOSE)
    return is_copy or op.family is Family.ELEMENTWISE


def is_rename(op: Op) -> bool:
    if op.name == "reduce_precision":  # remat marks what it saves by rounding it to its own format
        own = jnp.finfo(op.results[0].dtype)
        return (op.params["exponent_bits"], op.params["mantissa_bits"]) == (own.nexp, own.nmant)
    return op.family in _RENAMING or op.name in _PASSING


def is_cut(op: Op) -> bool:
    return op.family in _CUTTING


def is_fusible(op: Op) -> bool:
    return (op.family in _FUSIBLE and len(op.results) == 1) or op.name == "pad"


def is_in_place(op: Op) -> bool:
    """It overwrites part of its first operand."""
    return op.family in (Family.DYNAMIC_UPDATE, Family.SCATTER)


@Program.derives
def fusion_of(program: Program) -> Fusion:
    """Decides from the results backwards, as XLA's instruction fusion does."""
    same, producers, kept = _without_repeats(program)
    readers = {
        same[value]: _FROM_MEMORY for node in program.nodes for r in node.regions for value in r.results
    }
    fused, staged, packed = set(), set(), _packed_transposes(program, same)
    for index in reversed(kept):
        node = program.nodes[index]
        op = node.op
        reader = readers.get(node.outputs[0], _FROM_MEMORY) if node.outputs else _FROM_MEMORY
        if (is_cut(op) or index in packed) and reader == _FROM_MEMORY:
            staged.add(index)
        elif is_rename(op) or is_cut(op):
            fused.add(index)
            reader = _FROM_MEMORY if op.family is Family.HANDOVER else reader
        elif is_fusible(op) and (reader >= 0 or (reader == _SEVERAL and _is_cheap(program, producers, node))):
            fused.add(index)
        else:
            reader = index if op.family in _ABSORBING or is_fusible(op) else _FROM_MEMORY
        for position, value in enumerate(node.inputs):
            value = same[value]
            is_captured = value in producers and program.nodes[producers[value]].scope is not node.scope
            wanted = _FROM_MEMORY if is_captured or (position == 0 and is_in_place(op)) else reader
            known = readers.setdefault(value, wanted)
            if known != wanted:
                readers[value] = min(known, wanted, _SEVERAL)
    return Fusion(program, same, producers, kept, frozenset(fused), frozenset(staged))


def _packed_transposes(program: Program, same: Sequence[Value]) -> set[int]:
    """A reader can stride through a transpose, unless it regroups the dimensions or sits in a loop."""
    transposes = {
        node.outputs[0]: index
        for index, node in enumerate(program.nodes)
        if node.op.family is Family.TRANSPOSE
    }
    return {
        index
        for node in program.nodes
        for value in node.inputs
        if (index := transposes.get(same[value])) is not None
        and (node.op.family is Family.RESHAPE or node.scope is not program.nodes[index].scope)
    }


def _without_repeats(program: Program) -> tuple[list[Value], dict[Value, int], list[int]]:
    same = list(range(len(program.types)))
    producers: dict[Value, int] = {}
    firsts: dict[object, Node] = {}
    kept = []
    for index, node in enumerate(program.nodes):
        first = (
            firsts.setdefault((program.twins[node.outputs[0]], node.scope), node) if node.outputs else node
        )
        if first is node:
            kept.append(index)
            producers.update(dict.fromkeys(node.outputs, index))
        for value, earlier in zip(node.outputs, first.outputs):
            same[value] = earlier
    return same, producers, kept


def _is_cheap(program: Program, producers: dict[Value, int], node: Node) -> bool:
    """Whether to repeat it in each reader: it must be quick, and read no more than it would have stored."""
    if node.op.name in _COSTLY:
        return False
    size = prod(node.op.results[0].shape)
    large = {
        value
        for value in node.inputs
        if prod(program.types[value].shape) >= size
        and value not in program.constants
        and not (value in producers and program.nodes[producers[value]].op.family is Family.BROADCAST)
    }
    return len(large) <= 1

"""Which hops really happen, and how often, once XLA has shared, hoisted and dropped what it can."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardsim.layout.dtypes import DType
from shardsim.planning.partitioning import Partition, with_hops
from shardsim.planning.resharding.held import Held, fused
from shardsim.planning.resharding.hops import Hop, Hops, Send, Written
from shardsim.planning.resharding.routes import route
from shardsim.program.graph import Program, Scope, Value
from shardsim.program.scopes import runs_of


class Message(NamedTuple):
    hop: Hop
    send: Send
    dtype: DType
    bytes_sent: float


class Transfer(NamedTuple):
    """One collective in its place: before a node, on an operand, or after it, on a result."""

    node: int
    is_before: bool
    position: int
    message: Message
    scope: Scope


class Traffic:
    def __init__(self, program: Program, partitions: Sequence[Partition]) -> None:
        self.program = program
        self.deliveries: dict[Value, Hops] = {}
        """The hops that follow the work on a value's blocks."""
        self.shortcuts: dict[tuple[int, int], tuple[int, int]] = {}
        """For an operand that wants a layout which its value passed through in delivery: after how
        many hops of the delivery it is read, and how many of its own hops that saves."""
        self.transfers: list[Transfer] = []
        self._chains: dict[object, int] = {}
        self._messages: dict[object, tuple[object, list[tuple[int, list[Message]]]]] = {}
        self._made: set[object] = set()
        self._follow(with_hops(partitions))
        self.transfers.sort(key=lambda transfer: (transfer.node, not transfer.is_before))

    def _follow(self, busy: Sequence[tuple[int, Partition]]) -> None:
        program = self.program
        delivered: dict[Value, tuple[int, int, Held, Partition]] = {}
        read_early: Counter[Value] = Counter()
        for index, part in busy:
            node = program.nodes[index]
            for position, (value, held) in enumerate(zip(node.inputs, part.inputs)):
                hops, start = held.hops, part.given[position]
                if not hops:
                    continue
                # Outputs, loops and branches read a value through a tuple, which hides its past.
                is_direct = value in delivered and program.nodes[delivered[value][0]].scope is node.scope
                if is_direct and node.op.name != "output" and (saved := _undone(delivered[value][2], hops)):
                    start, made = delivered[value][2].stops[-1]
                    self.shortcuts[index, position] = made, saved
                    read_early[value] += 1
                    hops = hops[saved:]
                scope = node.scope.hoisted(program.homes[value])
                self._record(index, True, position, value, start, hops, scope)
            for position, (value, held) in enumerate(zip(node.outputs, part.results)):
                if held.hops:
                    delivered[value] = index, position, held, part
        uses, fuse = _uses(program), functools.cache(fused)
        for value, (index, position, held, part) in delivered.items():
            if not read_early[value]:
                hops = fuse(held.hops) if uses[value] else ()
            else:
                hops = held.hops if uses[value] > read_early[value] else held.hops[: held.stops[-1][1]]
            self.deliveries[value] = hops
            self._record(index, False, position, value, part.outputs[position], hops, program.homes[value])

    def _record(
        self, node: int, is_before: bool, position: int, value: Value, start: object, hops: Hops, scope: Scope
    ) -> None:
        """The same hops on the same blocks happen once."""
        dtype = self.program.types[value].dtype
        seen = id(hops), dtype, start, is_before  # hashing the hops themselves each time would be slow
        if seen not in self._messages:
            chains = [
                (
                    self._chains.setdefault((start, is_before, hops[: length + 1]), len(self._chains)),
                    _messages(hop, dtype),
                )
                for length, hop in enumerate(hops)
            ]
            self._messages[seen] = hops, chains
        # Only what users write, and constants, does XLA recognise as the same computation twice.
        is_merged = value in self.program.constants or (hops and isinstance(hops[0], Written))
        twin = self.program.twins[value] if is_merged else value
        for chain, messages in self._messages[seen][1]:
            if messages and (key := (twin, chain, scope)) not in self._made:
                self._made.add(key)
                self.transfers += [
                    Transfer(node, is_before, position, message, scope) for message in messages
                ]

    @functools.cached_property
    def counts(self) -> dict[Scope, int]:
        """How often each scope runs. Of a `cond`'s branches only the costliest does."""
        sent: defaultdict[Scope, float] = defaultdict(float)
        for transfer in self.transfers:
            sent[transfer.scope] += transfer.message.bytes_sent
        return runs_of(self.program, sent)


def _undone(delivery: Held, hops: Hops) -> int:
    """How many of `hops` only undo the last reshard of the delivery."""
    if not delivery.stops:
        return 0
    back = route(delivery.shape, delivery.layout, delivery.stops[-1][0], delivery.devices)
    return len(back) if hops[: len(back)] == back else 0


def _messages(hop: Hop, dtype: DType) -> list[Message]:
    group = hop.group if isinstance(hop, Written) else None
    typed = [(send, dtype if send.dtype is None else send.dtype) for send in hop.sends()]
    return [Message(hop, send, kind, send.bytes_sent(kind.itemsize, group)) for send, kind in typed]


@Program.derives
def _uses(program: Program) -> Counter[Value]:
    uses = Counter(value for node in program.nodes for value in node.inputs)
    uses.update(value for node in program.nodes for region in node.regions for value in region.results)
    uses.update(program.body.results)
    return uses

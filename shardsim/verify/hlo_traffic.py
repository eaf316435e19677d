"""The collectives of a compiled module, with loops multiplied out."""

import dataclasses
import re
from collections.abc import Callable, Iterator

import numpy as np

from shardsim.layout.axes import Axes
from shardsim.layout.mesh import Mesh
from shardsim.planning.resharding.hops import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    PERMUTE,
    REDUCE_SCATTER,
    Send,
)
from shardsim.planning.step import Collective
from shardsim.program.source import Source
from shardsim.verify.hlo import HloError, Instruction, Module, arrays_of, members_of, reading
from shardsim.verify.hlo_devices import axes_along, axes_crossed, read_groups, read_pairs

KINDS = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, PERMUTE)
_BROADCAST = "collective-broadcast"
_CALLS = ("call", "call-start", "fusion", "fusion-start", "async-start")
_AFTER_START = ("-update", "-done")
_NAMED_LIKE_A_COLLECTIVE = re.compile(r"\b(?:all|collective|send|recv)\b")
_BETWEEN_DEVICES = re.compile(r"replica_groups|source_target_pairs|channel_id")


class TrafficReader:
    def __init__(
        self, module: Module, mesh: Mesh, locate: Callable[[Instruction], Source] = lambda _: Source()
    ) -> None:
        self.module, self.mesh, self.locate = module, mesh, locate
        self._found: dict[str, list[Collective] | None] = {}
        """None while a computation is being read."""

    def of_computation(self, name: str) -> list[Collective]:
        if name in self.module.computations and name not in self._found:
            self._found[name] = None
            self._found[name] = [found for each in self.module.computations[name] for found in self.of(each)]
        if (found := self._found.get(name)) is None:
            raise HloError("a computation that is called", name)
        return found

    def of_module(self) -> list[Collective]:
        found = self.of_computation(self.module.entry)
        for name in self.module.computations.keys() - self._found.keys():
            if self.of_computation(name):
                raise HloError("what calls a computation that has collectives", name)
        return found

    def of(self, instruction: Instruction) -> list[Collective]:
        """Those that an instruction is, or calls."""
        opcode = instruction.opcode
        stem = re.sub(r"-(start|update|done)$", "", opcode)
        if opcode.endswith(_AFTER_START) and stem in (*KINDS, _BROADCAST, *_CALLS, "async"):
            return []
        if stem in (*KINDS, _BROADCAST):
            with reading(f"a {opcode}", instruction.rest):
                return list(self._collective(instruction, stem))
        if _NAMED_LIKE_A_COLLECTIVE.search(opcode.removeprefix("after-all")) or _BETWEEN_DEVICES.search(
            instruction.code
        ):
            if stem in ("send", "recv") and "is_host_transfer=true" in instruction.code:
                return []
            raise HloError(f"the collective {opcode}", instruction.rest)
        called = list(map(self.of_computation, instruction.callees))
        if not any(called):
            return []
        if opcode == "conditional":
            return max(called, key=lambda found: sum(each.total_bytes for each in found))
        if opcode not in ("while", *_CALLS):
            raise HloError(f"how often a {opcode} calls its collectives", instruction.rest)
        trips = int(instruction.find(r'known_trip_count\\?":\{\\?"n\W+(\d+)') or 1)
        return [dataclasses.replace(each, count=each.count * trips) for found in called for each in found]

    def _collective(self, instruction: Instruction, kind: str) -> Iterator[Collective]:
        result = instruction.type
        # An asynchronous start lists its operands and then its results. An all-reduce's need not.
        if kind != instruction.opcode and (kind != ALL_REDUCE or result.startswith("((")):
            result = members_of(result)[1]
        arrays, (axes, size) = arrays_of(result), self._group(instruction, kind)
        if kind == ALL_TO_ALL:  # its pieces may be listed one by one
            arrays = [arrays[0]._replace(shape=(sum(x.bytes for x in arrays) // arrays[0].dtype.itemsize,))]
        for array in arrays:
            larger = array.bytes * (size if kind == REDUCE_SCATTER else 1)
            if sent := round(Send(PERMUTE if kind == _BROADCAST else kind, axes, larger).bytes_sent(1, size)):
                yield Collective(
                    kind, tuple(map(str, axes)), array.dtype, sent, source=self.locate(instruction)
                )

    def _group(self, instruction: Instruction, kind: str) -> tuple[Axes, int]:
        """The axes that a collective runs over, and how many devices take part in each."""
        if kind == PERMUTE:
            sources, targets = read_pairs(instruction.require(r"source_target_pairs=(.*)"), self.mesh)
            return axes_crossed(sources, targets, self.mesh), 2
        groups = instruction.require(r"replica_groups=(.*)")
        # Ids that are not global name replicas. JAX has only one, and it stands for all its partitions.
        is_by_replica = (
            "channel_id" in instruction.code and "use_global_device_ids=true" not in instruction.code
        )
        is_all = is_by_replica and groups.startswith("{{0}}")
        group = np.sort(read_groups("{}" if is_all else groups, self.mesh))
        return axes_along(group, self.mesh) or axes_crossed(group[:1], group, self.mesh), len(group)

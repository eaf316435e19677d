"""The collectives of a compiled module, with loops multiplied out."""

import dataclasses
import re
from collections.abc import Callable, Iterator

import numpy as np

from shardsim.layout.dtypes import as_dtype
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
from shardsim.verify.hlo import HloError, Instruction, Module, integers
from shardsim.verify.hlo_devices import axes_along, axes_crossed, read_groups

_KINDS = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, PERMUTE)
_BROADCAST = "collective-broadcast"
_CALLS = ("call", "fusion", "async-start")


class TrafficReader:
    def __init__(
        self, module: Module, mesh: Mesh, locate: Callable[[Instruction], Source] = lambda _: Source()
    ) -> None:
        self.module, self.mesh, self.locate = module, mesh, locate

    def of_computation(self, name: str) -> list[Collective]:
        return [found for instruction in self.module.computations[name] for found in self.of(instruction)]

    def of(self, instruction: Instruction) -> list[Collective]:
        """Those that an instruction is, or calls."""
        opcode = instruction.opcode
        if opcode.removesuffix("-start") in (*_KINDS, _BROADCAST):
            return list(self._collective(instruction))
        if opcode == "while":
            trips = int(instruction.find(r"known_trip_count\W+n\W+(\d+)") or 1)
            parts = (instruction.require(rf"{part}=%?([\w.-]+)") for part in ("condition", "body"))
            return [
                dataclasses.replace(c, count=c.count * trips)
                for part in parts
                for c in self.of_computation(part)
            ]
        if opcode in _CALLS:
            return self.of_computation(instruction.require(r"(?:to_apply|calls)=%?([\w.-]+)"))
        if opcode == "conditional":
            listed = instruction.find(r"branch_computations=\{(.*?)\}")
            names = (
                re.findall(r"%([\w.-]+)", listed)
                if listed
                else re.findall(r"_computation=%([\w.-]+)", instruction.rest)
            )
            return max(map(self.of_computation, names), key=lambda found: sum(c.total_bytes for c in found))
        if re.search(r"replica_groups=|source_target_pairs=", instruction.rest.partition("metadata=")[0]):
            raise HloError(f"the collective {opcode}", instruction.rest)
        return []

    def _collective(self, instruction: Instruction) -> Iterator[Collective]:
        kind, arrays, mesh = instruction.opcode.removesuffix("-start"), instruction.arrays, self.mesh
        if kind != instruction.opcode and kind != ALL_REDUCE:  # an asynchronous start also lists its operands
            arrays = arrays[1:2] if kind == PERMUTE else arrays[len(arrays) // 2 :]
        if kind == PERMUTE:
            pairs = np.array(
                integers(instruction.require(r"source_target_pairs=\{((?:\{\d+,\d+\},?)*)\}"))
            ).reshape(-1, 2)
            axes, size = axes_crossed(pairs[:, 0], pairs[:, 1], mesh), 2
        else:
            group = np.sort(read_groups(instruction.require(r"replica_groups=(.*)"), mesh))
            axes, size = axes_along(group, mesh) or axes_crossed(group[:1], group, mesh), len(group)
        if kind == ALL_TO_ALL:  # its pieces may be listed one by one
            arrays = [arrays[0]._replace(shape=(len(arrays), *arrays[0].shape))]
        for array in arrays:
            send = Send(
                PERMUTE if kind == _BROADCAST else kind,
                axes,
                array.bytes * (size if kind == REDUCE_SCATTER else 1),
            )
            if sent := round(send.bytes_sent(1, size)):
                dtype = as_dtype(
                    {"pred": "bool"}.get(array.dtype) or re.sub(r"^f([468])e", r"float\1_e", array.dtype)
                )
                yield Collective(kind, tuple(map(str, axes)), dtype, sent, source=self.locate(instruction))

"""What a search is asked: a program, the layouts that are fixed, and the chip to run on."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence

from shardsim.cost.chips import Chip
from shardsim.errors import ShardsimError
from shardsim.explore.search.census import Census
from shardsim.explore.search.groups import groups_of
from shardsim.explore.sweep import unevenness
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.planning.propagation.network import network_of
from shardsim.program.graph import Pin, Program, Value
from shardsim.rules.op import Type


class Task:
    """`chip.memory` is the limit on memory."""

    def __init__(
        self,
        program: Program,
        chip: Chip,
        in_pins: Sequence[Pin | None],
        out_pins: Sequence[Pin | None],
        donated: Sequence[bool],
    ) -> None:
        self.program, self.chip, self.donated = program, chip, donated
        arguments, results = program.body.parameters, program.body.results
        replaced = replaced_arguments(program, donated)
        given = {value: pin for value, pin in zip((*arguments, *results), (*in_pins, *out_pins)) if pin}
        for result, argument in replaced.items():
            if pin := given.get(argument) or given.get(result):
                given = {argument: pin, result: pin} | given
        borrowed = {value: program.pins[source] for value, source in network_of(program).borrowed.items()}
        self.fixed = (
            {value: pin for value, pin in borrowed.items() if value not in arguments} | program.pins | given
        )
        self.kept = {result for result in results if result in given or result in replaced}
        """The results whose layouts are promised."""
        self.groups = groups_of(program, self.fixed, replaced.items())
        self.census = Census(program, self.groups, set(replaced))

    def unevenness(self, mesh: Mesh) -> str | None:
        """Why `jit` would refuse a fixed argument on `mesh`, if it would."""
        pinned = {
            Tensor(shape, pin.dims, dtype): argument.path
            for argument in reversed(self.program.arguments)
            if (pin := self.fixed.get(argument.value))
            for shape, dtype in [self.program.types[argument.value]]
        }
        return unevenness(pinned, mesh)


class Clock:
    def __init__(self, seconds: float | None) -> None:
        if seconds is not None and (
            isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0
        ):
            raise ShardsimError(f"The time limit is {seconds!r}; give a positive number of seconds, or none.")
        self._end = time.monotonic() + (math.inf if seconds is None else seconds)
        self.cut_short = False

    @property
    def left(self) -> float:
        return max(self._end - time.monotonic(), 0)

    def is_up(self) -> bool:
        """Ask only before work that is then left undone."""
        self.cut_short |= not self.left
        return self.cut_short


def replaced_arguments(program: Program, donated: Sequence[bool]) -> dict[Value, Value]:
    """As in `jit`, each result takes the first donated argument of its type that is still free."""
    free: defaultdict[Type, deque[Value]] = defaultdict(deque)
    for argument, is_donated in zip(program.body.parameters, donated):
        if is_donated:
            free[program.types[argument]].append(argument)
    return {
        result: free[program.types[result]].popleft()
        for result in program.body.results
        if free[program.types[result]]
    }

"""What partitioning an op produces, and the registry of handlers that produce it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardsim.layout.axes import Axes, Layout, Shape, block_shape, joined, replicated
from shardsim.planning.resharding.grouping import Grouping
from shardsim.planning.resharding.held import Held
from shardsim.rules.op import Family, Op
from shardsim.rules.registry import Function


@dataclass(frozen=True, eq=False)
class Partition:
    """One op, as each device runs it: bring the inputs, work on blocks, deliver the results."""

    inputs: Sequence[Held]
    outputs: Sequence[Layout]
    """As the work on blocks leaves them."""
    results: Sequence[Held]
    owed: Sequence[Axes] = ()
    """For each output, the axes along which it is partial."""
    blocks: Sequence[Shape] = ()
    """The shapes of the output blocks, if their layouts do not say."""
    doubt: str | None = None
    given: Sequence[Layout] = ()
    """The layouts that the inputs start from."""

    def starting_from(self, given: Sequence[Layout]) -> "Partition":
        return Partition(self.inputs, self.outputs, self.results, self.owed, self.blocks, self.doubt, given)

    def owed_by(self, output: int) -> Axes:
        return self.owed[output] if self.owed else ()

    def output_blocks(self, op: Op) -> Sequence[Shape]:
        return self.blocks or [
            block_shape(kind.shape, layout) for kind, layout in zip(op.results, self.outputs)
        ]


def with_hops(partitions: Sequence[Partition]) -> list[tuple[int, Partition]]:
    """The few that change a layout, each with its index."""
    busy = {part for part in set(partitions) if any(x.hops for x in (*part.inputs, *part.results))}
    return [(index, part) for index, part in enumerate(partitions) if part in busy]


MISCOMPILED = "this JAX's compiler gives wrong values for {}; JAX 0.12 gets it right"
"""A doubt for the few ops that `jit` is known to get wrong."""

Handler = Callable[[Op, Sequence[Held], Sequence[Held]], Partition]
"""Takes the op, its operands as they are given, and its results as they are wanted."""
_HANDLERS: dict[Family, Handler] = {}

PRODUCTS = Family.DOT, Family.CONVOLUTION
"""Newer XLA holds layouts by axis names, but those of these results by device numbers."""
_ASKING_BY_NUMBER = Family.WINDOW, Family.REVERSE, Family.RESHAPE, Family.SCATTER


def handles(*families: Family) -> Callable[[Function], Function]:
    def register(handler: Function) -> Function:
        _HANDLERS.update(dict.fromkeys(families, handler))
        return handler

    return register


def partition(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    is_split = any(any(tensor.layout) for tensor in (*operands, *wanted))
    if op.family is Family.CONTROL or not (is_split or op.family is Family.COLLECTIVE):
        return Partition(operands, [result.layout for result in wanted], wanted)
    # There is nothing to gain by splitting an empty tensor, and every handler would have to mind it.
    is_empty = any(0 in shape for shape in op.shapes)
    if op.family in PRODUCTS:  # they number whatever they are given
        operands = [x._replace(is_mixed=False) for x in operands]
    elif op.family in _ASKING_BY_NUMBER:
        operands = [x._replace(is_mixed=not x.is_mixed) for x in operands]
    return (on_every_device if is_empty else _HANDLERS[op.family])(op, operands, wanted)


def computed_as(inputs: Sequence[Held], layouts: Sequence[Layout], wanted: Sequence[Held]) -> Partition:
    """For work that leaves complete results in `layouts`."""
    results = [result._replace(layout=layout).to(result.layout) for layout, result in zip(layouts, wanted)]
    if len(results) > 1:  # XLA reshards them as a tuple, and keeps no record of where each came from
        results = [result._replace(stops=()) for result in results]
    return Partition(inputs, layouts, results)


@handles(Family.REPLICATED)
def on_every_device(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    return computed_as([x.replicated() for x in operands], [replicated(len(y.shape)) for y in wanted], wanted)


class Outcome(NamedTuple):
    """A partition with one result, as handlers that recurse into groups of devices build it."""

    inputs: Sequence[Held]
    output: Layout
    result: Held
    owed: Axes = ()

    @staticmethod
    def local(inputs: Sequence[Held], layout: Layout, wanted: Held) -> "Outcome":
        return Outcome(inputs, layout, wanted._replace(layout=layout))

    def outside(self, grouping: Grouping, wanted: Held) -> "Outcome":
        """This outcome of one group, seen from outside the groups."""
        layout = grouping.around(self.result.layout)
        result = wanted._replace(layout=layout, hops=self.result.hops)
        return Outcome(self.inputs, grouping.around(self.output), result, self.owed)

    def reduced(self, groups: Sequence[Axes], reduction: str = "sum") -> "Outcome":
        return self._replace(result=self.result.reduced(groups, reduction), owed=joined(self.owed, *groups))

    def delivered(self, wanted: Held) -> "Outcome":
        return self._replace(result=self.result.to(wanted.layout))

    def output_block(self) -> Shape:
        return block_shape(self.result.shape, self.output)

    def as_partition(self, doubt: str | None = None) -> Partition:
        return Partition(self.inputs, [self.output], [self.result], [self.owed], doubt=doubt)

"""The `xla` policy: propagates layouts, then partitions each distinct question once."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from shardsim.layout.axes import Layout, nameable
from shardsim.layout.mesh import Mesh
from shardsim.planning.partitioning import Partition, dot, partition
from shardsim.planning.partitioning.base import PRODUCTS, Handler
from shardsim.planning.plan import Plan
from shardsim.planning.propagation.rounds import propagate
from shardsim.planning.resharding.held import Held
from shardsim.program.graph import Node, Pin, Program, Value
from shardsim.rules.op import Family


class _Kind(NamedTuple):
    """Nodes that are partitioned alike whenever their layouts are alike."""

    node: Node
    is_uniform: tuple[bool, ...]
    is_product: tuple[bool, ...]


def plan_like_xla(
    program: Program,
    mesh: Mesh,
    in_pins: Sequence[Pin | None],
    out_pins: Sequence[Pin | None],
    cut_results: bool = True,
    handler: Handler = partition,
) -> Plan:
    """`cut_results` limits the outputs' layouts to those that `jit` can return.

    Plans that differ in few layouts can share a memoised `handler`.
    """
    edges = [*program.body.parameters, *program.body.results]
    given: Mapping[Value, Pin] = {value: pin for value, pin in zip(edges, [*in_pins, *out_pins]) if pin}
    propagated = propagate(program, mesh, given)
    layouts, numbers = _distinct([state.layout for state in propagated.states], propagated.final)
    cuts: dict[tuple[object, int], int] = {}
    for value in edges if cut_results else program.body.parameters:
        if value not in given or given[value].open:
            shape, number = program.types[value].shape, numbers[value]
            if (shape, number) not in cuts:
                cuts[shape, number] = _number(layouts, nameable(shape, layouts[number]))
            numbers[value] = cuts[shape, number]

    partitions = _Partitioner(program, mesh, layouts, numbers, handler).run()
    return Plan(program, mesh, layouts, numbers, partitions, propagated=propagated)


class _Partitioner:
    def __init__(
        self, program: Program, mesh: Mesh, layouts: list[Layout], numbers: list[int], handler: Handler
    ) -> None:
        self.handler = handler
        self.program, self.mesh, self.layouts, self.numbers = program, mesh, layouts, numbers
        self.read_as: dict[int, Layout] = {}
        """For a layout that Shardy gave a product after propagation: the one its users still expect."""

    def run(self) -> list[Partition]:
        kinds, readers = _readers(self.program)
        answers: list[dict[object, tuple[Partition, int | None]]] = [{} for _ in kinds]
        numbers, partitions = self.numbers, []
        for kind, read, node in readers:
            key = read(numbers)
            found, changed = answers[kind].get(key) or answers[kind].setdefault(
                key, self.ask(kinds[kind], key[1:])
            )
            if changed is not None:
                numbers[node.outputs[0]] = changed
            partitions.append(found)
        return partitions

    def ask(self, kind: _Kind, numbers: Sequence[int]) -> tuple[Partition, int | None]:
        """The partition, and the number of the result's new layout if Shardy changes that."""
        op, taken, mesh = kind.node.op, kind.node.manual, self.mesh
        devices = tuple(axis for axis in mesh.spanning_axes if axis.name not in taken)
        manual = tuple(axis for axis in mesh.axes if axis.name in taken)
        tensors = []
        rows = zip((*op.operands, *op.results), numbers, kind.is_uniform, kind.is_product)
        for (shape, dtype), number, is_uniform, is_product in rows:
            layout = self.layouts[number]
            held = Held(
                shape, layout, devices, dtype.itemsize, is_uniform, manual=manual, is_mixed=is_product
            )
            tensors.append(
                held.to(self.read_as[number])._replace(stops=()) if number in self.read_as else held
            )
        operands, results, changed = tensors[: len(op.operands)], tensors[len(op.operands) :], None
        if op.family is Family.DOT and (own := dot.layout_before_reshard(op, operands, results[0])):
            changed = len(self.layouts)
            self.layouts.append(own)
            self.read_as[changed], results = results[0].layout, [results[0]._replace(layout=own)]
        given = [self.layouts[number] for number in numbers[: len(operands)]]
        return self.handler(op, tuple(operands), tuple(results)).starting_from(given), changed


def _number(layouts: list[Layout], layout: Layout) -> int:
    if layout not in layouts:
        layouts.append(layout)
    return layouts.index(layout)


def _distinct(by_state: Sequence[Layout], states: Sequence[int]) -> tuple[list[Layout], list[int]]:
    """Open and closed states of one layout need not be told apart any more."""
    layouts: list[Layout] = []
    renumbered = [_number(layouts, layout) for layout in by_state]
    return layouts, [renumbered[state] for state in states]


@Program.derives
def _readers(program: Program) -> tuple[list[_Kind], list[tuple[int, Callable[..., tuple[int, ...]], Node]]]:
    """For each node: its kind, and a function that picks its tensors' layouts out of all the slots'."""
    uniform = {value for value, constant in program.constants.items() if constant.is_uniform}
    uniform |= {
        n.outputs[0] for n in program.nodes if n.op.name == "broadcast_in_dim" and not n.op.operands[0].shape
    }
    products = {node.outputs[0]: node.scope for node in program.nodes if node.op.family in PRODUCTS}
    numbered: dict[object, int] = {}
    kinds: list[_Kind] = []
    readers = []
    for node in program.nodes:
        is_uniform = tuple(map(uniform.__contains__, node.inputs))
        is_product = tuple([products.get(value) is node.scope for value in node.inputs])
        kind = numbered.setdefault((node.op, node.manual, is_uniform, is_product), len(numbered))
        if kind == len(kinds):
            neither = (False,) * len(node.outputs)
            kinds.append(_Kind(node, is_uniform + neither, is_product + neither))
        slots = [program.slots[value] for value in node.inputs + node.outputs]
        # The first is repeated, since itemgetter gives a tuple only for two or more.
        readers.append((kind, operator.itemgetter(slots[0], *slots) if slots else _nothing, node))
    return kinds, readers


def _nothing(numbers: Sequence[int]) -> tuple[int, ...]:
    return ()

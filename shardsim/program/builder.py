"""Assembles a `Program` node by node."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardsim.program.cleanup import redirect_to_constraints, remove_dead_nodes
from shardsim.program.graph import Constant, Node, Pin, Program, Region, Scope, Value
from shardsim.program.source import Origin
from shardsim.rules.op import Op, Type
from shardsim.rules.registry import describe


class Spread(NamedTuple):
    """A scalar, broadcast. Like a constant, it is made anew for each use so as not to tie them."""

    op: Op
    scalar: Value
    origin: Origin


Operand = Value | Constant | Spread


class Builder:
    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.region = self.body = Region()
        self.scope = self.top = Scope()
        self.manual: frozenset[str] = frozenset()
        self.types: list[Type] = []
        self.slots: list[Value] = []
        self.twins: list[Value] = []
        self.homes: list[Scope] = []
        self.constants: dict[Value, Constant] = {}
        self.pins: dict[Value, Pin] = {}
        self.producers: dict[Value, Node] = {}
        self.effects: list[Node] = []
        self._ops: dict[object, Op] = {}
        self._seen: dict[object, Any] = {}

    def new_value(self, kind: Type, like: Value | None = None) -> Value:
        """A fresh value, which shares the layout of `like` if that is given."""
        value = len(self.types)
        self.types.append(kind)
        self.slots.append(value if like is None else self.slots[like])
        self.twins.append(value)
        self.homes.append(self.scope)
        return value

    def type_of(self, operand: Operand) -> Type:
        if isinstance(operand, int):
            return self.types[operand]
        return operand.type if isinstance(operand, Constant) else operand.op.results[0]

    def literal(self, literal: Any, kind: Type) -> Constant:
        if kind.shape or not isinstance(kind.dtype, np.dtype):
            return self._seen.setdefault(id(literal), Constant(kind, literal, is_uniform=not kind.shape))
        literal = np.asarray(literal, kind.dtype)
        key = kind, literal.tobytes()
        return self._seen.get(key) or self._seen.setdefault(key, Constant(kind, literal, is_uniform=True))

    def op(
        self,
        name: str,
        operands: Sequence[Operand],
        results: Sequence[Type],
        params: Mapping[str, Any],
        primitive: Any = None,
    ) -> Op:
        """The one `Op` for this primitive, these types and these parameters."""
        types = tuple(map(self.type_of, operands)), tuple(results)
        key = name, types, tuple(params.items())
        try:
            op = self._ops.get(key)
        except TypeError:  # a parameter that cannot be hashed
            return describe(Op(name, params, *types, primitive=primitive))
        return op or self._ops.setdefault(key, describe(Op(name, params, *types, primitive=primitive)))

    def apply(self, op: Op, operands: Sequence[Operand]) -> Sequence[Operand]:
        """Adds a node, unless the result is empty, a constant or a spread scalar."""
        if op.is_empty:
            return [Constant(result, np.zeros(*result), is_uniform=True) for result in op.results]
        if op.is_foldable:
            if int not in map(type, operands) and Spread not in map(type, operands):
                return [self.constant(op, tuple(operands))]
            if op.name == "broadcast_in_dim" and not op.operands[0].shape:
                return [Spread(op, self.use(operands[0]), self.origin)]
        return self.add_node(op, operands).outputs

    def constant(self, op: Op, operands: tuple[Any, ...]) -> Constant:
        if (op, operands) not in self._seen:
            is_uniform = op.name != "iota" and all(operand.is_uniform for operand in operands)
            self._seen[op, operands] = Constant(op.results[0], None, op, operands, is_uniform)
        return self._seen[op, operands]

    def add_node(self, op: Op, operands: Sequence[Operand], like: Sequence[Value] = ()) -> Node:
        inputs = tuple([x if isinstance(x, int) else self.use(x) for x in operands])
        outputs = tuple(map(self.new_value, op.results, like) if like else map(self.new_value, op.results))
        node = Node(op, inputs, outputs, self.origin, self.scope, self.manual)
        self.region.nodes.append(node)
        for value in outputs:
            self.producers[value] = node
        if op.is_pure:
            home = (
                self.top if self.scope is self.top else self.scope.hoisted(*[self.homes[x] for x in inputs])
            )
            twins = self._seen.setdefault((op, home, *map(self.twins.__getitem__, inputs)), outputs)
            if twins is not outputs or home is not self.scope:
                for value, twin in zip(outputs, twins):
                    self.twins[value], self.homes[value] = twin, home
        return node

    def use(self, operand: Operand) -> Value:
        if isinstance(operand, int):
            return operand
        if isinstance(operand, Spread):
            node = self.add_node(operand.op, [operand.scalar])
            node.origin = operand.origin
            return node.outputs[0]
        if not operand.type.shape and operand in self._seen:
            return self._seen[operand]
        value = self.new_value(operand.type)
        self.constants[value], self.homes[value] = operand, self.top
        self.twins[value] = self._seen.setdefault(operand, value)
        return value

    def hand_over(
        self, name: str, operand: Operand, like: Value | None = None, primitive: Any = None
    ) -> Value:
        op = self.op(name, [operand], [self.type_of(operand)], {}, primitive)
        return self.add_node(op, [operand], () if like is None else [like]).outputs[0]

    def constrain(self, operand: Operand, pin: Pin) -> Value:
        op = self.op("sharding_constraint", [operand], [self.type_of(operand)], {"pin": pin})
        (value,) = self.add_node(op, [operand]).outputs
        self.pins[value] = pin
        return value

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[Region]:
        """Nodes added in this context go to a new region."""
        outer = self.region, self.scope
        self.region, self.scope = Region(), scope
        yield self.region
        self.region, self.scope = outer

    def finish(self, parameters: Sequence[Value], results: Sequence[Operand]) -> Program:
        outputs = []
        for result in results:
            producer = self.producers.get(result) if isinstance(result, int) else None
            self.origin = producer.origin if producer else self.origin
            outputs.append(self.hand_over("output", result))
        self.body.parameters, self.body.results = tuple(parameters), tuple(outputs)
        redirect_to_constraints(self.body, self.producers, set(parameters))
        post_order = remove_dead_nodes(self.body, self.producers, self.effects)
        nodes = list(self.body.walk())
        position = {node: index for index, node in enumerate(nodes)}
        return Program(
            self.body,
            self.types,
            self.slots,
            self.constants,
            self.pins,
            self.twins,
            self.homes,
            nodes,
            [position[node] for node in post_order if node in position],
        )

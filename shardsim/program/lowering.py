"""Turns a jaxpr's equations into nodes, spelling out what JAX's own lowering spells out."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from shardsim.layout.axes import Shape
from shardsim.layout.tensor import read_layout
from shardsim.private import Literal, definition_on_cpu
from shardsim.program.builder import Builder, Operand
from shardsim.program.expansions import expansion_of
from shardsim.program.graph import Constant, Node, Pin
from shardsim.program.source import Origin
from shardsim.rules.elementwise import ELEMENTWISE
from shardsim.rules.op import Family, Type
from shardsim.rules.registry import Function, has_rule

Operands = Sequence[Operand]
Lowerer = Callable[["Lowering", Any, Operands], Operands]
_LOWERERS: dict[str, Lowerer] = {}
_TOKEN = np.dtype(bool)
_LONGEST_INDEX = 32


def lowers(*names: str) -> Callable[[Function], Function]:
    def register(lowerer: Function) -> Function:
        _LOWERERS.update(dict.fromkeys(names, lowerer))
        return lowerer

    return register


class Lowering(Builder):
    """A builder that reads jaxprs."""

    def __init__(self, origin: Origin, explicit_axes: frozenset[str], all_axes: Sequence[str]) -> None:
        super().__init__(origin)
        self.explicit_axes, self.all_axes = explicit_axes, frozenset(all_axes)
        self.uses_shard_map = False
        self.shardings: list[Any] = []
        self._expanded: dict[object, Any] = {}

    def inline(
        self, jaxpr: Any, operands: Operands, consts: Sequence[Any] = (), is_ours: bool = False
    ) -> Operands:
        """Lowers a jaxpr, closed or not. One that `is_ours` keeps the current source line."""
        consts, jaxpr = consts or getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        env: dict[Any, Operand] = dict(zip(jaxpr.invars, operands, strict=True))
        env.update((var, self.literal(const, type_of(var))) for var, const in zip(jaxpr.constvars, consts))

        def read(atoms: Sequence[Any]) -> Operands:
            return [self.literal(a.val, type_of(a)) if type(a) is Literal else env[a] for a in atoms]

        caller = self.origin
        for equation in jaxpr.eqns:
            if not is_ours:
                self.origin = Origin(equation, caller)
            results = _LOWERERS.get(equation.primitive.name, plain)(self, equation, read(equation.invars))
            if self.explicit_axes and not is_ours:
                self._pin_typed_layouts(equation, results)
            env.update(zip(equation.outvars, results))
        self.origin = caller
        return read(jaxpr.outvars)

    def expand(self, function: Callable[..., Any], operands: Operands, **static: Any) -> Operands:
        """Lowers `function(*operands, **static)`, which is written in JAX."""
        types = tuple(map(self.type_of, operands))
        key = function, types, repr(static)
        if key not in self._expanded:
            abstract = [jax.ShapeDtypeStruct(*kind) for kind in types]
            self._expanded[key] = jax.make_jaxpr(lambda *arrays: function(*arrays, **static))(*abstract)
        return self.inline(self._expanded[key], operands, is_ours=True)

    def unary(self, primitive: Any, operand: Operand, shape: Shape, /, **params: Any) -> Operand:
        result = Type(shape, self.type_of(operand).dtype)
        return self.apply(self.op(primitive.name, [operand], [result], params, primitive), [operand])[0]

    def made_by(self, name: str, operand: Operand) -> Node | None:
        """The op of this name behind `operand`, unless a call or a typed layout hides it from StableHLO."""
        node = self.producers.get(operand) if isinstance(operand, int) and operand not in self.pins else None
        is_seen = node and node.op.name == name and _function_of(node.origin) is _function_of(self.origin)
        return node if is_seen else None

    def is_annotated(self, operand: Operand) -> bool:
        """An array that is an argument or is constrained, with no call between that and here."""
        if not isinstance(operand, int) or not self.types[operand].shape:
            return False
        caller = _function_of(self.origin)
        if producer := self.producers.get(operand):
            return operand in self.pins and _function_of(producer.origin) is caller
        return self.homes[operand] is self.top and not (caller and caller.equation)

    def indices_in(self, *operands: Operand) -> tuple[int, ...] | None:
        """The values end to end, if all are constant integers or short vectors of them."""
        found: list[int] = []
        for operand in operands:
            shape, dtype = self.type_of(operand)
            is_short = len(shape) < 2 and math.prod(shape) <= _LONGEST_INDEX
            if not (isinstance(operand, Constant) and is_short and jnp.issubdtype(dtype, np.integer)):
                return None
            known = operand.literal
            if operand.op and operand.op.name in ("reshape", "broadcast_in_dim", "convert_element_type"):
                known = self.indices_in(*operand.operands)
            if not isinstance(known, np.ndarray | tuple):
                return None
            found += np.resize(known, shape or 1).astype(dtype).tolist()
        return tuple(found)

    def reshape(self, operand: Operand, shape: Shape) -> Operand:
        """StableHLO merges consecutive reshapes."""
        if earlier := self.made_by("reshape", operand):
            operand = earlier.inputs[0]
        return operand if self.type_of(operand).shape == shape else self.unary(lax.reshape_p, operand, shape)

    def broadcast(self, operand: Operand, shape: Shape, dims: Sequence[int]) -> Operand:
        """HLO's broadcast only adds dimensions. To stretch one, XLA reshapes it away and adds it anew."""
        source = self.type_of(operand).shape
        if math.prod(source) == math.prod(shape) and (shape == source or 0 not in shape):
            return self.reshape(operand, shape)
        stretched = [dim for dim, size in zip(dims, source) if size != shape[dim]]
        unstretched = tuple(1 if dim in stretched else size for dim, size in enumerate(shape))
        operand = self.unary(lax.broadcast_in_dim_p, operand, unstretched, broadcast_dimensions=tuple(dims))
        if not stretched:
            return operand
        kept = tuple(dim for dim in range(len(shape)) if dim not in stretched)
        operand = self.reshape(operand, tuple(shape[dim] for dim in kept))
        return self.unary(lax.broadcast_in_dim_p, operand, shape, broadcast_dimensions=kept)

    def _pin_typed_layouts(self, equation: Any, results: Operands) -> None:
        """On Explicit axes, JAX constrains every result to the layout in its type."""
        for var, result in zip(equation.outvars, results):
            if isinstance(result, int) and result in self.producers and (pin := _typed_pin(var.aval)):
                self.pins.setdefault(result, pin)


def _function_of(origin: Origin) -> Origin | None:
    """The call that an op is lowered inside. A function with a custom derivative is inlined at once."""
    caller = origin.caller
    while (
        caller
        and caller.equation
        and caller.equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    ):
        caller = caller.caller
    return caller


def type_of(atom: Any) -> Type:
    aval = atom.aval
    return Type(aval.shape, aval.dtype) if hasattr(aval, "dtype") else Type((), _TOKEN)


@functools.lru_cache(maxsize=1024)
def pin_of(spec: PartitionSpec, shape: Shape) -> Pin:
    entries = spec.partitions
    unconstrained = frozenset(
        dim for dim, entry in enumerate(entries) if entry is PartitionSpec.UNCONSTRAINED
    )
    known = PartitionSpec(*(None if dim in unconstrained else entry for dim, entry in enumerate(entries)))
    return Pin(read_layout(known, shape), unconstrained)


def _typed_pin(aval: Any) -> Pin | None:
    """The layout in a type. It speaks of Explicit axes only, and leaves Auto ones free."""
    sharding = getattr(aval, "sharding", None)
    if not (sharding and sharding.mesh.explicit_axes):
        return None
    pin = pin_of(sharding.spec, aval.shape)
    return pin._replace(
        open=frozenset(dim for dim, axes in enumerate(pin.dims) if sharding.mesh.auto_axes and not axes)
    )


def pin_of_sharding(sharding: Any, shape: Shape) -> Pin | None:
    return pin_of(sharding.spec, shape) if isinstance(sharding, NamedSharding) else None


def plain(low: Lowering, equation: Any, operands: Operands, **extra: Any) -> Operands:
    name = equation.primitive.name
    if expansion := expansion_of(name, equation.params):
        return low.expand(expansion, operands, **equation.params)
    if not has_rule(name) and (found := definition_on_cpu(equation.primitive)):
        return _as_defined(low, equation, operands, *found)
    params = equation.params | extra if extra else equation.params
    op = low.op(name, operands, [type_of(var) for var in equation.outvars], params, equation.primitive)
    if not equation.effects or op.family is Family.COLLECTIVE:
        return low.apply(op, operands)
    low.effects.append(node := low.add_node(op, operands))
    return node.outputs


def _as_defined(
    low: Lowering, equation: Any, operands: Operands, definition: Callable[..., Any], differs_elsewhere: bool
) -> Operands:
    # Libraries compare their parameters with these types, so they are traced exactly as they were.
    with equation.ctx.manager:
        body = jax.make_jaxpr(lambda *arrays: definition(*arrays, **equation.params))
        jaxpr = body(*(atom.aval for atom in equation.invars))
    first, results = len(low.region.nodes), low.inline(jaxpr, operands, is_ours=True)
    if differs_elsewhere and len(low.region.nodes) > first:
        last = low.region.nodes[-1]
        doubt = f"{equation.primitive.name} is costed as on the CPU; an accelerator may have a kernel for it"
        last.op = dataclasses.replace(last.op, doubt=doubt)
    return results


@lowers(*ELEMENTWISE)
def _elementwise(low: Lowering, equation: Any, operands: Operands) -> Operands:
    results = [type_of(var) for var in equation.outvars]
    if equation.primitive is lax.convert_element_type_p and low.type_of(operands[0]) == results[0]:
        return operands
    shape = results[0].shape
    operands = [
        operand if atom.aval.shape in ((), shape) else low.broadcast(operand, shape, range(len(shape)))
        for operand, atom in zip(operands, equation.invars)
    ]
    op = low.op(equation.primitive.name, operands, results, equation.params, equation.primitive)
    return low.apply(op, operands)


@lowers(
    *("stop_gradient", "copy", "name", "device_put", "layout_constraint", "random_clone", "stage"),
    *("pvary", "preduced", "reduced_vary_cast", "reduced_vary_cast_p", "vary_unreduced_cast"),
    *("vary_unreduced_cast_p", "xla_metadata_value", "with_memory_space_constraint"),
)
def _identity(low: Lowering, equation: Any, operands: Operands) -> Operands:
    return operands


@lowers("iota", "empty", "empty2")
def _made_from_nothing(low: Lowering, equation: Any, operands: Operands) -> Operands:
    result = type_of(equation.outvars[0])
    op = low.op(equation.primitive.name, [], [result], equation.params, equation.primitive)
    return [low.constant(op, ())]


@lowers("broadcast_in_dim")
def _broadcast(low: Lowering, equation: Any, operands: Operands) -> Operands:
    return [
        low.broadcast(operands[0], equation.outvars[0].aval.shape, equation.params["broadcast_dimensions"])
    ]


@lowers("reshape", "squeeze")
def _reshape(low: Lowering, equation: Any, operands: Operands) -> Operands:
    (operand,) = operands
    if equation.primitive is lax.reshape_p and (order := equation.params["dimensions"]):
        (operand,) = low.expand(lax.transpose, operands, permutation=order)
    return [low.reshape(operand, equation.outvars[0].aval.shape)]


@lowers("sharding_constraint")
def _constraint(low: Lowering, equation: Any, operands: Operands) -> Operands:
    sharding = equation.params["sharding"]
    low.shardings.append(sharding)
    pin = pin_of_sharding(sharding, equation.outvars[0].aval.shape)
    return [low.constrain(operands[0], pin)] if pin else operands


@lowers("reshard")
def _reshard(low: Lowering, equation: Any, operands: Operands) -> Operands:
    pin = _typed_pin(equation.outvars[0].aval)
    return [low.constrain(operands[0], pin)] if pin else operands


@lowers("optimization_barrier")
def barrier(low: Lowering, equation: Any, operands: Operands) -> Operands:
    return [low.hand_over("optimization_barrier", x, primitive=lax.optimization_barrier_p) for x in operands]

"""Graphs that users build by hand, from named feeds and named ops."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from shardsim.errors import ShardsimError, unknown
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.program.builder import Builder
from shardsim.program.graph import Argument, Program
from shardsim.program.source import Origin, Source
from shardsim.program.tracing import trace
from shardsim.rules.named import named_op
from shardsim.rules.named.registry import needs_x64
from shardsim.rules.op import Op, Type


class Call(NamedTuple):
    op: Op
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    source: Source


class Graph:
    """Variables are names. Pass the finished graph to `predict`.

    >>> graph = Graph()
    >>> x, w = graph.feed("x", "f32[64/x,32]"), graph.feed("w", "f32[32,48/y]")
    >>> graph.op("relu", graph.op("matmul", x, w), name="h")
    'h'
    """

    def __init__(self) -> None:
        self.feeds: dict[str, Tensor] = {}
        self.calls: list[Call] = []
        self.types: dict[str, Type] = {}
        self._fetched: list[str] = []

    def feed(self, name: str, tensor: Tensor | str) -> str:
        """Adds an input variable."""
        self._require_new([name])
        self.feeds[name] = tensor = as_tensor(tensor)
        self.types[name] = Type(tensor.shape, tensor.dtype)
        return name

    def op(self, op: str, *inputs: str, name: str | Sequence[str] | None = None, **attrs: Any) -> Any:
        """Adds a named op. Returns its output variable, or a tuple if it has several."""
        call = named_op(op).call(tuple(map(self._type_of, inputs)), attrs)
        stem = name if isinstance(name, str) else f"{op}_{len(self.calls)}"
        names = (
            [stem] if len(call.results) == 1 else [f"{stem}.{index}" for index in range(len(call.results))]
        )
        if name is not None and not isinstance(name, str):
            if len(name) != len(names):
                raise ShardsimError(
                    f"{op} has {len(names)} outputs here, so give that many names, not {len(name)}."
                )
            names = list(name)
        self.add(Call(call, inputs, tuple(names), Source.of_caller()))
        return names[0] if len(names) == 1 else tuple(names)

    def add(self, call: Call) -> None:
        self._require_new(call.outputs)
        self.calls.append(call)
        self.types.update(zip(call.outputs, call.op.results))

    def fetch(self, *names: str) -> None:
        """Chooses the outputs. By default they are the variables that no op reads."""
        for name in names:
            self._type_of(name)
        self._fetched = list(names)

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self.feeds)

    @property
    def outputs(self) -> tuple[str, ...]:
        read = {name for call in self.calls for name in call.inputs}
        return tuple(
            self._fetched or (name for call in self.calls for name in call.outputs if name not in read)
        )

    @property
    def internals(self) -> tuple[str, ...]:
        outputs = set(self.outputs)
        return tuple(name for call in self.calls for name in call.outputs if name not in outputs)

    @property
    def x64(self) -> bool:
        return needs_x64([tensor.dtype for tensor in self.feeds.values()])

    def evaluate(self, *arrays: Any) -> Mapping[str, Any]:
        """Runs op by op on one device, and returns every variable."""
        if len(arrays) != len(self.feeds):
            raise ShardsimError(
                f"The graph has feeds {self.inputs}; pass one array for each, not {len(arrays)}."
            )
        with jax.enable_x64(self.x64):
            values = dict(zip(self.feeds, map(jax.numpy.asarray, arrays)))
            for index, (op, inputs, outputs, _) in enumerate(self.calls):
                with jax.named_scope(f"call{index}"):
                    values.update(
                        zip(outputs, op.primitive.apply(*(values[name] for name in inputs), **op.params))
                    )
        return values

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        """The graph as one JAX function from its inputs to its outputs."""
        values = self.evaluate(*arrays)
        return tuple(values[name] for name in self.outputs)

    def traced(self, mesh: Mesh) -> Program:
        """With each named op as the primitives that it is made of."""
        with jax.enable_x64(self.x64):
            program = trace(
                self, *(jax.ShapeDtypeStruct(*self.types[name]) for name in self.feeds), mesh=Mesh(mesh.shape)
            )
        program.arguments = [
            argument._replace(path=name) for argument, name in zip(program.arguments, self.feeds)
        ]
        program.name = "graph"
        for node in program.nodes:
            for origin in list(node.origin.chain())[-1:]:
                scope = str(origin.equation.source_info.name_stack).partition("/")[0]
                node.origin.source = self.calls[int(scope.removeprefix("call"))].source
        return program

    def as_program(self) -> Program:
        """With each named op as one node."""
        builder = Builder(Origin(None, None, Source()))
        values = {name: builder.new_value(self.types[name]) for name in self.feeds}
        for op, inputs, outputs, source in self.calls:
            builder.origin = Origin(None, None, source)
            values.update(zip(outputs, builder.add_node(op, [values[name] for name in inputs]).outputs))
        program = builder.finish(
            [values[name] for name in self.feeds], [values[name] for name in self.outputs]
        )
        program.arguments = [Argument(values[name], name, None) for name in self.feeds]
        program.name, program.x64 = "graph", self.x64
        return program

    def _type_of(self, name: str) -> Type:
        if not isinstance(name, str) or name not in self.types:
            raise ShardsimError(unknown("variable", name, self.types))
        return self.types[name]

    def _require_new(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.types or names.count(name) > 1:
                raise ShardsimError(f"The graph already has a variable {name!r}; choose another name.")


def as_tensor(value: Any) -> Tensor:
    """A `Tensor`, its text form, or anything with a shape and a dtype."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, str):
        return Tensor(value)
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return Tensor.of(value)
    raise ShardsimError(
        f"{value!r} is not a tensor. Pass ss.Tensor((64, 32), [0, -1]), or text such as 'f32[64/x,32]'."
    )

"""`infer`: the layouts and collectives of one named op."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from shardsim.errors import ShapeError
from shardsim.layout.mesh import Mesh, MeshLike
from shardsim.layout.tensor import Tensor
from shardsim.planning import strict
from shardsim.planning.plan import Plan, PlanStep
from shardsim.planning.predict import plan_graph, require_policy
from shardsim.planning.step import Collective, Step, Tensors
from shardsim.program.handmade import Call, Graph, as_tensor
from shardsim.program.source import Source
from shardsim.rules.named import NAMED_OPS, named_op
from shardsim.rules.op import Op, Type

_MOST_REMEMBERED = 256
_ANSWERS: dict[object, "OpStep"] = {}


class OpStep(Step):
    """A step that stands alone. Under the strict policy its plan is made only if it is needed."""

    source = Source()

    def __init__(self, call: Op, mesh: Mesh, policy: str, given: Tensors, wanted: Tensors) -> None:
        self.op, self.attrs, self.call = call.name, call.params, call
        self.mesh, self.policy, self.wanted = mesh, policy, wanted
        self.given = (
            tuple([Tensor.bound(mesh, x.shape, ((),) * len(x.shape), x.dtype) for x in given])
            if wanted
            else given
        )
        if policy == "strict":
            merged = strict.merge(call, wanted or given, in_reverse=bool(wanted))
            self.inputs, self.outputs, self.results = strict.stages(call, mesh, self.given, merged)
            if wanted:
                self.given, self.results = self.inputs, wanted
        else:
            self._summarise(self.plan)

    @functools.cached_property
    def plan(self) -> Plan:  # type: ignore[override]
        graph = Graph()
        feeds = [graph.feed(f"input {index}", tensor) for index, tensor in enumerate(self.given)]
        graph.add(
            Call(
                self.call, tuple(feeds), tuple(f"output {i}" for i in range(len(self.call.results))), Source()
            )
        )
        return plan_graph(graph, self.mesh, self.policy, self.wanted)

    @property
    def collectives(self) -> tuple[Collective, ...]:  # type: ignore[override]
        return self.plan.collectives

    def producer(self, output: int) -> tuple[PlanStep, int]:
        """The last primitive to work on an output, and which of its results that is."""
        program = self.plan.program
        (value,) = next(
            node.inputs for node in program.nodes if node.outputs == (program.body.results[output],)
        )
        makers = [
            (i, node)
            for i, node in enumerate(program.nodes)
            if value in node.outputs or node.inputs == (value,)
        ]
        index, node = makers[0]
        return PlanStep(self.plan, index), node.outputs.index(value) if value in node.outputs else 0

    def _summarise(self, plan: Plan) -> None:
        """XLA sees primitives: the first to read an input decides its layout, the last an output's."""
        needed: dict[int, Tensor] = {}
        for index, node in enumerate(plan.program.nodes):
            needed = dict(zip(node.inputs, PlanStep(plan, index).inputs)) | needed
        self.given, self.results = tuple(plan.arguments.values()), plan.results
        self.inputs = tuple(
            needed.get(value, x) for value, x in zip(plan.program.body.parameters, self.given)
        )
        self.outputs = tuple(step.outputs[at] for step, at in map(self.producer, range(len(self.results))))
        self.doubt = next((step.doubt for step in plan.unknown), None)


def infer(
    op: str,
    *inputs: Tensor | str,
    mesh: MeshLike,
    policy: str = "strict",
    outputs: Sequence[Tensor | str] | None = None,
    **attrs: Any,
) -> OpStep:
    """The layouts that a named op needs and gives, and the collectives around it.

    `policy` is `strict` (Paddle's merge, which refuses conflicts) or `xla` (what `jit` does). With
    `outputs`, the inputs' layouts are ignored and follow from the outputs' instead.
    """
    try:
        key = (
            NAMED_OPS.get(op),
            inputs,
            tuple(mesh.items()) if type(mesh) is dict else mesh,
            policy,
            None if outputs is None else tuple(outputs),
            repr(attrs) if attrs else "",
        )
        step = _ANSWERS.get(key)
    except TypeError:  # arrays, say, which cannot be hashed and should not be kept alive
        return _infer(op, inputs, mesh, policy, outputs, attrs)
    if step is None:
        if len(_ANSWERS) >= _MOST_REMEMBERED:
            _ANSWERS.clear()
        step = _ANSWERS[key] = _infer(op, inputs, mesh, policy, outputs, attrs)
    return step


def _infer(
    op: str, inputs: Sequence[Any], mesh: Any, policy: str, outputs: Any, attrs: Mapping[str, Any]
) -> OpStep:
    definition, mesh = named_op(op), Mesh.of(mesh)
    require_policy(policy)
    given = tuple([as_tensor(tensor).on(mesh) for tensor in inputs])
    call = definition.call(tuple([Type(tensor.shape, tensor.dtype) for tensor in given]), attrs)
    return OpStep(call, mesh, policy, given, () if outputs is None else _wanted(call, mesh, outputs))


def _wanted(call: Op, mesh: Mesh, outputs: Any) -> Tensors:
    tensors = [
        as_tensor(tensor).on(mesh) for tensor in ([outputs] if isinstance(outputs, Tensor | str) else outputs)
    ]
    shapes, given = ([list(tensor.shape) for tensor in side] for side in (call.results, tensors))
    if given != shapes:
        raise ShapeError(
            f"{call.name} gives outputs of shapes {shapes} here, not {given}. Pass one of each shape."
        )
    return tuple(
        Tensor.bound(mesh, shape, tensor.layout, dtype)
        for tensor, (shape, dtype) in zip(tensors, call.results)
    )

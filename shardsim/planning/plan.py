"""A whole program, laid out on one mesh."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, overload

import jax

from shardsim.layout.axes import Axes, Layout
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.planning.partitioning import Partition
from shardsim.planning.propagation.causes import Cause, causes_of
from shardsim.planning.propagation.rounds import Propagated
from shardsim.planning.reasons import reason_for
from shardsim.planning.step import Collective, Step, Tensors
from shardsim.planning.traffic import Traffic, Transfer
from shardsim.program.arguments import path_name
from shardsim.program.graph import Program, Value
from shardsim.program.handmade import Graph
from shardsim.shown import Shown
from shardsim.words import format_bytes, the_rest

if TYPE_CHECKING:
    from shardsim.cost.findings import Finding
    from shardsim.cost.memory import Memory

FORMAT_VERSION = 1
PLUMBING = ("capture", "carry", "output")
"""Ops that only hand a value to a loop, a branch or the caller."""


@dataclass(eq=False, repr=False)
class Plan(Shown):
    """Every value's layout, and every op's partition. All else is worked out when first asked for."""

    program: Program
    mesh: Mesh
    layouts: Sequence[Layout]
    """The distinct ones."""
    numbers: Sequence[int]
    """For each slot of the program, its index in `layouts`."""
    partitions: Sequence[Partition]
    """One for each node of the program."""
    policy: str = "xla"
    donated: Sequence[bool] = ()
    """For each array argument."""
    propagated: Propagated | None = None
    graph: Graph | None = None
    """If it was built by hand."""
    partial: dict[Value, Tensor] = field(default_factory=dict)
    """Arguments that are given as partial results."""

    def layout_of(self, value: Value) -> Layout:
        return self.layouts[self.numbers[self.program.slots[value]]]

    def tensor(
        self, value: Value, layout: Layout | None = None, owed: Axes = (), reduction: str = "sum"
    ) -> Tensor:
        """A value, in its own layout or in another."""
        if layout is None and value in self.partial:
            return self.partial[value]
        shape, dtype = self.program.types[value]
        layout = self.layout_of(value) if layout is None else layout
        return Tensor.bound(self.mesh, shape, layout, dtype, self.mesh.in_order(owed), reduction)

    @functools.cached_property
    def arguments(self) -> dict[str, Tensor]:
        """By path, such as `params/blocks/0/q`."""
        return {argument.path: self.tensor(argument.value) for argument in self.program.arguments}

    @functools.cached_property
    def results(self) -> Tensors:
        """The function's outputs, flattened."""
        return tuple(map(self.tensor, self.program.body.results))

    @functools.cached_property
    def result_paths(self) -> list[str]:
        """Where each of `results` sits among the outputs, such as `0/blocks/3/q`."""
        if self.graph:
            return list(self.graph.outputs)
        outputs = self.out_tree.unflatten(range(len(self.results)))
        return [path_name(path) or "result" for path, _ in jax.tree.leaves_with_path(outputs)]

    @property
    def out_tree(self) -> Any:
        traced = self.program.traced
        return traced.out_tree if traced else jax.tree.structure((0,) * len(self.program.body.results))

    @functools.cached_property
    def out_specs(self) -> Any:
        """The `PartitionSpec`s of what `jit` would return, shaped like the outputs."""
        numbers = [self.numbers[value] for value in self.program.body.results]
        specs = {
            number: self.tensor(value).spec
            for number, value in dict(zip(numbers, self.program.body.results)).items()
        }
        return self.out_tree.unflatten([specs[number] for number in numbers])

    @functools.cached_property
    def traffic(self) -> Traffic:
        return Traffic(self.program, self.partitions)

    @functools.cached_property
    def transfers_by_node(self) -> dict[int, list[Transfer]]:
        found = defaultdict(list)
        for transfer in self.traffic.transfers:
            found[transfer.node].append(transfer)
        return dict(found)

    @functools.cached_property
    def steps(self) -> "Steps":
        """In program order. Handovers to a loop or to the caller show only where data moves."""
        shown = _shown(self.program)
        moving = self.transfers_by_node.keys() - shown
        return Steps(self, sorted([*shown, *moving]) if moving else shown)

    @functools.cached_property
    def collectives(self) -> tuple[Collective, ...]:
        return tuple(found for node in self.transfers_by_node for found in PlanStep(self, node).collectives)

    @functools.cached_property
    def bytes_sent(self) -> int:
        """By one device, in one call of the function."""
        counts = self.traffic.counts
        return sum(round(t.message.bytes_sent) * counts[t.scope] for t in self.traffic.transfers)

    @functools.cached_property
    def unknown(self) -> tuple[Step, ...]:
        """Steps that have no rule or only a rough cost. Each one's `.doubt` says which."""
        pairs = enumerate(zip(self.program.nodes, self.partitions))
        return tuple(PlanStep(self, index) for index, (node, part) in pairs if node.op.doubt or part.doubt)

    # These two are worked out by a later package, which a plan must not need in order to exist.

    @functools.cached_property
    def memory(self) -> "Memory":
        """Bytes per device: the peak, its parts, and the tensors that are live then."""
        from shardsim.cost.memory import memory_of

        return memory_of(self)

    @functools.cached_property
    def findings(self) -> "Sequence[Finding]":
        """Likely sharding mistakes, each with its line, its cost and a fix."""
        from shardsim.cost.findings import findings_of

        return findings_of(self)

    @property
    def uneven_arguments(self) -> dict[str, Tensor]:
        """`jit` refuses these as they are. The plan pads them, as a constraint inside it would."""
        return {path: tensor for path, tensor in self.arguments.items() if not tensor.is_even}

    def why(self, what: "PlanStep | int", result: int = 0) -> dict[str, list[Cause]]:
        """Why a step's result, or the function's output at a flat index, has its layout.

        For each axis that splits it, gives the chain back to the annotation that the axis came from.
        """
        value = self.program.body.results[what] if isinstance(what, int) else what.node.outputs[result]
        return causes_of(self.program, self.propagated, value, self.tensor)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "name": self.program.name,
            "mesh": dict(self.mesh.shape),
            "policy": self.policy,
            "arguments": {path: str(tensor) for path, tensor in self.arguments.items()},
            "results": dict(zip(self.result_paths, map(str, self.results))),
            "bytes_sent": self.bytes_sent,
            "collectives": [collective.to_dict() for collective in self.collectives],
            "memory": self.memory.to_dict(),
            "findings": [finding.to_dict() for finding in self.findings],
            "unknown": [step.to_dict() for step in self.unknown],
            "steps": [step.to_dict() for step in self.steps],
        }

    def __repr__(self) -> str:
        sent = f"{len(self.traffic.transfers):,} collectives, {format_bytes(self.bytes_sent)} sent per device"
        return f"<Plan {self.program.name} on {self.mesh}: {len(self.steps):,} steps, {sent}>"


class PlanStep(Step):
    def __init__(self, plan: Plan, index: int) -> None:
        self.plan, self.index = plan, index
        self.node = node = plan.program.nodes[index]
        self.partition = part = plan.partitions[index]
        self.op, self.doubt = node.op.name, node.op.doubt or part.doubt
        reduction = node.op.rule.reduction if node.op.rule else "sum"
        self.given, self.results = tuple(map(plan.tensor, node.inputs)), tuple(map(plan.tensor, node.outputs))
        self.inputs = tuple(
            plan.tensor(value, held.overall_layout) for value, held in zip(node.inputs, part.inputs)
        )
        self.outputs = tuple(
            plan.tensor(value, part.outputs[position], part.owed_by(position), reduction)
            for position, value in enumerate(node.outputs)
        )
        self.source = node.origin.source

    @functools.cached_property
    def collectives(self) -> tuple[Collective, ...]:  # type: ignore[override]
        plan = self.plan
        return tuple(
            Collective(
                transfer.message.send.kind,
                tuple(map(str, plan.mesh.in_order(transfer.message.send.axes))),
                transfer.message.dtype,
                round(transfer.message.bytes_sent),
                plan.traffic.counts[transfer.scope],
                self.source,
                reason_for(transfer, self),
                "backward" if self.node.origin.is_backward else "forward",
            )
            for transfer in plan.transfers_by_node.get(self.index, ())
        )


class Steps(Sequence[PlanStep]):
    """A sequence that builds each step when it is asked for."""

    def __init__(self, plan: Plan, nodes: Sequence[int]) -> None:
        self._plan, self.nodes = plan, nodes

    def __len__(self) -> int:
        return len(self.nodes)

    @overload
    def __getitem__(self, index: int) -> PlanStep: ...
    @overload
    def __getitem__(self, index: slice) -> "Steps": ...
    def __getitem__(self, index: int | slice) -> "PlanStep | Steps":
        if isinstance(index, slice):
            return Steps(self._plan, self.nodes[index])
        return PlanStep(self._plan, self.nodes[index])

    def __repr__(self) -> str:
        return "\n".join([*map(repr, self[:20]), *the_rest(len(self), 20)])


@Program.derives
def _shown(program: Program) -> list[int]:
    return [index for index, node in enumerate(program.nodes) if node.op.name not in PLUMBING]

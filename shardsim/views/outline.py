"""A plan with its repetition folded away: what is left is about as long as the user's source."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardsim.layout.tensor import Tensor
from shardsim.planning.plan import Plan, PlanStep
from shardsim.planning.step import Collective

# As in blocks/3/q and Dense_3/kernel. Not norm1, nor a leading number, which counts the outputs.
_LAYER_NUMBER = re.compile(r"(?<=[/_])(\d+)(?![^/])")


@dataclass(eq=False)
class Ops:
    """Steps of one line that do the same to the same layouts."""

    step: PlanStep
    is_backward: bool
    count: int = 0
    reads: dict[str, None] = field(default_factory=dict)
    """The paths of the arguments among their operands."""
    sent: Counter[str] = field(default_factory=Counter)
    """Bytes, under names such as `all-gather(data)`."""

    @property
    def keywords(self) -> list[str]:
        """What a search can find them by."""
        step = self.step
        tensors = map(str, dict.fromkeys([*step.given, *step.inputs, *step.outputs, *step.results]))
        return [step.source, step.op, *tensors, *self.sent, *folded_paths(self.reads) | self.reads]


@dataclass(eq=False)
class Sends:
    """Collectives that differ only in the layer that they serve."""

    collective: Collective
    step: PlanStep
    ops: Ops
    calls: int = 0

    @property
    def total_bytes(self) -> int:
        return self.calls * self.collective.bytes_sent


class Tensors(NamedTuple):
    """Arguments or results that differ only in their layer's number."""

    name: str
    paths: list[str]
    tensor: Tensor

    @property
    def local_bytes(self) -> int:
        return len(self.paths) * self.tensor.local_bytes


class Outline:
    def __init__(self, plan: Plan) -> None:
        ops_of = _folded_ops(plan)
        self.ops = list(dict.fromkeys(ops_of.values()))
        """In program order."""
        self.sends = _folded_sends(plan, ops_of)
        """The costliest first."""
        self.tensors = {
            "argument": _folded_tensors(plan.arguments.items()),
            "result": _folded_tensors(zip(plan.result_paths, plan.results)),
        }
        """The largest first."""


def folded_paths(paths: Iterable[str]) -> dict[str, list[str]]:
    """`blocks/0/q` and `blocks/1/q` go under `blocks/*/q`. A number that does not vary stays."""
    alike = defaultdict(list)
    for path in paths:
        alike[_LAYER_NUMBER.sub("*", path)].append(path)

    def pattern(found: list[str]) -> str:
        pieces = zip(*map(_LAYER_NUMBER.split, found))
        return "".join("*" if len(set(piece)) > 1 else piece[0] for piece in pieces)

    return {pattern(found): found for found in alike.values()}


def _folded_tensors(named: Iterable[tuple[str, Tensor]]) -> list[Tensors]:
    paths = defaultdict(list)
    for path, tensor in named:
        paths[tensor].append(path)
    folds = [Tensors(*fold, tensor) for tensor in paths for fold in folded_paths(paths[tensor]).items()]
    return sorted(folds, key=lambda fold: -fold.local_bytes)


def _folded_ops(plan: Plan) -> dict[int, Ops]:
    """By node. Ops and partitions are interned, so only the first step of each kind is ever built."""
    paths = {argument.value: argument.path for argument in plan.program.arguments}
    by_identity: dict[object, Ops] = {}
    by_looks: dict[object, Ops] = {}
    ops_of = {}
    for index in plan.steps.nodes:
        node = plan.program.nodes[index]
        source, is_backward = node.origin.source, node.origin.is_backward
        place = source.file, source.line, is_backward
        if (identity := (place, node.op, plan.partitions[index])) not in by_identity:
            step = PlanStep(plan, index)
            looks = place, step.op, step.given, step.inputs, step.outputs, step.results
            by_identity[identity] = by_looks.setdefault(looks, Ops(step, is_backward))
        ops = ops_of[index] = by_identity[identity]
        ops.count += 1
        for value in node.inputs:
            if value in paths:
                ops.reads[paths[value]] = None
    return ops_of


def _folded_sends(plan: Plan, ops_of: dict[int, Ops]) -> list[Sends]:
    folds: dict[object, Sends] = {}
    for transfer, collective in zip(plan.traffic.transfers, plan.collectives, strict=True):
        ops = ops_of[transfer.node]
        key = ops, collective.kind, collective.axes, collective.bytes_sent, collective.reason
        if key not in folds:
            folds[key] = Sends(collective, PlanStep(plan, transfer.node), ops)
        folds[key].calls += collective.count
        ops.sent[collective.name] += collective.total_bytes
    return sorted(folds.values(), key=lambda sends: -sends.total_bytes)

"""Checks many questions about named ops at once: the built-in ones, or every layout of one op."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardsim.errors import ShardingError, ShardsimError
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.planning.infer import OpStep, infer
from shardsim.verify.check import check_all
from shardsim.verify.report import Report

MOST_CASES = 20_000

_BUILT_IN: list[tuple[str, str, dict[str, Any]]] = [
    ("matmul", "64/#1,32 32,48", {}),
    ("matmul", "64,32 32,48/#0", {}),
    ("matmul", "64/#1,32/#0 32,48", {}),
    ("matmul", "64,32 32/#1,48/#0", {}),
    ("matmul", "8/#0,6/#1,64,32 32,48", {}),
    ("matmul", "8/#1,6,64,32/#0 32,48", {}),
    ("matmul", "8/#1,6,32,64/#0 32,48", {"trans_x": True}),
    ("matmul", "8,6,64,32 48/#1,32/#0", {"trans_y": True}),
    ("matmul", "8,6,32/#0,64/#1 48/#1,32/#0", {"trans_x": True, "trans_y": True}),
    ("matmul", "8,6,32/#1,64/#0 48/#1,32/#0", {"trans_x": True, "trans_y": True}),
    ("matmul", "3,4/#0,2,5/#1 5", {"alpha": 1.5}),
    ("layer_norm", "64/#1,32,16 16 16", {"begin_norm_axis": 2}),
    ("layer_norm", "64/#1,32/#0,16 16/#0 16/#0", {"begin_norm_axis": 2}),
    ("layer_norm", "64/#0,32,16 512 512/#1", {"begin_norm_axis": 1}),
    ("add", "4/#0,1,20,10 10,20/#1", {"axis": 1}),
    ("add", "i64[32/#0,16/#1] i64[1]", {}),
    ("add_grad", "4/#0,10/#1,20,10 4,1,20,10 10,20", {"axis": 1}),
    ("concat", "i32[2/#0,3,4] i32[2,4/#1,4]", {"axis": 1}),
    ("max", "7/#0,11/#1", {"axis": [1]}),
    ("mean", "7/#0,11/#1", {"axis": [0]}),
    ("softmax", "7/#0,11/#1", {}),
    ("embedding", "i32[8/#0,5] 11/#1,16", {}),
]


class Case(NamedTuple):
    op: str
    inputs: Sequence[Tensor]
    mesh: Mesh
    attrs: Mapping[str, Any]
    outputs: Sequence[Tensor] | None = None

    def infer(self, policy: str) -> OpStep:
        return infer(self.op, *self.inputs, mesh=self.mesh, policy=policy, outputs=self.outputs, **self.attrs)


class Row(NamedTuple):
    case: Case
    report: Report
    refusal: str | None
    """Why the strict policy refused. The report is then the `xla` policy's, to show XLA's side."""

    def to_dict(self) -> dict[str, Any]:
        case = self.case
        inputs = [str(tensor.on(case.mesh)) for tensor in case.inputs]
        asked = {"op": case.op, "inputs": inputs, "attrs": dict(case.attrs), "mesh": dict(case.mesh.shape)}
        return asked | {"refusal": self.refusal} | self.report.to_dict()


def built_in_cases(mesh: Mesh) -> list[Case]:
    if len(mesh.axes) < 2:
        raise ShardsimError(f"The built-in cases use two mesh axes, and {mesh} has one. Try --mesh 2x3.")
    return [Case(op, [*map(Tensor, inputs.split())], mesh, attrs) for op, inputs, attrs in _BUILT_IN]


def every_layout(case: Case) -> list[Case]:
    """The case with each combination of dims_mappings on its inputs."""
    axes = len(case.mesh.axes)
    ranks = [len(tensor.shape) for tensor in case.inputs]
    total = math.prod(
        sum(math.comb(rank, used) * math.perm(axes, used) for used in range(axes + 1)) for rank in ranks
    )
    if total > MOST_CASES:
        raise ShardsimError(
            f"That is {total:,} layouts on mesh {case.mesh}, and the limit is {MOST_CASES:,}. "
            "Use fewer dimensions, inputs or mesh axes."
        )
    choices = [
        [Tensor(x.shape, mapping, x.dtype) for mapping in _mappings(len(x.shape), axes)] for x in case.inputs
    ]
    return [case._replace(inputs=inputs) for inputs in itertools.product(*choices)]


def _mappings(rank: int, axes: int, taken: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
    if len(taken) == rank:
        yield taken
        return
    for axis in range(-1, axes):
        if axis < 0 or axis not in taken:
            yield from _mappings(rank, axes, (*taken, axis))


def survey(
    cases: Iterable[Case],
    policy: str = "strict",
    seed: int = 0,
    on_progress: Callable[[int], object] = lambda _: None,
) -> list[Row]:
    asked: list[tuple[Case, OpStep, str | None]] = []
    for case in cases:
        try:
            asked.append((case, case.infer(policy), None))
        except ShardingError as refusal:
            asked.append((case, case.infer("xla"), str(refusal)))
    reports = check_all([step for _, step, _ in asked], seed=seed, on_progress=on_progress)
    return [Row(case, report, refusal) for (case, _, refusal), report in zip(asked, reports)]

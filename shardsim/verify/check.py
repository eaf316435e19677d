"""`check` and `check_all`: a prediction's values against one device, and the rest against XLA."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from shardsim.errors import CompileError, DeviceError
from shardsim.layout.mesh import Mesh
from shardsim.planning.infer import OpStep
from shardsim.planning.plan import Plan
from shardsim.rules.named.registry import needs_x64
from shardsim.runtime.devices import Placement, devices_for
from shardsim.runtime.run import plan_of
from shardsim.verify import plans, steps, three_runs, values
from shardsim.verify.inputs import candidate_inputs, random_inputs
from shardsim.verify.report import Report

_CASES_PER_COMPILE = 48
_BYTES_PER_COMPILE = 256 * 2**20


def check(step_or_plan: OpStep | Plan, *arrays: Any, seed: int = 0, compare_values: bool = True) -> Report:
    """Compares a prediction with what really happens. XLA is told only the layouts that were given.

    Values are computed from `arrays`, or else from inputs generated from `seed`.
    """
    plan = plan_of(step_or_plan)
    report = Report(step_or_plan, plan.policy)
    placement, can_run = _placement(plan, [report])
    can_run = can_run and compare_values and _fits(report, plan)
    with jax.enable_x64(plan.program.x64):
        if isinstance(step_or_plan, OpStep):
            if can_run:
                steps.compare_values([report], [arrays or random_inputs(step_or_plan, seed)], placement)
            steps.compare_with_xla([report], placement)
        else:
            _require_compilable(plan)
            xla = plans.XlaProgram(plan, placement)
            compiled = plans.compare_with_xla(report, xla, placement)
            if can_run:
                three_runs.compare_values(
                    report, xla, compiled, placement, [arrays] if arrays else candidate_inputs(plan, seed)
                )
    return report


def check_all(
    cases: Iterable[OpStep | Plan], *, seed: int = 0, on_progress: Callable[[int], object] = lambda _: None
) -> list[Report]:
    """One report for each case, in order. Steps on the same mesh share compiles.

    `on_progress` is told how many more cases are done.
    """
    reports: list[Report] = []
    alike: defaultdict[tuple[Mesh, bool], list[Report]] = defaultdict(list)
    for case in cases:
        if isinstance(case, OpStep):
            reports.append(Report(case, case.policy))
            alike[case.mesh, needs_x64([tensor.dtype for tensor in case.given])].append(reports[-1])
        else:
            reports.append(check(case, seed=seed))
            on_progress(1)
    for (_, x64), waiting in alike.items():
        for batch in _batches(waiting):
            subjects: list[Any] = [report.subject for report in batch]
            placement, can_run = _placement(subjects[0].plan, batch)
            runnable = [(r, step) for r, step in zip(batch, subjects) if can_run and _fits(r, step.plan)]
            with jax.enable_x64(x64):
                if runnable:
                    steps.compare_values(
                        [r for r, _ in runnable],
                        [random_inputs(step, seed) for _, step in runnable],
                        placement,
                    )
                steps.compare_with_xla(batch, placement)
            on_progress(len(batch))
    return reports


def _batches(reports: Sequence[Report]) -> Iterable[list[Report]]:
    """Of a bounded number of cases and bytes, so that memory stays flat."""

    def share(report: Report) -> float:
        step: Any = report.subject
        held = sum(tensor.local_bytes for tensor in (*step.given, *step.results)) * step.mesh.size
        return max(1 / _CASES_PER_COMPILE, held / _BYTES_PER_COMPILE)

    numbered = zip(itertools.accumulate(map(share, reports)), reports)
    return (
        [report for _, report in group]
        for _, group in itertools.groupby(numbered, lambda pair: int(pair[0] - 1e-9))
    )


def _placement(plan: Plan, reports: Sequence[Report]) -> tuple[Placement, bool]:
    """The devices, and whether they can run the plan as well as compile it."""
    try:
        placement, can_run = devices_for(plan.mesh), True
    except DeviceError as refusal:
        placement, can_run = devices_for(plan.mesh, to_run=False), False
        for report in reports:
            report.note(f"Values were not compared. {refusal}")
    for report in reports:
        report.devices = placement.description
    return placement, can_run


def _require_compilable(plan: Plan) -> None:
    if (source := steps.line_that_aborts_xla(plan)) is not None:
        raise CompileError(
            f"{steps.ABORTS} It is at {source}; a sharding constraint just before it avoids that."
        )


def _fits(report: Report, plan: Plan) -> bool:
    if reason := values.too_large_to_run(plan):
        report.note(reason)
    return reason is None

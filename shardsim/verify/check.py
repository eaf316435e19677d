"""`check` and `check_all`: a prediction's values against one device, and the rest against XLA."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shardsim.errors import CompileError, DeviceError, ShardsimError
from shardsim.layout.mesh import Mesh
from shardsim.planning.infer import OpStep
from shardsim.planning.plan import Plan
from shardsim.rules.named.registry import needs_x64
from shardsim.runtime.devices import Placement, devices_for
from shardsim.runtime.run import plan_of
from shardsim.verify import aborts, memory, plans, steps, three_runs
from shardsim.verify.compiler import Compiled
from shardsim.verify.inputs import candidate_inputs, random_inputs
from shardsim.verify.report import Report
from shardsim.verify.settings import comparing

_RETRIES = 2
_CASES_PER_COMPILE = 48
_BYTES_PER_COMPILE = 256 * 2**20


def check(step_or_plan: OpStep | Plan, *arrays: Any, seed: int = 0, compare_values: bool = True) -> Report:
    """Compares a prediction with what really happens. XLA is told only the layouts that were given.

    Values are computed from `arrays`, or else from inputs generated from `seed`.
    """
    if isinstance(step_or_plan, list | tuple):
        raise ShardsimError("check takes one step or plan. For several, use check_all.")
    plan = plan_of(step_or_plan)
    report = Report(step_or_plan, plan.policy)
    placement, can_run = _placement(plan, [report])
    can_run = can_run and compare_values and _fits(report, plan)
    with comparing(plan.program.x64):
        if isinstance(step_or_plan, OpStep):
            if can_run:
                steps.compare_values([report], [arrays or random_inputs(step_or_plan, seed)], placement)
            steps.compare_with_xla([report], placement)
        else:
            aborts.require_safe(plan)
            xla = plans.XlaProgram(plan, placement)
            compiled = plans.compare_with_xla(report, xla, placement)
            if can_run:
                _compare_plans_values(report, xla, compiled, placement, arrays, seed)
    return report


def _compare_plans_values(
    report: Report,
    xla: plans.XlaProgram,
    compiled: Compiled,
    placement: Placement,
    arrays: Sequence[Any],
    seed: int,
) -> None:
    """A jump in the results could hide a small fault. Other inputs seldom jump too, but a fault stays."""
    compare = functools.partial(three_runs.compare_values, report, xla, compiled, placement)
    if not arrays:
        for retry in range(_RETRIES + 1):
            if not compare(candidate_inputs(xla.plan, seed + retry), may_jump=retry < _RETRIES):
                return
    elif compare([arrays], may_jump=True):
        report.note(
            "On these inputs a few roundings make the results jump, so values agree only roughly. "
            "Check other inputs too."
        )


def check_all(
    cases: Iterable[OpStep | Plan], *, seed: int = 0, on_progress: Callable[[int], object] = lambda _: None
) -> list[Report]:
    """One report for each case, in order. Steps on the same mesh share compiles.

    A case that XLA cannot compile gets a note, and costs no other its report. `on_progress` is told how many
    more cases are done.
    """
    if isinstance(cases, OpStep | Plan):
        raise ShardsimError("check_all takes a list of steps or plans. For one, use check.")
    reports: list[Report] = []
    alike: defaultdict[tuple[Mesh, bool], list[Report]] = defaultdict(list)
    for case in cases:
        if isinstance(case, OpStep):
            reports.append(Report(case, case.policy))
            alike[case.mesh, needs_x64([tensor.dtype for tensor in case.given])].append(reports[-1])
            continue
        try:
            reports.append(check(case, seed=seed))
        except CompileError as error:
            reports.append(Report(case, case.policy, "no devices", notes=[str(error)]))
        on_progress(1)
    for (_, x64), waiting in alike.items():
        for batch in _batches(waiting):
            with comparing(x64):
                _check_together(batch, seed)
            on_progress(len(batch))
    return reports


def _check_together(batch: Sequence[Report], seed: int) -> None:
    def compare_values(reports: Sequence[Report]) -> None:
        steps.compare_values(reports, [random_inputs(report.step, seed) for report in reports], placement)

    placement, can_run = _placement(batch[0].step.plan, batch)
    _sparing_the_rest(compare_values, [each for each in batch if can_run and _fits(each, each.step.plan)])
    _sparing_the_rest(lambda reports: steps.compare_with_xla(reports, placement), batch)


def _sparing_the_rest(compare: Callable[[Sequence[Report]], None], reports: Sequence[Report]) -> None:
    """Halving finds the cases that do not compile."""
    try:
        if reports:
            compare(reports)
    except CompileError as error:
        if not (half := len(reports) // 2):
            return reports[0].note(str(error))
        _sparing_the_rest(compare, reports[:half])
        _sparing_the_rest(compare, reports[half:])


def _batches(reports: Sequence[Report]) -> Iterable[list[Report]]:
    """Of a bounded number of cases and bytes, so that memory stays flat."""

    def share(report: Report) -> float:
        step = report.step
        held = sum(tensor.local_bytes for tensor in (*step.given, *step.results)) * step.mesh.size
        return max(1 / _CASES_PER_COMPILE, held / _BYTES_PER_COMPILE)

    numbered = zip(itertools.accumulate(map(share, reports)), reports)
    return (
        [report for _, report in group]
        for _, group in itertools.groupby(numbered, lambda pair: int(pair[0] - 1e-9))
    )


def _placement(plan: Plan, reports: Sequence[Report]) -> tuple[Placement, bool]:
    """The devices, and whether they can run the plan as well as compile it."""
    aborts.require_safe_names(plan.mesh)
    try:
        placement, can_run = devices_for(plan.mesh), True
    except DeviceError as refusal:
        placement, can_run = devices_for(plan.mesh, to_run=False), False
        for report in reports:
            report.note(f"Values were not compared. {refusal}")
    for report in reports:
        report.devices = placement.description
    return placement, can_run


def _fits(report: Report, plan: Plan) -> bool:
    if reason := memory.too_large_to_run(plan):
        report.note(reason)
    return reason is None

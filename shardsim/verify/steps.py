"""Checks single ops. Many share each compile, which costs far more than any one of them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from shardsim.errors import CompileError
from shardsim.layout.axes import effective
from shardsim.layout.tensor import Tensor
from shardsim.planning.infer import OpStep
from shardsim.planning.step import Collective
from shardsim.runtime.devices import Placement
from shardsim.runtime.hosts import on_host
from shardsim.runtime.run import Runner
from shardsim.verify import reference, values
from shardsim.verify.aborts import require_safe
from shardsim.verify.compiler import compile_on, tensor_like
from shardsim.verify.hlo import Module
from shardsim.verify.hlo_traffic import TrafficReader
from shardsim.verify.padding import told_to_xla
from shardsim.verify.report import Difference, Report, Side


def compare_values(reports: Sequence[Report], inputs: Sequence[Sequence[Any]], placement: Placement) -> None:
    steps = [report.step for report in reports]
    runners = [Runner(step.plan, placement) for step in steps]
    placed = [array for runner, arrays in zip(runners, inputs) for array in runner.place(arrays)]
    every = side_by_side([runner.on_blocks for runner in runners], [len(runner.feeds) for runner in runners])
    in_specs = [feed.spec for runner in runners for feed in runner.feeds]
    out_specs = [result.spec for runner in runners for result in runner.results]
    function = jax.shard_map(
        every, mesh=placement.mesh, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False
    )
    results = iter(compile_on(placement.mesh, function, placed, in_specs).run(placed))
    for report, step, arrays in zip(reports, steps, inputs):
        arrays = [on_host(x) if isinstance(x, jax.Array) else np.asarray(x) for x in arrays]
        is_built_in = reference.is_built_in(step.call)
        error = 0.0 if is_built_in and step.op in reference.EXACT else values.rounding([step.call])
        if not is_built_in:
            report.note(f"{step.op} has no NumPy reference, so its own function on one device stands in.")
        for index, (expected, result) in enumerate(zip(reference.expected(step.call, arrays), results)):
            if found := values.mismatch(
                result, expected, error * max(map(values.magnitude, [expected, *arrays]))
            ):
                report.differences.append(Difference("values", f"output {index} {found}"))
        report.values_match = not report.differences


def compare_with_xla(reports: Sequence[Report], placement: Placement) -> None:
    asked = [(report, step) for report in reports if (step := _question(report))]
    if not asked:
        return
    steps = [step for _, step in asked]
    counts = [len(step.given) for step in steps]
    functions = [
        lambda *arrays, step=step: step.call.primitive.apply(*arrays, **step.attrs) for step in steps
    ]
    compiled = compile_on(
        placement.mesh,
        side_by_side(functions, counts),
        [tensor for step in steps for tensor in step.given],
        [None if step.wanted else tensor.spec for step in steps for tensor in step.given],
        [tensor.spec if step.wanted else None for step in steps for tensor in step.results],
    )
    by_case = _collectives_by_case(compiled.module(), steps)
    if by_case is None:
        for report, _ in asked:
            compare_with_xla([report], placement)
        return
    arguments = iter(compiled.executable.input_shardings[0])
    results = iter(compiled.executable.output_shardings)
    for (report, step), collectives in zip(asked, by_case):
        shardings = [next(arguments) for _ in step.given], [next(results) for _ in step.results]
        stage, chosen = ("given", shardings[0]) if step.wanted else ("results", shardings[1])
        unpadded = getattr(report.subject, stage)
        ours = [
            Tensor.bound(step.mesh, x.shape, y.layout, x.dtype)
            for x, y in zip(unpadded, getattr(step, stage))
        ]
        report.predicted = Side(tuple(ours), step.collectives)
        report.xla = Side(
            tuple(tensor_like(*pair, step.mesh) for pair in zip(unpadded, chosen)), tuple(collectives)
        )
        compare_layouts(report, "input" if step.wanted else "output")
        report.compare_traffic(placement.is_cpu)


def compare_layouts(report: Report, role: str) -> None:
    pairs = list(enumerate(zip(report.predicted.layouts, report.xla.layouts)))
    causes = [
        f"{role} {i} is {ours}, and XLA makes it {theirs}"
        for i, (ours, theirs) in pairs
        if effective(ours.layout) != theirs.layout
    ]
    report.differences += [Difference("layout", cause) for cause in causes]
    report.layouts_match, report.values_compared = not causes, len(pairs)


def _question(report: Report) -> OpStep | None:
    """The step as XLA can be asked it, if it can. The report is told what had to change."""
    step = report.step
    asked = told_to_xla(step)
    if asked is None:
        report.note("XLA was not asked, since jit takes no uneven arguments and no padding fits this op.")
        return None
    told = [axes for tensor in asked.wanted or asked.given for axes in tensor.layout]
    if not all(axis.is_whole for axes in told for axis in axes):
        report.note("XLA was not asked, since jit takes no sub-axes.")
        return None
    try:
        require_safe(OpStep(asked.call, asked.mesh, "xla", asked.given, asked.wanted).plan)
    except CompileError as refusal:
        report.note(str(refusal))
        return None
    if any(tensor.partial for tensor in step.given):
        report.note("jit takes no partial arguments, so XLA is compared from after their psum.")
    if [x.shape for x in asked.given] != [x.shape for x in step.given]:
        sizes = ", ".join(map(str, asked.given))
        report.note(f"jit takes no uneven arguments, so XLA is compared at padded sizes: {sizes}.")
    return asked


def side_by_side(functions: Sequence[Callable[..., Any]], counts: Sequence[int]) -> Callable[..., list[Any]]:
    def every(*arrays: Any) -> list[Any]:
        remaining = iter(arrays)
        return [
            result
            for function, count in zip(functions, counts)
            for result in function(*itertools.islice(remaining, count))
        ]

    return every


def _collectives_by_case(module: Module, steps: Sequence[OpStep]) -> list[list[Collective]] | None:
    """The cases share no data, so a collective belongs to the one whose arguments reach it.

    None if some collective has no such case, or several.
    """
    reader = TrafficReader(module, steps[0].mesh)
    every = reader.of_module()
    if len(steps) == 1:
        return [every]
    case_of_parameter = [case for case, step in enumerate(steps) for _ in step.given]
    cases: dict[str, set[int]] = {}
    found: list[list[Collective]] = [[] for _ in steps]
    for instruction in module.computations[module.entry]:
        reached = cases[instruction.name] = {
            case for name in instruction.operands for case in cases.get(name, ())
        }
        if instruction.opcode == "parameter":
            reached.add(case_of_parameter[int(instruction.require(r"(\d+)"))])
        if collectives := reader.of(instruction):
            if len(reached) != 1:
                return None
            found[min(reached)] += collectives
    return found

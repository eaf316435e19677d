"""Runs a program on one device, from its plan, and as XLA shards it, and finds where they part."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from shardsim.layout.mesh import Mesh
from shardsim.planning.like_xla import plan_like_xla
from shardsim.planning.plan import Plan, PlanStep
from shardsim.planning.strict import plan_strictly
from shardsim.program import rewriting
from shardsim.program.graph import Traced
from shardsim.program.source import Source
from shardsim.program.tracing import trace
from shardsim.runtime.devices import Placement
from shardsim.runtime.hosts import from_every_device, on_host
from shardsim.runtime.run import Runner, tapped
from shardsim.verify import aborts, memory, reference, values
from shardsim.verify.compiler import Compiled, compile_on
from shardsim.verify.plans import XlaProgram
from shardsim.verify.report import Difference, Report

Arrays = Sequence[Any]
_PLAN_ALONE = "XLA's own sharded program {}, so only the plan's values are compared."


def compare_values(
    report: Report,
    xla: XlaProgram,
    compiled: Compiled,
    placement: Placement,
    candidates: Iterable[Arrays],
    may_jump: bool,
) -> bool:
    """True if the runs agree only because results that `may_jump` were allowed to."""
    plan = xla.plan
    runner, alone = Runner(plan, placement), _one_device(report, xla)
    for candidate in candidates:
        inputs = runner.checked(candidate)
        try:
            expected = alone(inputs)
        except jax.errors.JaxRuntimeError as error:
            report.note(f"Values were not compared, since the function fails on one device: {error}")
            return False
        if values.is_finite(expected):
            break
    else:
        report.note(
            "The results hold NaN or infinity on one device too, so comparing them shows less. "
            "XLA's own maximum or minimum across devices drops NaN."
        )
    runs = {"the plan": runner.padded_results(inputs)}
    if placement.is_cpu and aborts.may_hang_on_cpu(plan):
        report.note(_PLAN_ALONE.format("can hang on batches of matrices in this JAX"))
    else:
        try:
            runs["XLA's own sharded program"] = compiled.run(inputs)
        except jax.errors.JaxRuntimeError as error:
            report.note(f"{_PLAN_ALONE.format('fails to run')} {error}")
    allowances = _allowances(plan, inputs, expected, alone)
    faults = _faults(runs, expected, allowed := next(allowances))
    has_jumped = bool(faults) and may_jump and not _faults(runs, expected, next(allowances, allowed))
    if has_jumped:
        faults = {}
    if "the plan" in faults:
        second_opinion = _faults(runs, _one_device(report, xla, is_fused=False)(inputs), allowed)
        if "the plan" not in second_opinion:
            report.note("XLA's fused code is wrong on one device, so the reference there was run op by op.")
            faults = second_opinion
    for name, fault in faults.items():
        source = _first_in_plan(xla, inputs) if name == "the plan" else _first_in_xla(xla, inputs)
        cause = f"under {name}, {fault} from the result on one device"
        report.differences.insert(0, Difference("values", cause, source or PlanStep(plan, -1).source))
    report.values_match = not any(difference.what == "values" for difference in report.differences)
    return has_jumped


def _faults(runs: Mapping[str, Arrays], expected: Arrays, allowed: Sequence[float]) -> dict[str, str]:
    """For each run that is wrong, how its first wrong output differs."""
    faults: dict[str, str] = {}
    for name, results in runs.items():
        for index, row in enumerate(zip(results, expected, allowed)):
            if name not in faults and (text := values.mismatch(*row)):
                faults[name] = f"output {index} {text}"
    return faults


def _alone(xla: XlaProgram) -> tuple[jax.sharding.Mesh, Traced]:
    """A mesh of one device, and the function traced for it."""
    traced, mesh = xla.program.traced, xla.mesh
    assert traced
    one = jax.sharding.Mesh(
        np.reshape(mesh.local_devices[:1], (1,) * mesh.devices.ndim), mesh.axis_names, mesh.axis_types
    )
    again = trace(traced.function, *traced.args, mesh=one).traced
    assert again
    return one, again


def _one_device(
    report: Report, xla: XlaProgram, is_fused: bool = True
) -> Callable[[Arrays], list[np.ndarray]]:
    graph, traced = xla.plan.graph, xla.program.traced
    if graph:
        return lambda inputs: list(map(on_host, graph(*inputs)))
    assert traced
    is_tied = xla.is_tied_to_mesh
    if is_tied:
        report.note(
            "The function names its mesh or uses shard_map, so the reference runs replicated on that mesh."
        )
    mesh, traced = (xla.mesh, traced) if is_tied else _alone(xla)
    compiled = _unsharded(mesh, rewriting.unconstrained(traced), xla, len(xla.out_specs), is_fused)
    return lambda inputs: list(map(on_host, compiled.run(inputs)))


def _unsharded(
    mesh: jax.sharding.Mesh,
    function: Callable[..., Any],
    xla: XlaProgram,
    results: int,
    is_fused: bool,
) -> Compiled:
    in_specs = xla.in_specs if mesh.explicit_axes else [PartitionSpec()] * len(xla.types)
    return compile_on(mesh, function, xla.types, in_specs, [PartitionSpec()] * results, is_fused=is_fused)


def _allowances(
    plan: Plan, inputs: Arrays, expected: Sequence[np.ndarray], alone: Callable[[Arrays], list[np.ndarray]]
) -> Iterator[list[float]]:
    """Rounding in each result, and however much the program magnifies a rounding of its inputs.

    The second has looked further for a jump, as where a ReLU's input is within a rounding of zero.
    """
    if plan.graph and all(
        reference.is_built_in(call.op) and call.op.name in reference.EXACT for call in plan.graph.calls
    ):
        yield [0.0] * len(expected)
        return
    rng, error = np.random.default_rng(0), values.rounding({node.op for node in plan.program.nodes})

    def nudged(x: Any, roundings: int) -> Any:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        step = float(jnp.finfo(x.dtype).eps) * (roundings if x.dtype.itemsize >= 4 else 1)
        return (on_host(x) * (1 + step * rng.integers(-1, 2, x.shape))).astype(x.dtype)

    moves = np.zeros(len(expected))
    for roundings, margin in (1, 16), (32, 8):
        shifts = list(map(values.distance, alone([nudged(x, roundings) for x in inputs]), expected))
        moves = np.maximum(moves, margin * np.nan_to_num(shifts, posinf=0))
        yield [error * values.magnitude(x) + move for x, move in zip(expected, moves)]


def _first_in_xla(xla: XlaProgram, inputs: Arrays) -> Source | None:
    traced = xla.program.traced
    if traced is None or xla.is_tied_to_mesh or not memory.can_keep_every_value(xla.plan):
        return None
    one, again = _alone(xla)
    (function, sources), (reference, its_sources) = map(rewriting.with_intermediates, (traced, again))
    if sources != its_sources:
        return None
    expected = map(on_host, _unsharded(one, reference, xla, len(sources), is_fused=False).run(inputs))
    rows = zip(sources, xla.compile(function, has_own_results=False).run(inputs), expected)
    error = _loose_error(xla.plan)
    return next(
        (source for source, got, want in rows if values.mismatch(got, want, error * values.magnitude(want))),
        None,
    )


def _first_in_plan(xla: XlaProgram, inputs: Arrays) -> Source | None:
    """Each host sees only its own devices' blocks, so the hosts compare what they found."""
    mesh, never = xla.mesh, len(xla.plan.program.nodes)
    node = _first_node_on_this_host(xla.plan, inputs)
    own = dict.fromkeys(mesh.local_devices, np.array(never if node is None else node))
    first = min(map(int, from_every_device(own, list(mesh.devices.flat))))
    return PlanStep(xla.plan, first).source if first < never else None


def _first_node_on_this_host(plan: Plan, inputs: Arrays) -> int | None:
    """Compares each node's first pass with the same program's on one device."""
    program, one = plan.program, Mesh(dict.fromkeys(plan.mesh.axis_names, 1))
    if any(node.manual for node in program.nodes) or not memory.can_keep_every_value(plan):
        return None
    if plan.policy == "strict":
        alone = plan_strictly(program, one, [tensor.on(one) for tensor in plan.arguments.values()])
    else:
        alone = plan_like_xla(program, one, [None] * len(plan.arguments), [None] * len(plan.results))
    tap = functools.partial(
        tapped, values=inputs, wanted={(index, "results") for index in range(len(program.nodes))}
    )
    got, expected, error = tap(plan), tap(alone), _loose_error(plan)
    for place in sorted(got.keys() & expected.keys()):
        step = PlanStep(plan, place[0])
        for position, (tensor, whole) in enumerate(zip(step.results, expected[place][0][0])):
            for device, passes in got[place].items():
                index = [slice(held.start, held.stop) for held in tensor.index_ranges(device)]
                if values.block_distance(passes[0][position], whole, index) > error * values.magnitude(whole):
                    return step.index
    return None


def _loose_error(plan: Plan) -> float:
    """Intermediates may cancel where results do not, so only a clear difference counts."""
    return max(1e-3, 4 * values.rounding({node.op for node in plan.program.nodes}))

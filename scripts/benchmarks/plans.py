"""Whole programs: `predict`, memory and step time, `run` and `check`."""

import resource
import statistics
import time
from typing import Any

import jax
import numpy as np

import shardsim as ss
from benchmarks.programs import CHIP, PROGRAMS, compiled, decoder, large, plan_of
from benchmarks.timing import Row, Rows, contest, seconds

OTHER_MESHES = [
    {"data": data, "model": model} for data, model in [(4, 8), (16, 2), (32, 16), (8, 4), (64, 8)]
]


def _each_further(job: dict[str, Any], program: ss.Program) -> float:
    return statistics.median(seconds(lambda mesh=mesh: plan_of(job, mesh, program)) for mesh in OTHER_MESHES)


def _costs(plan: ss.Plan) -> object:
    return plan.memory.peak, ss.estimate(plan, CHIP).seconds, plan.findings


def predict(size: str) -> Rows:
    job, _ = PROGRAMS[size](), (ss.estimate, ss.Finding)
    start = time.perf_counter()
    plan = plan_of(job)
    first, each = time.perf_counter() - start, _each_further(job, plan.program)
    costing = seconds(lambda: _costs(plan))
    costing_each = statistics.median(
        seconds(lambda mesh=mesh: _costs(plan_of(job, mesh, plan.program))) for mesh in OTHER_MESHES
    )
    vast = seconds(lambda: plan_of(job, {"data": 2048, "model": 32}, plan.program))
    xla, ops = compiled(job, plan), f"{len(plan.steps):,} ops"
    yield Row(f"`predict`, {ops}, with tracing", first, "`jit`'s trace and compile", xla.whole)
    yield Row("... and with memory, time and findings", first + costing, "The same", xla.whole)
    yield Row("Each further mesh", each, "XLA's compile", xla.compiling)
    yield Row("... and with memory, time and findings", costing_each, "The same", xla.compiling)
    yield Row("A mesh of 65,536 devices", vast, "32 to 512 devices", each)


def scaling(size: str) -> Rows:
    def measured(layers: int) -> tuple[float, float, int]:
        job, start = large(layers=layers), time.perf_counter()
        _costs(plan := plan_of(job))
        first = time.perf_counter() - start
        return first, _each_further(job, plan.program), _peak_memory() - before

    layers, before = {"small": 3, "large": 32}[size], _peak_memory()
    (first, each, memory), (deep_first, deep_each, deep_memory) = measured(layers), measured(10 * layers)
    yield Row(f"{10 * layers} layers, the first answer with its costs", deep_first, f"{layers} layers", first)
    yield Row("Each further mesh", deep_each, "The same", each)
    yield f"| Memory | {deep_memory >> 10} MB | The same | {memory >> 10} MB | {deep_memory / memory:.1f}x |"


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def replay(size: str) -> Rows:
    """Both jobs are small enough to run on a laptop."""
    job = {"small": decoder(1, 128, 8, 32), "large": decoder(8, 256, 16, 64)}[size] | {"donate_argnums": ()}
    plan = plan_of(job)
    ops, checking = f"{len(plan.steps):,} ops", seconds(lambda: ss.check(plan))
    xla, mesh = compiled(job, plan), ss.devices_for(plan.mesh).mesh
    yield Row(f"`check`, {ops}", checking, "`jit`'s trace and compile", xla.whole)
    pairs = zip(ss.random_inputs(plan), plan.arguments.values())
    values = jax.tree.structure(job["args"]).unflatten(
        jax.device_put(np.abs(array), tensor.sharding(mesh)) for array, tensor in pairs
    )
    yield contest(
        f"`run`, {ops}",
        lambda: ss.run(plan, *values),
        "XLA's own sharded program",
        lambda: jax.block_until_ready(xla.executable(*values)),
        11,
    )


PARTS = predict, scaling, replay

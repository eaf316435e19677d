"""Times `verify_rule` on a matmul against compiling each of its layouts under `shard_map`.

    python scripts/benchmark_verify_rule.py

The baseline compiles and runs only the rule's distinct answers, and looks for no missed layouts. Both
sides start each round with JAX's caches cleared. Exits with 1 if a ratio is below the target.
"""

import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import shardsim as ss
from shardsim.runtime.arrays import padded_shape

MESHES, SHAPES, ROUNDS, TARGET = ["2x2", "2x3"], [(64, 32), (32, 48)], 3, 4


def strict_merge(x, y):
    return ss.infer("matmul", x, y, mesh=x.mesh)


def compile_each(claims):
    rng = np.random.default_rng(0)
    for mesh, inputs, (output,) in claims:
        function = jax.shard_map(
            lambda x, y, owed=output.partial: jax.lax.psum(x @ y, owed),
            mesh=ss.devices_for(mesh).mesh,
            in_specs=tuple(x.spec for x in inputs),
            out_specs=output.spec,
        )
        x, y = (rng.random(padded_shape(x), np.float32) for x in inputs)
        np.testing.assert_allclose(jax.jit(function)(x, y), x @ y, rtol=1e-4)


def cpu_seconds(function, *args, **kwargs):
    jax.clear_caches()
    start = time.process_time()
    result = function(*args, **kwargs)
    return time.process_time() - start, result


def ratio_for(name, rule):
    ratios = []
    for _ in range(ROUNDS):
        ours, report = cpu_seconds(ss.verify_rule, jnp.matmul, rule, *SHAPES, meshes=MESHES)
        assert report.ok, report
        theirs, _ = cpu_seconds(compile_each, report.checked)
        ratios.append(theirs / ours)
        counts = f"{report.tried} layouts, {len(report.checked)} distinct answers"
        print(f"{name}: {counts}: {ours:.2f} s against {theirs:.2f} s of CPU, {ratios[-1]:.1f}x")
    return statistics.median(ratios)


if __name__ == "__main__":
    medians = {
        name: ratio_for(name, rule) for name, rule in [("factors", "ik,kj->ij"), ("callable", strict_merge)]
    }
    print(f"JAX {jax.__version__}, medians:", ", ".join(f"{name} {x:.1f}x" for name, x in medians.items()))
    sys.exit(min(medians.values()) < TARGET)

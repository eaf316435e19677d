"""Compares predicted memory with XLA's own analysis, on 8 devices: compare_memory.py [FILE.py ...]

Without files it tries small transformers. A file has CASES, a dict of functions that each return
(fn, args, mesh, in_specs). Run it on the newest JAX: on 0.10, the CPU's figure is no reference.
"""

import runpy
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

import shardsim as ss
from shardsim import models

DENSE = models.Transformer(layers=4, width=512, heads=8, kv_heads=4, head_dim=64, hidden=1536, vocab=4096)
SPARSE = DENSE.replace(experts=4, experts_per_token=2)
Case = tuple[str, Any, Sequence[Any], dict[str, int], dict[str, Any]]


def transformers() -> Iterator[Case]:
    """In float32 with written-out attention, since the CPU has neither bfloat16 nor a flash kernel."""
    sizes: dict[str, Any] = {"batch": 32, "sequence": 256, "dtype": "float32"}
    steps = {
        f"remat {remat}, {'scanned' if scan else 'unrolled'}": models.train_step(
            DENSE, **sizes, remat=remat, scan=scan, fused=False
        )
        for remat in ("none", "dots", "full")
        for scan in (True, False)
    }
    steps["accumulated"] = models.train_step(DENSE, **sizes, accumulation=4, fused=False)
    steps["experts"] = models.train_step(SPARSE, **sizes, fused=False, axes=("fsdp", "expert", "tensor"))
    steps["decode"] = models.decode_step(DENSE, **sizes, axes=("data", "fsdp", "tensor"))
    for name, step in steps.items():
        for shape in ((8, 1, 1), (2, 2, 2)):
            yield name, step.fn, step.args, dict(zip(step.axes, shape)), step.options


def from_files(files: Sequence[str]) -> Iterator[Case]:
    for file in files:
        for name, build in runpy.run_path(file)["CASES"].items():
            fn, args, mesh, in_specs = build()
            yield name, fn, args, mesh, {"in_specs": in_specs}


def analysis(fn: Any, args: Sequence[Any], sizes: dict[str, int], options: dict[str, Any]) -> Any:
    mesh = jax.make_mesh(tuple(sizes.values()), tuple(sizes), ss.Mesh(sizes).axis_types)
    ins, outs = (
        jax.tree.map(lambda spec: NamedSharding(mesh, spec), options.get(side))
        for side in ("in_specs", "out_specs")
    )
    jitted = jax.jit(
        fn, in_shardings=ins, out_shardings=outs, donate_argnums=options.get("donate_argnums", ())
    )
    with jax.set_mesh(mesh):
        return jitted.lower(*args).compile().memory_analysis()


def main(files: Sequence[str]) -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    errors, exact = [], 0
    for name, fn, args, mesh, options in from_files(files) if files else transformers():
        ours, xla = ss.predict(fn, *args, mesh=mesh, **options).memory, analysis(fn, args, mesh, options)
        edges = xla.argument_size_in_bytes, xla.output_size_in_bytes, xla.alias_size_in_bytes
        peak = edges[0] + edges[1] - edges[2] + xla.temp_size_in_bytes
        exact += edges == (ours.arguments, ours.outputs, ours.aliased)
        errors.append(ours.peak / peak - 1)
        print(f"{name:28} {ss.Mesh(mesh)!s:28} {ours.peak:>13,} against {peak:>13,} {errors[-1]:+6.1%}")
    sizes = [abs(error) for error in errors]
    print(f"JAX {jax.__version__} on {jax.default_backend()}, {len(errors)} programs")
    print(f"arguments, outputs and aliases: exact in {exact}")
    print(
        f"peak: within 15% in {sum(size <= 0.15 for size in sizes)}, "
        f"mean error {statistics.mean(sizes):.0%}, from {min(errors):+.0%} to {max(errors):+.0%}"
    )


if __name__ == "__main__":
    main(sys.argv[1:])

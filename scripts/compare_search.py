"""Holds searched shardings against hand-written ones, as XLA compiles both.

python scripts/compare_search.py                      # every part
python scripts/compare_search.py recipes suggestions
python scripts/compare_search.py FILE.py:NAME,NAME    # your own recipes for one program

Each search gets the memory of the hungriest recipe, and is compared with the one that sends least.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import shardsim as ss
from shardsim import models
from shardsim.cli.targets import Target, load_target
from shardsim.verify.hlo import parse_module
from shardsim.verify.hlo_traffic import TrafficReader
from shardsim.words import format_bytes

CHIP = "h100-sxm"
DENSE = models.Transformer(
    layers=1, width=2048, heads=16, kv_heads=16, head_dim=128, hidden=8192, vocab=32768
)
SPARSE = DENSE.replace(width=1024, head_dim=64, hidden=4096, vocab=8192, experts=8, experts_per_token=1)


def transformer(model: models.Transformer, batch: int, sequence: int, **mesh: int) -> Target:
    """In float32, since the CPU widens narrower collectives."""
    step = models.train_step(
        model,
        batch=batch,
        sequence=sequence,
        axes=list(mesh),
        remat="none",
        scan=False,
        fused=False,
        dtype="float32",
    )
    return Target(step.fn, step.args, mesh, **step.options)


def convnet(batch: int, side: int, images: P, filters: P) -> Target:
    def loss(weights: Any, x: jax.Array) -> jax.Array:
        for kernel in weights["filters"]:
            x = jax.lax.conv(x, kernel, (1, 1), "SAME")
            x = jax.nn.relu(jax.nn.standardize(x, (0, 2, 3)))
        return jnp.square(x.mean((2, 3)) @ weights["classes"]).mean()

    kernels = [jax.ShapeDtypeStruct((*channels, 3, 3), "f4") for channels in [(128, 64), (256, 128)]]
    weights = {"filters": kernels, "classes": jax.ShapeDtypeStruct((256, 1000), "f4")}
    args = weights, jax.ShapeDtypeStruct((batch, 64, side, side), "f4")
    return Target(
        jax.grad(loss), args, {"data": 2, "model": 4}, ({"filters": filters, "classes": P()}, images)
    )


def families() -> Iterator[tuple[str, list[Target]]]:
    for batch, sequence in [(8, 512), (32, 2048), (256, 512)]:
        meshes = [transformer(DENSE, batch, sequence, fsdp=8 // ways, tensor=ways) for ways in (1, 2, 4)]
        yield f"decoder, {batch} x {sequence} tokens", meshes
    for batch in (8, 64):
        meshes = [transformer(SPARSE, batch, 512, fsdp=8 // ways, expert=ways) for ways in (1, 4, 8)]
        yield f"experts, {batch} x 512 tokens", meshes
    layouts = [(P(("data", "model")), P()), (P("data", None, "model"), P()), (P("data"), P("model"))]
    for batch, side in [(8, 16), (16, 128), (256, 56)]:
        yield f"convnet, {batch} images of {side} x {side}", [convnet(batch, side, *pair) for pair in layouts]


def plan_of(target: Target) -> ss.Plan:
    fn, args, *options = target
    return ss.predict(fn, *args, **dict(zip(Target._fields[2:], options)))


def measured(plan: ss.Plan) -> tuple[float, float]:
    """Bytes sent and FLOPs per device, as XLA compiles the plan's function."""
    mesh, traced = ss.devices_for(plan.mesh, to_run=False).mesh, plan.program.traced
    assert traced
    given = jax.tree.structure(traced.args).unflatten(x.sharding(mesh) for x in plan.arguments.values())
    returned = plan.out_tree.unflatten(x.sharding(mesh) for x in plan.results)
    with jax.set_mesh(mesh):
        jitted = jax.jit(traced.function, in_shardings=given, out_shardings=returned)
        executable = jitted.lower(*traced.args).compile()
    module = parse_module(executable.as_text())
    collectives = TrafficReader(module, plan.mesh).of_computation(module.entry)
    return sum(collective.as_all_reduce for collective in collectives), executable.cost_analysis()["flops"]


def compare(name: str, recipes: Sequence[Target]) -> None:
    plans = [plan_of(recipe) for recipe in recipes]
    sent, flops = min(map(measured, plans))
    memory = max(plan.memory.peak for plan in plans)
    fn, args, *_, donated = recipes[0]
    mesh = plans[0].mesh
    options = {"memory_limit": memory, "donate_argnums": donated, "keep_constraints": False}
    found = ss.search(fn, *args, devices=mesh.size, axes=mesh.axis_names, chip=CHIP, **options)
    own_sent, own_flops = measured(found.plan)
    quickest = min(ss.estimate(plan, CHIP).seconds for plan in plans)
    print(
        f"{name}: best recipe sends {format_bytes(sent)}; found {own_sent / sent:.2f}x the traffic, "
        f"{own_flops / flops:.2f}x the FLOPs, {found.plan.memory.peak / memory:.2f}x the memory, "
        f"{found.estimate.seconds / quickest:.2f}x the estimated time, {len(found.constraints)} constraints",
        flush=True,
    )


def unconstrained(target: Target) -> Target:
    """As if its constraints had never been written."""
    patch = mock.patch("jax.lax.with_sharding_constraint", lambda x, _: x)
    return target._replace(fn=patch(lambda *args: target.fn(*args)))


def suggestions() -> None:
    small = DENSE.replace(layers=2, width=1024, head_dim=64, hidden=4096, vocab=8192)
    by_hand = transformer(small, 16, 256, fsdp=2, tensor=4)
    bare = unconstrained(transformer(small, 16, 256, fsdp=2, tensor=4))  # JAX would reuse the other's traces
    found = ss.suggest(bare.fn, *bare.args, chip=CHIP, **dict(zip(Target._fields[2:], bare[2:])))
    sent = [format_bytes(measured(plan)[0]) for plan in (plan_of(bare), plan_of(by_hand), found.plan)]
    print(f"no constraints: {sent[0]}; the model's own: {sent[1]}; {len(found)} suggested: {sent[2]}")


def recipes() -> None:
    for family in families():
        compare(*family)


def main(parts: Sequence[str]) -> None:
    own = {part.__name__: part for part in (recipes, suggestions)}
    for part in parts or own:
        if part in own:
            own[part]()
        else:
            file, _, names = part.rpartition(":")
            compare(names, [load_target(f"{file}:{name}") for name in names.split(",")])


if __name__ == "__main__":
    main(sys.argv[1:])

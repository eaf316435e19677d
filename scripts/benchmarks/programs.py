"""The programs that are timed, and what a user without shardsim would do with them."""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

import shardsim as ss

MESH, CHIP = {"data": 2, "model": 4}, "tpu-v5p"


def decoder(layers: int, width: int, batch: int, length: int, is_pinned: bool = True) -> dict[str, Any]:
    """An AdamW step of an unrolled decoder, with FSDP over `data` and tensor parallelism over `model`."""

    def normalised(x: jax.Array, gain: jax.Array) -> jax.Array:
        return gain * x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        x = params["table"][tokens]
        for w in params["layers"]:
            x = jax.lax.with_sharding_constraint(x, P("data")) if is_pinned else x
            heads = [
                (normalised(x, w["gain1"]) @ w[f"{name}_in"]).reshape(batch, length, width // 32, 32)
                for name in "qkv"
            ]
            x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ w["attention_out"]
            h = normalised(x, w["gain2"])
            x += (jax.nn.silu(h @ w["gate_in"]) * (h @ w["wide_in"])) @ w["wide_out"]
        return optax.softmax_cross_entropy_with_integer_labels(
            x[:, :-1] @ params["table"].T, tokens[:, 1:]
        ).mean()

    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        updates, state = optax.adamw(1e-3).update(jax.grad(loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    shapes = dict.fromkeys(["q_in", "k_in", "v_in", "attention_out"], (width, width)) | dict.fromkeys(
        ["gain1", "gain2"], (width,)
    )
    shapes |= {"gate_in": (width, 3 * width), "wide_in": (width, 3 * width), "wide_out": (3 * width, width)}
    layer = {name: jax.ShapeDtypeStruct(shape, "f4") for name, shape in shapes.items()}
    params = {"table": jax.ShapeDtypeStruct((8 * width, width), "f4"), "layers": [layer] * layers}
    args = params, jax.eval_shape(optax.adamw(1e-3).init, params), jax.ShapeDtypeStruct((batch, length), "i4")
    specs = [
        ("_in$", P("data", "model")),
        ("_out$|table$", P("model", "data")),
        ("gain", P()),
        ("tokens", P("data")),
    ]
    return {"fn": step, "args": args, "in_specs": specs, "donate_argnums": (0, 1)}


def small(is_pinned: bool = True) -> dict[str, Any]:
    return decoder(1, 256, 64, 64, is_pinned)


def large(is_pinned: bool = True, layers: int = 32) -> dict[str, Any]:
    return decoder(layers, 4096, 64, 1024, is_pinned)


PROGRAMS = {"small": small, "large": large}


def plan_of(job: dict[str, Any], mesh: dict[str, int] = MESH, program: ss.Program | None = None) -> ss.Plan:
    """With its traffic and output layouts worked out, which a plan leaves until they are read."""
    subject = (program,) if program else (job["fn"], *job["args"])
    plan = ss.predict(*subject, mesh=mesh, in_specs=job["in_specs"], donate_argnums=job["donate_argnums"])
    assert plan.bytes_sent and plan.out_specs
    return plan


class Compiled(NamedTuple):
    executable: Any
    whole: float
    """Seconds, with tracing and lowering."""
    compiling: float


def compiled(job: dict[str, Any], plan: ss.Plan) -> Compiled:
    """By `jit`, from cold caches, for the plan's mesh and the layouts of its arguments."""
    mesh = ss.devices_for(plan.mesh, to_run=False).mesh
    shardings = jax.tree.structure(job["args"]).unflatten(x.sharding(mesh) for x in plan.arguments.values())
    jax.clear_caches()
    with jax.set_mesh(mesh):
        start = time.perf_counter()
        lowered = jax.jit(job["fn"], in_shardings=shardings).lower(*job["args"])
        middle = time.perf_counter()
        executable = lowered.compile()
    return Compiled(executable, time.perf_counter() - start, time.perf_counter() - middle)

"""A sweep to copy: a function of your own on every mesh, and what sets the best two apart."""

import jax
import jax.numpy as jnp
import rich
from jax.sharding import PartitionSpec as P

import shardsim as ss
from shardsim.views.cost_text import diff_table, sweep_table


def step(weights, x):
    def loss(weights):
        hidden = jax.lax.with_sharding_constraint(jax.nn.gelu(x @ weights["up"]), P("data", "model"))
        return jnp.square(hidden @ weights["down"] - x).mean()

    return jax.tree.map(lambda weight, grad: weight - 0.01 * grad, weights, jax.grad(loss)(weights))


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


specs = {"up": P("data", "model"), "down": P("model", "data")}
found = ss.sweep(
    step,
    {"up": array(8192, 32768), "down": array(32768, 8192)},
    array(65536, 8192),
    devices=256,
    axes=("data", "model"),
    chip="tpu-v5e",
    in_specs=(specs, P("data")),
    out_specs=specs,
    donate_argnums=0,
)
rich.print(sweep_table(found), diff_table(ss.diff(found[0].plan, found[1].plan, found.chip)))

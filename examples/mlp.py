"""A residual MLP's training step, with FSDP over `data` and tensor parallelism over `model`.

shardsim explain examples/mlp.py:train --mesh data=8,model=4
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

BATCH, WIDTH, HIDDEN, LAYERS = 1024, 256, 1024, 2


def loss(params, x, target):
    for layer in params:
        hidden = jax.nn.gelu(x @ layer["up"])
        x = x + hidden @ layer["down"]
        x = jax.lax.with_sharding_constraint(x, P("data"))
    return jnp.mean((x - target) ** 2)


def step(params, x, target):
    value, grads = jax.value_and_grad(loss)(params, x, target)
    return jax.tree.map(lambda weight, grad: weight - 0.01 * grad, params, grads), value


def train():
    def array(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    params = [{"up": array(WIDTH, HIDDEN), "down": array(HIDDEN, WIDTH)} for _ in range(LAYERS)]
    weights = [("up", P("data", "model")), ("down", P("model", "data"))]
    return {
        "fn": step,
        "args": (params, array(BATCH, WIDTH), array(BATCH, WIDTH)),
        "in_specs": (weights, P("data"), P("data")),
        "donate_argnums": (0,),
    }

"""JAX's transformations and control flow, one at a time."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P
from random_programs import array

from corpus.registry import GRID, case

X, W = array(16, 32), array(32, 32)
DATA, TILED, COLUMNS, ROWS = P("data"), P("data", "model"), P(None, "model"), P("model")


@case
def per_example_gradients():
    return jax.vmap(jax.grad(lambda w, x: jnp.sum(jnp.tanh(x @ w))), (None, 0)), (W, X), (COLUMNS, DATA)


@case
def custom_derivatives():
    @jax.custom_vjp
    def straight_through(x):
        return jnp.round(x)

    straight_through.defvjp(lambda x: (jnp.round(x), x), lambda x, g: (g * (jnp.abs(x) < 1),))
    return jax.grad(lambda w, x: jax.nn.softplus(straight_through(x @ w) @ w.T).sum()), (W, X), (TILED, DATA)


@case
def open_constraint():
    def fn(x, w):
        return lax.with_sharding_constraint(x @ w, P("data", P.UNCONSTRAINED)) @ w.T

    return fn, (X, W), (P(), COLUMNS)


@case
def constraint_chain():
    def fn(x):
        y = jnp.sin(x)
        pinned = lax.with_sharding_constraint(lax.with_sharding_constraint(y, TILED), P("model", "data"))
        return pinned * 2, y + 1

    return fn, (X,), (DATA,)


@case
def nested_jit():
    inner = jax.jit(lambda x, w: x @ w, in_shardings=(DATA, COLUMNS), out_shardings=ROWS)
    return lambda x, w: inner(inner(x, w), w), (X, W), (TILED, ROWS)


@case
def switch():
    def fn(index, x, w):
        return lax.switch(index, [lambda: x, lambda: x @ w, lambda: (x @ w) @ w.T])

    return fn, (array(dtype=jnp.int32), X, W), (P(), TILED, ROWS)


@case
def until_converged():
    def fn(x, w):
        return lax.while_loop(lambda h: jnp.abs(h).max() > 1e-2, lambda h: 0.1 * jnp.tanh(h @ w), x)

    return fn, (X, W), (DATA, TILED)


@case
def batched_while():
    return (
        jax.vmap(lambda x: lax.while_loop(lambda h: jnp.abs(h).sum() > 0.1, lambda h: h / 2, x)),
        (X,),
        (TILED,),
    )


@case
def unrolled_reverse_scan():
    def fn(stack, x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), h.sum(1)), x, stack, reverse=True, unroll=2)

    return fn, (array(5, 32, 32), X), (P(None, "model"), DATA)


@case
def nested_scans():
    def loss(stack, x):
        def block(h, w):
            return lax.fori_loop(
                0, 3, lambda _, h: jnp.tanh(lax.with_sharding_constraint(h, DATA) @ w), h
            ), None

        return jnp.sum(lax.scan(block, x, stack)[0] ** 2)

    return jax.grad(loss), (array(2, 32, 32), X), (P(None, "data", "model"), DATA)


@case
def shard_map_layer():
    @jax.shard_map(in_specs=(P("data", "model"), P("data", "model")), out_specs=P("data", "model"))
    def layer(x, w):
        w = lax.all_gather(w, "data", tiled=True)
        hidden = jnp.tanh(lax.all_gather(x, "model", axis=1, tiled=True) @ w)
        return lax.psum_scatter(hidden @ w.T, "model", scatter_dimension=1, tiled=True)

    return jax.value_and_grad(lambda w, x: jnp.sum(layer(x, w) ** 2)), (W, X), (TILED, DATA)


@case
def shard_map_ring():
    @jax.shard_map(in_specs=ROWS, out_specs=(ROWS, P()))
    def ring(x):
        def turn(_, state):
            total, block = state
            return total + x @ block.T @ block, lax.ppermute(
                block, "model", [(i, (i + 1) % 4) for i in range(4)]
            )

        total = lax.fori_loop(0, 4, turn, (x * lax.axis_index("model"), x))[0]
        return lax.all_to_all(total, "model", 1, 0, tiled=True), lax.pmean(total, "model")

    return ring, (X,), (TILED,)


@case
def shard_map_over_one_axis():
    @jax.shard_map(in_specs=(DATA, P()), out_specs=P(), axis_names={"data"})
    def gram(x, w):
        return lax.psum(x.T @ (x @ w), "data")

    return gram, (X, W), (DATA, COLUMNS)


@case
def explicit_axes():
    def loss(w, x):
        hidden = jnp.tanh(x @ jax.sharding.reshard(w[0], COLUMNS))
        return jnp.sum(jnp.dot(hidden, w[1], out_sharding=DATA) ** 2)

    mesh = AbstractMesh(tuple(GRID.values()), tuple(GRID), (AxisType.Explicit,) * 2)
    return jax.value_and_grad(loss), ([W, W], X), ([TILED, ROWS], DATA), mesh


@case
def sharded_keys():
    def draw(keys):
        return jax.vmap(lambda key: jax.random.uniform(jax.random.split(key)[1], (32,)))(keys).sum(0)

    return draw, (jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 16)),), (DATA,)

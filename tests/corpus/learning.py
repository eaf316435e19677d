"""Training and inference of several model families."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec as P
from random_programs import array

from corpus.registry import case

DATA = P("data")
COLUMNS, ROWS = P(None, "model"), P("model")


def ints(*shape):
    return array(*shape, dtype=jnp.int32)


def linen_gradient(model, loss, *inputs):
    params = jax.eval_shape(model.init, jax.random.key(0), inputs[0])
    return jax.value_and_grad(lambda p, x, *rest: loss(model.apply(p, x), *rest)), (params, *inputs)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@case
def linen_encoder():
    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(64, 32)(tokens) + self.param("position", nn.initializers.normal(), (16, 32))
            x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x = x + nn.Dense(32, name="down")(nn.gelu(nn.Dense(128, name="up")(nn.LayerNorm()(x))))
            return nn.Dense(64, name="head")(x)

    rules = [
        ("(query|key|value|up|head)/kernel", COLUMNS),
        ("(out|down)/kernel|embedding", ROWS),
        (".*", P()),
    ]
    return *linen_gradient(Encoder(), cross_entropy, ints(8, 16), ints(8, 16)), (rules, DATA, DATA)


@case
def linen_unet():
    class UNet(nn.Module):
        @nn.compact
        def __call__(self, x):
            skip = nn.silu(nn.GroupNorm(4)(nn.Conv(16, (3, 3))(x)))
            low = nn.Conv(16, (3, 3), feature_group_count=16)(nn.max_pool(skip, (2, 2), (2, 2)))
            up = nn.ConvTranspose(8, (2, 2), (2, 2))(low)
            return nn.Conv(4, (1, 1))(jnp.concatenate([up, skip], -1))

    return *linen_gradient(UNet(), lambda y: jnp.mean(y**2), array(4, 16, 16, 4)), (P(), P("data", "model"))


@case
def linen_lstm():
    model = nn.RNN(nn.OptimizedLSTMCell(32))
    rules = [("kernel", COLUMNS), ("bias", ROWS)]
    return *linen_gradient(model, lambda y: jnp.mean(y[:, -1] ** 2), array(8, 6, 16)), (rules, DATA)


@case
def equinox_mlp():
    model = eqx.filter_eval_shape(eqx.nn.MLP, 16, 8, 64, 2, key=jax.random.key(0))
    params, static = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def loss(params, x):
        return jnp.mean(jax.vmap(eqx.combine(params, static))(x) ** 2)

    return (
        jax.grad(loss),
        (params, array(32, 16)),
        ([("0/weight", ROWS), ("weight", COLUMNS), (".*", P())], DATA),
    )


@case
def vision_mixer():
    def loss(w, images):
        patches = images.reshape(8, 4, 4, 4, 4, 3).transpose(0, 1, 3, 2, 4, 5).reshape(8, 16, 48) @ w["embed"]
        mixed = patches + jax.nn.gelu(jnp.einsum("bpc,pq->bqc", patches, w["tokens"]))
        return jnp.mean(jax.nn.logsumexp(mixed.mean(1) @ w["head"], -1))

    w = {"embed": array(48, 32), "tokens": array(16, 16), "head": array(32, 12)}
    return jax.grad(loss), (w, array(8, 16, 16, 3)), ({"embed": COLUMNS, "tokens": P(), "head": ROWS}, DATA)


@case
def decode_with_cache():
    def decode(w, keys, values, x, position, key):
        q, k, v = (jnp.einsum("bd,dhe->bhe", x, w[name]) for name in "qkv")
        keys = lax.dynamic_update_slice_in_dim(keys, k[:, None], position, 1)
        values = lax.dynamic_update_slice_in_dim(values, v[:, None], position, 1)
        scores = jnp.where(jnp.arange(32) <= position, jnp.einsum("bhe,bthe->bht", q, keys), -1e9)
        mixed = jnp.einsum("bht,bthe->bhe", jax.nn.softmax(scores), values)
        logits = jnp.einsum("bhe,hev->bv", mixed, w["out"])
        best, ids = lax.top_k(logits, 4)
        return keys, values, jnp.take_along_axis(ids, jax.random.categorical(key, best)[:, None], 1)

    w = dict.fromkeys("qkv", array(32, 4, 8)) | {"out": array(4, 8, 64)}
    cache, cached = array(8, 32, 4, 8), P("data", None, "model")
    args = w, cache, cache, array(8, 32), ints(), jax.eval_shape(jax.random.key, 0)
    return decode, args, (dict.fromkeys("qkv", COLUMNS) | {"out": ROWS}, cached, cached, DATA, P(), P())


@case
def grouped_query_attention():
    def loss(q, k, v):
        return jnp.sum(jax.nn.dot_product_attention(q, k, v, is_causal=True) ** 2)

    args = array(4, 16, 8, 8), array(4, 16, 2, 8), array(4, 16, 2, 8)
    return jax.grad(loss, (0, 1, 2)), args, (P("data", None, "model"), DATA, DATA)


@case
def sorted_experts():
    def route(x, router, experts):
        gates, chosen = lax.top_k(jax.nn.softmax(x @ router), 2)
        order = jnp.argsort(chosen.ravel())
        rows = x[order // 2].reshape(4, 16, 16)
        out = jnp.einsum("ecd,edf->ecf", rows, experts).reshape(64, 16)
        return jnp.zeros_like(x).at[order // 2].add(out * gates.ravel()[order, None])

    return route, (array(32, 16), array(16, 4), array(4, 16, 16)), (DATA, P(), ROWS)


@case
def state_space_model():
    def layer(x, decay, kernel, out):
        x = lax.conv_general_dilated(
            x, kernel, [1], [(3, 0)], dimension_numbers=("NWC", "WIO", "NWC"), feature_group_count=16
        )
        gates = jnp.broadcast_to(jax.nn.sigmoid(decay), x.shape)
        _, h = lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (gates, x), axis=1)
        return h @ out

    args = array(4, 16, 16), array(16), array(4, 1, 16), array(16, 16)
    return layer, args, (P("data", None, "model"), ROWS, P(None, None, "model"), ROWS)


@case
def graph_network():
    def loss(w, nodes, senders, receivers):
        messages = jax.nn.relu(jnp.concatenate([nodes[senders], nodes[receivers]], -1) @ w)
        return jnp.mean((nodes + jax.ops.segment_sum(messages, receivers, 32)) ** 2)

    return jax.grad(loss), (array(32, 16), array(32, 16), ints(128), ints(128)), (COLUMNS, DATA, DATA, DATA)


@case
def recommender():
    def step(tables, w, ids, labels):
        def loss(tables, w):
            features = jnp.stack([table[ids[:, i]] for i, table in enumerate(tables)], 1)
            pairs = jnp.einsum("bie,bje->bij", features, features).reshape(32, 9)
            return optax.sigmoid_binary_cross_entropy(pairs @ w, labels).mean()

        return jax.tree.map(lambda p, g: p - 0.1 * g, (tables, w), jax.grad(loss, (0, 1))(tables, w))

    return step, ([array(64, 8)] * 3, array(9), ints(32, 3), array(32)), (ROWS, P(), DATA, DATA)


@case
def contrastive():
    def loss(w, images, texts):
        a, b = (x @ m / jnp.linalg.norm(x @ m, axis=-1, keepdims=True) for x, m in zip((images, texts), w))
        return cross_entropy(a @ b.T, jnp.arange(32)) + cross_entropy(b @ a.T, jnp.arange(32))

    return jax.grad(loss), ([array(24, 16)] * 2, array(32, 24), array(32, 24)), (COLUMNS, DATA, DATA)


def _optimised(optimizer):
    params = {"up": array(128, 256), "down": array(256, 128)}

    def step(params, state, x):
        grads = jax.grad(lambda p: jnp.mean((jnp.tanh(x @ p["up"]) @ p["down"]) ** 2))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step, (params, jax.eval_shape(optimizer.init, params), array(16, 128))


@case
def clipped_adam():
    rules = [("up", P("data", "model")), ("down", P("model", "data"))]
    return *_optimised(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))), (rules, rules, DATA)


@case
def adafactor():
    return *_optimised(optax.adafactor(1e-2)), ({"up": COLUMNS, "down": ROWS}, P(), DATA)


@case
def accumulated_dropout():
    def step(w, batches, key):
        def loss(w, x, key):
            hidden = jax.nn.relu(x @ w[0]) * jax.random.bernoulli(key, 0.9, (8, 64))
            return jnp.mean((hidden @ w[1]) ** 2)

        def add(total, pair):
            return jax.tree.map(jnp.add, total, jax.grad(jax.checkpoint(loss))(w, *pair)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, w), (batches, jax.random.split(key, 4)))[0]

    args = [array(32, 64), array(64, 32)], array(4, 8, 32), jax.eval_shape(jax.random.key, 0)
    return step, args, ([P("data", "model"), P("model", "data")], P(None, "data"), P())


@case
def mixed_precision():
    def loss(w, x):
        up, down = (m.astype(jnp.bfloat16) for m in w)
        return jnp.mean((jax.nn.relu(x @ up) @ down).astype(jnp.float32) ** 2)

    args = [array(32, 64), array(64, 32)], array(16, 32, dtype=jnp.bfloat16)
    return jax.grad(loss), args, ([P("data", "model"), P("model", "data")], DATA)


@case
def pipeline():
    def run(stages, batches):
        def tick(state, batch):
            state = lax.with_sharding_constraint(jnp.roll(state, 1, 0).at[0].set(batch), P("model", "data"))
            state = jax.vmap(lambda w, x: jnp.tanh(x @ w))(stages, state)
            return state, state[-1]

        return lax.scan(tick, jnp.zeros((4, 8, 16)), batches)[1]

    return run, (array(4, 16, 16), array(6, 8, 16)), (ROWS, P(None, "data"))

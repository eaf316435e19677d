import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardsim as ss

SIDE = 256
MATRIX = SIDE * SIDE * 4
X = jax.ShapeDtypeStruct((SIDE, SIDE), jnp.float32)


def stack(layers):
    return jax.ShapeDtypeStruct((layers, SIDE, SIDE), jnp.float32)


def memory(fn, *args, mesh=None, **options):
    return ss.predict(fn, *args, mesh=mesh or {"x": 1}, **options).memory


def test_a_chain_of_elementwise_ops_stores_nothing():
    found = memory(lambda x: jnp.tanh(x * 2 + 1).sum(), X)
    assert (found.arguments, found.outputs, found.temporaries) == (MATRIX, 4, 0)


def test_a_product_needs_its_operand_and_its_result_at_once_and_no_more():
    def chain(x):
        return (((x @ x) @ x) @ x @ x).sum()

    assert memory(chain, X).temporaries == 2 * MATRIX


def test_a_repeated_product_is_stored_once():
    assert memory(lambda x: ((x @ x) * (x @ x)).sum(), X).temporaries == MATRIX


def test_donation_writes_the_output_over_the_argument():
    kept, donated = (memory(lambda x: x + 1, X, donate_argnums=numbers) for numbers in ((), (0,)))
    assert (kept.peak, kept.aliased, donated.peak, donated.aliased) == (2 * MATRIX, 0, MATRIX, MATRIX)


def test_a_donated_argument_of_another_size_saves_nothing():
    assert memory(lambda x: x[:8] + 1, X, donate_argnums=0).aliased == 0


def test_a_donated_cache_is_updated_in_place_through_a_loop():
    def fill(cache, row):
        return lax.fori_loop(0, 8, lambda i, cache: cache.at[i].set(row), cache)

    assert memory(fill, stack(8), X, donate_argnums=0).peak < 9.1 * MATRIX
    assert memory(fill, stack(8), X).peak >= 17 * MATRIX


@pytest.mark.parametrize("step", [lambda x: x @ x, lambda x: jnp.roll(x, 1, 0) + x, lambda x: x.T + 1])
def test_a_result_cannot_overwrite_what_it_is_still_reading(step):
    def looped(x):
        return lax.fori_loop(0, 9, lambda _, x: step(x), x)

    assert [memory(fn, X, donate_argnums=0).peak // MATRIX for fn in (step, looped)] == [2, 2]


def test_elementwise_work_overwrites_a_carry_even_in_a_branch():
    def looped(x):
        return lax.fori_loop(0, 9, lambda i, x: lax.cond(i > 3, jnp.sin, jnp.cos, x), x)

    assert memory(looped, X, donate_argnums=0).peak // MATRIX == 1


def test_a_donated_cache_that_is_scanned_over_is_held_twice():
    found = memory(lambda cache: lax.map(lambda layer: layer.at[0].set(1), cache), stack(8), donate_argnums=0)
    assert found.aliased == 8 * MATRIX and found.peak >= 16 * MATRIX
    assert found.parts["outputs"] == 8 * MATRIX


def test_a_product_reads_masks_and_regrouped_transposes_from_memory():
    assert memory(lambda x: jnp.tri(SIDE) @ x[0], X).temporaries >= 0.99 * MATRIX
    assert memory(lambda x: x.T @ x[0], X).temporaries < MATRIX / 10
    regrouped = memory(lambda x: x[0, 0] @ x.swapaxes(0, 1).reshape(SIDE, -1), stack(8))
    assert regrouped.temporaries >= 7.9 * MATRIX


def test_an_unwritten_output_lends_its_buffer():
    assert memory(lambda x: (x @ x).sum(0) @ x * x, X).temporaries < MATRIX / 10


@pytest.mark.parametrize("scan", [True, False])
def test_remat_keeps_one_input_for_each_layer(scan):
    def activations(wrap, layers):
        layer = wrap(lambda x, w: (jnp.tanh(jnp.tanh(jnp.tanh(x @ w) @ w) @ w), None))

        def loss(x, ws):
            if scan:
                return lax.scan(layer, x, ws)[0].sum()
            for w in ws:
                x, _ = layer(x, w)
            return x.sum()

        return memory(jax.grad(loss), X, stack(layers) if scan else [X] * layers).activations

    def for_each_layer(wrap):
        return (activations(wrap, 12) - activations(wrap, 4)) / 8 / MATRIX

    assert for_each_layer(jax.checkpoint) == 1
    assert for_each_layer(lambda layer: layer) >= 3


def test_uneven_shards_count_their_padding():
    odd = jax.ShapeDtypeStruct((9, 100), jnp.float32)
    assert memory(jnp.sum, odd, mesh={"x": 8}, in_specs=P("x")).arguments == 2 * 100 * 4


def test_a_gathered_weight_is_told_apart_with_its_line():
    def layer(x, w):
        return lax.with_sharding_constraint(x @ w, P("x"))

    found = memory(layer, X, X, mesh={"x": 8}, in_specs=P("x"))
    (largest,) = found.largest(1)
    assert (largest.part, largest.bytes, str(largest.tensor)) == ("gathered weights", MATRIX, "f32[256,256]")
    assert largest.source.line == layer.__code__.co_firstlineno + 1 == found.peak_source.line
    assert found.by_argument == {"x": MATRIX // 8, "w": MATRIX // 8}
    assert found.parts["outputs"] == MATRIX // 8
    assert found.timeline.max() == found.peak == MATRIX + 3 * MATRIX // 8


def test_only_one_branch_is_live_at_a_time():
    def either(flag, x):
        return lax.cond(flag, lambda: (x @ x).sum(), lambda: (x.T @ x).max())

    assert MATRIX <= memory(either, True, X).temporaries < 1.1 * MATRIX


def test_an_array_that_the_function_closes_over_takes_room():
    table = np.ones((SIDE, SIDE), np.float32)
    assert memory(lambda x: (x * table).sum(), X).parts["constants"] == MATRIX


def test_a_narrow_fit_is_flagged():
    plan = ss.predict(jnp.sin, X, mesh={"x": 1})
    found = [ss.estimate(plan, ss.CHIPS["h200"].replace(memory=room * MATRIX)) for room in (1.9, 2.1, 3)]
    assert [(each.fits, len(each.caveats)) for each in found] == [(False, 0), (True, 1), (True, 0)]


def test_xla_holds_a_scanned_cache_and_a_stencil_twice_too():
    def cached(cache):
        return lax.map(lambda layer: layer @ layer, cache)

    def smoothed(x):
        return lax.fori_loop(0, 9, lambda _, x: jnp.roll(x, 1, 0) + x, x)

    for fn, given in ((cached, stack(32)), (smoothed, X)):
        xla = jax.jit(fn, donate_argnums=0).lower(given).compile().memory_analysis()
        assert memory(fn, given, donate_argnums=0).temporaries == pytest.approx(
            xla.temp_size_in_bytes, rel=0.1
        )


def test_agrees_with_xla():
    def step(params, x, unused):
        value, grads = jax.value_and_grad(lambda ws: (jnp.tanh(x @ ws[0]) @ ws[1]).var())(params)
        return [w - g for w, g in zip(params, grads)], value

    args = [X, X], jax.ShapeDtypeStruct((4096, SIDE), jnp.float32), X
    sizes, specs = {"data": 2, "model": 2}, ([P(None, "model"), P("model")], P("data"), P())
    ours = memory(step, *args, mesh=sizes, in_specs=specs, donate_argnums=0)
    mesh = ss.devices_for(ss.Mesh(sizes)).mesh
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    xla = jax.jit(step, in_shardings=shardings, donate_argnums=0).lower(*args).compile().memory_analysis()
    edges = xla.argument_size_in_bytes, xla.output_size_in_bytes, xla.alias_size_in_bytes
    assert (ours.arguments, ours.outputs, ours.aliased) == edges
    if jax.__version_info__ >= (0, 12):  # before, the CPU's temporaries are no reference
        assert ours.peak == pytest.approx(edges[0] + edges[1] - edges[2] + xla.temp_size_in_bytes, rel=0.3)

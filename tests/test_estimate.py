import tracemalloc

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardsim as ss

N = 1024
PRODUCT, MATRIX = 2 * N**3, 2 * N * N
X = jax.ShapeDtypeStruct((N, N), jnp.bfloat16)
PERFECT = ss.Efficiency(matmul=1, kernel=1, memory=1, link=1, network=1, overlap=1, pipelining=1e-9)
INSTANT = {"hop_seconds": 0, "network_seconds": 0, "launch_seconds": 0}
SWITCHED = ss.Chip("switched", 1e12, 1e9, 1e11, 1e10, 1e9, domain=8, efficiency=PERFECT, **INSTANT)
TORUS = SWITCHED.replace(torus=(16, 16, 16), wrap=4, domain=4096)
pin = lax.with_sharding_constraint


def timed(fn, *args, chip=SWITCHED, mesh=None, **options):
    return ss.estimate(ss.predict(fn, *args, mesh=mesh or {"x": 1}, **options), chip)


def gathering(mesh, axis, chip):
    return timed(lambda x: pin(x, P()), X, chip=chip, mesh=mesh, in_specs=P(axis)).communication


def test_a_large_product_waits_for_the_matrix_unit():
    found = timed(jnp.matmul, X, X)
    assert (found.seconds, found.bound, found.mfu) == (
        pytest.approx(PRODUCT / 1e12),
        "compute",
        pytest.approx(1),
    )


def test_a_thin_product_waits_for_memory():
    found = timed(jnp.matmul, jax.ShapeDtypeStruct((1, N), jnp.bfloat16), X)
    assert (found.seconds, found.bound) == (pytest.approx((MATRIX + 4 * N) / 1e11), "memory")


def test_a_fused_group_reads_and_writes_each_array_once():
    def siblings(x):
        shared = jnp.exp(x * 2 + 1)
        return shared + 1, shared * 3

    assert timed(siblings, X).seconds == pytest.approx(3 * MATRIX / 1e11)


def test_a_product_is_padded_to_the_matrix_unit():
    narrow = jax.ShapeDtypeStruct((N, 64), jnp.bfloat16)
    assert timed(lambda x: x @ x.T, narrow).mfu == pytest.approx(0.5)


def test_a_convolution_counts_its_window():
    image, kernel = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(8, 16, 32, 32), (4, 16, 3, 3)])
    found = timed(
        lambda x, w: lax.conv(x, w, (1, 1), "SAME"), image, kernel, mesh={"x": 4}, in_specs=(P("x"), P())
    )
    assert found.model_flops == 4 * found.flops == 2 * (8 * 4 * 32 * 32) * (16 * 3 * 3)


def test_loops_multiply_and_a_cond_takes_its_costliest_branch():
    def looped(flag, x):
        def body(x, _):
            return lax.cond(flag, lambda: x @ x @ x, lambda: x @ x), None

        return lax.scan(body, x, length=5)[0]

    assert timed(looped, True, X).flops == 10 * PRODUCT


def test_recomputation_costs_time_but_is_no_model_flop():
    def gradient(wrap):
        return timed(jax.value_and_grad(wrap(lambda w, x: jnp.sin(x @ w).sum())), X, X)

    plain, recomputed = gradient(lambda f: f), gradient(jax.checkpoint)
    assert (plain.flops, recomputed.flops) == (2 * PRODUCT, 3 * PRODUCT)
    assert plain.model_flops == recomputed.model_flops


def test_inside_shard_map_every_device_adds_its_flops():
    local = jax.shard_map(jnp.matmul, in_specs=(P("x"), P()), out_specs=P("x"))
    assert timed(local, X, X, mesh={"x": 4}, in_specs=(P("x"), P())).model_flops == PRODUCT


@pytest.mark.parametrize(
    ("mesh", "axis", "chip", "seconds_per_byte"),
    [
        ({"x": 8}, "x", SWITCHED, 7 / 8 / 1e10),
        ({"x": 4, "y": 8}, "y", SWITCHED, 7 / 8 / 1e10),  # the minor axis stays in a node
        ({"x": 4, "y": 8}, "x", SWITCHED, 3 / 4 / 1e9),  # one card for each group
        ({"x": 32}, "x", SWITCHED, 3 / 4 / 8e9),  # eight cards share the load
        ({"x": 64}, "x", TORUS, 63 / 64 / 6e10),  # three rings, both ways
        ({"x": 16, "y": 4}, "y", TORUS, 3 / 4 / 2e10),  # one ring
        ({"x": 8}, "x", TORUS, 7 / 8 / 3e10),  # 2x2x2 has no wraparound
        ({"x": 2, "y": 64}, "x", TORUS.replace(domain=64), 1 / 2 / 1e9),  # two slices
    ],
)
def test_a_gather_takes_the_wires_that_its_axis_sits_on(mesh, axis, chip, seconds_per_byte):
    assert gathering(mesh, axis, chip) == pytest.approx(MATRIX * seconds_per_byte)


def test_latency_grows_with_the_ring():
    slow = SWITCHED.replace(hop_seconds=1)
    assert [round(gathering({"x": size}, "x", slow)) for size in (2, 8)] == [1, 7]


def test_a_gathered_weight_hides_behind_compute_but_an_activation_does_not():
    def two_layers(x, w):
        return pin(pin(x @ w, P("x")) @ w, P("x"))

    fast = SWITCHED.replace(link_bandwidth=1e11)
    weights = timed(two_layers, X, X, chip=fast, mesh={"x": 2}, in_specs=P("x"))
    assert weights.communication > 0
    assert weights.exposed_communication == pytest.approx(0, abs=1e-12)
    specs = P(None, "x"), P("x")
    sums = timed(lambda x, w: pin(x @ w, P()) @ x, X, X, chip=fast, mesh={"x": 2}, in_specs=specs)
    assert sums.by_collective["all-reduce(x)"] > 0.99 * MATRIX / 1e11


def test_collectives_that_outlast_the_compute_bound_the_step():
    slow = SWITCHED.replace(link_bandwidth=1e8)
    found = timed(lambda x, w: pin(x @ w, P("x")), X, X, chip=slow, mesh={"x": 2}, in_specs=P("x"))
    assert (found.bound, found.seconds) == ("communication", pytest.approx(found.communication))
    assert sum(found.by_source.values()) == pytest.approx(found.seconds)


def test_partial_terms_of_one_sum_are_reduced_once():
    specs = P(None, "x"), P("x"), P("x")
    found = timed(lambda x, v, w: x @ v + x @ w, X, X, X, mesh={"x": 2}, in_specs=specs)
    assert found.communication == pytest.approx(MATRIX / 1e10)


def test_fits_compares_the_peak_with_the_chip():
    plan = ss.predict(jnp.matmul, X, X, mesh={"x": 1})
    verdicts = [ss.estimate(plan, SWITCHED.replace(memory=3 * MATRIX + slack)).fits for slack in (0, -1)]
    assert verdicts == [True, False]


def test_says_what_it_cannot_time():
    def unbounded(x):
        return lax.while_loop(lambda x: x.sum() < 9, jnp.sort, x)

    caveats = " ".join(timed(unbounded, X).caveats)
    assert "trip count is unknown" in caveats
    assert "sort is timed by its bytes" in caveats
    assert timed(jnp.matmul, X, X).caveats == ()


def test_needs_a_plan():
    with pytest.raises(ss.ShardsimError, match="Call predict first"):
        ss.estimate(jnp.matmul, "tpu-v5p")


def test_a_long_sum_takes_no_more_room_to_estimate_than_its_length():
    def room(terms):
        plan = ss.predict(sum, [jax.ShapeDtypeStruct((8,), jnp.float32)] * terms, mesh={"x": 1})
        tracemalloc.start()
        ss.estimate(plan, "h200")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert room(500) < 20 * room(50)

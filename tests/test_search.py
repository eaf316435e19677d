import functools
import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy import optimize

import shardsim as ss
from shardsim.cost.chip_files import chip_of
from shardsim.explore.search.answer import patterns_for
from shardsim.explore.search.groups import groups_of
from shardsim.program.constraining import Site, can_constrain, constrained

GRID = {"x": 2, "y": 2}
CHIP = "h100-sxm"
# On this chip, arrays small enough to run in a test cost what large ones do on a real one.
NO_LATENCY = chip_of(CHIP).replace(hop_seconds=1e-13, launch_seconds=1e-13, tile=1, flops=1e13)


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def mlp(x, up, down):
    return jax.nn.relu(x @ up) @ down


def block(x, w):
    return x + jax.nn.relu(x @ w["up"]) @ w["down"]


def unrolled(layers, x):
    return functools.reduce(block, layers, x)


def scanned(layers, x):
    return jax.lax.scan(lambda x, w: (jax.checkpoint(block)(x, w), None), x, layers)[0]


def training(batch, width, depth=2, network=unrolled):
    def step(params, momentum, x):
        loss, grads = jax.value_and_grad(lambda params: jnp.square(network(params, x)).mean())(params)
        momentum = jax.tree.map(lambda old, new: 0.9 * old + new, momentum, grads)
        return jax.tree.map(lambda w, change: w - 0.01 * change, params, momentum), momentum, loss

    lead = (depth,) if network is scanned else ()
    layer = {"up": array(*lead, width, 4 * width), "down": array(*lead, 4 * width, width)}
    params = layer if lead else [layer] * depth
    return step, params, params, array(batch, width)


def kinds(plan):
    return {collective.kind for collective in plan.collectives if collective.bytes_sent > 100}


def matrix_specs():
    """Every way to lay a matrix out on GRID, the orders of two axes on one dimension included."""
    entries = [None, "x", "y", ("x", "y"), ("y", "x")]
    pairs = itertools.product(entries, repeat=2)
    return [P(a, b) for a, b in pairs if set(a or ()).isdisjoint(b or ())]


def values_for(args):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: random.normal(0, 0.1, leaf.shape).astype(leaf.dtype), args)


# Optimality and discoveries


@pytest.mark.parametrize("batch, width, hidden", [(8192, 512, 512), (512, 4096, 16384)])
def test_nothing_enumerated_beats_the_search(batch, width, hidden):
    args = array(batch, width), array(width, hidden), array(hidden, width)
    program = ss.trace(mlp, *args, mesh=GRID)
    every = itertools.product(matrix_specs(), repeat=3)
    plans = (ss.predict(program, mesh=GRID, in_specs=specs, out_specs=specs[0]) for specs in every)
    times = [ss.estimate(plan, CHIP).seconds for plan in plans]

    found = ss.search(mlp, *args, mesh=GRID, chip=CHIP, donate_argnums=0, tolerance=0)
    assert max(times) > 2 * min(times)
    assert found.estimate.seconds <= min(times) * 1.002


def test_the_optimum_under_each_memory_limit():
    args = array(4096, 1024), array(1024, 2048)
    program = ss.trace(jnp.matmul, *args, mesh=GRID)
    every = itertools.product(matrix_specs(), repeat=2)
    plans = [ss.predict(program, mesh=GRID, in_specs=(P("x"), w), out_specs=out) for w, out in every]
    figures = {(plan.memory.peak, ss.estimate(plan, CHIP).seconds) for plan in plans}
    for limit in sorted({peak for peak, _ in figures})[:4]:
        options = {"in_specs": (P("x"), None), "memory_limit": limit, "tolerance": 0}
        found = ss.search(jnp.matmul, *args, mesh=GRID, chip=CHIP, **options)
        assert found.plan.memory.peak <= limit
        assert found.estimate.seconds <= min(time for peak, time in figures if peak <= limit) * 1.002


def test_a_large_batch_discovers_data_parallelism():
    found = ss.search(*training(2**18, 512), mesh={"x": 8}, chip=CHIP, donate_argnums=(0, 1))
    assert found.in_specs[2] == P("x")
    assert set(jax.tree.leaves(found.in_specs[:2])) == {P()}
    assert kinds(found.plan) == {"all-reduce"}


def test_short_memory_discovers_fsdp():
    work = training(2**15, 2048, depth=16, network=scanned)
    found = ss.search(*work, mesh={"x": 8}, chip=CHIP, donate_argnums=(0, 1), memory_limit="2.5GB")
    assert found.in_specs[2] == P("x")
    assert all("x" in spec for spec in jax.tree.leaves(found.in_specs[:2]))
    assert kinds(found.plan) == {"all-gather", "reduce-scatter"}
    assert found.plan.memory.peak <= 2.5e9


def test_a_small_batch_discovers_tensor_parallelism():
    found = ss.search(*training(256, 8192), mesh={"x": 8}, chip=CHIP, donate_argnums=(0, 1))
    assert found.in_specs[0] == [{"up": P(None, "x"), "down": P("x")}] * 2
    assert kinds(found.plan) == {"all-reduce"}


def test_tolerance_gives_up_a_little_time_for_less_traffic():
    options = {"mesh": {"x": 8}, "chip": CHIP, "donate_argnums": (0, 1)}
    fastest = ss.search(*training(2**17, 2048), tolerance=0, **options)
    leanest = ss.search(*training(2**17, 2048), **options)
    assert leanest.traffic < 0.8 * fastest.traffic
    assert fastest.estimate.seconds < leanest.estimate.seconds <= 1.05 * fastest.estimate.seconds
    assert re.match(r"only \d\.\d% faster, and sends .* more", leanest.runners_up[0].reason)


@pytest.mark.parametrize("chip", [CHIP, "tpu-v5p"])
def test_microseconds_of_latency_do_not_buy_more_traffic_or_repeated_work(chip):
    def loss(kernels, x):
        for kernel in kernels:
            x = jax.nn.relu(jax.nn.standardize(jax.lax.conv(x, kernel, (1, 1), "SAME"), (0, 2, 3)))
        return x.mean()

    args = [array(32, 16, 3, 3), array(48, 32, 3, 3)], array(32, 16, 24, 24)
    by_batch = ss.predict(jax.grad(loss), *args, mesh={"x": 8}, in_specs=(P(), P("x")))
    limit = 1.5 * by_batch.memory.peak
    found = ss.search(jax.grad(loss), *args, mesh={"x": 8}, chip=chip, memory_limit=limit)
    assert found.in_specs[1] == P("x")
    assert found.plan.bytes_sent <= by_batch.bytes_sent


def test_more_layers_make_no_more_choices():
    programs = [ss.trace(*training(64, 32, depth), mesh=GRID) for depth in (12, 24)]
    shallow, deep = (len(groups_of(program, {}, []).choices) for program in programs)
    assert shallow == deep < 12


# The answer in JAX's hands


@pytest.mark.parametrize("network", [unrolled, scanned])
def test_xla_follows_the_plan_and_the_values_are_unchanged(network):
    step, *args = training(64, 32, network=network)
    fixed = [("up", P(*[None] * (network is scanned), "x", "y")), ("down", P())]
    options = {"in_specs": (fixed, None, P(None, "x")), "donate_argnums": (0, 1)}
    found = ss.search(step, *args, mesh=GRID, chip=NO_LATENCY, tolerance=0, **options)
    report = ss.check(found.plan)
    assert (report.values_match, report.layouts_match, report.traffic_matches) == (True, True, True), report
    values = values_for(args)
    with jax.set_mesh(ss.devices_for(found.plan.mesh).mesh):
        results = jax.jit(found.fn, in_shardings=found.in_specs)(*values)
    jax.tree.map(lambda got, want: np.testing.assert_allclose(got, want, atol=1e-6), results, step(*values))
    for result, given in zip(jax.tree.leaves(results[:2]), found.plan.arguments.values()):
        assert result.sharding.is_equivalent_to(given.sharding(result.sharding.mesh), result.ndim)


def test_constraints_reach_into_loops_and_rematerialised_blocks():
    step, *args = training(64, 32, network=scanned)
    program = ss.trace(step, *args, mesh=GRID)
    every = (Site(index, operand) for index in range(len(program.nodes)) for operand in (0, None))
    sites = [site for site in every if program.nodes[site.node].inputs and can_constrain(program, site)]
    specs = {site: P("y") for site in sites if program.types[site.value(program)].shape}
    plan = ss.predict(constrained(program, specs, [None] * 5), *args, mesh=GRID)
    added = [step for step in plan.steps if step.op == "sharding_constraint"]
    assert len(added) == len(specs)
    assert {step.node.origin.is_backward for step in added if step.node.scope.trips == 2} == {False, True}


def test_the_function_needs_no_mesh_context():
    step, *args = training(64, 32, depth=1)
    found = ss.search(step, *args, devices=2, chip=NO_LATENCY, donate_argnums=(0, 1))
    mesh = ss.devices_for(found.plan.mesh).mesh
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), found.in_specs)
    loss = jax.jit(found.fn, in_shardings=shardings)(*(values := values_for(args)))[2]
    np.testing.assert_allclose(loss, step(*values)[2], rtol=1e-5)


def test_the_function_is_traced_once_for_all_meshes():
    calls = []

    def counted(x, up, down):
        calls.append(x)
        return mlp(x, up, down)

    args = array(6, 4096), array(4096, 4098), array(4098, 4096)
    found = ss.search(counted, *args, devices=4, chip=NO_LATENCY, out_specs=P())
    assert (found.mesh, len(calls)) == (GRID, 1)
    assert ss.check(found.plan, compare_values=False).layouts_match


def test_fixed_layouts_stay_fixed():
    def pinned(x, up, down):
        return jax.lax.with_sharding_constraint(x @ up, P("y", "x")) @ down

    args = array(512, 256), array(256, 1024), array(1024, 256)
    options = {"mesh": GRID, "chip": CHIP, "in_specs": (None, P("y"), None), "out_specs": P(None, "x")}
    found = ss.search(pinned, *args, **options)
    assert (found.in_specs[1], found.plan.out_specs) == (P("y"), P(None, "x"))

    def is_pinned(plan):
        return P("y", "x") in [
            step.results[0].spec for step in plan.steps if step.op == "sharding_constraint"
        ]

    assert is_pinned(found.plan)
    assert not is_pinned(ss.search(pinned, *args, keep_constraints=False, **options).plan)


def test_the_text_gives_the_same_layouts_and_names_each_line():
    step, *args = training(4096, 1024)
    found = ss.search(step, *args, mesh=GRID, chip=CHIP, in_specs=(None, None, P(None, "x")))
    exec(found.to_code(), pasted := {"P": P})
    again = ss.predict(found.fn, *args, mesh=pasted["mesh"], in_specs=pasted["in_specs"])
    assert again.arguments == found.plan.arguments
    assert again.collectives == found.plan.collectives
    assert found.constraints
    assert all(f"# test_search.py:{c.source.line}, on " in str(found) for c in found.constraints)
    assert json.loads(json.dumps(found.to_dict()))["format"] == 1


def test_patterns_tell_apart_paths_that_end_alike():
    specs = {"a/0/w": P("x"), "a/1/w": P("y"), "b/0/w": P("x"), "w": P(), "c/7/b.(": P(), "c/8/b.(": P()}
    patterns = patterns_for(specs)
    assert len(patterns) == 3
    for path, spec in specs.items():
        assert [found for pattern, found in patterns if re.search(pattern, path)] == [spec]


def test_arguments_may_hold_other_things_than_arrays():
    def apply(model, x):
        return model["activation"](x @ model["weight"]) * 2

    model = {"activation": jax.nn.relu, "weight": array(4096, 4096)}
    found = ss.search(apply, model, array(8, 4096), devices=4, chip=CHIP)
    assert found.in_specs[0] == {"activation": None, "weight": P(None, "x")}


def test_a_static_number_cannot_change_after_the_search():
    def repeated(x, times):
        return functools.reduce(lambda y, _: y @ x, range(times), x)

    found = ss.search(repeated, array(8, 8), 2, devices=2, chip=CHIP)
    assert jax.eval_shape(lambda x: found.fn(x, 2), array(8, 8)).shape == (8, 8)
    with pytest.raises(ss.ShapeError, match="made for times=2, and got 3"):
        found.fn(np.ones((8, 8), "f4"), 3)


def test_one_device_and_scalars_need_no_choices():
    assert ss.search(mlp, *[array(8, 8)] * 3, devices=1, chip=CHIP).mesh == {"x": 1}
    assert ss.search(jnp.sin, array(), devices=4, chip=CHIP).in_specs == (P(),)


def test_the_function_refuses_other_shapes_and_explicit_axes():
    found = ss.search(mlp, *[array(8, 8)] * 3, devices=2, chip=CHIP)
    with pytest.raises(ss.ShapeError, match=r"made for up of float32\[8, 8\], and got float32\[8, 4\]"):
        jax.eval_shape(found.fn, array(8, 8), array(8, 4), array(4, 8))
    with pytest.raises(ss.ShardingError, match="mesh of Auto axes"):
        ss.trace(found.fn, *[array(8, 8)] * 3, mesh=ss.Mesh(found.mesh, explicit=["x"]))
    with pytest.raises(ss.ShapeError, match="made for 3 arrays, and got 1"):
        jax.eval_shape(found.fn, array(8, 8))


# Runners-up and limits


def test_each_other_mesh_has_a_reason():
    args = array(4100, 1024), array(1024, 1024), array(1024, 1024)
    found = ss.search(mlp, *args, devices=8, axes=("a", "b"), chip=CHIP, in_specs=(P("a"), None, None))
    reasons = {runner.mesh["a"]: runner.reason for runner in found.runners_up}
    assert {*reasons, found.mesh["a"]} == {1, 2, 4, 8}
    assert "cannot split 8 ways" in reasons[8]


def test_when_nothing_fits_it_names_a_limit_that_does():
    search = functools.partial(
        ss.search, *training(2**16, 256, 1), devices=4, chip=CHIP, donate_argnums=(0, 1)
    )
    with pytest.raises(ss.NothingFits, match="Nothing fits in 1 MB per device") as raised:
        search(memory_limit="1MB")
    least = raised.value.least_memory
    assert f"{least:,} bytes" in str(raised.value)
    assert search(memory_limit=least).plan.memory.peak <= least < search().plan.memory.peak


def test_the_solver_is_given_no_entries_too_small_to_matter(monkeypatch):
    """With them it never finished on a large program that fits nowhere."""
    least, milp = [], optimize.milp

    def watched(*args, constraints, **options):
        least.extend(np.abs(rows.data[rows.data != 0]).min(initial=1) for rows, _, _ in constraints)
        return milp(*args, constraints=constraints, **options)

    monkeypatch.setattr(optimize, "milp", watched)
    with pytest.raises(ss.NothingFits):
        ss.search(*training(2**16, 256, 1), devices=4, chip=CHIP, memory_limit="1MB")
    assert min(least) >= 1e-6


def test_a_function_that_names_other_axes_is_told_how_to_give_them():
    with pytest.raises(ss.ShardingError, match=r"axis: data .*axes="):
        ss.search(lambda x: jax.lax.with_sharding_constraint(x, P("data")), array(8), devices=4, chip=CHIP)


def test_a_time_limit_returns_the_best_so_far():
    seen = []
    options = {"devices": 16, "chip": CHIP, "progress": lambda *counts: seen.append(counts)}
    found = ss.search(*training(4096, 1024), time_limit=1e-6, **options)
    assert (found.is_complete, found.mesh, found.estimate.fits) == (False, {"x": 16}, True)
    assert {runner.reason for runner in found.runners_up} == {"the time limit came first"}
    assert seen == sorted(seen) != []


def by_hand(x, up, down):
    return jax.shard_map(lambda block: block * 2, in_specs=P("x"), out_specs=P("x"))(x) @ up @ down


def test_shard_map_is_searched_around_on_its_own_mesh():
    args = array(4096, 64), array(64, 4096), array(4096, 64)
    assert ss.search(by_hand, *args, mesh={"x": 4}, chip=CHIP).plan.bytes_sent == 0
    with pytest.raises(ss.ShardsimError, match="Pass mesh= in place of devices="):
        ss.search(by_hand, *args, devices=4, chip=CHIP)


def test_the_axes_that_a_shard_map_leaves_automatic_are_chosen_for_its_inside():
    def inside(*args):
        specs = P("x"), P(), P()
        return jax.shard_map(mlp, in_specs=specs, out_specs=P("x"), axis_names={"x"})(*args)

    args = array(64, 8192), array(8192, 32768), array(32768, 8192)
    assert ss.search(inside, *args, mesh=GRID, chip=CHIP).in_specs[1:] == (P(None, "y"), P("y"))


def test_an_inner_jit_with_bare_specs_runs_on_the_callers_devices():
    inner = jax.jit(jnp.matmul, in_shardings=(P("x"), P(None, "y")))
    found = ss.search(lambda x, w: inner(x, w) @ w, *(args := [array(8, 8)] * 2), mesh=GRID, chip=CHIP)
    x, w = values_for(args)
    with jax.set_mesh(ss.devices_for(found.plan.mesh).mesh):
        np.testing.assert_allclose(jax.jit(found.fn, in_shardings=found.in_specs)(x, w), x @ w @ w, atol=1e-6)


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "either devices="),
        ({"devices": 4, "mesh": GRID}, "either devices="),
        ({"devices": 0}, "whole number from 1"),
        ({"devices": 4.0}, "whole number from 1"),
        ({"devices": 4, "axes": ""}, "non-empty string"),
        ({"devices": 4, "axes": ("a", "a")}, "each once"),
        ({"devices": 720720, "axes": ("a", "b", "c")}, "at most 200"),
        ({"mesh": dict.fromkeys("abcd", 2)}, "at most 3"),
        ({"mesh": ss.Mesh(GRID, explicit=["x"])}, "Explicit axes"),
        ({"mesh": {"x": 3}, "in_specs": P("x")}, "No mesh works: on x=3, x has a dimension of 8"),
        ({"devices": 4, "in_specs": P("x")}, "needs their axis names"),
        ({"devices": 4, "tolerance": -1}, "tolerance is -1"),
        ({"devices": 4, "time_limit": 0}, "positive number of seconds"),
        ({"devices": 4, "memory_limit": "lots"}, "memory limit"),
    ],
)
def test_bad_input_names_its_fix(options, message):
    with pytest.raises(ss.ShardsimError, match=message):
        ss.search(mlp, *[array(8, 8)] * 3, chip=CHIP, **options)

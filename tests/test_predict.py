import functools
import gc
import json
import time
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from random_programs import array

import shardsim as ss

MESH = {"data": 2, "model": 4}
PARAMS = {"up": array(8, 16), "down": array(16, 8)}
SPECS = {"up": P(None, "model"), "down": P("model")}
IN_SPECS = SPECS, P("data")


def loss(params, x):
    hidden = jax.nn.relu(x @ params["up"])
    return jnp.sum((hidden @ params["down"]) ** 2)


def line(offset):
    return f"test_predict.py:{loss.__code__.co_firstlineno + offset}"


def predict(fn=loss, in_specs=IN_SPECS, mesh=MESH, **options):
    return ss.predict(fn, PARAMS, array(4, 8), mesh=mesh, in_specs=in_specs, **options)


def layouts(plan):
    return {path: str(tensor) for path, tensor in plan.arguments.items()}


def test_each_collective_says_where_and_why():
    plan = predict(jax.grad(loss))
    assert plan.out_specs == {"up": P(None, "model"), "down": P("model", None)}
    assert [(c.kind, c.axes, c.bytes_sent, c.source, c.direction) for c in plan.collectives] == [
        ("all-reduce", ("model",), 96, line(2), "forward"),
        ("all-reduce", ("data",), 128, line(2), "backward"),
        ("all-reduce", ("data",), 128, line(1), "backward"),
    ]
    assert "split over model" in plan.collectives[0].reason
    assert plan.bytes_sent == 352 == json.loads(json.dumps(plan.to_dict()))["bytes_sent"]


def test_lines_inside_cached_library_functions_are_this_calls():
    def twice(x):
        first = jax.nn.softmax(x)
        return jax.nn.softmax(first)

    plan = ss.predict(twice, array(4, 8), mesh=MESH, in_specs=P(None, "model"))
    assert [c.source.line - twice.__code__.co_firstlineno for c in plan.collectives] == [1, 1, 2, 2]


def test_why_leads_back_to_the_annotation():
    plan = predict()
    chains = plan.why(next(step for step in plan.steps if step.op == "max"))
    assert {axis: chain[-1].reason for axis, chain in chains.items()} == {
        "data": "is the layout given for x",
        "model": "is the layout given for params/up",
    }
    assert [cause.source for cause in chains["model"][:-1]] == [line(1)] * 2
    pinned = ss.predict(lambda x: lax.with_sharding_constraint(x + 1, P("data")) * 2, array(4), mesh=MESH)
    assert "sharding_constraint" in pinned.why(0)["data"][-1].reason


def test_a_program_serves_any_mesh_with_its_axis_names():
    program = ss.trace(loss, PARAMS, array(4, 8), mesh=MESH)
    meshes = [{"data": 1, "model": 8}, {"model": 2, "data": 4}, {"data": 4096, "model": 16}]
    with ThreadPoolExecutor(3) as pool:
        plans = list(
            pool.map(lambda mesh: ss.predict(program, mesh=mesh, in_specs=(SPECS, P("data"))), meshes)
        )
    assert [plan.to_dict() for plan in plans] == [predict(mesh=mesh).to_dict() for mesh in meshes]
    assert list(plans[2].uneven_arguments) == ["x"]
    with pytest.raises(ss.ShardingError, match="traced for axes"):
        ss.predict(program, mesh={"x": 2})


def test_shard_map_is_traced_again_for_other_sizes():
    fn = jax.shard_map(lambda x: lax.psum(x, "x") / lax.axis_size("x"), in_specs=P("x"), out_specs=P())
    plan = ss.predict(ss.trace(fn, array(16), mesh={"x": 2}), mesh={"x": 8}, in_specs=P("x"))
    assert [(c.kind, c.axes, c.bytes_sent) for c in plan.collectives] == [("all-reduce", ("x",), 14)]
    assert plan.results[0].shape == (2,)
    with jax.set_mesh(ss.devices_for(ss.Mesh({"x": 4})).mesh):  # the function is still the user's to call
        assert fn(jnp.ones(16)).shape == (4,)


def test_a_mesh_that_a_shard_map_rejects_does_not_spoil_the_next():
    fn = jax.shard_map(lambda x: lax.psum(x, "x"), in_specs=P("x"), out_specs=P())
    with pytest.raises(ValueError, match="divisible"):
        ss.predict(fn, array(16), mesh={"x": 3})
    assert ss.predict(fn, array(16), mesh={"x": 4}).results[0].shape == (4,)


def test_equal_functions_in_two_files_keep_their_own_lines():
    for file in ("one.py", "other.py"):
        total = eval(compile("lambda x: x.sum()", file, "eval"))
        plan = ss.predict(total, array(8), mesh={"x": 2}, in_specs=P("x"))
        assert plan.collectives[0].source == f"{file}:1"


def test_a_librarys_primitive_that_is_written_in_jax_is_looked_into():
    total = Primitive("library_total")
    total.def_abstract_eval(lambda x, axis: x.update(shape=x.shape[1:]))
    mlir.register_lowering(total, mlir.lower_fun(jnp.sum, multiple_results=False))
    plan = ss.predict(
        lambda x: total.bind(x, axis=0), array(8, 8), mesh={"x": 2, "y": 2}, in_specs=P("x", "y")
    )
    assert not plan.unknown and plan.out_specs == P("y")
    assert [(c.kind, c.axes) for c in plan.collectives] == [("all-reduce", ("x",))]
    assert ss.check(plan).ok


def test_reshapes_that_undo_each_other_cost_nothing_unless_a_call_parts_them():
    def plan_with(flatten):
        return ss.predict(
            lambda x: flatten(x).reshape(8, 12) * 2, array(8, 12), mesh={"x": 2, "y": 2}, in_specs=P("x", "y")
        )

    merged, parted = plan_with(lambda x: x.reshape(96)), plan_with(jax.jit(lambda x: x.reshape(96)))
    assert not merged.collectives and parted.collectives
    assert all(report.ok and report.traffic_matches for report in map(ss.check, (merged, parted)))


def test_a_traced_program_answers_each_mesh_as_a_fresh_one_does():
    def heads(x, w):
        return jnp.tanh((x @ w).reshape(8, 4, 6)).sum(1)

    args, specs = (array(8, 12), array(12, 24)), (P("x"), P(None, "y"))
    program = ss.trace(heads, *args, mesh={"x": 2, "y": 2})
    for x, y in [(2, 2), (4, 2), (2, 8), (1, 4), (2, 3), (8, 4), (2, 12), (4, 8), (2, 2)]:
        reused = ss.predict(program, mesh={"x": x, "y": y}, in_specs=specs)
        fresh = ss.predict(heads, *args, mesh={"x": x, "y": y}, in_specs=specs)
        assert list(map(str, reused.steps)) == list(map(str, fresh.steps))
        assert reused.why(0) == fresh.why(0)


def test_the_dimension_that_gets_a_contested_axis_changes_with_the_mesh():
    specs = P(("x", "z")), P(None, ("x", "y"))
    program = ss.trace(jnp.add, array(64, 64), array(64, 64), mesh="2x4x2")
    assert ss.predict(program, mesh="2x4x2", in_specs=specs).out_specs == P(None, ("x", "y"))
    assert ss.predict(program, mesh="4x2x4", in_specs=specs).out_specs == P(("x", "z"), None)


def test_a_sampler_that_splits_its_key_by_position_is_not_run_block_by_block():
    plan = ss.predict(
        lambda a: jax.random.gamma(jax.random.key(0), a * a + 1), array(4), mesh={"x": 2}, in_specs=P("x")
    )
    assert ss.check(plan).values_match


def normalised(x):
    return x / x.sum()


@pytest.mark.parametrize(
    ("fn", "counts"),
    [
        (lambda x: lax.scan(lambda x, _: (normalised(x), None), x, length=7, unroll=3)[0], [2, 2, 2, 1]),
        (lambda x: lax.while_loop(lambda s: s[0] <= 10, lambda s: (s[0] + 3, normalised(s[1])), (1, x)), [4]),
        (lambda x: lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, normalised(s[1])), (5, x)), [5]),
        (lambda x: lax.while_loop(lambda x: x.max() > 1, normalised, x), [1, 1]),
        (lambda x: lax.fori_loop(0, 9, lambda _, y: y * x.sum(), x), [1]),
        (lambda x: lax.cond(True, normalised, lambda x: normalised(normalised(x)), x), [1, 1, 0]),
    ],
)
def test_counts_multiply_loops_out(fn, counts):
    plan = ss.predict(fn, array(8), mesh={"x": 2}, in_specs=P("x"))
    assert [c.count for c in plan.collectives] == counts


def test_out_specs_and_donation():
    plan = predict(jax.grad(loss), out_specs=P(), donate_argnums=0)
    assert plan.out_specs == dict.fromkeys(PARAMS, P(None, None))
    assert plan.donated == [True, True, False]
    assert ss.check(plan).ok


@pytest.mark.parametrize("on_devices", [False, True])
def test_a_jitted_function_brings_its_shardings(on_devices):
    mesh = ss.devices_for(ss.Mesh(MESH)).mesh
    given, wanted = jax.tree.map(
        lambda spec: NamedSharding(mesh, spec) if on_devices else spec, ((SPECS, P("data")), P("model"))
    )
    plan = predict(jax.jit(jax.grad(loss), in_shardings=given, out_shardings=wanted, donate_argnums=1), None)
    assert layouts(plan) == layouts(predict())
    assert (plan.out_specs["up"], plan.donated) == (P("model", None), [False, False, True])
    assert ss.check(plan).ok


def test_arrays_bring_their_own_shardings_even_under_another_mesh():
    mesh = ss.devices_for(ss.Mesh(MESH)).mesh
    x = jax.device_put(np.ones((4, 8), np.float32), NamedSharding(mesh, P("data", "model")))
    with jax.set_mesh(mesh):
        assert ss.predict(jnp.transpose, x, mesh={"data": 4, "model": 8}).out_specs == P("model", "data")
    np.testing.assert_array_equal(ss.run(ss.predict(lambda x, k: x * k, x, 2.0, mesh=MESH), x, 3.0), 3 * x)


def test_patterns_also_cover_optimizer_state():
    state = jax.eval_shape(optax.adam(1e-3).init, PARAMS)
    patterns = [("up$", P(None, "model")), ("down$", P("model"))]
    plan = ss.predict(lambda params, state: state, PARAMS, state, mesh=MESH, in_specs=patterns)
    assert layouts(plan)["state/0/nu/down"] == layouts(plan)["params/down"] == "f32[16/model,8]"
    assert layouts(plan)["state/0/count"] == "i32[]"


@pytest.mark.parametrize(
    ("in_specs", "message"),
    [
        (([("upp", P("model")), (".*", P())], P()), "'upp' in in_specs matches no array"),
        (([("up", P("model"))], P()), "No pattern matches 'down'"),
        (([("(", P())], P()), "not a regular expression"),
        ((SPECS, P("dtaa")), "argument x.*Did you mean 'data'"),
        ((SPECS, P(None, None, "data")), "For x.*3 entries"),
        (({"up": P()}, P()), "does not have the structure"),
        ((SPECS, "data"), "not a layout"),
    ],
)
def test_annotations_that_match_nothing_are_errors(in_specs, message):
    with pytest.raises(ss.ShardingError, match=message):
        predict(in_specs=in_specs)


def test_linen_metadata_and_logical_rules():
    model = nn.Dense(
        16, use_bias=False, kernel_init=nn.with_logical_partitioning(nn.initializers.zeros, ("embed", "mlp"))
    )
    params = jax.eval_shape(model.init, jax.random.key(0), array(4, 8))
    rules = [("embed", None), ("mlp", "model"), ("mlp", "data")]
    plan = ss.predict(
        model.apply, params, array(4, 8), mesh=MESH, in_specs=(ss.specs_from_flax(params, rules), P())
    )
    assert plan.out_specs == P(None, "model")
    with nn.logical_axis_rules(rules):
        assert ss.predict(model.apply, params, array(4, 8), mesh=MESH).out_specs == P(None, "model")
    with pytest.raises(ss.ShardingError, match=r"logical axis 'mlp'. Did you mean 'mpl'"):
        ss.specs_from_flax(params, [("embed", None), ("mpl", "model")])


def test_nnx_metadata_and_logical_rules():
    nnx = pytest.importorskip(
        "flax.nnx", exc_type=ImportError
    )  # it uses private names, and can lag behind JAX
    init = nnx.with_partitioning(nnx.initializers.zeros, (None, "mlp"), eager_sharding=False)
    graph, state = nnx.split(nnx.eval_shape(lambda: nnx.Linear(8, 16, kernel_init=init, rngs=nnx.Rngs(0))))
    apply = functools.partial(
        ss.predict, lambda state, x: nnx.merge(graph, state)(x), state, array(4, 8), mesh=MESH
    )
    plan = apply(in_specs=(ss.specs_from_flax(state, [("mlp", "model"), ("mlp", "data")]), P()))
    assert plan.out_specs == P(None, "data")
    with pytest.raises(ss.ShardingError, match="Unknown mesh axis 'mlp'"):
        apply()


def test_equinox_modules_keep_their_static_leaves():
    model = eqx.nn.MLP(8, 4, 16, 1, key=jax.random.key(0))
    x = np.ones((4, 8), np.float32)
    plan = ss.predict(lambda model, x: jax.vmap(model)(x), model, x, mesh=MESH, in_specs=(P(), P("data")))
    np.testing.assert_allclose(ss.run(plan, model, x), jax.vmap(model)(x), rtol=1e-5)


def test_rough_costs_are_flagged():
    def folded(x):
        return lax.reduce(x, 0.0, lambda a, b: a + b * 2, [0])

    plans = [ss.predict(fn, array(8, 8), mesh=MESH, in_specs=P("data")) for fn in (folded, jnp.sum)]
    assert [[step.op for step in plan.unknown] for plan in plans] == [["reduce"], []]


def doubled(depth):
    inner = doubled(depth - 1) if depth else jnp.sin
    return jax.jit(lambda x: inner(inner(x)))


@pytest.mark.parametrize(
    "fn",
    [
        doubled(40),
        lambda x: lax.scan(lambda x, _: (x * 2, None), x, length=10**9, unroll=True)[0],
        lambda x: lax.fori_loop(0, 10**9, lambda _, x: x * 2, x, unroll=10**7),
    ],
)
def test_a_program_that_unfolds_too_far_is_refused_before_it_does(fn):
    with pytest.raises(ss.ShardsimError, match="at most 1,000,000"):
        ss.trace(fn, array(8), mesh=MESH)
    assert len(ss.trace(doubled(5), array(8), mesh=MESH).nodes) == 2**6 + 1


def test_threads_can_trace_one_shard_map_on_different_meshes():
    def total(x):
        time.sleep(0.02)  # so that the others come by meanwhile
        return lax.psum(x, "x")

    fn = jax.shard_map(total, in_specs=P("x"), out_specs=P())
    with ThreadPoolExecutor(3) as pool:
        plans = pool.map(lambda size: ss.predict(fn, array(16), mesh={"x": size}), (2, 4, 8))
    assert [plan.results[0].shape for plan in plans] == [(8,), (4,), (2,)]


def test_an_interrupted_trace_leaves_the_function_and_jax_as_they_were():
    inner = jax.shard_map(lambda x: lax.psum(x, "x"), in_specs=P("x"), out_specs=P())

    def interrupted(x):
        inner(x)
        raise KeyboardInterrupt

    thresholds = gc.get_threshold()
    with pytest.raises(KeyboardInterrupt):
        ss.predict(interrupted, array(16), mesh={"x": 2})
    assert jax.sharding.get_abstract_mesh().empty and gc.get_threshold() == thresholds
    assert ss.predict(inner, array(16), mesh={"x": 4}).results[0].shape == (4,)

"""Arguments as users pass them: static numbers, jitted functions, and Flax's boxes and variables."""

import enum
import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from random_programs import array

import shardsim as ss
from shardsim.program.updates import apply_updates

MESH = {"data": 2, "model": 4}
RULES = [("embed", None), ("mlp", "model")]


def repeated(x, times, scale):
    for _ in range(times):
        x = x / x.sum()
    return x * scale


@pytest.mark.parametrize(
    "static", [{"static_argnums": 1}, {"static_argnames": "times"}, {"static_argnums": -2}]
)
def test_a_jitted_functions_static_arguments_keep_their_values_and_need_no_spec(static):
    jitted = jax.jit(repeated, donate_argnums=0, **static)
    plan = ss.predict(jitted, array(8), 3, 2.0, mesh=MESH, in_specs=(P("data"), P()))
    assert len(plan.collectives) == 3 and plan.donated == [True, False, False]
    np.testing.assert_allclose(ss.run(plan, np.ones(8, np.float32), 3, 16.0), 2)  # `scale` is still traced


def test_keywords_bound_to_a_jitted_function_leave_its_shardings_and_donation():
    jitted = jax.jit(repeated, static_argnames="times", donate_argnums=0, out_shardings=P("model"))
    plan = ss.predict(functools.partial(jitted, times=1, scale=2.0), array(8), mesh=MESH)
    assert (plan.program.name, plan.out_specs, plan.donated) == ("repeated", P("model"), [True])


def test_numbers_are_static_where_the_function_needs_their_values():
    plan = ss.predict(
        repeated, array(8), enum.IntEnum("Times", "ONCE TWICE").TWICE, 0.5, mesh=MESH, in_specs=P("data")
    )
    assert len(plan.collectives) == 2 and ss.check(plan).ok
    dropout = ss.predict(lambda layer, x: layer(x), eqx.nn.Dropout(0.5, inference=True), array(8), mesh=MESH)
    assert not dropout.steps
    with pytest.raises(TypeError, match="incompatible shapes"):
        ss.predict(lambda x, times: repeated(x, times, jnp.ones(3)), array(8), 2, mesh=MESH)


def dense():
    init = nn.with_logical_partitioning(nn.initializers.zeros, ("embed", "mlp"))
    model = nn.Dense(16, use_bias=False, kernel_init=init)
    return model.apply, jax.eval_shape(model.init, jax.random.key(0), array(4, 8)), array(4, 8)


def test_metadata_counts_beside_specs_under_the_rules_of_the_trace():
    with nn.logical_axis_rules(RULES):
        program = ss.trace(*dense(), mesh=MESH)
    plan = ss.predict(program, mesh=MESH, in_specs=(None, P("data")))
    assert list(map(str, plan.arguments.values())) == ["f32[8,16/model]", "f32[4/data,8]"]
    with pytest.raises(ss.ShardingError, match="No rules map the logical axis 'embed'"):
        ss.predict(*dense(), mesh=MESH, in_specs=(None, P("data")))


@pytest.mark.parametrize("pattern", ["kernel$", "kernel/value$"])
def test_patterns_see_through_boxes(pattern):
    plan = ss.predict(*dense(), mesh=MESH, in_specs=([(pattern, P(None, "data"))], P()))
    assert plan.out_specs == P(None, "data")


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind JAX


def descend(layer, x):
    loss, grad = jax.value_and_grad(lambda kernel: (x @ kernel).sum())(layer.kernel[...])
    layer.kernel[...] -= grad
    return loss


@pytest.mark.parametrize("is_jitted", [False, True])
def test_updates_in_place_are_results(nnx, is_jitted):
    layer, x = nnx.Linear(8, 16, use_bias=False, rngs=nnx.Rngs(0)), np.ones((4, 8), np.float32)
    before = layer.kernel[...]
    fn, options = (nnx.jit(descend, donate_argnums=0), {}) if is_jitted else (descend, {"donate_argnums": 0})
    plan = ss.predict(
        fn, layer, x, mesh=MESH, in_specs=(P(None, "model"), P("data")), out_specs=P(), **options
    )
    assert plan.out_specs == (P(), {"layer/kernel/value": P(None, "model")})
    assert [c.direction for c in plan.collectives][-1] == "backward" and plan.memory.aliased == 8 * 4 * 4
    assert layer.kernel[...] is before
    loss = apply_updates(fn, (layer, x), ss.run(plan, layer, x))
    np.testing.assert_allclose(loss, 4 * before.sum(), rtol=1e-5)
    np.testing.assert_allclose(layer.kernel[...], before - 4)


def test_variables_that_are_returned_or_shared_count_once(nnx):
    layer = nnx.eval_shape(lambda: nnx.Linear(8, 16, use_bias=False, rngs=nnx.Rngs(0)))
    plan = ss.predict(lambda layer, x: (descend(layer, x), layer), layer, array(4, 8), mesh=MESH)
    assert plan.result_paths == ["0", "1/kernel/value"]
    plan = ss.predict(lambda a, b, x: descend(a, x) + descend(b, x), layer, layer, array(4, 8), mesh=MESH)
    assert list(plan.memory.by_argument) == ["a/kernel/value", "x"]
    assert list(plan.out_specs.updates) == ["a/kernel/value"]

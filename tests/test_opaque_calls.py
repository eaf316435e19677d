"""Pallas kernels and custom_partitioning functions, from predicting to checking."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from random_programs import array

import shardsim as ss

pytestmark = pytest.mark.usefixtures("registries_restored")
MESH = {"x": 2, "y": 3}


def normalise(x):
    return jax.nn.relu(x) - x.mean(-1, keepdims=True)


def add(x, out):
    out[...] = normalise(x[...])


def with_pallas(x):
    return pallas.pallas_call(add, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


@custom_partitioning
def total(x):
    return jnp.exp(x).sum(-1)


def total_on_blocks(mesh, operands, result):
    sharding = operands[0].sharding
    rows, columns = sharding.spec

    def block(x):
        return lax.psum(total.fun(x), columns or ())

    return mesh, block, NamedSharding(mesh, P(rows)), (sharding,)


total.def_partition(total_on_blocks, sharding_rule="... width -> ...", reduction_factors=("width",))


def plan_of(fn, spec, shape=(4, 6)):
    return ss.predict(fn, array(*shape), mesh=MESH, in_specs=spec)


def test_a_pallas_kernel_is_run_before_and_after_it_has_a_rule():
    assert ss.check(plan_of(with_pallas, P("x"))).values_match
    ss.register_rule(add, "... i -> ... i whole=i")
    plan = plan_of(lambda x: with_pallas(x).sum(), P("y"), (7, 6))
    assert (plan.unknown, [c.kind for c in plan.collectives]) == ((), ["all-reduce"])
    assert ss.check(plan).values_match
    assert plan_of(lambda x: x + x, P("x", "y")).collectives == ()  # the primitive keeps its rule


def test_a_wrong_rule_for_a_pallas_kernel_is_found():
    ss.register_rule("add", "ij->ij")
    assert ss.check(plan_of(with_pallas, P("x", "y"))).values_match is False
    report = ss.verify_rule(with_pallas, None, (4, 4), meshes="2", resize=False, find_missed=False)
    assert str(report.counterexample.inputs[0]) == "f32[4,4/x]"


def test_layouts_pass_through_custom_partitioning_by_its_own_rule():
    plan = plan_of(total, P("x", "y"))
    assert plan.out_specs == P("x")
    assert plan.unknown[0].doubt.startswith("total is taken to run whole")
    assert ss.check(plan).ok


def test_a_registered_custom_partitioning_function_sends_what_xla_sends():
    ss.register_rule(total, total.sharding_rule)
    plan = plan_of(total, P("x", "y"), (400, 6))
    report = ss.check(plan)
    assert (plan.unknown, report.ok, report.traffic_matches) == ((), True, True)
    assert [(c.kind, c.axes) for c in plan.collectives] == [("all-reduce", ("y",))]
    with pytest.raises(ss.ShardsimError, match="traced for whole arrays"):
        ss.run(plan_of(total, P("x", "y"), (4, 7)), jnp.ones((4, 7)))


@pytest.mark.parametrize("rule", [None, total.sharding_rule], ids=["implied", "given"])
def test_a_declared_rule_can_be_verified(rule):
    report = ss.verify_rule(total, rule, (4, 6), meshes="2", uneven="skip", resize=False, find_missed=False)
    assert (report.ok, report.name, len(report.checked)) == (True, "total", 3)


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: ss.register_rule("mine", "ij=>ij"), "Cannot read"),
        (lambda: ss.register_rule("mine", None), "not a rule"),
        (lambda: ss.register_rule(3, "i->i"), "no name"),
        (lambda: ss.register_op(normalise)(array(4)), "rule first"),
        (lambda: ss.infer(ss.register_op("ij->i")(normalise).__name__, "4,6", mesh=MESH), "returns shapes"),
    ],
)
def test_a_bad_registration_is_refused(register, message):
    with pytest.raises(ss.ShardsimError, match=message):
        register()

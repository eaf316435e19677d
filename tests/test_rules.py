"""Each rule prints as one line, and that line is its golden test."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P
from random_programs import array

import shardsim as ss
from shardsim.rules.notation import parse_rule

pytestmark = pytest.mark.usefixtures("registries_restored")


@pytest.mark.parametrize(
    ("name", "fn", "shapes", "rule"),
    [
        ("dot_general", jnp.matmul, [(2, 3), (3, 4)], "([i,k],[k,j])->([i,j]) sum=k"),
        ("reshape", lambda x: x.reshape(2, 16), [(8, 4)], "([ij,k])->([i,jk])"),
        ("reshape", lambda x: x.reshape(4, 6), [(6, 4)], "([ij,mn])->([ik,ln])"),
        ("broadcast_in_dim", lambda x: jnp.broadcast_to(x, (2, 3)), [(3,)], "([j])->([i,j])"),
        ("transpose", jnp.transpose, [(2, 3)], "([j,i])->([i,j])"),
        ("reduce_max", lambda x: x.max(0), [(2, 3)], "([i,j])->([j]) max=i"),
        ("slice", lambda x: x[1:], [(4, 3)], "([i,j])->([i,j]) shifted=i"),
        ("roll", lambda x: jnp.roll(x, 1, 1), [(4, 3)], "([i,j])->([i,j]) shifted=j"),
        ("sort", jnp.sort, [(4, 3)], "([i,j])->([i,j]) whole=j"),
        ("gather", lambda x: x[np.array([0, 2])], [(4, 3)], "([k,j],[i,l])->([i,j]) sum=k whole=l"),
        ("cholesky", lambda x: lax.linalg.cholesky(x), [(2, 3, 3)], "([i,l,m])->([i,j,k]) whole=j,k,l,m"),
    ],
)
def test_primitives(name, fn, shapes, rule):
    program = ss.trace(fn, *(array(*shape) for shape in shapes), mesh={"x": 2})
    assert [str(node.op.rule) for node in program.nodes if node.op.name == name] == [rule]


def test_a_printed_rule_reads_back():
    for text, shapes in [("([i,k],[k,j])->([i,j]) max=k", [(2, 3), (3, 4)]), ("([i,j])->([ij])", [(2, 3)])]:
        rule = parse_rule(text, shapes)
        assert parse_rule(str(rule), shapes) == rule
    assert str(parse_rule("...k,k->...", [(2, 3, 4), (4,)])) == "([i,j,k],[k])->([i,j]) sum=k"


def test_users_add_named_ops():
    @ss.register_op("bi,i->b")
    def weigh(x, weights, *, gain=1.0):
        return gain * x @ weights

    for policy in ("strict", "xla"):
        step = ss.infer("weigh", "7/x,5/y", "5", mesh={"x": 2, "y": 3}, policy=policy, gain=2.0)
        assert ss.check(step).values_match
    assert str(ss.infer("weigh", "7/x,5/y", "5", mesh={"x": 2, "y": 3}).outputs[0]) == "f32[7/x]{sum:y}"


def test_a_wrong_rule_fails_the_check():
    @ss.register_op("bi->b")
    def largest(x):
        return x.max(1)

    report = ss.check(ss.infer("largest", "4,6/x", mesh={"x": 2}))
    assert (report.ok, report.values_match) == (False, False)


def test_a_primitive_without_a_rule_is_listed_until_it_gets_one():
    scale = Primitive("row_scale")
    scale.def_abstract_eval(lambda x: x)
    lowering = mlir.lower_fun(lambda x: x / x.sum(1, keepdims=True), multiple_results=False)
    mlir.register_lowering(scale, lambda context, x: lowering(context, x))  # opaque, as a custom call is

    def plan():
        return ss.predict(lambda x: scale.bind(x), array(4, 6), mesh={"x": 2}, in_specs=P("x"))

    (step,) = plan().unknown
    assert (step.op, step.source.function) == ("row_scale", "<lambda>")
    assert "no rule" in step.doubt
    ss.register_rule(scale, "bi->bi whole=i")
    assert (plan().unknown, plan().collectives, plan().out_specs) == ((), (), P("x", None))
    assert ss.check(plan()).ok


def test_kernels_and_foreign_calls_are_known_by_their_own_names():
    from jax.experimental import pallas

    def double(x, out):
        out[...] = 2 * x[...]

    def fn(x):
        return jax.ffi.ffi_call("my_target", array(4, 6))(pallas.pallas_call(double, array(4, 6))(x))

    plan = ss.predict(fn, array(4, 6), mesh={"x": 2}, in_specs=P("x"))
    assert [step.doubt.split()[0] for step in plan.unknown] == ["double", "my_target"]
    ss.register_rule("double", "...->...")
    ss.register_rule("my_target", lambda op: "ij->ij")
    assert ss.predict(fn, array(4, 6), mesh={"x": 2}, in_specs=P("x")).out_specs == P("x", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ij", "Cannot read"),
        ("ij,j->i", "2 operands"),
        ("ii->i", "do not fit"),
        ("ij->k", "size of 'k'"),
        ("ij->i avg=j", "Unknown kind"),
    ],
)
def test_bad_rules_name_the_cause(text, message):
    with pytest.raises(ss.ShardsimError, match=message):
        parse_rule(text, [(2, 3)])

import dataclasses
import re

import corpus
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from random_programs import array

import shardsim as ss
from shardsim.planning.resharding.hops import Reduce
from shardsim.runtime.run import Runner
from shardsim.verify.compiler import compile_on
from shardsim.verify.hlo_traffic import TrafficReader
from shardsim.verify.survey import Case, every_layout, survey

MESH = {"x": 2, "y": 3}


def test_where_the_strict_rule_and_xla_part():
    report = ss.check(ss.infer("matmul", "66/y,32/x", "32,48", mesh=MESH))
    assert (report.ok, report.layouts_match, report.traffic_matches) == (True, True, False)
    assert [(c.kind, c.axes, c.bytes_sent) for c in report.predicted.collectives] == [
        ("all-reduce", ("x",), 4224)
    ]
    assert [(c.kind, c.axes, c.bytes_sent) for c in report.xla.collectives] == [("all-gather", ("x",), 1408)]


def test_every_layout_of_a_matmul():
    case = Case("matmul", [ss.Tensor((12, 6)), ss.Tensor((6, 18))], ss.Mesh(MESH), {})
    strict, xla = (survey(every_layout(case), policy) for policy in ("strict", "xla"))
    assert all(row.report.values_match for row in strict)
    assert sum(row.refusal is not None for row in strict) == 8
    assert any(row.report.layouts_match is False for row in strict)
    assert [row.report for row in xla if not (row.report.ok and row.report.traffic_matches)] == []


def test_many_cases_per_compile_get_the_verdicts_of_one():
    steps = [
        ss.infer("softmax", x, mesh=mesh)
        for x in ("4/x,6/y", "4,6", "i64[4/x,6]")
        for mesh in (MESH, {"x": 2, "y": 2})
    ]
    assert [report.to_dict() for report in ss.check_all(steps)] == [
        ss.check(step).to_dict() for step in steps
    ]


def test_uneven_arguments_are_compared_padded_and_the_report_says_so():
    report = ss.check(ss.infer("matmul", "64/y,32/x", "32,48", mesh=MESH, policy="xla"))
    assert report.ok
    assert "padded sizes: f32[66/y,32/x]" in report.notes[0]


def test_in_reverse_xla_is_told_only_the_outputs():
    report = ss.check(ss.infer("matmul", "4,6", "6,9", outputs=["4/x,9/y"], mesh=MESH, policy="xla"))
    assert report.ok
    assert list(map(str, report.xla.layouts)) == ["f32[4/x,6]", "f32[6,9/y]"]


def product_then_tanh(x, w):
    product = x @ w
    return jnp.tanh(product)


def split_contraction():
    return ss.predict(product_then_tanh, array(4, 6), array(6, 8), mesh=MESH, in_specs=(P(None, "x"), P("x")))


def line_of(function, offset):
    return f"test_check.py:{function.__code__.co_firstlineno + offset}"


def test_a_plan_without_its_psum_fails_at_that_line():
    plan = split_contraction()
    assert ss.check(plan).ok
    (result,) = plan.partitions[0].results
    without = result._replace(hops=tuple(hop for hop in result.hops if not isinstance(hop, Reduce)))
    partitions = [dataclasses.replace(plan.partitions[0], results=[without]), *plan.partitions[1:]]
    report = ss.check(dataclasses.replace(plan, partitions=partitions))
    assert (report.ok, report.values_match, report.traffic_matches) == (False, False, False)
    assert [(d.what, d.source) for d in report.differences] == [
        (what, line_of(product_then_tanh, 1)) for what in ("values", "traffic")
    ]


def test_a_wrong_intermediate_layout_is_found_at_its_line():
    plan = split_contraction()
    numbers = list(plan.numbers)
    numbers[plan.program.nodes[0].outputs[0]] = numbers[plan.program.body.parameters[0]]
    report = ss.check(dataclasses.replace(plan, numbers=numbers), compare_values=False)
    assert (report.ok, report.differences[0].source) == (False, line_of(product_then_tanh, 1))


def test_a_write_that_xla_itself_loses_is_caught():
    def append(cache, token, step):
        beyond = step + 100
        return lax.dynamic_update_slice_in_dim(cache, token, beyond, 1) * 2

    args = array(2, 16), array(2, 1), array(dtype=jnp.int32)
    report = ss.check(ss.predict(append, *args, mesh={"x": 4}, in_specs=(P(None, "x"), P(), P())))
    (difference,) = report.differences
    assert "XLA's own" in difference.cause
    assert (report.values_match, difference.source) == (False, line_of(append, 2))


def test_generated_inputs_avoid_nan_and_users_may_pass_their_own():
    plan = ss.predict(lambda x: jnp.log(x).sum(0), array(4, 6), mesh=MESH, in_specs=P("x"))
    assert ss.check(plan).notes == []
    assert "NaN" in ss.check(plan, -np.ones((4, 6))).notes[0]


def test_a_program_too_large_to_run_is_only_compiled():
    report = ss.check(ss.predict(lambda x: x.sum(0), array(2**17, 2**17), mesh={"x": 8}, in_specs=P("x")))
    assert (report.values_match, report.layouts_match, report.traffic_matches) == (None, True, True)
    assert re.search(r"about \d+ GB", report.notes[0])


def test_the_cpus_artefacts_are_told_from_wrong_predictions():
    _, fn, args, mesh, in_specs = corpus.CASES["mixed_precision"]()
    report = ss.check(ss.predict(fn, *args, mesh=mesh, in_specs=in_specs), compare_values=False)
    assert report.differences == []
    assert {"widens bfloat16" in note or "no reduce-scatter" in note for note in report.notes} == {True}
    assert len(report.notes) == 2


@pytest.mark.parametrize("name", ["clipped_adam", "nested_scans", "periodic_heat", "quantum_circuit"])
def test_a_run_makes_the_plans_collectives_and_no_others(name):
    _, fn, args, mesh, in_specs = corpus.CASES[name]()
    plan = ss.predict(fn, *args, mesh=mesh, in_specs=in_specs)
    placement = ss.devices_for(plan.mesh)
    runner = Runner(plan, placement)
    module = compile_on(
        placement.mesh, runner.function, runner.feeds, [feed.spec for feed in runner.feeds]
    ).module()
    compiled = TrafficReader(module, plan.mesh).of_module()

    def calls(collectives):
        return sorted((c.kind, c.bytes_sent) for c in collectives for _ in range(c.count))

    assert calls(compiled) == calls(plan.collectives) != []


def test_blocks_inside_a_loop_can_be_read_at_any_trip():
    plan = ss.predict(
        lambda x: lax.fori_loop(0, 3, lambda _, x: x * 2, x), array(4), mesh={"x": 2}, in_specs=P("x")
    )
    (step,) = [step for step in plan.steps if step.op == "mul"]
    x = np.arange(4, dtype=np.float32)
    assert [ss.blocks(step, x, trip=trip)[0][1].tolist() for trip in (0, -1)] == [[4, 6], [16, 24]]

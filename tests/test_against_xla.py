"""Whole programs against the compiler. `scripts/fuzz.py` does the same at length."""

import corpus
import jax
import numpy as np
import pytest
import random_programs
from jax.sharding import PartitionSpec as P

import shardsim as ss


def checked(case, **options):
    plan = ss.predict(case.fn, *case.args, mesh=case.mesh, in_specs=case.in_specs)
    return plan, ss.check(plan, **options)


def is_foreseen(report):
    """Only XLA's own values are wrong, and the plan warned that they would be."""
    wrong = [difference.cause for difference in report.differences if difference.what == "values"]
    doubts = [step.doubt for step in report.subject.unknown]
    return all("XLA's own" in cause for cause in wrong) and any("wrong values" in doubt for doubt in doubts)


@pytest.mark.parametrize("name", corpus.CASES)
def test_corpus(name):
    plan, report = checked(corpus.CASES[name]())
    assert report.values_match and report.layouts_match, report
    assert report.traffic_matches or plan.unknown, report


@pytest.mark.parametrize("seed", range(40))
def test_generated_programs(seed):
    try:
        plan, report = checked(random_programs.generate(seed))
    except ss.CompileError as error:
        pytest.skip(str(error))
    assert report.layouts_match and (report.values_match or is_foreseen(report)), report
    assert report.traffic_matches or plan.unknown, report


@pytest.mark.parametrize("seed", [10052, 10394, 10982, 11707, 20750])
def test_programs_that_the_oldest_compiler_gets_wrong_do_not_count_against_the_plan(seed):
    """It loses the clamping of nested slices, and overwrites a stencil's input on one device."""
    case = random_programs.generate(seed)
    plan, report = checked(case)
    assert not any("the plan" in difference.cause for difference in report.differences), report
    inputs = list(map(jax.numpy.asarray, ss.random_inputs(plan)))
    for got, op_by_op in zip(*map(jax.tree.leaves, (ss.run(plan, *inputs), case.fn(*inputs)))):
        np.testing.assert_allclose(got, op_by_op, atol=1e-5)


@pytest.mark.parametrize(
    ("image", "kernel", "result"),
    [
        (P(None, "y", "x"), P(None, None, "x"), P(None, "y", "x")),  # halos too wide to split the kernel
        (P(None, None, "x", "y"), P(None, None, "y"), P(None, "y", "x")),  # a halo inside each partial sum
        (P(None, None, None, "y"), P(None, None, None, "x"), P(None, None, None, ("x", "y"))),
    ],
)
def test_convolutions_whose_operands_disagree(image, kernel, result):
    def convolve(x, w):
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    args = jax.ShapeDtypeStruct((4, 32, 32, 8), "f4"), jax.ShapeDtypeStruct((3, 3, 8, 8), "f4")
    plan = ss.predict(convolve, *args, mesh={"x": 2, "y": 4}, in_specs=(image, kernel), out_specs=result)
    assert (report := ss.check(plan)).ok, report


@pytest.mark.parametrize(
    ("op", "specs"),
    [
        (lambda x, w: jax.lax.conv(x, w, (1,), "SAME"), (P(None, None, "x"), P("y"))),
        (
            jax.grad(
                lambda x, _: jax.lax.reduce_window(
                    x, -np.inf, jax.lax.max, (1, 1, 3), (1, 1, 1), "VALID"
                ).sum()
            ),
            (P(None, None, "x"), P()),
        ),
    ],
)
def test_the_plan_warns_of_just_the_ops_that_xla_miscompiles(op, specs):
    args = random_programs.array(8, 8, 12), random_programs.array(4, 8, 3)
    plan = ss.predict(op, *args, mesh={"x": 2, "y": 2}, in_specs=specs)
    report = ss.check(plan)
    assert report.values_match is (not plan.unknown) and (report.values_match or is_foreseen(report)), report


def test_a_row_written_into_a_gathered_and_recut_array_lands_on_one_device():
    def write(x, rows, row, start):
        x = jax.lax.dynamic_update_slice_in_dim(x, rows, start + 1, 0)
        return jax.lax.dynamic_update_slice_in_dim(x, row, start, 0)

    args = *(np.full((length, 12), length, "f4") for length in (24, 12, 1)), np.int32(8)
    plan = ss.predict(write, *args, mesh={"x": 8}, in_specs=(P("x"), P(), P(), P()))
    np.testing.assert_array_equal(ss.run(plan, *args), write(*args))


def test_a_sum_over_two_axes_is_scattered_before_the_rest_is_reduced():
    args = jax.ShapeDtypeStruct((12, 8), "f4"), jax.ShapeDtypeStruct((8, 16), "f4")
    mesh, specs = {"x": 2, "y": 2, "z": 2}, (P(None, ("y", "x")), P(("y", "x"), "z"))
    plan = ss.predict(jax.numpy.matmul, *args, mesh=mesh, in_specs=specs, out_specs=P("y", "z"))
    assert [(c.kind, c.axes) for c in plan.collectives] == [
        ("reduce-scatter", ("y",)),
        ("all-reduce", ("x",)),
    ]
    assert (report := ss.check(plan)).ok and report.traffic_matches, report


def test_a_convolutions_gradient_splits_a_kernel_dimension_that_has_no_share_of_the_image():
    plan, report = checked(random_programs.generate(10368), compare_values=False)
    assert report.layouts_match and (report.traffic_matches or plan.unknown), report

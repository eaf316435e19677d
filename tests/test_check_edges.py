"""Odd inputs, users' settings, and programs that XLA must never be given."""

import contextlib
import dataclasses
import tempfile
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from random_programs import array, generate

import shardsim as ss
from shardsim.runtime.run import Runner
from shardsim.verify import three_runs

IS_OLD = jax.__version_info__ < (0, 11)


def test_odd_dtypes_and_sizes_of_single_ops():
    tensors = [
        "f32[]",
        "f32[0/x,3]",
        "bf16[1/y,4/x]",
        "f8e5m2[2/y]",
        "bool[5/x]",
        "c64[4/x]",
        "i4[4/x]",
        "i64[2/y]",
    ]
    reports = ss.check_all(ss.infer("add", x, x, mesh="x=2,y=3,z=1") for x in tensors)
    assert [report.values_match for report in reports] == [True] * len(tensors)


def test_one_row_of_nan_leaves_the_others_comparable():
    x = np.array([[np.nan, 1], [2, -np.inf], [np.inf, 0], [1, 2]], np.float32)
    assert ss.check(ss.infer("softmax", "4/x,2", mesh="2"), x).values_match


def test_unused_arguments_keys_and_gradients_of_integers():
    def fn(x, counts, key, unused):
        return jax.grad(lambda x, n: (x * n).sum(), (0, 1), allow_int=True)(x, counts), key

    args = array(4), array(4, dtype=jnp.int32), jax.eval_shape(jax.random.key, 0), array(2)
    assert ss.check(ss.predict(fn, *args, mesh="2", in_specs=(P("x"), P("x"), P(), P("x")))).ok


def test_a_loop_traced_for_one_mesh_is_checked_on_another():
    program = ss.trace(lambda x: lax.scan(lambda c, row: (c + row, c), x[0], x), array(2, 4), mesh="1")
    report = ss.check(ss.predict(program, mesh="4", in_specs=P(None, "x")))
    assert (report.ok, report.notes) == (True, [])


@pytest.mark.usefixtures("registries_restored")
def test_a_case_that_does_not_compile_costs_no_other_its_report():
    @ss.register_op("i->i")
    def unloadable(x):
        return jax.ffi.ffi_call("no_such_target", x)(x)

    good, bad = ss.check_all(ss.infer(op, "4/x", mesh="2") for op in ("relu", "unloadable"))
    assert (bool(good), bool(bad)) == (True, False)
    assert "no_such_target" in bad.notes[0]


def test_guards_donation_and_threads_leave_everything_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    x, step = -jnp.ones((4, 4)), jax.jit(lambda x: jnp.log(x) - x.sum(0)[None], donate_argnums=0)
    subjects = [
        (ss.predict(step, x, mesh="2", in_specs=P("x")), x),
        (ss.infer("layer_norm", "5/x,4", "4", "4", mesh="2"),),
    ]

    def guarded(arguments):
        with contextlib.ExitStack() as stack:
            for guard in jax.debug_nans(True), jax.disable_jit(), jax.transfer_guard("disallow"):
                stack.enter_context(guard)
            stack.enter_context(jax.numpy_rank_promotion("raise"))
            before = dict(jax.config.values)
            return ss.check(*arguments).ok and dict(jax.config.values) == before

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(guarded, subjects)) == [True, True]
    assert (x.is_deleted(), list(tmp_path.iterdir())) == (False, [])


def test_every_devices_copy_of_an_intermediate_counts_towards_the_limit():
    plan = ss.predict(lambda x: jnp.sort(jnp.outer(x, x)).max(), array(4096), mesh="128", in_specs=P())
    report = ss.check(plan)
    assert (report.values_match, report.layouts_match) == (None, True)
    assert "the limit is 4 GB" in report.notes[0]


def test_large_constants_and_results_are_never_allocated():
    plan = ss.predict(lambda x: x + jnp.arange(2**30).sum(), array(8), mesh="8", in_specs=P("x"))
    assert ss.check(plan).values_match is None
    with pytest.raises(ss.ShapeError, match="10,000,000,000 elements"):
        ss.verify_rule(lambda x: jnp.outer(x, x), "i->ij whole=j", (10**5,), resize=False)


def convolve(x, w, **options):
    return lax.conv_general_dilated(x, w, (1,), options.pop("padding", "VALID"), **options)


def kernel_gradient(x, w):
    gradient = jax.grad(lambda w: convolve(x, w, feature_group_count=2).sum())(w)
    return lax.with_sharding_constraint(gradient, P(None, "x"))


def on_old_jax(*case):
    return pytest.param(*case, marks=pytest.mark.skipif(not IS_OLD, reason="the newer XLA is sound here"))


@pytest.mark.parametrize(
    ("fn", "shapes", "specs", "cause"),
    [
        (lambda x: lax.pad(x, 0.0, [(-1, 2, 1)]), [(8,)], P("x"), "dilation"),
        (
            lambda x, w: convolve(x, w, padding=[(-1, 2)], lhs_dilation=(2,)),
            [(1, 1, 8), (1, 1, 1)],
            (P(None, None, "x"), P()),
            "dilation",
        ),
        (lambda x: jnp.pad(x, (2, 1))[14:].sum(), [(12,)], P("x"), "only the padding"),
        on_old_jax(
            lambda x, w: convolve(x, w, feature_group_count=8),
            [(4, 8, 4), (8, 1, 1)],
            (P(None, "x"), P("x")),
            "grouped",
        ),
        on_old_jax(kernel_gradient, [(8, 8, 16), (8, 4, 3)], P(), "grouped"),
        on_old_jax(
            jax.grad(lambda x: jnp.sort(lax.with_sharding_constraint(x, P("x"))).prod()),
            [(5, 4)],
            P(),
            "int32",
        ),
    ],
)
def test_what_would_abort_the_process_is_refused_with_its_line(fn, shapes, specs, cause):
    plan = ss.predict(fn, *(array(*shape) for shape in shapes), mesh="4x2", in_specs=specs)
    with pytest.raises(ss.CompileError, match=f"{cause}.* at test_check_edges.py"):
        ss.check(plan)


@pytest.mark.skipif(IS_OLD, reason="JAX 0.10 compiles it")
def test_a_gather_that_aborts_while_xla_weighs_its_options_is_refused():
    case = generate(11430)
    plan = ss.predict(case.fn, *case.args, mesh=case.mesh, in_specs=case.in_specs)
    with pytest.raises(ss.CompileError, match="coprime"):
        ss.check(plan)


def test_batched_solves_on_every_device_do_not_hang():
    def solve(a, b):
        return jnp.linalg.solve(a + 48 * jnp.eye(48), b)

    plan = ss.predict(solve, *[array(64, 48, 48)] * 2, mesh="8", in_specs=P(None, "x"))
    report = ss.check(plan)
    assert report.values_match and any("can hang" in note for note in report.notes) is IS_OLD, report


def test_a_pad_that_cuts_whole_gaps_is_not_refused():
    assert ss.check(
        ss.predict(lambda x: lax.pad(x, 0.0, [(-2, 3, 1)]), array(8), mesh="4", in_specs=P("x"))
    ).ok


def test_an_axis_name_that_xla_cannot_take_is_refused():
    with pytest.raises(ss.CompileError, match="Rename it"):
        ss.check(ss.infer("relu", "4/#0", mesh={"gr\u00f6\u00dfe" if IS_OLD else "it's": 2}))


def test_small_gaps_in_traffic_that_add_up_still_name_a_difference():
    step = ss.infer("sum", "8/x,8/y", mesh="2x2")
    (first, *_), report = step.collectives, ss.check(step)
    sent = [
        dataclasses.replace(first, axes=(axis,), bytes_sent=size) for axis, size in (("x", 50), ("y", 60))
    ]
    report.predicted, report.xla = (
        report.predicted._replace(collectives=()),
        report.xla._replace(collectives=sent),
    )
    report.differences.clear()
    report.compare_traffic(on_cpu=True)
    assert not report.traffic_matches
    assert [gap.cause for gap in report.differences] == ["all-reduce over y: 0 B predicted, XLA sends 60 B"]


def test_a_sum_that_rounds_to_the_other_side_of_a_step_is_no_fault():
    # Adding 16 swallows a nudge of one rounding.
    x = np.random.default_rng(0).uniform(17, 18, (8, 256)).astype("f4") - 16
    on_one_device = jax.jit(lambda x: (x + 16).sum(0))(x)
    plan = ss.predict(lambda x: 1.0 * ((x + 16).sum(0) > on_one_device), x, mesh="4", in_specs=P("x"))
    assert ss.run(plan, x).any()
    assert ss.check(plan, x).values_match
    assert "agree only roughly" in str(ss.check(plan, x))


def test_a_small_fault_cannot_hide_behind_a_jump(monkeypatch):
    results = Runner.padded_results
    monkeypatch.setattr(Runner, "padded_results", lambda *args: [x + 0.01 for x in results(*args)])
    monkeypatch.setattr(three_runs, "_allowances", lambda *_: iter([[1e-4], [1.0]]))
    report = ss.check(ss.predict(jnp.tanh, array(8), mesh="2", in_specs=P("x")))
    assert report.values_match is False and "under the plan" in report.differences[0].cause


@pytest.mark.skipif(IS_OLD, reason="JAX 0.10 compiles it")
def test_a_single_op_that_would_abort_the_process_gets_a_note():
    report = ss.check(ss.infer("concat", "60/y,48/x", "60,24/y", mesh="2x3", policy="xla", axis=1))
    assert report.values_match and report.layouts_match is None
    assert "coprime" in report.notes[0]

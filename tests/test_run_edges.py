"""Odd shapes, dtypes and values through `infer`, `predict` and `run`, and what `run` leaves alone."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardsim as ss

MESH = {"x": 2, "y": 3}


def assert_runs_as_on_one_device(fn, *arrays, in_specs, mesh=MESH):
    plan = ss.predict(fn, *arrays, mesh=mesh, in_specs=in_specs)
    with jax.set_mesh(ss.devices_for(dict.fromkeys(mesh, 1)).mesh):
        expected = jax.jit(fn)(*arrays)
    for got, want in zip(ss.run(plan, *arrays), expected, strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(
            *(np.asarray(x).astype(np.complex128) for x in (got, want)), strict=True
        )


def every_kind_of_move(x):
    """Reductions, halos, exchanges and gathers, none of which rounds."""
    crossed = lax.with_sharding_constraint(x, P("y", "x"))
    joined = jnp.concatenate([x, jnp.roll(x, 1, 1)], 1)
    return x.max(1), x.min(0), crossed, joined, x[::-1, ::-1], jnp.pad(x, 1), x.reshape(-1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "bool", "complex64", "int64"])
def test_dtypes_are_kept_exactly(dtype):
    x = np.arange(-4, 6).reshape(2, 5)
    x = (x * {"int64": 2**40 + 5, "complex64": 1 - 2j}.get(dtype, 1)).astype(jnp.dtype(dtype))
    with jax.enable_x64(dtype == "int64"):
        assert_runs_as_on_one_device(every_kind_of_move, x, in_specs=P("x", "y"))


@pytest.mark.parametrize(
    ("shape", "mesh"), [((1, 2), {"x": 2, "y": 4}), ((3, 4), {"x": 1, "y": 2}), ((3, 4), {"x": 1, "y": 1})]
)
def test_more_devices_than_rows_and_axes_of_size_one(shape, mesh):
    x = np.arange(np.prod(shape), dtype="f4").reshape(shape) - 20
    assert_runs_as_on_one_device(every_kind_of_move, x, in_specs=P("x", "y"), mesh=mesh)


def test_nan_and_infinity_survive_every_reduction():
    x = np.array([[1, 2, 3, np.nan], [-np.inf] * 4, [-1, np.inf, np.inf, 0], [np.nan, 5, np.nan, 7]], "f4")

    def reduce(x):
        pooled = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2), (1, 1), "SAME")
        scattered = jnp.zeros((2, 4)).at[jnp.array([0, 1, 1, 0])].max(x.T)
        return x.max(1), x.min(1), x.sum(1), x.prod(1), x.argmax(1), x.argmin(1), x @ x.T, pooled, scattered

    assert_runs_as_on_one_device(reduce, x, in_specs=P("x", "y"))


def test_scalars_empty_arrays_and_unused_arguments():
    def odd(scale, empty, unused, x):
        return (
            scale * 2,
            empty.sum(0),
            empty.T @ empty,
            jnp.concatenate([empty, x]),
            empty[::-1],
            x[:0],
            scale,
        )

    arrays = np.float32(3), np.zeros((0, 6), "f4"), np.ones(6, "i4"), np.ones((2, 6), "f4")
    assert_runs_as_on_one_device(odd, *arrays, in_specs=(P(), P("x", "y"), P("y"), P("x", "y")))


def test_a_program_of_nothing_but_empty_arguments():
    assert_runs_as_on_one_device(lambda x: (x + 1, x.sum(0)), np.zeros((0, 3), "f4"), in_specs=P("x"))


def test_named_ops_on_scalars_empty_tensors_and_8_bit_floats():
    questions = [
        ("add", ["[]", "[]"], {}),
        ("sum", ["0/x,4/y"], {"axis": [0]}),
        ("matmul", ["3,0/y", "0,4/x"], {}),
    ]
    questions += [("concat", ["0,4/x", "3/y,4"], {}), ("reshape", ["0,4/x"], {"shape": [0, 2, 2]})]
    questions += [("sum", ["c64[0/x,3]"], {"axis": [0]}), ("relu", ["0/x,3"], {})]
    questions += [("mean", ["f8e4m3fn[4/x,3]"], {"axis": [0]}), ("softmax", ["f8e4m3fn[4/x,5]"], {})]
    steps = [
        ss.infer(op, *tensors, mesh=MESH, policy=policy, **attrs)
        for op, tensors, attrs in questions
        for policy in ("strict", "xla")
    ]
    assert [report.values_match for report in ss.check_all(steps)] == [True] * len(steps)


def test_a_named_op_keeps_int64_and_nan_without_changing_settings():
    settings = dict(jax.config.values)
    (total,) = ss.run(ss.infer("sum", "i64[3/x]", mesh=MESH), np.array([2**40 + 5, 1, 2], np.int64))
    (largest,) = ss.run(ss.infer("max", "3/y", mesh=MESH), np.array([1, np.nan, 2], "f4"))
    assert (total.dtype, int(total), bool(np.isnan(largest))) == (np.int64, 2**40 + 8, True)
    assert dict(jax.config.values) == settings and jax.sharding.get_abstract_mesh().empty


def test_arguments_are_left_alone_even_if_donated():
    on_host, on_device = np.ones((4, 6), "f4"), jnp.ones((4, 6))
    plan = ss.predict(jnp.add, on_host, on_device, mesh=MESH, in_specs=P("x"), donate_argnums=(0, 1))
    assert float(ss.run(plan, on_host, on_device).sum()) == 48
    assert (on_host.sum(), float(on_device.sum()), len(on_device.devices())) == (24, 24, 1)


def test_threads_get_their_own_answers():
    steps = [ss.infer("sum", f"{dtype}[12/y]", mesh=MESH) for dtype in ("f32", "i64")]

    def total(n):
        (found,) = ss.run(steps[n % 2], np.full(12, n, ("f4", "i8")[n % 2]))
        return int(found), found.dtype.itemsize

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(total, range(64))) == [(12 * n, (4, 8)[n % 2]) for n in range(64)]


def test_a_static_number_cannot_change():
    x = np.ones(6, "f4")
    plan = ss.predict(lambda x, times: jnp.tile(x, times), x, 2, mesh=MESH, in_specs=(P("x"), P()))
    assert ss.run(plan, x, 2).shape == (12,)
    with pytest.raises(ss.ShardsimError, match="times was planned as a static 2"):
        ss.run(plan, x, 3)


def test_a_run_that_memory_cannot_hold_is_refused():
    """One copy would fit. It is the replicas that do not."""
    length = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 64
    step = ss.infer("relu", ss.Tensor((length,)), mesh={"x": 32})
    with pytest.raises(ss.DeviceError, match="on each of 32 CPU devices"):
        ss.run(step, np.broadcast_to(np.float32(0), (length,)))

"""Each trouble gets its finding, and the fix that the finding suggests makes it go away."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardsim as ss

pin = lax.with_sharding_constraint
LINE, GRID = {"x": 8}, {"x": 4, "y": 2}


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def findings(fn, *args, mesh=LINE, **options):
    return ss.predict(fn, *args, mesh=mesh, **options).findings


def kinds(fn, *args, **options):
    return {found.kind for found in findings(fn, *args, **options)}


def loss(w, x):
    return jnp.square(pin(x @ w, P("x"))).mean()


def test_a_returned_gradient_that_is_replicated():
    args, specs = (f32(512, 512), f32(64, 512)), (P(None, "x"), P("x"))
    (found,) = findings(jax.grad(loss), *args, in_specs=specs)
    assert (found.kind, found.source.line) == ("coarse-gradient", loss.__code__.co_firstlineno + 1)
    assert found.amount == 512 * 512 * 4 * 7 / 8
    assert all(part in str(found) for part in ("test_findings.py", "918 kB per device", "out_shardings"))
    assert not findings(jax.grad(loss), *args, in_specs=specs, out_specs=specs[0])


def test_a_gradient_that_is_summed_in_full_inside_a_step():
    def step(layout):
        return lambda w, x: w - pin(jax.grad(loss)(w, x), layout)

    args, specs = (f32(512, 512), f32(64, 512)), (P("x"), P("x"))
    assert kinds(step(P()), *args, in_specs=specs) == {"coarse-gradient"}
    assert not kinds(step(P("x")), *args, in_specs=specs)


def test_state_that_is_made_replicated():
    def init(params):
        return {"mu": jax.tree.map(jnp.zeros_like, params)}

    assert kinds(init, {"w": f32(64, 64)}, in_specs=P("x")) == {"replicated-state"}
    assert not kinds(init, {"w": f32(64, 64)}, in_specs=P("x"), out_specs=P("x"))


@pytest.mark.parametrize(
    ("specs", "expected"), [((P("x"), P()), {"replicated-state"}), ((P(), P("x")), set()), (P(), set())]
)
def test_state_that_is_given_replicated(specs, expected):
    def norm(params, state):
        return (params["w"] * state["mu"]["w"]).sum()

    assert kinds(norm, {"w": f32(64, 64)}, {"mu": {"w": f32(64, 64)}}, in_specs=specs) == expected


def test_an_input_that_an_op_needs_whole():
    assert kinds(jnp.linalg.cholesky, f32(8, 64, 64), in_specs=P(None, "x")) == {"replicated-input"}
    assert not kinds(jnp.linalg.cholesky, f32(8, 64, 64), in_specs=P("x"))


def test_a_full_rematerialisation():
    def through(*layouts):
        def move(x):
            for layout in layouts:
                x = pin(x, layout)
            return x

        return kinds(move, f32(16, 16, 16), mesh=GRID, in_specs=P("y", None, "x"))

    assert through(P(None, ("x", "y"))) == {"full-rematerialisation"}
    assert not through(P("y", "x"), P(None, ("x", "y")))


def test_a_whole_array_gathered_for_a_small_update():
    def update(grid, rows):
        return grid.at[3:6].set(rows)

    assert kinds(update, f32(128, 32), f32(3, 32), in_specs=(P("x"), P())) == {"avoidable-gather"}
    assert not kinds(update, f32(128, 32), f32(3, 32), in_specs=(P(None, "x"), P()))


def test_a_stack_gathered_for_one_layer():
    def layers(ws, x):
        return lax.scan(lambda x, w: (x @ w, None), x, ws)[0]

    assert kinds(layers, f32(8, 64, 64), f32(64, 64), in_specs=(P("x"), P("x"))) == {"avoidable-gather"}
    assert not kinds(layers, f32(8, 64, 64), f32(64, 64), in_specs=(P(None, "x"), P("x")))


def test_a_reshape_that_moves_data():
    def plainly(batch):
        return pin(batch.reshape(4, 16, 32), P(None, "x"))

    def interleaved(batch):
        return pin(batch.reshape(16, 4, 32).swapaxes(0, 1), P(None, "x"))

    assert kinds(plainly, f32(64, 32), in_specs=P("x")) == {"reshape-moves-data"}
    assert not kinds(interleaved, f32(64, 32), in_specs=P("x"))


@pytest.mark.parametrize(("rows", "expected"), [(9, {"padding"}), (16, set()), (1023, set())])
def test_padding_is_judged_by_its_share(rows, expected):
    assert (
        kinds(lambda x, w: (pin(x, P("x")) @ w).sum(), f32(rows, 64), f32(64, 64), in_specs=P()) == expected
    )


@pytest.mark.parametrize(("size", "expected"), [(1001, {"dropped-constraint"}), (1000, set())])
def test_an_uneven_constraint_on_an_output(size, expected):
    assert kinds(lambda x: pin(x + 1, P("x")), f32(size, 8), in_specs=P()) == expected


def test_compute_repeated_across_an_axis():
    (found,) = findings(jnp.matmul, f32(64, 64), f32(64, 64), mesh=GRID, in_specs=(P("x"), P()))
    assert (found.kind, found.share) == ("repeated-compute", 0.5)
    assert "2 devices along y" in found.message
    assert not kinds(jnp.matmul, f32(64, 64), f32(64, 64), mesh=GRID, in_specs=(P("x"), P(None, "y")))


def test_a_small_repeated_product_beside_a_large_one_is_let_pass():
    def both(small, large):
        return small @ small, large @ large

    assert not kinds(both, f32(16, 16), f32(512, 512), in_specs=(P(), P("x")))


@pytest.mark.parametrize(
    ("wrap", "expected"), [(lambda f: f, {"weights-stay-gathered"}), (jax.checkpoint, set())]
)
def test_weights_that_stay_gathered_for_the_backward_pass(wrap, expected):
    def deep(ws, x):
        for w in ws:
            x = wrap(lambda x, w: pin(jnp.sin(x @ w), P("x")))(x, w)
        return x.sum()

    args = [f32(128, 128)] * 8, f32(256, 128)
    assert kinds(jax.grad(deep), *args, in_specs=P("x"), out_specs=P("x")) == expected


@pytest.mark.parametrize(
    ("bound", "expected"), [(lambda i: i, {"lost-update"}), (lambda i: jnp.clip(i, 0, 63), set())]
)
def test_a_write_that_is_lost_when_out_of_range(bound, expected):
    def write(cache, entry, at):
        return lax.dynamic_update_slice(cache, entry, (bound(at), 0))

    assert kinds(write, f32(64, 8), f32(1, 8), 0, in_specs=(P("x"), P(), P())) == expected


def test_halos_are_no_gathered_weights():
    def blur(x):
        return sum(jnp.roll(x, shift, 0) for shift in range(-3, 4))

    assert not kinds(blur, f32(64, 64), in_specs=P("x"))

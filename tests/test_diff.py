import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardsim as ss

X = jax.ShapeDtypeStruct((256, 256), jnp.float32)


def two_lines(x, w, other):
    untouched = jnp.sin(other)
    return x @ w, untouched


def planned(*specs, mesh=None):
    return ss.predict(two_lines, X, X, X, mesh=mesh or {"x": 4}, in_specs=(*specs, P("x")))


def test_names_only_the_line_and_the_arguments_that_changed():
    found = ss.diff(planned(P("x"), P()), planned(P(None, "x"), P("x")), "h200")
    ((source, before, after),) = found.lines
    assert source.line == two_lines.__code__.co_firstlineno + 2
    assert (before.tensors, after.tensors) == ({"f32[256/x,256]"}, {"f32[256,256]"})
    assert (before.collectives, after.collectives) == ({}, {"all-reduce(x)": 256 * 256 * 4 * 2 * 3 / 4})
    assert after.seconds - before.seconds == pytest.approx(
        found.totals["seconds"][1] - found.totals["seconds"][0]
    )
    assert json.loads(json.dumps(found.to_dict()))["arguments"] == {
        "x": ["f32[256/x,256]", "f32[256,256/x]"],
        "w": ["f32[256,256]", "f32[256/x,256]"],
    }


def test_alike_plans_do_not_differ():
    assert not ss.diff(planned(P("x"), P()), planned(P("x"), P("y"), mesh={"x": 4, "y": 1}), "h200")


def test_a_larger_mesh_is_a_change_though_the_layouts_read_alike():
    assert ss.diff(planned(P("x"), P()), planned(P("x"), P(), mesh={"x": 8}))


def test_tells_which_findings_come_and_go():
    found = ss.diff(planned(P(), P()), planned(P("x"), P()))
    assert ([fixed.kind for fixed in found.fixed], found.introduced) == (["repeated-compute"], [])


def test_needs_plans():
    with pytest.raises(ss.ShardsimError, match="two Plans"):
        ss.diff(planned(P(), P()), {"x": 4})

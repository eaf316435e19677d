import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardsim as ss
from shardsim import testing
from shardsim.rules import registry

MESH = {"x": 2, "y": 3}
X, W = jax.ShapeDtypeStruct((16, 8), "float32"), jax.ShapeDtypeStruct((8, 4), "float32")


def layer(x, w):
    return {"out": x @ w, "total": x.sum()}


@pytest.fixture
def gathering():
    """The weight is split along the axis that the batch uses, so it is gathered."""
    return ss.predict(layer, X, W, mesh=MESH, in_specs=(P("x"), P(None, "x")))


def failure(assertion, *args, **options):
    with pytest.raises(AssertionError) as caught:
        assertion(*args, **options)
    return str(caught.value)


def test_a_mesh_takes_arrays_that_jax_has_already_made(mesh):
    assert dict(mesh.shape) == {"x": 2, "y": 4}
    x = jax.device_put(jnp.arange(8.0), NamedSharding(mesh, P("y")))
    y = jax.jit(jnp.negative)(x)
    testing.assert_layout(y, P("y"))
    np.testing.assert_array_equal(y, -np.arange(8))


@testing.over_meshes("3", {"data": 2, "model": 3}, devices=4, axes=("a", "b"))
def test_each_mesh_has_the_shape_in_its_id(mesh, request):
    assert request.node.callspec.id == str(ss.Mesh.of(mesh))


def test_over_meshes_lists_every_arrangement():
    shapes = testing.over_meshes("3", devices=4).args[1]
    assert list(map(str, shapes)) == ["x=3", "x=1,y=4", "x=2,y=2", "x=4,y=1"]


def test_explicit_axes_are_kept():
    assert testing.make_mesh(ss.Mesh(MESH, explicit=["y"])).explicit_axes == ("y",)


def test_matches_xla(gathering):
    assert testing.assert_matches_xla(gathering).values_match


def test_a_layout_that_xla_would_not_choose():
    step = ss.infer("softmax", "4,8/x", mesh=MESH)
    message = failure(testing.assert_matches_xla, step, values=False)
    assert "layouts not equal" in message and "XLA makes it f32[4,8/x]" in message


def test_values_that_could_not_be_compared_do_not_pass():
    step = ss.infer("relu", "1000000/x,1000000", mesh=MESH)
    assert "values not compared" in failure(testing.assert_matches_xla, step)
    assert testing.assert_matches_xla(step, values=False).layouts_match


def test_layouts(gathering):
    testing.assert_layout(gathering, {"out": P("x"), "total": P()})
    testing.assert_layout(gathering, {"out": [0, -1], "total": None})
    assert failure(testing.assert_layout, gathering, {"out": P(None, "y"), "total": P()}) == (
        "1 of 2 layouts are not as expected.\n  out is f32[16/x,4], not f32[16,4/y]"
    )


def test_partial_results_and_shapes_are_part_of_a_layout():
    step = ss.infer("matmul", "4,8/x", "8,6", mesh=MESH)
    testing.assert_layout(step, P())
    testing.assert_layout(step.outputs, "f32[4,6]{sum:x}")
    assert "{sum:x}, not f32[4,6]" in failure(testing.assert_layout, step.outputs, P())
    assert "not f32[4,7]" in failure(testing.assert_layout, step, "4,7")


def test_an_axis_of_size_one_splits_nothing():
    testing.assert_layout(ss.predict(jnp.negative, X, mesh={"x": 1}, in_specs=P("x")), P("x"))


def test_an_array_on_one_device_has_no_layout():
    assert "on no mesh" in failure(testing.assert_layout, np.ones(4), P("x"))


def test_no_all_gather(gathering):
    message = failure(testing.assert_no_all_gather, gathering)
    assert "Expected no all-gather on mesh x=2,y=3, found 1" in message and "test_testing.py:" in message
    testing.assert_no_all_gather(gathering, over="y")
    testing.assert_no_all_gather(gathering, above=64)
    assert "over x" in failure(testing.assert_no_all_gather, gathering, over="x", above="63B")
    testing.assert_no_collectives(gathering, "all-to-all")
    assert "found 2" in failure(testing.assert_no_collectives, gathering)


def test_byte_budget(gathering):
    testing.assert_bytes_within(gathering, gathering.bytes_sent)
    head, largest, _ = failure(testing.assert_bytes_within, gathering, gathering.bytes_sent - 1).split("\n")
    assert "1 B over the budget" in head and "all-gather(x) 64 B" in largest
    testing.assert_bytes_within(ss.infer("relu", "4/x", mesh=MESH), 0)


def test_memory_budget(gathering):
    testing.assert_memory_within(gathering, gathering.memory.peak)
    message = failure(testing.assert_memory_within, gathering, gathering.memory.peak - 1)
    assert "1 B over the budget" in message and "256 B: x f32[16/x,8]" in message


def test_rough_figures_give_a_warning(monkeypatch):
    monkeypatch.delitem(registry._BUILT_IN, "tanh")
    with pytest.warns(UserWarning, match="tanh has no rule"):
        testing.assert_bytes_within(ss.predict(jnp.tanh, X, mesh=MESH), "1GB")


def test_rules():
    shapes, options = [(4, 3), (3, 2)], {"meshes": ["2"]}
    cautious = (np.matmul, "ik,kj->ij whole=k", *shapes)
    assert testing.assert_rule_holds(*cautious, **options).checked
    assert "{sum:x} on x=2" in failure(testing.assert_rule_holds, *cautious, complete=True, **options)
    assert "really: f32[2,2]{sum:x}" in failure(
        testing.assert_rule_holds, np.matmul, "ik,kj->ij max=k", *shapes
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda plan: testing.assert_no_collectives(plan, "allgather"), "Did you mean 'all-gather'"),
        (lambda plan: testing.assert_no_all_gather(plan, over="z"), "Unknown mesh axis 'z'"),
        (lambda plan: testing.assert_bytes_within(plan, "lots"), "Cannot read 'lots'"),
        (lambda plan: testing.assert_bytes_within(layer, 1), "what infer or predict returns"),
        (lambda plan: testing.assert_layout(plan, {"out": P()}), "shaped like the results"),
        (lambda plan: testing.assert_layout([], P()), "nothing to compare"),
        (lambda plan: testing.assert_layout(layer, P()), "has no layout"),
        (lambda plan: testing.over_meshes(), "needs shapes"),
    ],
)
def test_a_mistake_in_a_test_is_an_error_and_never_a_pass(gathering, call, message):
    with pytest.raises(ss.ShardsimError, match=message):
        call(gathering)

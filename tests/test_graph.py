import numpy as np
import pytest

import shardsim as ss

MESH = {"x": 2, "y": 3}


def chain():
    graph = ss.Graph()
    product = graph.op("matmul", graph.feed("x", "12/y,8/x"), graph.feed("w", "8,6"), name="product")
    shifted = graph.op("add", product, graph.feed("b", "6/x"), name="shifted")
    normed, _, _ = graph.op(
        "layer_norm", shifted, graph.feed("scale", "6"), "b", name=["normed", "mean", "variance"]
    )
    graph.fetch(graph.op("concat", normed, "x", axis=1, name="out"))
    return graph


@pytest.mark.parametrize("policy", ["strict", "xla"])
def test_an_add_graph_runs_sharded_exactly_as_on_one_device(policy):
    graph = ss.Graph()
    graph.op("add", graph.feed("x", "10/y,20"), graph.feed("y", "10,20/x"), name="out")
    assert (graph.inputs, graph.internals, graph.outputs) == (("x", "y"), (), ("out",))
    arrays = ss.random_inputs(graph, seed=3)
    assert all(map(np.array_equal, arrays, ss.random_inputs(graph, seed=3)))
    plan = ss.predict(graph, mesh=MESH, policy=policy)
    np.testing.assert_array_equal(ss.run(plan, *arrays)[0], graph.evaluate(*arrays)["out"], strict=True)
    assert ss.check(plan).values_match


def test_layouts_flow_through_a_chain():
    graph = chain()
    assert graph.internals == ("product", "shifted", "normed", "mean", "variance")
    plan = ss.predict(graph, mesh=MESH, policy="strict")
    assert [(step.op, [(c.kind, *c.axes) for c in step.collectives]) for step in plan.steps] == [
        ("matmul", [("all-reduce", "x")]),
        ("add", []),
        ("layer_norm", [("all-gather", "x"), ("all-gather", "x")]),
        ("concat", [("all-gather", "x")]),
    ]
    assert str(plan.results[0]) == "f32[12/y,14]"
    assert ss.check(plan).ok


def test_each_collective_names_the_line_that_added_its_op():
    plan = ss.predict(chain(), mesh=MESH)
    assert {(c.source.file, c.source.function) for c in plan.collectives} == {(__file__, "chain")}
    assert len({c.source.line for c in plan.collectives}) > 1
    assert ss.check(plan).ok


def test_bad_graphs_name_the_cause():
    graph = chain()
    with pytest.raises(ss.ShardsimError, match="Did you mean 'product'"):
        graph.op("relu", "prodcut")
    with pytest.raises(ss.ShardsimError, match="already has a variable 'x'"):
        graph.feed("x", "2")
    graph.fetch(graph.op("add", "product", graph.feed("other", "12/x,6")))
    with pytest.raises(ss.ShardingError, match=r"At test_graph.py:\d+: add lines up"):
        ss.predict(graph, mesh=MESH, policy="strict")

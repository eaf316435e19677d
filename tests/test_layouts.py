import json
import random
import re

import jax
import numpy as np
import pytest
from garbling import garbled
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from random_programs import random_spec

import shardsim as ss
from shardsim.layout.mesh import MOST_DEVICES, count_mesh_shapes

MESH = ss.Mesh({"x": 2, "y": 3})


def test_a_bound_tensor_gives_every_view():
    tensor = ss.Tensor((64, 32), [1, 0]).on(MESH)
    assert (tensor.spec, tensor.dims_mapping) == (P("y", "x"), (1, 0))
    assert (tensor.shards, tensor.local_shape) == ((3, 2), (22, 16))
    assert str(tensor) == "f32[64/y,32/x]"
    assert tensor.index_ranges(5) == (range(44, 64), range(16, 32))


@pytest.mark.parametrize("seed", range(20))
def test_notations_convert_without_loss(seed):
    mesh = ss.Mesh({"data": 2, "größe": 3, "a b": 1, 'q"/]': 4})
    tensor = ss.Tensor((24, 12, 5), random_spec(random.Random(seed), (24, 12, 5), mesh.shape), "bf16").on(
        mesh
    )
    assert ss.Tensor(str(tensor)).on(mesh) == tensor
    assert ss.Tensor(tensor.shape, tensor.spec, tensor.dtype).on(mesh) == tensor
    assert ss.Tensor(tensor.shape, tensor.sharding(), tensor.dtype) == tensor


@pytest.mark.parametrize(
    "text",
    [
        "f32[]",
        "i64[7/x/y]",
        "bool[8,6/y]{or:x}",
        "c64[0,4]{sum:x,y}",
        "f8e4m3fn[3]",
        "pred[2]",
        "key<fry>[2/x]",
    ],
)
def test_text_reads_back(text):
    tensor = ss.Tensor(text).on(MESH)
    assert ss.Tensor(str(tensor)).on(MESH) == tensor


def test_partial_axes_may_be_given_by_index():
    assert ss.Tensor((4,), partial=0).on(MESH).partial == ("x",)


def test_text_may_be_typed_loosely():
    assert ss.Tensor(" 64 / y , 32/#0, ").on(MESH) == ss.Tensor("float32[64/y,32/x]").on(MESH)
    assert ss.Tensor("(64, 32)") == ss.Tensor(np.array([64, 32]))


@pytest.mark.parametrize(
    ("read", "texts"),
    [
        (
            lambda text: ss.Tensor(text).on({"x": 4, "y": 3, "z": 2}),
            ['f32[64/x:(1)2/"y",32]{sum:z}', "(8/y, 6)", "4/z/x,0,1", "bf16[]{max:x,y}"],
        ),
        (ss.Mesh, ["data=8, model=4", "2x3x4", '{"a b": 2, "c": 16}', "[4, 2]"]),
    ],
    ids=["tensors", "meshes"],
)
def test_garbled_text_is_refused_or_read_in_full(read, texts):
    pick, accepted = random.Random(0), 0
    for _ in range(4000):
        text = garbled(pick, pick.choice(texts))
        try:
            value = read(text)
        except ss.ShardsimError:
            continue
        accepted += 1
        assert read(str(value)) == value
        sizes = value.shape.values() if isinstance(value, ss.Mesh) else value.shape
        typed = iter(re.findall(r"\d+", text))
        assert all(any(int(number) == size for number in typed) for size in sizes), text
    assert accepted > 200


def test_a_view_that_cannot_hold_the_layout_raises():
    with pytest.raises(ss.ShardingError, match="several axes on one dimension"):
        _ = ss.Tensor((12,), P(("x", "y"))).on(MESH).dims_mapping
    part = ss.Tensor("2/x:(1)2,8/x:(2)2").on({"x": 4})
    assert part.shards == (2, 2)
    with pytest.raises(ss.ShardingError, match="part of axis 'x'"):
        _ = part.spec


def test_named_shardings_keep_their_device_order():
    devices = ss.devices_for(MESH).mesh.devices.ravel()[[3, 1, 5, 0, 2, 4]].reshape(2, 3)
    sharding = NamedSharding(jax.sharding.Mesh(devices, ("x", "y")), P("y", "x"))
    tensor = ss.Tensor((6, 4), sharding)
    assert tensor.mesh.process_ids == (3, 1, 5, 0, 2, 4)
    assert tensor.sharding() == sharding
    for position, device in enumerate(devices.flat):
        index = sharding.devices_indices_map((6, 4))[device]
        assert tensor.index_ranges(position) == tuple(range(cut.start, cut.stop) for cut in index)


def test_partial_sums_on_explicit_axes_are_unreduced_specs():
    sharding = NamedSharding(
        AbstractMesh((2, 3), ("x", "y"), (AxisType.Explicit,) * 2), P("y", None, unreduced={"x"})
    )
    tensor = ss.Tensor((6, 4), sharding)
    assert (tensor.partial, tensor.reduction) == (("x",), "sum")
    assert tensor.sharding() == sharding


@pytest.mark.parametrize(
    "typed",
    [
        *("2x3", "2,3", " 2 X 3 ", "2\u00d73", "2*3", "2 3", "(2, 3)", "[2,3,]", "2\u00a0x\u00a03\r\n"),
        *(
            "x=2,y=3",
            "x=2, y=3",
            "x:2 y:3",
            "x = 2,y = 3,",
            "x=2; y=3",
            '{"x": 2, "y": 3}',
            "{'x': 2, 'y': 3}",
        ),
        {np.str_("x"): np.int64(2), "y": np.array(3, np.uint8)},
    ],
)
def test_meshes_as_people_type_them(typed):
    mesh = ss.infer("relu", "4/y", mesh=typed).mesh
    assert (mesh, repr(mesh)) == (MESH, "Mesh({'x': 2, 'y': 3})")


def test_every_mesh_shape():
    assert [tuple(mesh.values()) for mesh in ss.mesh_shapes(6, "a,b")] == [(1, 6), (2, 3), (3, 2), (6, 1)]
    assert json.dumps(ss.mesh_shapes(np.int64(8), "model")) == '[{"model": 8}]'
    assert len(ss.mesh_shapes(360, [*"abcd"])) == count_mesh_shapes(360, [*"abcd"]) == 20 * 10 * 4


def test_predicting_takes_the_largest_mesh():
    step = ss.infer("matmul", "8,65536/x", "65536/x,256/y", mesh="65536x256", policy="xla")
    assert (step.mesh.size, str(step.outputs[0])) == (MOST_DEVICES, "f32[8,256/y]{sum:x}")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ss.Tensor((4, 6), [0, 0]).on(MESH), "'x' is used twice"),
        (lambda: ss.Tensor((4, 6), P("x"), partial="x").on(MESH), "'x' is used twice"),
        (lambda: ss.Tensor((4, 6), [0]), "1 entries, but shape"),
        (lambda: ss.Tensor((4,), P("x", None)), "2 entries, but shape"),
        (lambda: ss.Tensor((4,), [2]).on(MESH), "has no axis 2"),
        (lambda: ss.Tensor((4,), [-2]).on(MESH), "has no axis -2"),
        (lambda: ss.Tensor((4,), P("dta")).on({"data": 2}), "Did you mean 'data'"),
        (lambda: ss.Tensor((4, -1)), "not a shape"),
        (lambda: ss.Tensor((4,), "x"), "not a layout"),
        (lambda: ss.Tensor((4,), dtype="flaot32"), "Did you mean 'float32'"),
        (lambda: ss.Tensor("f32[4/]"), "Cannot read"),
        (lambda: ss.Tensor("4/x:(1)3").on(MESH), "no part of an axis of size 2"),
        (lambda: ss.Tensor((4,), P("x")).local_shape, r"\.on\(mesh\)"),
        (lambda: ss.Mesh({"x": 0}), "1 or more"),
        (lambda: ss.Mesh({"x": 2.0}), "whole number"),
        (lambda: ss.Mesh({"x": 2}, [1, 1]), "distinct"),
        (lambda: ss.Mesh({"x": 2}, np.arange(3)), "give 2 ids"),
        (lambda: ss.Mesh.of((2, 3)), "not a mesh"),
        (lambda: ss.Mesh({"x": np.array([2, 3])}), "whole number"),
        (lambda: ss.Mesh("2x2", [[0, 1], [2]]), "give 4 ids"),
        (lambda: ss.Mesh("x=2,x=3"), "twice"),
        (lambda: ss.Mesh("x=-2"), "Cannot read"),
        (lambda: ss.Mesh("4,096"), "thousands separators"),
        (lambda: ss.Mesh("data=8,192"), "thousands separators"),
        (lambda: ss.Mesh("2x2x2x2x2"), "5 sizes"),
        (lambda: ss.Mesh("9" * 5000), "Cannot read"),
        (lambda: ss.Mesh({"x": 10**12}), "limit is 16,777,216"),
        (lambda: ss.Mesh({f"a{i}": 1 for i in range(33)}), "1 to 32 axes"),
        (lambda: ss.mesh_shapes(10**30, "a,b"), "from 1 to 16,777,216"),
        (lambda: ss.mesh_shapes(2**24, [*"abcdefghijkl"]), "limit is 100,000"),
        (lambda: ss.mesh_shapes(4, "a,a"), "repeat a name"),
        (lambda: ss.Tensor("1,024/x"), "thousands separators"),
        (lambda: ss.Tensor("4{sum:x}", reduction="max"), "text alone"),
        (lambda: ss.Tensor((4,), {"x": 0}), "not a layout"),
        (lambda: ss.Tensor((4,), dtype=None), "Unknown dtype"),
        (lambda: ss.Tensor((4,), dtype=["f32"]), "Unknown dtype"),
        (lambda: ss.Tensor("b[4]"), "Unknown dtype"),
        (lambda: ss.Tensor("f128[4]"), "Unknown dtype"),
    ],
)
def test_bad_layouts_name_the_cause(make, message):
    with pytest.raises(ss.ShardsimError, match=message):
        make()

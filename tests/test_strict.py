"""The strict policy's answers. The matmul and layer_norm cases are those of Paddle's own rule tests."""

import pytest

import shardsim as ss

MESH = {"x": 2, "y": 3}
BOTH = {"trans_x": True, "trans_y": True}


def stages(op, given, **options):
    step = ss.infer(op, *given.split(), mesh=MESH, **options)
    return tuple(" ".join(str(x).replace("f32", "") for x in stage) for stage in (step.inputs, step.outputs))


@pytest.mark.parametrize(
    ("given", "attrs", "inputs", "output"),
    [
        ("64/y,32 32,48", {}, "[64/y,32] [32,48]", "[64/y,48]"),
        ("64,32 32,48/x", {}, "[64,32] [32,48/x]", "[64,48/x]"),
        ("64/y,32/x 32,48", {}, "[64/y,32/x] [32/x,48]", "[64/y,48]{sum:x}"),
        ("64,32 32/y,48/x", {}, "[64,32/y] [32/y,48/x]", "[64,48/x]{sum:y}"),
        ("512/x,48/y,64,32 32,48", {}, "[512/x,48/y,64,32] [32,48]", "[512/x,48/y,64,48]"),
        ("512/y,48,64,32/x 32,48", {}, "[512/y,48,64,32/x] [32/x,48]", "[512/y,48,64,48]{sum:x}"),
        ("512/y,48,32,64/x 32,48", {"trans_x": True}, "[512/y,48,32,64/x] [32,48]", "[512/y,48,64/x,48]"),
        (
            "512,48,64,32 48/y,32/x",
            {"trans_y": True},
            "[512,48,64,32/x] [48/y,32/x]",
            "[512,48,64,48/y]{sum:x}",
        ),
        ("512,48,32/x,64/y 48/y,32/x", BOTH, "[512,48,32/x,64/y] [48,32/x]", "[512,48,64/y,48]{sum:x}"),
        ("3/x 3", {}, "[3/x] [3/x]", "[1]{sum:x}"),
        ("3/x 5/y", BOTH, "[3/x] [5/y]", "[3/x,5/y]"),
        ("1/x,4,6 2/y,6,8", {}, "[1,4,6] [2/y,6,8]", "[2/y,4,8]"),
        ("4,12/x/y 12,8", {}, "[4,12/x/y] [12/x/y,8]", "[4,8]{sum:x,y}"),
    ],
)
def test_matmul(given, attrs, inputs, output):
    assert stages("matmul", given, **attrs) == (inputs, output)


def test_one_factor_on_two_axes_is_refused():
    with pytest.raises(
        ss.ShardingError, match=r"over y with one that f32\[48/y,32/x\] splits over x.*policy='xla'"
    ):
        stages("matmul", "512,48,32/y,64/x 48/y,32/x", **BOTH)


def test_layer_norm():
    assert stages("layer_norm", "64/y,32,1024 1024 1024", begin_norm_axis=2) == (
        "[64/y,32,1024] [1024] [1024]",
        "[64/y,32,1024] [2048/y] [2048/y]",
    )
    assert stages("layer_norm", "64/x,32,1024 32768 32768/y", begin_norm_axis=1) == (
        "[64/x,32,1024] [32768] [32768]",
        "[64/x,32,1024] [64/x] [64/x]",
    )
    assert stages("layer_norm", "6,6/y,4 4 4", begin_norm_axis=2)[0] == "[6,6,4] [4] [4]"


def test_flat_statistics_refuse_two_split_dimensions():
    given = "64/y,32/x,1024 1024/x 1024/x"
    with pytest.raises(ss.ShardingError, match="flat_stats=False"):
        stages("layer_norm", given, begin_norm_axis=2)
    assert stages("layer_norm", given, begin_norm_axis=2, flat_stats=False)[1].endswith("[64/y,32/x]")


@pytest.mark.parametrize(
    ("op", "given", "attrs", "outputs"),
    [
        ("add", "4/x,1,20,10 10/y,20", {"axis": 1}, "[4/x,10/y,20,10]"),
        ("add_grad", "4/x,10/y,20,10 4,1,20,10 10,20", {"axis": 1}, "[4/x,1,20,10]{sum:y} [10/y,20]{sum:x}"),
        ("max", "6/x,9/y", {"axis": [1]}, "[6/x]{max:y}"),
        ("mean", "6/x,9/y", {"axis": [0], "keepdim": True}, "[1,9/y]{sum:x}"),
        ("softmax", "6/x,9/y", {}, "[6/x,9]"),
        ("concat", "2/x,3/y 2,4", {"axis": 1}, "[2/x,7]"),
        ("split", "4/x,6/y", {"num_or_sections": [2, -1], "axis": 1}, "[4/x,2] [4/x,4]"),
        ("transpose", "4/x,6/y", {"perm": [1, 0]}, "[6/y,4/x]"),
        ("reshape", "4/x,6/y", {"shape": [-1]}, "[24/x]"),
        ("reshape", "12/y", {"shape": [4, 3]}, "[4,3]"),
        ("reshape", "7/y,12/x", {"shape": [0, 1, 6, 2]}, "[7/y,1,6/x,2]"),
        ("embedding", "i32[4/x] 9/y,8", {}, "[4/x,8]{sum:y}"),
        ("einsum", "4/x,6/y 4,6", {"equation": "...i,...i"}, "[4/x]{sum:y}"),
        ("einsum", "6/x,6/y", {"equation": "ii->i"}, "[6]"),
    ],
)
def test_other_ops(op, given, attrs, outputs):
    assert stages(op, given, **attrs)[1] == outputs


@pytest.mark.parametrize(
    ("op", "given", "outputs", "attrs", "expected"),
    [
        ("matmul", "4,6/x 6/y,9", "4/x,9/y", {}, ("[4/x,6] [6,9/y]", "[4/x,9/y]")),
        ("add", "1,6 4,6", "4/x,6/y", {}, ("[1,6/y] [4/x,6/y]", "[4/x,6/y]")),
        ("sum", "4,6", "6/x", {"axis": [0]}, ("[4,6/x]", "[6/x]")),
        ("split", "4,6", "2/x,6 2,6/x", {"num_or_sections": 2}, ("[4,6]", "[2,6] [2,6]")),
        ("split", "4,6", "2,6/y 2,6", {"num_or_sections": 2}, ("[4,6/y]", "[2,6/y] [2,6/y]")),
    ],
)
def test_in_reverse(op, given, outputs, attrs, expected):
    assert stages(op, given, outputs=outputs.split(), **attrs) == expected


def test_one_steps_partial_output_feeds_the_next():
    product = ss.infer("matmul", "4,6/x", "6,8", mesh=MESH)
    step = ss.infer("add", product.outputs[0], "4/x,8", mesh=MESH)
    assert [(c.kind, c.axes, c.bytes_sent) for c in step.collectives] == [("reduce-scatter", ("x",), 64)]
    assert ss.check(step).values_match


def test_axes_of_size_one_are_kept_and_send_nothing():
    step = ss.infer("matmul", "4,6/x", "6,8/y", mesh={"x": 1, "y": 2})
    assert (step.outputs[0].partial, step.collectives) == (("x",), ())


@pytest.mark.parametrize(
    ("op", "given", "attrs", "message"),
    [
        ("matmull", "2,2 2,2", {}, "Did you mean 'matmul'"),
        ("matmul", "2,2 2,2", {"transx": True}, "Did you mean 'trans_x'"),
        ("matmul", "2,2 2,2", {"trans_x": "yes"}, "True or False"),
        ("matmul", "2,2 2,2", {"policy": "XLA"}, "Unknown policy"),
        ("matmul", "2,2", {}, r"takes 2 \(x, y\)"),
        ("matmul", "2,3 2,3", {}, "contracted sizes are 3 and 2"),
        ("matmul", "[] 2", {}, "at least one dimension"),
        ("matmul", "2,2 2,2", {"outputs": ["2,3"]}, r"shapes \[\[2, 2\]\] here"),
        ("add", "2,3 2", {}, "3 and 2 line up"),
        ("add", "2,3 3", {"axis": 2}, "cannot line up at axis 2"),
        ("add_grad", "2,4 2,3 3", {}, "shape of x . y"),
        ("layer_norm", "2,3,4 4 4", {}, r"of shape \[12\]"),
        ("concat", "2,3 3,4", {}, "differ only along axis 0"),
        ("sum", "2,3", {"axis": [2]}, "from -2 to 1"),
        ("sum", "2,3", {"axis": [0, -2]}, "twice"),
        ("transpose", "2,3", {}, "needs the attribute 'perm'"),
        ("transpose", "2,3", {"perm": [0, 0]}, "once"),
        ("reshape", "2,3", {"shape": [4, -1]}, "same 6 elements"),
        ("split", "5", {"num_or_sections": 2}, "equal parts"),
        ("embedding", "4 5,6", {}, "ids must be integers"),
        ("einsum", "2,3", {"equation": "ij->k"}, "in some operand"),
    ],
)
def test_bad_questions_name_the_cause(op, given, attrs, message):
    with pytest.raises(ss.ShardsimError, match=message):
        stages(op, given, **attrs)

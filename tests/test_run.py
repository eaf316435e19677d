"""Named ops on sharded devices, against NumPy. The fixed cases are those of Paddle's own op tests."""

import itertools
import math
import random

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from random_programs import MESHES, random_spec

import shardsim as ss

MESH = {"x": 2, "y": 3}
RNG = np.random.default_rng(0)


def under_random_layouts(questions, seed=0, meshes=(MESH,)):
    """Each question is (op, tensors, attrs). Conflicts that `strict` refuses go to the `xla` policy."""
    pick, steps = random.Random(seed), []
    for op, tensors, attrs in questions:
        mesh = pick.choice(meshes)
        given = [
            ss.Tensor(x.shape, random_spec(pick, x.shape, mesh, even=False), x.dtype)
            for x in map(ss.Tensor, tensors)
        ]
        try:
            steps.append(
                ss.infer(op, *given, mesh=mesh, policy=pick.choice(["strict", "strict", "xla"]), **attrs)
            )
        except ss.ShardingError:
            steps.append(ss.infer(op, *given, mesh=mesh, policy="xla", **attrs))
    return steps


def assert_values_match(steps):
    assert [report for report in ss.check_all(steps) if report.values_match is not True] == []


def test_add_and_its_gradient():
    questions = []
    for total, x, y, axis in [
        ("4,10,20,10", "4,1,20,10", "10,20", 1),
        ("32,64,32,32", "32,64,32,32", "64", 1),
        ("32,16", "32,16", "1", -1),
        ("32,16", "32,16", "32,16", -1),
    ]:
        questions += [("add", pair, {"axis": axis}) for pair in ([x, y], [y, x], [f"i64[{x}]", f"i64[{y}]"])]
        questions.append(("add_grad", [total, x, y], {"axis": axis}))
    assert_values_match(under_random_layouts(questions))


def test_matmul_in_all_its_forms():
    sizes = itertools.product((1, 2, 4, 8), (1, 3, 5), (1, 2, 4, 6), (1.0, 2.0))
    questions = [("matmul", [f"{m},{k}", f"{k},{n}"], {"alpha": alpha}) for m, k, n, alpha in sizes]
    questions += [("matmul", ["3,4,2,5", y], {"alpha": 1.5}) for y in ("5", "5,1", "5,3", "3,4,5,2")]
    questions += [("matmul", ["3,2", "3,2"], {flag: True}) for flag in ("trans_x", "trans_y")]
    questions += [
        ("matmul", ["3", "3"], {"alpha": 1.5}),
        ("matmul", ["3", "5"], {"trans_x": True, "trans_y": True}),
    ]
    assert_values_match(under_random_layouts(questions))


@pytest.mark.parametrize(("other", "axis"), [((3, 3, 4), 0), ((2, 4, 4), 1), ((2, 3, 5), 2), ((2, 3, 4), 1)])
def test_concat_is_exact_and_leaves_its_inputs(other, axis):
    parts = [np.arange(math.prod(shape), dtype=np.int32).reshape(shape) for shape in ((2, 3, 4), other)]
    before = [part.copy() for part in parts]
    step = ss.infer("concat", *(ss.Tensor(x.shape, [0, 1, -1], x.dtype) for x in parts), mesh=MESH, axis=axis)
    (joined,) = ss.run(step, *parts)
    np.testing.assert_array_equal(joined, np.concatenate(before, axis), strict=True)
    assert len(joined.sharding.device_set) == 6
    assert all(map(np.array_equal, parts, before))


def random_question(pick):
    shape = [pick.choice([1, 2, 3, 5, 6, 7, 12]) for _ in range(pick.randint(1, 3))]
    dim, other = pick.randrange(len(shape)), pick.choice([1, 4, 7])
    dims = pick.sample(range(len(shape)), pick.randint(1, len(shape)))
    dtype = pick.choice(["f32", "f32", "bf16", "i32", "c64"])

    def typed(sizes, dtype=dtype):
        return f"{dtype}[{','.join(map(str, sizes))}]"

    x, real, flat = typed(shape), typed(shape, "f32"), typed([math.prod(shape[dim:])], "f32")
    norm = {"begin_norm_axis": dim, "flat_stats": pick.random() < 0.7, "epsilon": 0.1}
    return pick.choice([
        ("matmul", [x, typed([shape[-1], other])], {}),
        ("add", [x, typed(shape[dim : dim + 1])], {"axis": dim}),
        ("add_grad", [x, x, typed(shape[dim:])], {}),
        (pick.choice(["sum", "mean"]), [x], {"axis": dims, "keepdim": pick.random() < 0.5}),
        ("max", [typed(shape, pick.choice(["f32", "bf16", "i32", "bool"]))], {"axis": dims}),
        ("relu", [real], {}),
        ("softmax", [real], {"axis": dim}),
        ("layer_norm", [real, flat, flat], norm),
        ("transpose", [x], {"perm": pick.sample(range(len(shape)), len(shape))}),
        ("reshape", [x], {"shape": pick.choice([[-1], shape[::-1], [0, -1, 1]])}),
        ("split", [x], {"num_or_sections": [shape[dim] // 2, -1], "axis": dim}),
        ("concat", [x, typed([*shape[:dim], other, *shape[dim + 1 :]]), x], {"axis": dim}),
        ("embedding", [typed(shape, "i32"), typed([other, 5])], {}),
        ("einsum", [x, typed([other, shape[-1]])], {"equation": "...a,ba->b..."}),
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(2))
def test_random_ops_shapes_meshes_and_layouts(seed):
    pick = random.Random(seed)
    meshes = [*pick.sample(MESHES, 2), {"x": 3, "one": 1, "y": 2}]
    assert_values_match(under_random_layouts([random_question(pick) for _ in range(50)], seed, meshes))


def test_partial_blocks_can_be_seen_before_their_psum():
    a, b = RNG.random((4, 6), np.float32), RNG.random((6, 2), np.float32)
    step = ss.infer("matmul", "4,6/x", "6,2", mesh=ss.Mesh({"x": 2}, process_ids=[7, 3]))
    (blocks,) = ss.blocks(step, a, b)
    np.testing.assert_allclose(blocks[7], a[:, :3] @ b[:3], rtol=1e-6)
    np.testing.assert_allclose(blocks[3], a[:, 3:] @ b[3:], rtol=1e-6)
    np.testing.assert_array_equal(ss.blocks(step, a, b, stage="inputs")[1][3], b[3:])


def test_arrays_already_on_the_mesh_stay_valid():
    step = ss.infer("relu", "4/x,6/y", mesh=MESH)
    x = jax.device_put(np.full((4, 6), -1, np.float32), NamedSharding(ss.devices_for(MESH).mesh, P("x", "y")))
    for _ in range(150):  # more than the CPU can queue
        (out,) = ss.run(step, x)
    assert (out.sharding, float(x.sum()), float(out.sum())) == (x.sharding, -24, 0)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([], "takes 1 arrays, not 0"),
        ([np.zeros((2, 2), np.float32)], "Pass the whole array"),
        ([np.zeros((4, 6))], r"astype\('float32'\)"),
        ([[[0.0] * 6] * 4], "is a list"),
    ],
)
def test_wrong_arrays_name_the_cause(arrays, message):
    with pytest.raises(ss.ShapeError, match=message):
        ss.run(ss.infer("relu", "4/x,6/y", mesh=MESH), *arrays)

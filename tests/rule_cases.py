"""One use of each built-in rule. Run this file to verify them on all the default meshes and sizes."""

import sys

import jax.numpy as jnp
from jax import lax

import shardsim as ss

NAMED = [
    ("matmul", "4,3 3,2", {}),
    ("matmul", "2,3,4 1,2,3", {"trans_x": True, "trans_y": True}),
    ("matmul", "3 3", {"alpha": 1.5}),
    ("einsum", "3,4 4,4", {"equation": "ij,jj->i"}),
    ("embedding", "i32[3] 7,2", {}),
    ("add", "3,1 4", {}),
    ("add_grad", "3,4 3,1 4", {}),
    ("sum", "3,4", {"axis": [0], "keepdim": True}),
    ("mean", "3,4", {"axis": [1]}),
    ("max", "3,4", {"axis": [1]}),
    ("relu", "3,4", {}),
    ("softmax", "3,4", {}),
    ("layer_norm", "3,2,4 4 4", {"begin_norm_axis": 2}),
    ("concat", "3,2 3,4", {"axis": 1}),
    ("split", "3,4", {"num_or_sections": [1, -1], "axis": 1}),
    ("transpose", "3,4", {"perm": [1, 0]}),
    ("reshape", "6,4", {"shape": [2, 3, 4]}),
]

ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))
INTO_ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))
POOL = ((1, 2), (1, 2), "VALID")

PRIMITIVES = {
    "mul": (lax.mul, "3,4 3,4"),
    "select_n": (lax.select_n, "bool[3] 3 3"),
    "bitcast_convert_type": (lambda x: lax.bitcast_convert_type(x, jnp.uint8), "3"),
    "broadcast_in_dim": (lambda x: lax.broadcast(x, (4,)), "3"),
    "transpose": (lambda x: x.T, "3,4"),
    "reshape": (lambda x: x.reshape(-1), "2,6"),
    "concatenate": (lambda x, y: lax.concatenate([x, y], 1), "3,2 3,4"),
    "rev": (lambda x: lax.rev(x, [1]), "3,4"),
    "reduce_sum": (lambda x: lax.reduce_sum(x, [1]), "3,4"),
    "reduce_min": (lambda x: lax.reduce_min(x, [0]), "i32[3]"),
    "reduce_prod": (lambda x: lax.reduce_prod(x, [0]), "3"),
    "reduce_and": (lambda x: lax.reduce_and(x, [0]), "bool[3]"),
    "reduce": (lambda x, first: lax.reduce(x, first, lambda a, b: a + b, [1]), "3,4 f32[]"),
    "argmax": (lambda x: lax.argmax(x, 1, jnp.int32), "3,4"),
    "cumsum": (lambda x: lax.cumsum(x, 1), "3,4"),
    "sort": (lax.sort, "3,4"),
    "top_k": (lambda x: lax.top_k(x, 2), "3,4"),
    "dot_general": (lambda x, y: lax.dot_general(x, y, (([1], [1]), ([0], [0]))), "2,3 2,3,4"),
    "conv_general_dilated": (lambda x, w: lax.conv(x, w, [1], "SAME"), "2,3,5 4,3,3"),
    "slice": (lambda x: lax.slice_in_dim(x, 1, None, axis=1), "3,4"),
    "pad": (lambda x, value: lax.pad(x, value, [(0, 0, 0), (1, 2, 1)]), "3,4 f32[]"),
    "reduce_window_max": (lambda x: lax.reduce_window(x, -jnp.inf, lax.max, *POOL), "3,4"),
    "select_and_scatter_add": (
        lambda t, x: lax.select_and_scatter_add_p.bind(
            t,
            x,
            select_prim=lax.ge_p,
            window_dimensions=POOL[0],
            window_strides=POOL[1],
            padding=((0, 0),) * 2,
        ),
        "3,2 3,4",
    ),
    "dynamic_slice": (
        lambda x, i, j: lax.dynamic_slice(x, (i, j), (len(x), 2), allow_negative_indices=False),
        "3,4 i32[] i32[]",
    ),
    "dynamic_update_slice": (
        lambda x, y, i, j: lax.dynamic_update_slice(x, y, (i, j), allow_negative_indices=False),
        "3,4 3,1 i32[] i32[]",
    ),
    "gather": (
        lambda t, i: lax.gather(t, i, ROWS, (1, t.shape[1]), mode="promise_in_bounds"),
        "7,2 i32[3,1]",
    ),
    "scatter-add": (lambda t, i, u: lax.scatter_add(t, i, u, INTO_ROWS), "7,2 i32[3,1] 3,2"),
    "fft": (lambda x: lax.fft(x, "FFT", x.shape[1:]), "c64[3,4]"),
    "cholesky": (lax.linalg.cholesky_p.bind, "3,2,2"),
    "optimization_barrier": (lax.optimization_barrier, "3"),
    "roll": (lambda x: jnp.roll(x, 1, 1), "3,4"),
}
BEYOND_REACH = ["random_bits", "pure_callback", "psum", "shard_map_in"]
"""Rules that take random keys, split nothing, or mean something only on a mesh."""


def sweep():
    for op, inputs, attrs in NAMED:
        for reverse in (False, True):
            yield op, ss.verify_rule(op, None, *inputs.split(), reverse=reverse, find_missed=False, **attrs)
    for name, (fn, inputs) in PRIMITIVES.items():
        yield name, ss.verify_rule(fn, None, *inputs.split(), find_missed=False)


if __name__ == "__main__":
    answers = failures = 0
    for name, report in sweep():
        print(f"{name}: {report}", flush=True)
        answers, failures = answers + len(report.checked), failures + (not report.ok)
    print(f"{answers:,} answers run, {failures} rules failed")
    sys.exit(failures > 0)

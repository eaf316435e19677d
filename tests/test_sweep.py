import csv
import io
import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardsim as ss

X, W = jax.ShapeDtypeStruct((8, 4096), jnp.float32), jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
OPTIONS = {
    "devices": 16,
    "axes": ("data", "model"),
    "in_specs": (P("data"), P(None, "model")),
    "chip": "h200",
}


def layer(x, w):
    return x @ w


@pytest.fixture(scope="module")
def swept():
    return ss.sweep(layer, X, W, **OPTIONS, memory_limit="20MB")


def test_ranks_the_meshes_that_fit_and_explains_the_others(swept):
    assert [row.mesh["model"] for row in swept] == [16, 8, 4]
    assert swept[0].estimate.seconds < swept[1].estimate.seconds < swept[2].estimate.seconds
    assert swept[0].plan.mesh.shape == swept[0].mesh
    assert [(out.mesh["data"], out.reason) for out in swept.rejected] == [
        (8, "needs 33.6 MB per device, over 20 MB"),
        (16, "x has a dimension of 8, which data cannot split 16 ways"),
    ]


def test_traces_once():
    calls = []
    ss.sweep(lambda x, w: calls.append(None) or x @ w, X, W, **OPTIONS)
    assert len(calls) == 1


def test_takes_a_program_and_a_condition():
    program = ss.trace(layer, X, W, mesh={"data": 2, "model": 2})
    found = ss.sweep(program, **OPTIONS, where=lambda mesh: mesh["model"] == 4)
    assert ([row.mesh for row in found], found.rejected) == ([{"data": 4, "model": 4}], ())


def test_a_mesh_that_shard_map_cannot_split_is_rejected():
    def local(x):
        return jax.shard_map(jnp.sin, in_specs=P("data"), out_specs=P("data"))(x)

    found = ss.sweep(local, X, **OPTIONS | {"in_specs": None})
    ((mesh, reason, _),) = found.rejected
    assert (len(found), mesh["data"]) == (4, 16)
    assert reason.startswith("tracing fails")


def test_tables_agree(swept):
    lines = list(csv.DictReader(io.StringIO(swept.to_csv(rejected=True))))
    saved = json.loads(swept.to_json())
    assert saved["format"] == 1
    assert [float(line["seconds"]) for line in lines[:3]] == [row["seconds"] for row in saved["rows"]]
    assert [line["reason"] for line in lines[3:]] == [out["reason"] for out in saved["rejected"]]
    assert len(swept.to_csv().splitlines()) == 1 + len(swept)


def test_a_pandas_frame(swept):
    pytest.importorskip("pandas")
    assert swept.to_pandas().set_index("model").seconds[8] == swept[1].estimate.seconds


def test_names_stay_text_in_a_csv():
    found = ss.sweep(jnp.sin, X, devices=2, axes=["=1+1", "seconds"], chip="h200")
    assert found.to_csv().startswith("'=1+1,mesh.seconds,seconds,")


def test_too_many_plans_of_a_long_program_are_refused():
    def long(x):
        return jax.lax.fori_loop(0, 12_000, lambda _, x: jax.lax.sin(x), x, unroll=True)

    with pytest.raises(ss.ShardsimError, match="4,845 meshes of 12,001 ops"):
        ss.sweep(long, X, devices=2**16, axes=tuple("abcde"), chip="h200")


def test_an_empty_sweep_says_why():
    with pytest.raises(IndexError, match=r"nearest is data=1,model=16: needs 4\.\d+ MB"):
        ss.sweep(layer, X, W, **OPTIONS, memory_limit=1)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 0}, "devices is 0"),
        ({"devices": 10**30}, "from 1 to"),
        ({"devices": 2**20, "axes": tuple("abcdefgh")}, "888,030 meshes"),
        ({"axes": ("data", "data")}, "repeat"),
        ({"axes": ()}, "1 to 32 axes"),
        ({"axes": ("data", "tensor")}, "Unknown mesh axis 'model'"),
        ({"memory_limit": "plenty"}, "memory limit"),
        ({"where": lambda mesh: False}, "No mesh"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ss.ShardsimError, match=message):
        ss.sweep(layer, X, W, **OPTIONS | options)

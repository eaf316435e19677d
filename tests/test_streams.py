"""Collectives as the step time counts them."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import shardsim as ss
from shardsim.cost.streams import streams_of


def test_an_all_reduce_after_a_scatter_is_not_shrunk_twice():
    args = jax.ShapeDtypeStruct((12, 8), "f4"), jax.ShapeDtypeStruct((8, 16), "f4")
    mesh, specs = {"x": 2, "y": 2, "z": 2}, (P(None, ("y", "x")), P(("y", "x"), "z"))
    plan = ss.predict(jnp.matmul, *args, mesh=mesh, in_specs=specs, out_specs=P("y", "z"))
    sizes = {stream.kind: stream.bytes for stream in streams_of(plan)}
    assert sizes == {"reduce-scatter": 12 * 8 * 4, "all-reduce": 6 * 8 * 4}


def test_sums_that_do_not_wait_for_each_other_share_a_call():
    def normalised(x, w, is_centred):
        x = x @ w
        mean = x.mean(0)
        return (x - mean) / jnp.square(x - mean if is_centred else x).mean(0) @ w

    def calls(is_centred):
        args = jax.ShapeDtypeStruct((16, 8), "f4"), jax.ShapeDtypeStruct((8, 8), "f4")
        plan = ss.predict(
            lambda x, w: normalised(x, w, is_centred), *args, mesh={"x": 4}, in_specs=(P("x"), P())
        )
        (stream,) = streams_of(plan)
        return len(stream.sizes), stream.calls

    assert (calls(False), calls(True)) == ((2, 1), (2, 2))

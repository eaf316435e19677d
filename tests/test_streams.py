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

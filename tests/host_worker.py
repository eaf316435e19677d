"""One of two hosts, with two CPU devices each. `test_hosts.py` starts both and reads what they print."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import distributed, xla_bridge
from jax.sharding import PartitionSpec as P
from jaxlib import _jax

import shardsim as ss

MESH = {"x": 2, "y": 2}
RNG = np.random.default_rng(0)


def join(process, port):
    """Both the coordinator and Gloo would otherwise listen on more than the loopback address."""
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=60,
    )
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname="127.0.0.1")
    xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(gloo), fail_quietly=False)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def seen(array, expected):
    shards = array.addressable_shards
    return {
        "hosts": sorted({device.process_index for device in array.sharding.device_set}),
        "error": max(float(abs(shard.data - expected[shard.index]).max()) for shard in shards),
    }


def verdict(report):
    sources = [difference.source.function for difference in report.differences if difference.what == "values"]
    return {
        "verdicts": [report.values_match, report.layouts_match, report.traffic_matches],
        "devices": report.devices,
        "parted in": sources,
    }


def mlp(x, w1, w2):
    return jnp.tanh(x @ w1) @ w2


def only_wrong_on_the_second_host():
    """The rule splits a dimension that the function reads whole. The first half comes out right."""

    def running_total(x):
        return jax.lax.cumsum(x)

    def doubled(x):
        return 2 * running_total(x)

    ss.register_rule("cumsum", "i->i")
    return ss.predict(doubled, normal(8), mesh=MESH, in_specs=P("x"))


def scenes():
    # The contraction is split over x, the axis that runs between the hosts. Neither size divides.
    step = ss.infer("matmul", "5/y,7/x", "7/x,6", mesh=MESH)
    a, b = normal(5, 7), normal(7, 6)
    yield "run a step", seen(*ss.run(step, a, b), a @ b)
    yield "check a step", verdict(ss.check(step))
    yield "blocks", sorted(ss.blocks(step, a, b)[0])

    x, w1, w2 = normal(8, 4), normal(4, 6), normal(6, 4)
    plan = ss.predict(mlp, x, w1, w2, mesh=MESH, in_specs=(P("y"), P(None, "x"), P("x")))
    y, expected = ss.run(plan, x, w1, w2), np.tanh(x @ w1) @ w2
    yield "run a plan", seen(y, expected)
    yield "check a plan", verdict(ss.check(plan))

    spread = jax.device_put(w2, jax.NamedSharding(y.sharding.mesh, P("x")))
    yield "run on spread arrays", seen(ss.run(plan, x, w1, spread), expected)
    yield "check a plan on spread arrays", verdict(ss.check(plan, x, w1, spread))
    relu = ss.infer("relu", "6/y,4/x", mesh=MESH)
    yield "check a step on spread arrays", verdict(ss.check(relu, spread))

    small = ss.predict(mlp, x, w1, w2, mesh={"x": 2}, in_specs=(P(), P(None, "x"), P("x")))
    yield "run on a smaller mesh", seen(ss.run(small, x, w1, w2), expected)
    yield "check on a smaller mesh", verdict(ss.check(small))
    yield "check on a larger mesh", verdict(ss.check(ss.infer("sum", "6/x,4/y", mesh={"x": 3, "y": 2})))

    try:
        ss.devices_for(ss.Mesh.of(jax.sharding.Mesh(jax.devices()[:2], "x")))
        yield "the first host's mesh", "accepted"
    except ss.DeviceError as refusal:
        yield "the first host's mesh", str(refusal)

    yield "check a wrong plan", verdict(ss.check(only_wrong_on_the_second_host()))


if __name__ == "__main__":
    join(int(sys.argv[1]), int(sys.argv[2]))
    for name, found in scenes():
        print("SCENE", json.dumps([name, found]), flush=True)
    jax.distributed.shutdown()

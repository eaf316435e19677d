"""Reads arrays that may be spread over several hosts. Every host must make the same calls.

Each host is given all the data, so all reach one verdict and go on to the same collectives.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from shardsim.layout.dtypes import is_key


def on_host(array: Any) -> np.ndarray:
    """The whole array. Random keys come as their data."""
    array = jax.random.key_data(array) if is_key(array.dtype) else array
    if getattr(array, "is_fully_addressable", True) or array.is_fully_replicated:
        return np.asarray(array)
    whole = np.empty(array.shape, array.dtype)
    for _, index, block in every_shard(array):
        whole[index] = block
    return whole


def every_shard(array: jax.Array) -> list[tuple[Any, tuple[slice, ...], np.ndarray]]:
    """Each device, the index of its block, and its own copy of that block."""
    own = {shard.device: np.asarray(shard.data) for shard in array.addressable_shards}
    indices = array.sharding.devices_indices_map(array.shape)
    return list(zip(indices, indices.values(), from_every_device(own, list(indices))))


def from_every_device(own: dict[Any, np.ndarray], devices: Sequence[Any]) -> list[np.ndarray]:
    """One array for each of `devices`, given those for this host's. All have one shape and dtype."""
    if len(own) == len(devices):
        return [own[device] for device in devices]
    like = next(iter(own.values()))
    if not like.size:
        return [like] * len(devices)
    # As bytes, so that no dtype is narrowed on the way.
    rows = [jax.device_put(np.frombuffer(x.tobytes(), np.uint8)[None], device) for device, x in own.items()]
    mesh = jax.sharding.Mesh(np.array(devices), ("device",), (AxisType.Auto,))
    stacked = jax.make_array_from_single_device_arrays(
        (len(devices), like.nbytes), NamedSharding(mesh, PartitionSpec("device")), rows
    )
    with jax.set_mesh(mesh):
        gathered = np.asarray(jax.jit(_same, out_shardings=PartitionSpec())(stacked))
    return [row.view(like.dtype).reshape(like.shape) for row in gathered]


def _same(array: jax.Array) -> jax.Array:
    return array

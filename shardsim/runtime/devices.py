"""Finds devices for a mesh: the user's own, real accelerators, or virtual CPU devices."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import logging
from jax.sharding import AxisType

from shardsim.errors import DeviceError
from shardsim.layout.mesh import Mesh, MeshLike
from shardsim.private import new_cpu_devices

MOST_CPU_DEVICES = 2048
"""XLA compiles for no more than this many."""
MOST_RUNNING_CPU_DEVICES = 256
"""Each needs a thread. With more than XLA's pool holds, collectives hang and abort the process."""


class Placement(NamedTuple):
    mesh: jax.sharding.Mesh
    description: str
    """Such as `6 virtual CPU devices`."""

    @property
    def is_cpu(self) -> bool:
        return self.mesh.devices.flat[0].platform == "cpu"


def devices_for(mesh: MeshLike, to_run: bool = True) -> Placement:
    """A JAX mesh of Auto axes. With `to_run` unset, the devices need only be compiled for."""
    mesh, most = Mesh.of(mesh), MOST_RUNNING_CPU_DEVICES if to_run else MOST_CPU_DEVICES
    if mesh.concrete is not None:
        devices, kind = list(mesh.concrete.devices.flat), _kind(mesh.concrete.devices.flat[0])
        if devices[0].platform == "cpu":
            _require_at_most(most, len(mesh.concrete.local_devices))
    else:
        pool, kind = _pool(mesh.size, most)
        # Ids that name no device here keep their order among the devices that there are.
        ids = np.array(mesh.process_ids)
        devices = [pool[index] for index in (ids if ids.max() < len(pool) else ids.argsort().argsort())]
    grid = np.array(devices, dtype=object).reshape(*mesh.shape.values())
    description = f"{mesh.size} {kind} device{'s' * (mesh.size > 1)}"
    hosts = {device.process_index for device in devices}
    if devices[0].client.process_index() not in hosts:
        raise DeviceError(f"This host has no device in mesh {mesh}. Call this only on hosts {sorted(hosts)}.")
    description += f" on {len(hosts)} hosts" * (len(hosts) > 1)
    logging.debug("Mesh %s runs on %s.", mesh, description)
    return Placement(jax.sharding.Mesh(grid, mesh.axis_names, (AxisType.Auto,) * grid.ndim), description)


@contextlib.contextmanager
def on_mesh(mesh: jax.sharding.Mesh) -> Iterator[None]:
    """GPUs and TPUs multiply float32 at lower precision unless told, which no tolerance would survive."""
    is_cpu = mesh.devices.flat[0].platform == "cpu"
    with jax.set_mesh(mesh), contextlib.nullcontext() if is_cpu else jax.default_matmul_precision("highest"):
        yield


def _pool(wanted: int, most_on_cpu: int) -> tuple[Sequence[Any], str]:
    # Every host makes this call, so each must have a part in the mesh: all hosts share it, or none do.
    default = jax.devices() if wanted == jax.device_count() else jax.local_devices()
    if len(default) >= wanted and default[0].platform != "cpu":
        return default, _kind(default[0])
    _require_at_most(most_on_cpu, wanted)
    if len(default) >= wanted:
        return default, _kind(default[0])
    return _virtual(max(8, 1 << (wanted - 1).bit_length())), "virtual CPU"


def _require_at_most(most: int, wanted: int) -> None:
    if wanted > most:
        raise DeviceError(
            f"This mesh has {wanted:,} devices, and the CPU can stand in for {MOST_RUNNING_CPU_DEVICES} when "
            f"running and {MOST_CPU_DEVICES:,} when compiling. Use a smaller mesh with the same axes; "
            "predicting needs no devices."
        )


def _kind(device: Any) -> str:
    if device.platform != "cpu":
        return device.device_kind
    return "forced host CPU" if len(device.client.local_devices()) > 1 else "CPU"


@functools.cache
def _virtual(count: int) -> Sequence[Any]:
    """Counts are powers of two, so that a sweep over meshes makes few clients."""
    return new_cpu_devices(count)

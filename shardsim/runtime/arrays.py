"""Brings global arrays onto the mesh, padded so that every device gets an equal block, and back."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from shardsim.errors import ShapeError
from shardsim.layout.axes import Shape, nameable
from shardsim.layout.dtypes import is_key, short_name
from shardsim.layout.tensor import Tensor
from shardsim.runtime.hosts import on_host


def padded_shape(tensor: Tensor) -> Shape:
    return tuple(block * pieces for block, pieces in zip(tensor.local_shape, tensor.shards))


def at_edge(tensor: Tensor) -> Tensor:
    """`shard_map` knows only whole axes, so a tensor on sub-axes enters and leaves it coarser."""
    assert tensor.mesh
    layout = tuple(axes if all(axis.is_whole for axis in axes) else () for axes in tensor.layout)
    return Tensor.bound(tensor.mesh, tensor.shape, layout, tensor.dtype)


def require_fit(name: str, array: Any, tensor: Tensor, like_jit: bool) -> Any:
    """`like_jit` accepts what `jit` would narrow to the tensor's dtype, such as NumPy's float64."""
    if isinstance(array, int | float | complex) and np.result_type(array, tensor.dtype) == tensor.dtype:
        array = np.asarray(array, tensor.dtype)
    if not hasattr(array, "shape") or isinstance(array, Tensor | jax.ShapeDtypeStruct):
        raise ShapeError(
            f"{name} is a {type(array).__name__}, which holds no values. Pass a NumPy or JAX array."
        )
    if like_jit and isinstance(array, np.ndarray | np.generic):
        array = np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
    if (tuple(array.shape), array.dtype) != (tensor.shape, tensor.dtype):
        fix = (
            "Pass the whole array, not a block."
            if array.dtype == tensor.dtype
            else f"Use .astype('{tensor.dtype}')."
        )
        raise ShapeError(
            f"{name} is {short_name(array.dtype)}{list(array.shape)}, but was planned as {tensor}. {fix}"
        )
    return array


def placed(array: Any, tensor: Tensor, sharding: NamedSharding) -> jax.Array:
    """Random keys are placed as their data."""
    array = jax.random.key_data(array) if is_key(array.dtype) else array
    padding = [(0, padded - size) for padded, size in zip(padded_shape(tensor), tensor.shape)]
    padding += [(0, 0)] * (array.ndim - len(padding))
    if any(after for _, after in padding):
        array = np.pad(on_host(array), padding)
    return put(array, sharding)


def put(array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Like `device_put`, but also between clients, and onto the devices of several hosts."""
    if isinstance(array, jax.Array) and array.sharding.device_set == sharding.device_set:
        return (
            array
            if array.sharding.is_equivalent_to(sharding, array.ndim)
            else jax.device_put(array, sharding)
        )
    if is_key(array.dtype):
        return jax.random.wrap_key_data(put(jax.random.key_data(array), sharding), dtype=array.dtype)
    host = on_host(array)
    return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])


def trimmed(array: jax.Array, tensor: Tensor, mesh: jax.sharding.Mesh) -> jax.Array:
    """Without its padding. A `jax.Array` cannot be uneven, so axes that do not divide are dropped."""
    if array.shape == tensor.shape:
        return array
    assert tensor.mesh
    kept = Tensor.bound(tensor.mesh, tensor.shape, nameable(tensor.shape, tensor.layout), tensor.dtype)
    return _cut(array, tensor.shape, NamedSharding(mesh, kept.spec))


@jax.jit(static_argnums=(1, 2))
def _cut(array: jax.Array, shape: Shape, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(array[tuple(map(slice, shape))], sharding)

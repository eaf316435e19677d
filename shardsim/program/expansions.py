"""Primitives that JAX lowers to several simpler ones. Layouts propagate through those."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardsim.rules.indexing import SCATTERS
from shardsim.rules.op import identity_of
from shardsim.rules.windows import extreme_of

_Mode = lax.GatherScatterMode


def expansion_of(name: str, params: Mapping[str, Any]) -> Callable[..., Any] | None:
    """A JAX function of the operands and parameters that stands for this primitive, if it has one."""
    if name == "gather":
        return _gather_and_fill if params["mode"] == _Mode.FILL_OR_DROP else None
    if name in SCATTERS:
        return _CLIPPING[name] if params["mode"] == _Mode.CLIP else None
    if name == "select_and_scatter_add":
        return _pad_and_unpool if any(map(any, params["padding"])) else None
    return _EXPANSIONS.get(name)


def _split(x: jax.Array, *, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    ends = list(itertools.accumulate(map(int, sizes)))
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in zip([0, *ends], ends)]


def _stack(*parts: jax.Array, axis: int) -> jax.Array:
    return lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis)


def _unstack(x: jax.Array, *, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _tile(x: jax.Array, *, reps: Sequence[int]) -> jax.Array:
    if all(rep == 1 for rep in reps):
        return x
    interleaved = [size for pair in zip(reps, x.shape) for size in pair]
    copies = lax.broadcast_in_dim(x, interleaved, range(1, len(interleaved), 2))
    return copies.reshape([rep * size for rep, size in zip(reps, x.shape)])


def _pad_and_unpool(cotangent: jax.Array, pooled: jax.Array, *, padding: Any, **params: Any) -> jax.Array:
    """On CPUs and GPUs, JAX takes the padding out of a max pool's gradient."""
    losing = identity_of(extreme_of(params), pooled.dtype)
    padded = lax.pad(pooled, losing, [(low, high, 0) for low, high in padding])
    spread = lax.select_and_scatter_add_p.bind(cotangent, padded, padding=((0, 0),) * len(padding), **params)
    starts = [low for low, _ in padding]
    return lax.slice(spread, starts, [start + size for start, size in zip(starts, pooled.shape)])


def _last_starts(
    shape: Sequence[int], lengths: Sequence[int], indexed: Sequence[int], like: jax.Array
) -> jax.Array:
    """The largest index that keeps a lookup inside the table, for each column of the indices."""
    last = [min(shape[dim] - lengths[dim], jnp.iinfo(like.dtype).max) for dim in indexed]
    return lax.broadcast_in_dim(np.array(last, like.dtype), like.shape, [like.ndim - 1])


def _gather_and_fill(
    table: jax.Array,
    indices: jax.Array,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    fill_value: Any,
    **_: Any,
) -> jax.Array:
    last = _last_starts(table.shape, slice_sizes, dimension_numbers.start_index_map, indices)
    is_inside = lax.reduce_and((indices >= 0) & (indices <= last), [indices.ndim - 1])
    found = lax.gather(table, indices, dimension_numbers, slice_sizes, mode=_Mode.PROMISE_IN_BOUNDS)
    counting = [dim for dim in range(found.ndim) if dim not in dimension_numbers.offset_dims]
    return lax.select(
        lax.broadcast_in_dim(is_inside, found.shape, counting), found, lax.full_like(found, fill_value)
    )


def _clipping(primitive: Any) -> Callable[..., jax.Array]:
    def clip_and_scatter(
        table: jax.Array, indices: jax.Array, updates: jax.Array, **params: Any
    ) -> jax.Array:
        window_dims, dropped, indexed, batch, _ = params["dimension_numbers"]
        windows = iter(window_dims)
        lengths = [
            1 if dim in (*dropped, *batch) else updates.shape[next(windows)] for dim in range(table.ndim)
        ]
        indices = jnp.clip(indices, 0, _last_starts(table.shape, lengths, indexed, indices))
        params |= {"mode": _Mode.PROMISE_IN_BOUNDS} | dict.fromkeys(params.keys() & {"out_sharding"})
        return primitive.bind(table, indices, updates, **params)

    return clip_and_scatter


_EXPANSIONS: dict[str, Callable[..., Any]] = {
    "split": _split,
    "stack": _stack,
    "unstack": _unstack,
    "tile": _tile,
}
_CLIPPING = {name: _clipping(getattr(lax, f"{name.replace('-', '_')}_p")) for name in SCATTERS}

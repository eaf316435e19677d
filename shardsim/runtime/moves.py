"""Performs hops on blocks, inside `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardsim.layout.axes import Axes, ceil_div, count
from shardsim.layout.dtypes import is_key
from shardsim.layout.mesh import Mesh
from shardsim.planning.resharding import hops
from shardsim.rules.op import identity_of

_COMBINE: dict[str, Callable[..., jax.Array]] = {
    "max": jnp.max,
    "min": jnp.min,
    "prod": jnp.prod,
    "and": jnp.bitwise_and.reduce,
    "or": jnp.bitwise_or.reduce,
    "xor": jnp.bitwise_xor.reduce,
}


def index_along(mesh: Mesh, axes: Axes, position: Any) -> jax.Array:
    """A table lookup, which compiles to far less than the arithmetic would."""
    table = mesh.index_along(axes, np.arange(mesh.size, dtype=np.int32))
    return lax.dynamic_index_in_dim(table, position, keepdims=False, allow_negative_indices=False)


class Mover:
    """Collectives run over the whole mesh with explicit groups, so sub-axes need nothing special."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.names = mesh, mesh.axis_names
        self.position = lax.axis_index(self.names)

    def index(self, axes: Axes) -> Any:
        return index_along(self.mesh, axes, self.position)

    def over(self, axes: Axes) -> dict[str, Any]:
        return {"axis_name": self.names, "axis_index_groups": self.mesh.groups(axes).tolist()}

    def perform(self, hop: hops.Hop, x: Any) -> Any:
        if isinstance(hop, hops.Contest):
            return self.contest(hop, *x)
        if not is_key(x.dtype):
            return self.move(hop, x)
        if isinstance(hop, hops.Reshape | hops.Fill):
            return self.move(hop, x)
        return jax.random.wrap_key_data(self.move(hop, jax.random.key_data(x)), impl=jax.random.key_impl(x))

    def move(self, hop: hops.Hop, x: jax.Array) -> jax.Array:
        match hop:
            case hops.Reshape(shape):
                return x.reshape(shape)
            case hops.Fill(shape):
                return jnp.broadcast_to(x[(0,) * x.ndim], shape) if x.size else jnp.zeros(shape, x.dtype)
            case hops.Slice(dim, axes):
                size = ceil_div(x.shape[dim], count(axes))
                padded = resized(x, dim, size * count(axes))
                return lax.dynamic_slice_in_dim(padded, self.index(axes) * size, size, dim)
            case hops.Mask(dim, axes, length, reduction):
                position = self.index(axes) * x.shape[dim] + lax.broadcasted_iota(jnp.int32, x.shape, dim)
                return jnp.where(position < length, x, identity_of(reduction, x.dtype))
            case hops.Gather():
                return self.gather(hop, x)
            case hops.Exchange():
                return self.exchange(hop, x)
            case hops.Permute():
                return self.permute(hop, x)
            case hops.Reduce(axes, reduction, _, copies):
                once = jnp.where(self.index(copies) == 0, x, identity_of(reduction, x.dtype)) if copies else x
                return self.reduce(once, axes + copies, reduction)
            case hops.ReduceScatter(dim, axes):
                return _summable(
                    x, lambda x: lax.psum_scatter(x, scatter_dimension=dim, tiled=True, **self.over(axes))
                )
            case hops.Halo():
                return self.halo(hop, x)
        return x  # the op itself has performed a written collective

    def permute(self, hop: hops.Permute, x: jax.Array) -> jax.Array:
        senders, receivers, rows = map(self.mesh.groups, (hop.source, hop.target, hop.mirrored))
        opposite = dict(zip(rows.flat, rows[:, ::-1].flat))
        return lax.ppermute(
            x, self.names, [(int(a), int(opposite[b])) for a, b in zip(senders.flat, receivers.flat)]
        )

    def gather(self, hop: hops.Gather, x: jax.Array) -> jax.Array:
        if not hop.by_sum:
            return resized(
                lax.all_gather(x, axis=hop.dim, tiled=True, **self.over(hop.axes)), hop.dim, hop.length
            )
        local = jnp.arange(hop.length) - self.index(hop.axes) * x.shape[hop.dim]
        return self.reduce(_taken(x, local, hop.dim, jnp.zeros((), x.dtype)), hop.axes, "sum")

    def exchange(self, hop: hops.Exchange, x: jax.Array) -> jax.Array:
        """Stacks the piece for each partner in front, swaps the stacks, and unstacks into the givers."""
        sizes = [count(axes) for _, _, axes in hop.moves]
        for stacked, ((_, taker, _), size) in enumerate(zip(hop.moves, sizes)):
            at = stacked + taker
            x = resized(x, at, hop.block[taker])
            x = jnp.moveaxis(x.reshape(*x.shape[:at], size, -1, *x.shape[at + 1 :]), at, stacked)
        flat = x.reshape(count(hop.axes), *x.shape[len(sizes) :])
        x = lax.all_to_all(flat, split_axis=0, concat_axis=0, tiled=True, **self.over(hop.axes)).reshape(
            x.shape
        )
        for stacked, (giver, _, _) in reversed(list(enumerate(hop.moves))):
            at = stacked + giver
            x = jnp.moveaxis(x, stacked, at)
            x = resized(x.reshape(*x.shape[:at], -1, *x.shape[at + 2 :]), at, hop.result[giver])
        return x

    def reduce(self, x: jax.Array, axes: Axes, reduction: str) -> jax.Array:
        over = self.over(axes)
        if reduction == "sum":
            return _summable(x, lambda x: lax.psum(x, **over))
        if x.dtype == bool and reduction != "xor":
            extreme = lax.pmax if reduction in ("max", "or") else lax.pmin
            return extreme(x.astype(jnp.uint8), **over).astype(bool)
        if reduction not in ("max", "min") or jnp.iscomplexobj(x):  # JAX has no such all-reduce
            return _COMBINE[reduction](lax.all_gather(x, **over), 0).astype(x.dtype)
        extreme = lax.pmax if reduction == "max" else lax.pmin
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return extreme(x, **over)
        # pmax drops NaN. As integers in the same order, with NaN at the winning end, it survives.
        wide = x if x.dtype.itemsize > 1 else x.astype(jnp.float16)
        bits = lax.bitcast_convert_type(wide, np.dtype(f"i{wide.dtype.itemsize}"))
        ordered = jnp.where(
            jnp.isnan(x), identity_of("min" if reduction == "max" else "max", bits.dtype), _flip(bits)
        )
        return lax.bitcast_convert_type(_flip(extreme(ordered, **over)), wide.dtype).astype(x.dtype)

    def contest(self, hop: hops.Contest, values: jax.Array, indices: jax.Array) -> jax.Array:
        """Candidates arrive in order of position, so ties go to the lowest index, as on one device."""
        values, indices = (
            lax.all_gather(x, axis=hop.dim, tiled=True, **self.over(hop.axes)) for x in (values, indices)
        )
        winners = (jnp.argmax if hop.reduction == "max" else jnp.argmin)(values, hop.dim, keepdims=True)
        return jnp.take_along_axis(indices, winners, hop.dim)

    def halo(self, hop: hops.Halo, x: jax.Array) -> jax.Array:
        view, size, piece = hop.view, x.shape[hop.dim], self.index(hop.axes)
        wanted = view.start + piece * view.step + jnp.arange(view.width)
        if view.is_cyclic:
            wanted %= hop.length
        elif view.dilation > 1:
            wanted = jnp.where(wanted % view.dilation == 0, wanted // view.dilation, -1)
        wanted = jnp.where(wanted < hop.length, wanted, -1)
        seen = _taken(
            x, wanted - (0 if hop.is_whole else piece * size), hop.dim, identity_of(hop.padding, x.dtype)
        )
        pieces, groups = count(hop.axes), self.mesh.groups(hop.axes)
        for turn in hop.rounds:
            pairs = np.array(turn.pairs(pieces))
            part = lax.slice_in_dim(x, turn.start, turn.stop, axis=hop.dim)
            received = lax.ppermute(
                part, self.names, list(map(tuple, groups[:, pairs].reshape(-1, 2).tolist()))
            )
            starts = np.full(pieces, hop.length)
            starts[pairs[:, 1]] = pairs[:, 0] * size + turn.start
            seen = _taken(received, wanted - jnp.asarray(starts)[piece], hop.dim, seen)
        return seen


def resized(x: jax.Array, dim: int, size: int) -> jax.Array:
    """`x`, cut or padded with zeros at the end of `dim`."""
    if x.shape[dim] == size:
        return x
    return lax.pad(
        x, jnp.zeros((), x.dtype), [(0, size - x.shape[dim] if d == dim else 0, 0) for d in range(x.ndim)]
    )


def _taken(x: jax.Array, positions: jax.Array, dim: int, otherwise: jax.Array) -> jax.Array:
    """The elements at `positions` along `dim`, and `otherwise` where those lie outside `x`."""
    nearest = jnp.clip(positions, 0, x.shape[dim] - 1)  # JAX 0.10's compiler can lose a lookup's own clipping
    return jnp.where(
        jnp.expand_dims(nearest == positions, range(1, x.ndim - dim)),
        jnp.take(x, nearest, dim, mode="clip"),
        otherwise,
    )


def _summable(x: jax.Array, add_up: Callable[[jax.Array], jax.Array]) -> jax.Array:
    if jnp.iscomplexobj(x):  # XLA aborts when it folds the sum of a complex constant
        x = lax.optimization_barrier(x)
    return add_up(x.astype(jnp.int32)).astype(bool) if x.dtype == bool else add_up(x)


def _flip(bits: jax.Array) -> jax.Array:
    """Maps a float's bits to an integer that sorts as the float does, and back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

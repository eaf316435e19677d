"""Primitives that read or write at positions known only at run time."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from shardsim.rules.op import Block, Family, Op, identity_of
from shardsim.rules.registry import kernel_for, rule_for
from shardsim.rules.rule import Rule, make_rule

SCATTERS = {"scatter": None, "scatter-add": "sum", "scatter-sub": "sum", "scatter-mul": "prod"}
SCATTERS |= {"scatter-max": "max", "scatter-min": "min"}


def shortened_dims(op: Op) -> list[int]:
    """The dimensions of which a dynamic slice or update covers only a part."""
    part = op.shapes[1] if op.name == "dynamic_update_slice" else op.shapes[-1]
    return [dim for dim, (size, length) in enumerate(zip(op.shapes[0], part)) if size != length]


@rule_for("dynamic_slice", family=Family.DYNAMIC_SLICE)
def dynamic_slice(op: Op) -> Rule:
    dims, cut = range(len(op.shapes[0])), shortened_dims(op)
    return make_rule([dims, *[()] * len(dims)], [dims], op.shapes, whole=cut, blocked=cut)


@kernel_for("dynamic_slice")
def _dynamic_slice_block(block: Block, operand: Any, *starts: Any) -> Any:
    sizes = block.shapes[0]
    clamped = [_clamped(start, whole - size) for start, whole, size in zip(starts, operand.shape, sizes)]
    return block.op.bind(operand, *clamped, slice_sizes=sizes)


def _clamped(indices: Any, last: Any) -> Any:
    """Not left to the op's own clamping, which JAX 0.10's compiler loses when it merges two slices."""
    return jnp.clip(indices, 0, np.minimum(last, jnp.iinfo(indices.dtype).max).astype(indices.dtype))


@rule_for("dynamic_update_slice", family=Family.DYNAMIC_UPDATE)
def dynamic_update_slice(op: Op) -> Rule:
    """Lowering records in `starts` those that are constants, and None for the others."""
    dims, cut = range(len(op.shapes[0])), shortened_dims(op)
    update = [("update", dim) if dim in cut else dim for dim in dims]
    whole = [("update", dim) for dim in cut] if None in op.params["starts"] else []
    return make_rule([dims, update, *[()] * len(dims)], [dims], op.shapes, whole=whole)


@kernel_for("dynamic_update_slice")
def _dynamic_update_block(block: Block, operand: Any, update: Any, *starts: Any) -> Any:
    """Along a split dimension, the update lies within one block, and only that block takes it."""
    local, is_mine = list(starts), None
    for dim in shortened_dims(block.op):
        if block.is_split(0, dim):
            start = _clamped(starts[dim], block.op.shapes[0][dim] - update.shape[dim]).astype(jnp.int32)
            start -= block.offset(0, dim)
            inside = (start >= 0) & (start < operand.shape[dim])
            local[dim] = jnp.where(inside, start, 0).astype(starts[dim].dtype)
            is_mine = inside if is_mine is None else is_mine & inside
    if is_mine is not None:  # the others write back what they hold
        held = lax.dynamic_slice(operand, local, update.shape, allow_negative_indices=False)
        update = jnp.where(is_mine, update, held)
    return lax.dynamic_update_slice_p.bind(operand, update, *local)


class Lookup(NamedTuple):
    """How the dimensions of a gather or scatter line up.

    The *table* is indexed; the *slices* are a gather's result or a scatter's updates.
    """

    batch: list[tuple[int, int, int]]
    """(table, indices, slices) dimensions that all three share."""
    picks: list[tuple[int, int]]
    """(indices, slices) dimensions that count the lookups."""
    windows: list[tuple[int, int]]
    """(table, slices) dimensions that each lookup covers in part or in full."""
    full: list[tuple[int, int]]
    """Those of `windows` that are covered in full."""
    indexed: tuple[int, ...]
    """The table dimensions that the indices address."""
    single: list[int]
    """Those of `indexed` of which each lookup covers one element."""


def lookup_of(op: Op) -> Lookup:
    window_dims, dropped, indexed, table_batch, index_batch = op.params["dimension_numbers"]
    table, _, slices = op.shapes[:3]
    spanned = [dim for dim in range(len(table)) if dim not in (*dropped, *table_batch)]
    windows = list(zip(spanned, window_dims))
    counting = enumerate(dim for dim in range(len(slices)) if dim not in window_dims)
    picks = dict(counting)
    batch = [(t, i, picks.pop(i)) for t, i in zip(table_batch, index_batch)]
    single = [dim for dim in indexed if dim in dropped or slices[dict(windows)[dim]] == 1]
    full = [(t, s) for t, s in windows if table[t] == slices[s]]
    return Lookup(batch, list(picks.items()), windows, full, tuple(indexed), single)


def _labels(op: Op, lookup: Lookup) -> list[list[Hashable]]:
    table, indices, slices = labels = [
        list[Hashable]((name, dim) for dim in range(len(shape)))
        for name, shape in zip(("table", "indices", "slices"), op.shapes)
    ]
    for t, i, s in lookup.batch:
        table[t] = indices[i] = slices[s]
    for i, s in lookup.picks:
        indices[i] = slices[s]
    for t, s in lookup.full:
        table[t] = slices[s]
    return labels


@rule_for("gather", family=Family.GATHER)
def gather(op: Op) -> Rule:
    lookup = lookup_of(op)
    table, indices, slices = _labels(op, lookup)
    cut = [(t, s) for t, s in lookup.windows if (t, s) not in lookup.full]
    whole = [indices[-1], *(slices[s] for _, s in cut)]
    blocked = [slices[s] for _, s in cut if op.shapes[2][s] > 1]
    for t, s in cut:
        if op.shapes[2][s] > 1:
            table[t] = slices[s]
    reduced = [label for label in table if label not in slices]
    return make_rule([table, indices], [slices], op.shapes, reduced=reduced, whole=whole, blocked=blocked)


@rule_for(*SCATTERS, family=Family.SCATTER)
def scatter(op: Op) -> Rule:
    lookup = lookup_of(op)
    table, indices, slices = _labels(op, lookup)
    cut = [(t, s) for t, s in lookup.windows if (t, s) not in lookup.full]
    whole = [indices[-1], *(table[t] for t, _ in cut), *(slices[s] for _, s in cut)]
    picks, reduction = [slices[s] for _, s in lookup.picks], SCATTERS[op.name]
    kinds: Any = (
        {"reduced": picks, "whole": whole, "reduction": reduction} if reduction else {"whole": whole + picks}
    )
    return make_rule([table, indices, slices], [table], op.shapes, **kinds)


def _local_indices(block: Block, table: Any, indices: Any, clamp: bool) -> tuple[Any, Any]:
    """Indices into this device's block of the table, and whether each lookup falls inside it."""
    lookup, inside = lookup_of(block.op), None
    for column, dim in enumerate(lookup.indexed):
        if dim in lookup.single and block.is_split(0, dim):
            size = block.op.shapes[0][dim]
            indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
            wanted = jnp.clip(indices[..., column], 0, size - 1) if clamp else indices[..., column]
            local = wanted - block.offset(0, dim).astype(indices.dtype)
            here = (local >= 0) & (local < table.shape[dim])
            indices, inside = indices.at[..., column].set(local), here if inside is None else inside & here
    return indices, inside


@kernel_for("gather")
def _gather_block(block: Block, table: Any, indices: Any) -> Any:
    params, lookup = block.op.params, lookup_of(block.op)
    indices, inside = _local_indices(block, table, indices, clamp=True)
    sizes = tuple(map(min, params["slice_sizes"], table.shape))
    slices = block.op.bind(
        table,
        _clamped(indices, [table.shape[dim] - sizes[dim] for dim in lookup.indexed]),
        slice_sizes=sizes,
        unique_indices=False,
        indices_are_sorted=False,
        mode=lax.GatherScatterMode.CLIP,
    )
    if inside is None:
        return slices
    inside = jnp.expand_dims(inside, [s for _, s in lookup.windows])
    return jnp.where(inside, slices, jnp.zeros_like(slices))


@kernel_for(*SCATTERS)
def _scatter_block(block: Block, table: Any, indices: Any, updates: Any) -> Any:
    indices, _ = _local_indices(block, table, indices, clamp=False)
    lookup, reduction = lookup_of(block.op), SCATTERS[block.op.name]
    if reduction and any(block.is_split(2, s) for _, s in lookup.picks):
        table = jnp.where(block.is_first_partial(), table, identity_of(reduction, table.dtype))
    return block.op.bind(
        table,
        indices,
        updates,
        unique_indices=False,
        indices_are_sorted=False,
        mode=lax.GatherScatterMode.FILL_OR_DROP,
    )

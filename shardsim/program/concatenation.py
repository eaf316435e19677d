"""Lowers concatenations. XLA sees through two kinds that are made of slices, and sends only halos."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shardsim.program.builder import Operand
from shardsim.program.graph import Node
from shardsim.program.lowering import Lowering, Operands, lowers, plain, type_of


@lowers("concatenate")
def _concatenate(low: Lowering, equation: Any, operands: Operands) -> Operands:
    dim, result = equation.params["dimension"], type_of(equation.outvars[0])
    operands = [operand for operand in operands if low.type_of(operand).shape[dim]] or operands[:1]
    if len(operands) == 1:
        return operands
    cuts = [_slice_behind(low, operand) for operand in operands]
    sources = {cut.inputs[0] if cut else operand for cut, operand in zip(cuts, operands)}
    starts = [_start_along(dim, cut) for cut in cuts]
    if len(sources) == 1:
        (source,) = sources
        length = low.type_of(operands[-1]).shape[dim]
        if low.type_of(source) == result and starts == [length, 0]:
            op = low.op("roll", [source], [result], {"dimension": dim, "shift": result.shape[dim] - length})
            return low.apply(op, [source])
        if len(operands) == 3 and operands[1] == source and None not in (starts[0], starts[2]):
            edges = low.type_of(operands[0]).shape[dim], length
            return low.expand(_with_borders, [source], dim=dim, edges=edges, starts=(starts[0], starts[2]))
    return plain(low, equation, operands, of_slices=all(cuts) or (any(cuts) and len(sources) == 1))


def _slice_behind(low: Lowering, operand: Operand) -> Node | None:
    producer = low.producers.get(operand) if isinstance(operand, int) else None
    return producer if producer and producer.op.name == "slice" else None


def _start_along(dim: int, cut: Node | None) -> int | None:
    """Where a slice starts, if it takes consecutive elements of `dim` and all of the others."""
    if cut is None or any(stride != 1 for stride in cut.op.params["strides"] or ()):
        return None
    whole, part = cut.op.shapes
    return (
        cut.op.params["start_indices"][dim]
        if whole[:dim] + whole[dim + 1 :] == part[:dim] + part[dim + 1 :]
        else None
    )


def _with_borders(x: jax.Array, *, dim: int, edges: tuple[int, int], starts: tuple[int, int]) -> jax.Array:
    """`x` between two slices of itself, as a pad and two rolls."""
    padded = lax.pad(
        x, jnp.zeros((), x.dtype), [(*edges, 0) if d == dim else (0, 0, 0) for d in range(x.ndim)]
    )
    position = lax.broadcasted_iota(jnp.int32, padded.shape, dim)
    before = jnp.roll(padded, -edges[0] - starts[0], dim)
    after = jnp.roll(padded, x.shape[dim] - starts[1], dim)
    return lax.select(
        position >= edges[0] + x.shape[dim], after, lax.select(position < edges[0], before, padded)
    )

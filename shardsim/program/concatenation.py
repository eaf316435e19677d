"""Lowers concatenations. XLA sees through two kinds that are made of slices, and sends only halos."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardsim.program.builder import Operand
from shardsim.program.graph import Constant
from shardsim.program.lowering import Lowering, Operands, lowers, plain, type_of
from shardsim.rules.op import Op

_MOST_MERGED = 32
"""So that a long chain of concatenations is not lowered in quadratic time."""


@lowers("concatenate")
def _concatenate(low: Lowering, equation: Any, operands: Operands) -> Operands:
    dim, result = equation.params["dimension"], type_of(equation.outvars[0])
    operands = [operand for operand in operands if low.type_of(operand).shape[dim]] or operands[:1]
    if len(operands) == 1:
        return operands
    if known := low.indices_in(*operands):
        return [low.literal(np.array(known, result.dtype), result)]
    operands = [part for operand in operands for part in _parts_of(low, operand, dim)]
    cuts, sources = zip(*(_slice_behind(low, operand) for operand in operands))
    starts = [_start_along(dim, cut) for cut in cuts]
    has_one_source = len({_identity(low, source) for source in sources}) == 1
    if has_one_source:
        source = sources[0]
        length = low.type_of(operands[-1]).shape[dim]
        if low.type_of(source) == result and starts == [length, 0]:
            op = low.op("roll", [source], [result], {"dimension": dim, "shift": result.shape[dim] - length})
            return low.apply(op, [source])
        if len(operands) == 3 and operands[1] == source and None not in (starts[0], starts[2]):
            edges = low.type_of(operands[0]).shape[dim], length
            return low.expand(_with_borders, [source], dim=dim, edges=edges, starts=(starts[0], starts[2]))
    return plain(low, equation, operands, of_slices=all(cuts) or (any(cuts) and has_one_source))


def _parts_of(low: Lowering, operand: Operand, dim: int) -> Operands:
    """StableHLO merges a concatenation into the next, if nothing else reads it."""
    inner = low.made_by("concatenate", operand)
    if not inner or inner.op.params["dimension"] != dim or len(inner.inputs) > _MOST_MERGED:
        return [operand]
    later = itertools.takewhile(lambda node: node is not inner, reversed(low.region.nodes))
    return [operand] if any(operand in node.inputs for node in later) else inner.inputs


def _slice_behind(low: Lowering, operand: Operand) -> tuple[Op | None, Operand]:
    """The slice that makes `operand`, if one does, and what it is cut from."""
    if isinstance(operand, Constant) and operand.op and operand.op.name == "slice":
        return operand.op, operand.operands[0]
    producer = low.producers.get(operand) if isinstance(operand, int) else None
    return (producer.op, producer.inputs[0]) if producer and producer.op.name == "slice" else (None, operand)


def _identity(low: Lowering, source: Operand) -> object:
    """A spread scalar is made anew for each use, and Shardy makes those one again."""
    producer = low.producers.get(source) if isinstance(source, int) else None
    is_spread = producer and producer.op.name == "broadcast_in_dim" and not producer.op.shapes[0]
    return low.twins[producer.outputs[0]] if producer and is_spread else source


def _start_along(dim: int, cut: Op | None) -> int | None:
    """Where a slice starts, if it takes consecutive elements of `dim` and all of the others."""
    if cut is None or any(stride != 1 for stride in cut.params["strides"] or ()):
        return None
    whole, part = (shape[:dim] + shape[dim + 1 :] for shape in cut.shapes)
    return cut.params["start_indices"][dim] if whole == part else None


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

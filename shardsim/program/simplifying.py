"""Ops that StableHLO's simplifier removes or makes plainer before any layout is chosen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from shardsim.layout.axes import Shape
from shardsim.program.builder import Operand
from shardsim.program.lowering import Lowering, Operands, lowers, plain
from shardsim.rules.reduction import REDUCE
from shardsim.rules.registry import JAX_VERSION


def _sliced(low: Lowering, operand: Operand, starts: Sequence[int], shape: Shape) -> Operand:
    """A slice that lies within one part of a concatenation reads that part."""
    if shape == low.type_of(operand).shape:
        return operand
    if joined := low.made_by("concatenate", operand):
        dim, inner = joined.op.params["dimension"], list(starts)
        for part in joined.inputs:
            length = low.type_of(part).shape[dim]
            if 0 <= inner[dim] <= length - shape[dim]:
                return _sliced(low, part, inner, shape)
            inner[dim] -= length
    limits = tuple(start + size for start, size in zip(starts, shape))
    return low.unary(
        lax.slice_p, operand, shape, start_indices=tuple(starts), limit_indices=limits, strides=None
    )


@lowers("slice")
def _slice(low: Lowering, equation: Any, operands: Operands) -> Operands:
    if any(stride != 1 for stride in equation.params["strides"] or ()):
        return plain(low, equation, operands)
    return [_sliced(low, operands[0], equation.params["start_indices"], equation.outvars[0].aval.shape)]


@lowers("dynamic_slice")
def _dynamic_slice(low: Lowering, equation: Any, operands: Operands) -> Operands:
    starts, shape = low.indices_in(*operands[1:]), equation.outvars[0].aval.shape
    if starts is None:
        return plain(low, equation, operands)
    last = np.subtract(equation.invars[0].aval.shape, shape)
    return [_sliced(low, operands[0], np.clip(starts, 0, last).tolist(), shape)]


@lowers("dynamic_update_slice")
def _dynamic_update(low: Lowering, equation: Any, operands: Operands) -> Operands:
    starts = tuple(known and known[0] for known in map(low.indices_in, operands[2:]))
    if None not in starts and low.type_of(operands[0]) == low.type_of(operands[1]):
        return operands[1:2]
    return plain(low, equation, operands, starts=starts)


@lowers("gather")
def _gather(low: Lowering, equation: Any, operands: Operands) -> Operands:
    """One lookup at a constant place is a slice. The gradient of `x.at[1:-1].add(y)` has one."""
    (table, indices), sizes = equation.invars, tuple(equation.params["slice_sizes"])
    if indices.aval.ndim == 1 and (known := low.indices_in(operands[1])):
        places = dict(zip(equation.params["dimension_numbers"].start_index_map, known))
        starts = [places.get(dim, 0) for dim in range(len(sizes))]
        if all(0 <= start <= whole - size for start, size, whole in zip(starts, sizes, table.aval.shape)):
            return [low.reshape(_sliced(low, operands[0], starts, sizes), equation.outvars[0].aval.shape)]
    return plain(low, equation, operands)


@lowers("pad")
def _pad(low: Lowering, equation: Any, operands: Operands) -> Operands:
    is_idle = not any(map(any, equation.params["padding_config"]))
    return operands[:1] if is_idle else plain(low, equation, operands)


@lowers("rev")
def _reverse(low: Lowering, equation: Any, operands: Operands) -> Operands:
    shape = equation.outvars[0].aval.shape
    is_idle = all(shape[dim] == 1 for dim in equation.params["dimensions"])
    return operands if is_idle else plain(low, equation, operands)


@lowers("transpose")
def _transpose(low: Lowering, equation: Any, operands: Operands) -> Operands:
    """Two in a row are one, and one that moves only dimensions of size 1 is a reshape."""
    (operand,), order, shape = operands, equation.params["permutation"], equation.outvars[0].aval.shape
    if earlier := low.made_by("transpose", operand):
        operand, order = earlier.inputs[0], [earlier.op.params["permutation"][dim] for dim in order]
    moved = [dim for dim, size in zip(order, shape) if size != 1]
    if moved == sorted(moved):
        return [low.reshape(operand, shape)]
    return [low.unary(lax.transpose_p, operand, shape, permutation=tuple(order))]


@lowers(*REDUCE)
def _reduce(low: Lowering, equation: Any, operands: Operands) -> Operands:
    shape = equation.invars[0].aval.shape
    if JAX_VERSION >= (0, 11) and all(shape[dim] == 1 for dim in equation.params["axes"]):
        return [low.reshape(operands[0], equation.outvars[0].aval.shape)]
    return plain(low, equation, operands)

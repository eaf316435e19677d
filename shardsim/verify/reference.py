"""The named ops in NumPy. These share nothing with the JAX functions and kernels that they check."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from shardsim.rules.op import Op

Array = np.ndarray


def _matmul(x: Array, y: Array, trans_x: bool, trans_y: bool, alpha: float) -> Array:
    if x.ndim == y.ndim == 1:
        product = np.outer(x, y) if trans_x and trans_y else np.array([x @ y])
    else:
        product = (x.mT if trans_x and x.ndim > 1 else x) @ (y.mT if trans_y and y.ndim > 1 else y)
    return product if alpha == 1 else alpha * product


def _lined_up(operand: Array, rank: int, axis: int) -> Array:
    before = rank - operand.ndim if axis == -1 or operand.ndim == rank else axis
    return operand.reshape((1,) * before + operand.shape + (1,) * (rank - before - operand.ndim))


def _add(x: Array, y: Array, axis: int) -> Array:
    rank = max(x.ndim, y.ndim)
    return _lined_up(x, rank, axis) + _lined_up(y, rank, axis)


def _add_grad(dout: Array, x: Array, y: Array, axis: int) -> list[Array]:
    def gradient(operand: Array) -> Array:
        ones = np.flatnonzero(np.equal(_lined_up(operand, dout.ndim, axis).shape, 1))
        return dout.sum(tuple(ones)).reshape(operand.shape)

    return [gradient(x), gradient(y)]


def _layer_norm(
    x: Array, scale: Array, bias: Array, begin_norm_axis: int, epsilon: float, flat_stats: bool
) -> list[Array]:
    leading = x.shape[:begin_norm_axis]
    rows = x.reshape(math.prod(leading), len(scale))
    mean, variance = rows.mean(1), rows.var(1)
    y = (rows - mean[:, None]) / np.sqrt(variance[:, None] + epsilon) * scale + bias
    return [y.reshape(x.shape), *(stat if flat_stats else stat.reshape(leading) for stat in (mean, variance))]


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axis, keepdim: reduce(
        x, None if axis is None else tuple(np.ravel(axis)) or None, keepdims=keepdim
    )


def _softmax(x: Array, axis: int) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _split(x: Array, num_or_sections: Any, axis: int) -> list[Array]:
    if np.ndim(num_or_sections) == 0:
        return np.split(x, num_or_sections, axis)
    lengths = np.array(num_or_sections)
    lengths[lengths < 0] = x.shape[axis] - lengths[lengths >= 0].sum()
    return np.split(x, lengths.cumsum()[:-1], axis)


def _reshape(x: Array, shape: Any) -> Array:
    return x.reshape(
        [size or (x.shape[dim] if dim < x.ndim else 0) for dim, size in enumerate(np.ravel(shape))]
    )


_REFERENCES: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "einsum": lambda *operands, equation: np.einsum(equation, *operands),
    "embedding": lambda ids, table: table[ids],
    "add": _add,
    "add_grad": _add_grad,
    "layer_norm": _layer_norm,
    "sum": _reduction(np.sum),
    "mean": _reduction(np.mean),
    "max": _reduction(np.max),
    "relu": lambda x: np.where(x < 0, np.zeros_like(x), x),
    "softmax": _softmax,
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "split": _split,
    "transpose": lambda x, perm: x.transpose(perm),
    "reshape": _reshape,
}
EXACT = frozenset({"embedding", "add", "max", "relu", "concat", "split", "transpose", "reshape"})
"""Ops that round once at most, so every layout must give the same bits."""


def is_built_in(op: Op) -> bool:
    return op.name in _REFERENCES and op.primitive.function.__module__.startswith("shardsim.")


def expected(op: Op, arrays: Sequence[Array]) -> list[Array]:
    """By NumPy, at double precision. An op that a user registered has only its JAX function."""
    if not is_built_in(op):
        return list(map(np.asarray, op.primitive.apply(*map(jax.numpy.asarray, arrays), **op.params)))
    first = op.results[0].dtype
    if op.name == "add":
        arrays = [array.astype(first) for array in arrays]
    elif jax.numpy.issubdtype(first, np.inexact) and op.name not in EXACT:
        arrays = [array.astype(np.complex128 if first.kind == "c" else np.float64) for array in arrays]
    with np.errstate(all="ignore"):
        results = _REFERENCES[op.name](*arrays, **op.params)
    return [
        np.asarray(x).astype(kind.dtype)
        for x, kind in zip(results if isinstance(results, list) else [results], op.results)
    ]

"""Compares values, on every replica, with tolerances that follow the dtype and the length of sums."""

import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from shardsim.layout.dtypes import DType, is_key
from shardsim.rules.op import Op
from shardsim.runtime.hosts import every_shard


def rounding(ops: Iterable[Op]) -> float:
    """The relative error to allow: a few roundings in the narrowest float, and the longest sum's drift."""
    narrowest, longest = 0.0, 1
    for op in ops:
        narrowest = max([narrowest, *(_epsilon(kind.dtype) for kind in (*op.operands, *op.results))])
        if rule := op.rule:
            longest = max(longest, math.prod(rule.sizes[factor] for factor in rule.reduced | rule.whole))
    return 4 * narrowest + 8 * min(narrowest, _epsilon(np.dtype("float32"))) * math.sqrt(longest)


def _epsilon(dtype: DType) -> float:
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0


def magnitude(array: np.ndarray) -> float:
    """The largest finite absolute value of a floating array; 0 for others."""
    if not _epsilon(array.dtype):
        return 0.0
    sizes = np.abs(_wide(array))
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def distance(got: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference. Equal NaNs and infinities have none; unequal integers are infinitely far."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if not _epsilon(expected.dtype):
        return 0.0 if np.array_equal(got, expected) else math.inf
    got, expected = _wide(got), _wide(expected)
    with np.errstate(invalid="ignore"):
        gaps = np.where((got == expected) | (np.isnan(got) & np.isnan(expected)), 0, np.abs(got - expected))
    return float(np.nan_to_num(gaps, nan=math.inf, posinf=math.inf).max(initial=0))


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def block_distance(block: np.ndarray, whole: np.ndarray, index: Sequence[slice]) -> float:
    """From a block, less its padding, to its part of the whole."""
    part = np.asarray(whole[tuple(index)])
    return distance(np.asarray(block[tuple(slice(size) for size in part.shape)]), part)


def mismatch(array: jax.Array, expected: np.ndarray, allowed: float) -> str | None:
    """Looks at each device's own copy, less any padding: a missing psum leaves replicas that disagree."""
    if array.dtype == jax.dtypes.float0:  # an integer's gradient, which holds nothing
        return None
    array = jax.random.key_data(array) if is_key(array.dtype) else array
    for device, index, block in every_shard(array):
        gap = block_distance(block, expected, index)
        if gap > allowed:
            return f"differs on device {device.id}" + (
                f" by {gap:.3g} (allowed: {allowed:.3g})" if math.isfinite(gap) else ""
            )
    return None


def is_finite(arrays: Sequence[np.ndarray]) -> bool:
    return all(np.isfinite(_wide(array)).all() for array in arrays if _epsilon(array.dtype))

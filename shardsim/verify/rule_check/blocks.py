"""Cuts whole arrays into each device's blocks, and says whether blocks make up a whole array."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from shardsim.layout.axes import Shape, count, overlap
from shardsim.layout.tensor import Tensor
from shardsim.rules.op import identity_of
from shardsim.runtime.arrays import padded_shape
from shardsim.verify.rule_check.layouts import Claim

COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
DIVISIBLE = ("sum", "max", "min")
"""The reductions of which an input can be made a partial result."""

_identity = functools.cache(lambda reduction, dtype: np.asarray(identity_of(reduction, dtype)))


class Expected(NamedTuple):
    """A result on one device, and how closely blocks must agree with it."""

    values: np.ndarray
    error: float
    """Relative to each element, and to `scale`. Zero for integers."""
    scale: float

    @staticmethod
    def of(values: np.ndarray, error: float) -> "Expected":
        if not jnp.issubdtype(values.dtype, jnp.inexact):
            return Expected(values, 0, 0)
        sizes = _sizes(values)
        # A few huge values, such as a mask's -1e30, must not excuse errors in all the others.
        scale = min(sizes.max(), 100 * np.quantile(sizes[sizes > 0], 0.25)) if sizes.any() else 0
        return Expected(values, error, float(scale))


def cut(claim: Claim, operand: int, array: np.ndarray, is_padded: bool) -> list[np.ndarray]:
    """The block at each mesh position. `array` and the blocks have a first dimension of draws."""
    tensor, mesh = claim.inputs[operand], claim.mesh
    terms = _terms(array, count(tensor.owed), tensor.reduction)
    if is_padded and not tensor.is_even:
        terms = [_padded(term, tensor, claim) for term in terms]
    return [
        terms[mesh.index_along(tensor.owed, position)][_index(tensor, position, tensor.local_shape)]
        for position in range(mesh.size)
    ]


def _index(tensor: Tensor, position: int, block: Shape) -> tuple[slice, ...]:
    assert tensor.mesh
    starts = [tensor.mesh.index_along(axes, position) * size for axes, size in zip(tensor.layout, block)]
    return slice(None), *(slice(start, start + size) for start, size in zip(starts, block))


def _terms(array: np.ndarray, pieces: int, reduction: str | None) -> list[np.ndarray]:
    """Arrays that reduce to `array`. None is the identity, on which even a relu would seem linear."""
    if pieces == 1:
        return [array]
    rng = np.random.default_rng(0)
    others = rng.permuted(np.stack([array.ravel()] * pieces), axis=1).reshape(pieces, *array.shape)
    if reduction == "sum" and array.dtype != bool:
        return [array - others[1:].sum(0, array.dtype), *others[1:]]
    losers = (np.maximum if reduction == "min" else np.minimum)(array, others)
    winner = rng.integers(pieces, size=array.shape)
    return [np.where(winner == piece, array, loser) for piece, loser in enumerate(losers)]


def _padded(array: np.ndarray, tensor: Tensor, claim: Claim) -> np.ndarray:
    """Padding is harmless where a reduction will read it. Elsewhere it is any value that could occur."""
    # It comes from another draw: copies of this one would make a split dimension of size 1 seem broadcast.
    padded = np.roll(array, 1, axis=0)
    for dim, (size, wanted) in enumerate(zip(tensor.shape, padded_shape(tensor)), 1):
        padded = padded.take(np.arange(wanted) % size, dim)
    padded[tuple(map(slice, array.shape))] = array
    for dim, (size, axes) in enumerate(zip(tensor.shape, tensor.layout), 1):
        if reduction := next((y.reduction for y in claim.outputs if overlap(axes, y.owed)), None):
            padded[(*[slice(None)] * dim, slice(size, None))] = _identity(reduction, array.dtype)
    return padded


def fault(
    tensor: Tensor, blocks: Mapping[int, np.ndarray], whole: Expected, padded: Shape | None
) -> str | None:
    """Why `blocks`, by mesh position, are not `whole` laid out as `tensor`.

    `padded` is the shape of every block, or None if blocks are cut short. Devices that had nothing
    to work on are then missing.
    """
    assert tensor.mesh
    if tensor.reduction in ("and", "or", "xor") and tensor.dtype.kind not in "biu":
        return f"{tensor.dtype} values have no {tensor.reduction!r}"
    for group in tensor.mesh.groups(tensor.owed).tolist():
        part = whole.values[_index(tensor, group[0], padded or tensor.local_shape)]
        shape, working = padded or part.shape[1:], [position for position in group if position in blocks]
        for position in working:
            block = blocks[position]
            if block.shape[1:] != shape:
                return (
                    f"device {position} computes a block of shape {list(block.shape[1:])}, not {list(shape)}"
                )
            if block.dtype != part.dtype:
                return f"device {position} computes {block.dtype}, not {part.dtype}"
        if not part.size:
            continue
        if not working:
            return f"device {group[0]} has an empty block of an input, yet is to hold results"
        terms = [blocks[position][tuple(map(slice, part.shape))] for position in working]
        if found := _difference(terms, tensor.reduction or "sum", part, whole):
            holder = (
                f"the {tensor.reduction} over devices {working} is"
                if tensor.owed
                else f"device {group[0]} has"
            )
            return f"{holder} {found}"
    return None


def _difference(terms: Sequence[np.ndarray], reduction: str, part: np.ndarray, whole: Expected) -> str | None:
    with np.errstate(all="ignore"):
        got = functools.reduce(COMBINE[reduction], terms)
        is_right = got == part
        if whole.error and not is_right.all():
            # Terms of a sum may cancel, and then round by more than the total does.
            sizes = sum(map(_sizes, terms if reduction == "sum" and len(terms) > 1 else [part]))
            is_right |= np.abs(got.astype(complex) - part) <= whole.error * (sizes + whole.scale)
            is_right |= np.isnan(got) & np.isnan(part)
    if is_right.all():
        return None
    at = int(is_right.argmin())
    return f"{got.flat[at].item():.6g} where one device alone gets {part.flat[at].item():.6g}"


def _sizes(array: np.ndarray) -> np.ndarray:
    sizes = np.abs(array).astype(float)
    return np.where(np.isfinite(sizes), sizes, 0)

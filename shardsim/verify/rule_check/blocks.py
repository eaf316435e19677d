"""Cuts whole arrays into each device's blocks, and says whether blocks make up a whole array."""

import functools
from collections.abc import Mapping

import numpy as np

from shardsim.layout.axes import Shape, count, overlap
from shardsim.layout.tensor import Tensor
from shardsim.rules.op import identity_of
from shardsim.verify import values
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
    for dim, (size, block, pieces) in enumerate(zip(tensor.shape, tensor.local_shape, tensor.shards), 1):
        array = array.take(np.arange(block * pieces) % size, dim)
    for dim, (size, axes) in enumerate(zip(tensor.shape, tensor.layout), 1):
        if reduction := next((y.reduction for y in claim.outputs if overlap(axes, y.owed)), None):
            array[(*[slice(None)] * dim, slice(size, None))] = _identity(reduction, array.dtype)
    return array


def fault(
    tensor: Tensor, blocks: Mapping[int, np.ndarray], whole: np.ndarray, error: float, padded: Shape | None
) -> str | None:
    """Why `blocks`, by mesh position, are not `whole` laid out as `tensor`.

    `padded` is the shape of every block, or None if blocks are cut short. Devices that had nothing
    to work on are then missing.
    """
    assert tensor.mesh
    allowed = error * values.magnitude(whole)
    for group in tensor.mesh.groups(tensor.owed).tolist():
        part = whole[_index(tensor, group[0], padded or tensor.local_shape)]
        shape, working = padded or part.shape[1:], [position for position in group if position in blocks]
        for position in working:
            if (made := blocks[position].shape[1:]) != shape:
                return f"device {position} computes a block of shape {list(made)}, not {list(shape)}"
        terms = [blocks[position][tuple(map(slice, part.shape))] for position in working]
        if not terms:
            if part.size:
                return f"device {group[0]} has an empty block of an input, yet is to hold results"
            continue
        if tensor.reduction in ("and", "or", "xor") and part.dtype.kind not in "biu":
            return f"{part.dtype} values have no {tensor.reduction!r}"
        with np.errstate(all="ignore"):
            got = functools.reduce(COMBINE[tensor.reduction or "sum"], terms)
        if got.dtype != part.dtype:
            return f"device {group[0]} computes {got.dtype}, not {part.dtype}"
        # Terms of a sum may cancel, and then round by more than the total does.
        limit = allowed + (error * max(map(values.magnitude, terms)) if tensor.reduction == "sum" else 0)
        if values.distance(got, part) > limit:
            holder = (
                f"the {tensor.reduction} over devices {working} is"
                if tensor.owed
                else f"device {group[0]} has"
            )
            return f"{holder} {_worst(got, part)}"
    return None


def _worst(got: np.ndarray, expected: np.ndarray) -> str:
    with np.errstate(all="ignore"):
        gaps = np.abs(got.astype(complex) - expected.astype(complex))
    at = int(np.nan_to_num(gaps, nan=np.inf).argmax())
    return f"{got.flat[at].item():.4g} where one device alone gets {expected.flat[at].item():.4g}"

"""Named ops that only move elements: concat, split, transpose and reshape."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shardsim.errors import ShapeError
from shardsim.layout.axes import Shape
from shardsim.rules.named.registry import Attrs, dimension, register_op, whole_numbers
from shardsim.rules.rule import Rule, make_rule
from shardsim.rules.shaping import reshape_block, reshape_rule


def _cutting(whole: Shape, lengths: Sequence[int], dim: int, joining: bool) -> Rule:
    """Each tensor has a factor of its own along `dim`, needed whole."""
    own = [("cut", part) for part in range(len(lengths) + 1)]
    full, *parts = ([label if d == dim else d for d in range(len(whole))] for label in own)
    shapes = [(*whole[:dim], length, *whole[dim + 1 :]) for length in lengths]
    if joining:
        return make_rule(parts, [full], [*shapes, whole], whole=own)
    return make_rule([full], parts, [whole, *shapes], whole=own)


def _concat_rule(*parts: Shape, axis: int) -> Rule:
    first = parts[0]
    dim = dimension(axis, len(first))
    if any(len(p) != len(first) or p[:dim] + p[dim + 1 :] != first[:dim] + first[dim + 1 :] for p in parts):
        raise ShapeError(f"the shapes may differ only along axis {dim}.")
    lengths = [part[dim] for part in parts]
    return _cutting((*first[:dim], sum(lengths), *first[dim + 1 :]), lengths, dim, joining=True)


@register_op(_concat_rule)
def concat(*parts: jax.Array, axis: int = 0) -> jax.Array:
    return jnp.concatenate(parts, axis)


def section_lengths(size: int, num_or_sections: Any) -> list[int]:
    lengths = whole_numbers(num_or_sections, "num_or_sections")
    if not isinstance(num_or_sections, tuple | list):
        if lengths[0] < 1 or size % lengths[0]:
            raise ShapeError(
                f"{size} does not split into {lengths[0]} equal parts; list the parts' sizes instead."
            )
        return [size // lengths[0]] * lengths[0]
    if lengths.count(-1) == 1:
        lengths[lengths.index(-1)] = size - sum(lengths) - 1
    if not lengths or min(lengths) < 0 or sum(lengths) != size:
        raise ShapeError(
            f"sections {list(num_or_sections)} must add up to {size}; one may be -1, for the rest."
        )
    return lengths


def _split_rule(x: Shape, *, num_or_sections: Any, axis: int) -> Rule:
    dim = dimension(axis, len(x))
    return _cutting(x, section_lengths(x[dim], num_or_sections), dim, joining=False)


def _refit_split(attrs: Attrs, results: Sequence[Shape]) -> Attrs:
    return {**attrs, "num_or_sections": [*(shape[attrs["axis"]] for shape in results[:-1]), -1]}


@register_op(_split_rule, refit=_refit_split)
def split(x: jax.Array, *, num_or_sections: Any, axis: int = 0) -> Sequence[jax.Array]:
    return jax.lax.split(x, section_lengths(x.shape[axis], num_or_sections), axis % x.ndim)


def _transpose_rule(x: Shape, *, perm: Any) -> Rule:
    order = [dimension(dim, len(x), "perm entry") for dim in whole_numbers(perm, "perm")]
    if sorted(order) != list(range(len(x))):
        raise ShapeError(f"perm {perm!r} must name each of the {len(x)} dimensions once.")
    return make_rule([range(len(x))], [order], (x,))


@register_op(_transpose_rule)
def transpose(x: jax.Array, *, perm: Any) -> jax.Array:
    return x.transpose(perm)


def target_shape(x: Shape, shape: Any) -> Shape:
    """In `shape`, 0 copies the size at the same position and -1 takes what is left."""
    sizes = whole_numbers(shape, "shape")
    sizes = [x[dim] if size == 0 and dim < len(x) else size for dim, size in enumerate(sizes)]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = math.prod(x) // -math.prod(sizes)
    if min(sizes, default=0) < 0 or math.prod(sizes) != math.prod(x):
        raise ShapeError(f"shape {shape!r} must hold the same {math.prod(x)} elements, with at most one -1.")
    return tuple(sizes)


def _reshape_rule(x: Shape, *, shape: Any) -> Rule:
    target = target_shape(x, shape)
    if 0 in x:
        rule = make_rule([[None] * len(x)], [[None] * len(target)], (x, target))
    else:
        rule = reshape_rule(x, target)
    before, after = ({factor for dim in dims for factor in dim} for dims in (*rule.operands, *rule.results))
    return rule._replace(whole=frozenset(before ^ after))


@register_op(_reshape_rule, kernel=reshape_block, refit=lambda attrs, results: {"shape": results[0]})
def reshape(x: jax.Array, *, shape: Any) -> jax.Array:
    return x.reshape(target_shape(x.shape, shape))

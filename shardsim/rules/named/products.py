"""Named ops that contract a dimension: matmul, einsum and embedding."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shardsim.errors import ShapeError
from shardsim.layout.axes import Shape
from shardsim.rules.named.registry import register_op
from shardsim.rules.op import Block
from shardsim.rules.rule import Rule, make_rule

Labels = list[Any]


def broadcasting(
    operands: Sequence[Labels], shapes: Sequence[Shape]
) -> tuple[list[Labels], dict[Hashable, int]]:
    """Sizes each label, and takes it off the dimensions of size 1 that stretch to that size."""
    sizes: dict[Hashable, int] = {}
    for labels, shape in zip(operands, shapes):
        for label, size in zip(labels, shape):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size != 1 and size != sizes[label]:
                raise ShapeError(
                    f"sizes {sizes[label]} and {size} line up, so they must be equal or one must be 1."
                )
    return [
        [label if size == sizes[label] else None for label, size in zip(labels, shape)]
        for labels, shape in zip(operands, shapes)
    ], sizes


def _matmul_labels(x: Shape, y: Shape, trans_x: bool, trans_y: bool) -> tuple[Labels, Labels, Labels]:
    if not x or not y:
        raise ShapeError("each operand needs at least one dimension.")
    if len(x) == len(y) == 1:
        return (["m"], ["n"], ["m", "n"]) if trans_x and trans_y else (["k"], ["k"], [None])
    left = ["k"] if len(x) == 1 else [*range(2 - len(x), 0), *("km" if trans_x else "mk")]
    right = ["k"] if len(y) == 1 else [*range(2 - len(y), 0), *("nk" if trans_y else "kn")]
    return left, right, [*range(2 - max(len(x), len(y)), 0), *"m" * (len(x) > 1), *"n" * (len(y) > 1)]


def _matmul_rule(x: Shape, y: Shape, *, trans_x: bool, trans_y: bool, alpha: float) -> Rule:
    left, right, result = _matmul_labels(x, y, trans_x, trans_y)
    if "k" in left and x[left.index("k")] != y[right.index("k")]:
        raise ShapeError(
            f"the contracted sizes are {x[left.index('k')]} and {y[right.index('k')]}. "
            "Make them equal, or change trans_x or trans_y."
        )
    operands = [left, right] if len(x) < 3 or len(y) < 3 else broadcasting([left, right], (x, y))[0]
    return make_rule(operands, [result], (x, y), reduced="k")


@register_op(_matmul_rule)
def matmul(
    x: jax.Array, y: jax.Array, *, trans_x: bool = False, trans_y: bool = False, alpha: float = 1.0
) -> jax.Array:
    *labels, result = _matmul_labels(x.shape, y.shape, trans_x, trans_y)
    labels, _ = broadcasting(labels, (x.shape, y.shape))
    dtype = jnp.result_type(x, y)
    x, y = (
        lax.squeeze(operand.astype(dtype), [dim for dim, label in enumerate(dims) if label is None])
        for operand, dims in zip((x, y), labels)
    )
    left, right = ([label for label in dims if label is not None] for dims in labels)
    batch = [label for label in result if label in left and label in right]
    summed = [label for label in left if label not in result]
    contracting, batching = (
        ([*map(left.index, dims)], [*map(right.index, dims)]) for dims in (summed, batch)
    )
    product = lax.dot_general(x, y, (contracting, batching))
    order = batch + [label for label in left + right if label in result and label not in batch]
    product = product.transpose([order.index(label) for label in result]) if order else product.reshape(1)
    return product if alpha == 1 else product * alpha


def _einsum_rule(*shapes: Shape, equation: str) -> Rule:
    term = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
    match = isinstance(equation, str) and re.fullmatch(
        rf"({term}(?:,{term})*)(?:->({term}))?", equation.replace(" ", "")
    )
    if not match or len(terms := match[1].split(",")) != len(shapes):
        raise ShapeError(f"equation {equation!r} needs one term for each operand, as in 'ij,jk->ik'.")
    operands = [_expand(term, len(shape) - len(term) + 3) for term, shape in zip(terms, shapes)]
    for term, labels, shape in zip(terms, operands, shapes):
        if len(labels) != len(shape):
            raise ShapeError(f"term {term!r} does not name the {len(shape)} dimensions of its operand.")
    uses = Counter(label for labels in operands for label in labels)
    implied = "..." + "".join(sorted(label for label in uses if isinstance(label, str) and uses[label] == 1))
    result = _expand(implied if match[2] is None else match[2], sum(isinstance(label, int) for label in uses))
    if len(set(result)) < len(result) or not uses.keys() >= set(result):
        raise ShapeError(
            f"each index after '->' in {equation!r} must appear once there, and in some operand."
        )
    diagonals = [label for labels in operands for label in labels if labels.count(label) > 1]
    summed = [label for label in uses if label not in result and label not in diagonals]
    return make_rule(broadcasting(operands, shapes)[0], [result], shapes, reduced=summed, whole=diagonals)


def _expand(term: str, hidden: int) -> Labels:
    before, dots, after = term.partition("...")
    return [*before, *range(-hidden if dots else 0, 0), *after]


@register_op(_einsum_rule)
def einsum(*operands: jax.Array, equation: str) -> jax.Array:
    return jnp.einsum(equation, *operands)


def _embedding_rule(ids: Shape, table: Shape) -> Rule:
    if len(table) != 2 or not table[0]:
        raise ShapeError("the table must be a matrix, with one row for each id.")
    dims = range(len(ids))
    return make_rule([dims, ["row", "width"]], [[*dims, "width"]], (ids, table), reduced=["row"])


def _embedding_block(block: Block, ids: jax.Array, table: jax.Array) -> jax.Array:
    """Rows that another device holds count as zeros, which the psum then fills in."""
    rows = block.op.shapes[1][0]
    ids = ids.astype(jnp.promote_types(ids.dtype, jnp.int32))
    local = jnp.clip(jnp.where(ids < 0, ids + rows, ids), 0, rows - 1) - block.offset(1, 0)
    is_here = (local >= 0) & (local < len(table))
    return jnp.where(is_here[..., None], table[local], jnp.zeros((), table.dtype))


@register_op(_embedding_rule, kernel=_embedding_block)
def embedding(ids: jax.Array, table: jax.Array) -> jax.Array:
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError("ids must be integers; give them dtype='int32'.")
    return table[ids]

"""Primitives that read a whole dimension: reductions, running totals and sorts."""

from typing import Any

import jax.numpy as jnp

from shardsim.layout.tensor import REDUCTIONS
from shardsim.rules.op import Block, Family, Op
from shardsim.rules.registry import kernel_for, rule_for
from shardsim.rules.rule import Rule, make_rule

REDUCE = [f"reduce_{kind}" for kind in REDUCTIONS]


def _dropping(op: Op, axes: Any, **kinds: Any) -> Rule:
    dims = range(len(op.shapes[0]))
    kept = [dim for dim in dims if dim not in axes]
    operands = [range(len(operand.shape)) for operand in op.operands]
    return make_rule(operands, [kept] * len(op.results), (), sizes=dict(enumerate(op.shapes[0])), **kinds)


@rule_for(*REDUCE, family=Family.REDUCE)
def reduce(op: Op) -> Rule:
    axes = op.params["axes"]
    return _dropping(op, axes, reduced=axes, reduction=op.name.removeprefix("reduce_"))


@rule_for("reduce", family=Family.BY_RULE)
def reduce_with_function(op: Op) -> Rule:
    op.doubt = "a reduction by a user's function is costed as if its operands were gathered first"
    return _dropping(op, op.params["dimensions"], whole=op.params["dimensions"])


@rule_for("argmax", "argmin", family=Family.ARG_REDUCE)
def arg_reduce(op: Op) -> Rule:
    return _dropping(op, op.params["axes"], reduced=op.params["axes"], reduction=op.name.removeprefix("arg"))


@kernel_for("argmax", "argmin")
def _arg_reduce_block(block: Block, operand: Any) -> Any:
    """Along a split dimension, gives this block's candidate: its value and its global index."""
    (dim,) = block.op.params["axes"]
    index = block.op.bind(operand)
    if not block.is_split(0, dim):
        return index
    index = jnp.expand_dims(index, dim)
    return [(jnp.take_along_axis(operand, index, dim), index + block.offset(0, dim).astype(index.dtype))]


@rule_for("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", family=Family.WINDOW)
def running_total(op: Op) -> Rule:
    dims = range(len(op.shapes[0]))
    return make_rule([dims], [dims], op.shapes, whole=[op.params["axis"]])


@rule_for("sort", family=Family.SORT)
def sort(op: Op) -> Rule:
    shape, along = op.shapes[0], op.params["dimension"]
    tensors = [range(len(shape))] * len(op.operands)
    nowhere_to_move = all(size == 1 for dim, size in enumerate(shape) if dim != along)
    return make_rule(tensors, tensors, op.shapes, whole=[along], blocked=[along] if nowhere_to_move else [])


@rule_for("top_k", "approx_top_k", family=Family.REPLICATED)
def top_k(op: Op) -> Rule:
    """Layouts pass along the other dimensions, yet XLA gathers those too."""
    dims = range(len(op.shapes[0]))
    along = [dims[op.params.get("axis", op.params.get("reduction_dimension", -1))]]
    return make_rule(
        [dims], [dims, dims], op.shapes, whole=along, blocked=along if op.name == "top_k" else ()
    )

"""Named ops that work element by element, or along a dimension."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from shardsim.errors import ShapeError
from shardsim.layout.axes import Shape
from shardsim.rules.named.products import broadcasting
from shardsim.rules.named.registry import dimension, register_op, whole_numbers
from shardsim.rules.op import Block
from shardsim.rules.rule import Rule, make_rule


def _lined_up(x: Shape, y: Shape, axis: Any) -> list[list[int]]:
    """The dimensions of the sum that each operand's dimensions fall on."""
    rank, gap = max(len(x), len(y)), abs(len(x) - len(y))
    if not hasattr(axis, "__index__") or not -1 <= axis <= gap:
        raise ShapeError(f"the lower-rank operand cannot line up at axis {axis!r}; give -1, or 0 to {gap}.")
    start = gap if axis == -1 else axis
    return [list(range(rank) if len(s) == rank else range(start, start + len(s))) for s in (x, y)]


def _add_rule(x: Shape, y: Shape, *, axis: int) -> Rule:
    operands, sizes = broadcasting(_lined_up(x, y, axis), (x, y))
    return make_rule(operands, [range(len(sizes))], (x, y))


@register_op(_add_rule)
def add(x: jax.Array, y: jax.Array, *, axis: int = -1) -> jax.Array:
    rank = max(x.ndim, y.ndim)
    x, y = (
        jnp.expand_dims(operand, range(dims[-1] + 1 - rank, 0)) if dims else operand
        for operand, dims in zip((x, y), _lined_up(x.shape, y.shape, axis))
    )
    return x + y


def _add_grad_rule(dout: Shape, x: Shape, y: Shape, *, axis: int) -> Rule:
    gradients, sizes = broadcasting(_lined_up(x, y, axis), (x, y))
    if dout != (total := tuple(sizes[dim] for dim in range(len(sizes)))):
        raise ShapeError(f"dout must have the shape of x + y, which is {list(total)}.")
    dims = range(len(dout))
    summed = [dim for dim in dims if any(dim not in labels for labels in gradients)]
    return make_rule([dims, [None] * len(x), [None] * len(y)], gradients, (dout, x, y), reduced=summed)


def _unbroadcast(dout: jax.Array, x: Shape, y: Shape, axis: int) -> list[jax.Array]:
    gradients = []
    for labels in broadcasting(_lined_up(x, y, axis), (x, y))[0]:
        total = dout.sum([dim for dim in range(dout.ndim) if dim not in labels]).astype(dout.dtype)
        gradients.append(total.reshape([1 if dim is None else dout.shape[dim] for dim in labels]))
    return gradients


def _add_grad_block(block: Block, dout: jax.Array, *_: jax.Array) -> list[jax.Array]:
    return _unbroadcast(dout, block.op.shapes[1], block.op.shapes[2], block.op.params["axis"])


@register_op(_add_grad_rule, kernel=_add_grad_block, shape_only={1: 0, 2: 1})
def add_grad(dout: jax.Array, x: jax.Array, y: jax.Array, *, axis: int = -1) -> list[jax.Array]:
    return _unbroadcast(dout, x.shape, y.shape, axis)


def reduced_dims(axis: Any, rank: int) -> tuple[int, ...]:
    """No axis, or an empty list of them, means all."""
    dims = [dimension(dim, rank) for dim in whole_numbers(() if axis is None else axis, "axis")]
    if len(set(dims)) < len(dims):
        raise ShapeError(f"axis {axis!r} names a dimension twice; list each once.")
    return tuple(dims or range(rank))


def _reduce_rule(x: Shape, *, axis: Any, keepdim: bool, reduction: str = "sum") -> Rule:
    dims, reduced = range(len(x)), reduced_dims(axis, len(x))
    kept = [None if dim in reduced else dim for dim in dims if keepdim or dim not in reduced]
    return make_rule([dims], [kept], (x,), reduced=reduced, reduction=reduction)


def _max_rule(x: Shape, *, axis: Any, keepdim: bool) -> Rule:
    if any(x[dim] == 0 for dim in reduced_dims(axis, len(x))):
        raise ShapeError("an empty dimension has no maximum; reduce along the others.")
    return _reduce_rule(x, axis=axis, keepdim=keepdim, reduction="max")


@register_op(_reduce_rule, name="sum")
def sum_(x: jax.Array, *, axis: Any = None, keepdim: bool = False) -> jax.Array:
    total = x.sum(reduced_dims(axis, x.ndim), keepdims=keepdim)
    return total.astype(jnp.int32 if x.dtype == bool else x.dtype)


@register_op(_max_rule, name="max")
def max_(x: jax.Array, *, axis: Any = None, keepdim: bool = False) -> jax.Array:
    return x.max(reduced_dims(axis, x.ndim), keepdims=keepdim)


def _mean_block(block: Block, x: jax.Array) -> jax.Array:
    """Divides by the global count, so that a plain psum is right however uneven the blocks are."""
    op = block.op
    dims, dtype = reduced_dims(op.params["axis"], x.ndim), op.results[0].dtype
    total = x.sum(dims, dtype if dtype.itemsize > 2 else jnp.float32, keepdims=op.params["keepdim"])
    return (total / float(math.prod(op.shapes[0][dim] for dim in dims))).astype(dtype)


@register_op(_reduce_rule, kernel=_mean_block)
def mean(x: jax.Array, *, axis: Any = None, keepdim: bool = False) -> jax.Array:
    return x.mean(reduced_dims(axis, x.ndim), keepdims=keepdim)


@register_op("...->...")
def relu(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, jnp.zeros((), x.dtype))


def _softmax_rule(x: Shape, *, axis: int) -> Rule:
    dims = range(len(x))
    return make_rule([dims], [dims], (x,), whole=[dimension(axis, len(x))])


@register_op(_softmax_rule)
def softmax(x: jax.Array, *, axis: int = -1) -> jax.Array:
    dtype = jnp.result_type(x, 1.0)
    # Its maximum starts from minus infinity, which some 8-bit floats lack.
    return jax.nn.softmax(x.astype(dtype if dtype.itemsize > 1 else jnp.float32), axis).astype(dtype)


def _layer_norm_rule(
    x: Shape, scale: Shape, bias: Shape, *, begin_norm_axis: int, epsilon: float, flat_stats: bool
) -> Rule:
    dims, begin = list(range(len(x))), dimension(begin_norm_axis, len(x), "begin_norm_axis")
    leading, normalised = dims[:begin], dims[begin:]
    if not scale == bias == (math.prod(x[begin:]),):
        raise ShapeError(
            f"scale and bias must be flat, of shape [{math.prod(x[begin:])}]: "
            f"one element for each of x's from dimension {begin} on."
        )
    stats: Any = [leading or None] if flat_stats else leading
    return make_rule(
        [dims, [normalised], [normalised]],
        [dims, stats, stats],
        (x,),
        whole=normalised,
        shifted=leading if flat_stats and begin > 1 else (),
    )


@register_op(_layer_norm_rule)
def layer_norm(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    *,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-5,
    flat_stats: bool = True,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    begin = begin_norm_axis % x.ndim
    dims, inner = tuple(range(begin, x.ndim)), x.shape[begin:]
    centre = x.mean(dims)
    centred = x - jnp.expand_dims(centre, dims)
    variance = jnp.square(centred).mean(dims)
    y = centred * jnp.expand_dims(jax.lax.rsqrt(variance + epsilon), dims)
    y = y * scale.reshape(inner) + bias.reshape(inner)
    return (y, centre.ravel(), variance.ravel()) if flat_stats else (y, centre, variance)

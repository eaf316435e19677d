"""Primitives whose results read a sliding window of their operand: slices, pads and pooling."""

from collections.abc import Hashable, Mapping
from math import gcd
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from shardsim.rules.op import Block, Family, Op
from shardsim.rules.registry import kernel_for, rule_for
from shardsim.rules.rule import Rule, make_rule

POOLING = {"reduce_window_sum": "sum", "reduce_window_max": "max", "reduce_window_min": "min"}


class Window(NamedTuple):
    """How one dimension of a result reads the same dimension of the operand."""

    size: int = 1
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.window_dilation + 1

    def touching(self, block: int) -> range:
        """Where a window that overlaps a block may start, from the start of whichever block that is."""
        step = gcd(block, self.stride)
        first = 1 - max(self.size, step)
        return range(first + (-self.low - first) % step, block, step)


def windows_of(op: Op) -> list[Window]:
    params, shape = op.params, op.shapes[0]
    if op.name == "slice":
        cuts = zip(
            shape, params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(shape)
        )
        return [Window(1, stride, -start, limit - size) for size, start, limit, stride in cuts]
    if op.name == "pad":
        return [Window(1, 1, low, high, gap + 1) for low, high, gap in params["padding_config"]]
    if "window_dimensions" not in params:
        return [Window()] * len(shape)
    gaps = (params.get(name, [1] * len(shape)) for name in ("base_dilation", "window_dilation"))
    rows = zip(params["window_dimensions"], params["window_strides"], params["padding"], *gaps)
    return [Window(size, stride, *padding, *dilations) for size, stride, padding, *dilations in rows]


def extreme_of(params: Mapping[str, Any]) -> str:
    """The reduction of the pool whose gradient has these parameters."""
    return "max" if params["select_prim"] is lax.ge_p else "min"


def windowed_dims(op: Op) -> list[int]:
    return [dim for dim, window in enumerate(windows_of(op)) if window != Window()]


@rule_for("slice", family=Family.SLICE)
@rule_for("pad", family=Family.WINDOW)
def resize(op: Op) -> Rule:
    dims = range(len(op.shapes[0]))
    changed = [dim for dim in dims if op.shapes[0][dim] != op.shapes[-1][dim]]
    return make_rule([range(len(t.shape)) for t in op.operands], [dims], op.shapes, shifted=changed)


@rule_for(*POOLING, "reduce_window", "select_and_gather_add", family=Family.WINDOW)
def pool(op: Op) -> Rule:
    operands = [range(len(operand.shape)) for operand in op.operands]
    results, sizes = operands[:1] * len(op.results), dict[Hashable, int](enumerate(op.shapes[-1]))
    if op.name in POOLING:
        return make_rule(operands, results, (), sizes=sizes, shifted=windowed_dims(op))
    op.doubt = f"{op.name} is costed as if split windows were gathered, where XLA sends halos"
    return make_rule(operands, results, (), sizes=sizes, whole=windowed_dims(op))


@rule_for("select_and_scatter_add", family=Family.WINDOW_SCATTER)
def unpool(op: Op) -> Rule:
    """The gradient of max pooling. Its operands are the cotangent and the pooled tensor."""
    dims, windowed = range(len(op.shapes[0])), windowed_dims(op)
    cotangent = [("pooled", dim) if dim in windowed else dim for dim in dims]
    own = [("pooled", dim) for dim in windowed]
    return make_rule([cotangent, dims], [dims], op.shapes, shifted=windowed, whole=own)


# In the kernels below, a split dimension arrives with its halo, already padded and dilated.


def _unless_split(block: Block, plain: Any, values: Any) -> tuple[Any, ...]:
    return tuple(plain if block.is_split(-1, dim) else value for dim, value in enumerate(values))


@kernel_for("slice")
def _slice_block(block: Block, operand: Any) -> Any:
    params = block.op.params
    limits = _unless_split(block, None, params["limit_indices"])
    return lax.slice(
        operand,
        _unless_split(block, 0, params["start_indices"]),
        [size if limit is None else limit for size, limit in zip(operand.shape, limits)],
        params["strides"],
    )


@kernel_for("pad")
def _pad_block(block: Block, operand: Any, value: Any) -> Any:
    config = block.op.params["padding_config"]
    padded = lax.pad(operand, value, _unless_split(block, (0, 0, 0), config))
    for dim, ((low, _, gap), size) in enumerate(zip(config, block.op.shapes[0])):
        if block.is_split(-1, dim) and config[dim] != (0, 0, 0):
            position = block.offset(-1, dim) + lax.broadcasted_iota(jnp.int32, padded.shape, dim) - low
            is_data = (position >= 0) & (position % (gap + 1) == 0) & (position // (gap + 1) < size)
            padded = jnp.where(is_data, padded, value)
    return padded


@kernel_for("select_and_scatter_add")
def _unpool_block(block: Block, cotangent: Any, pooled: Any) -> Any:
    """Along a split dimension, every window that may touch the block runs, with zero where there is none."""
    op, (shape,) = block.op, block.shapes
    strides, edges = list(op.params["window_strides"]), []
    for dim, window in enumerate(windows_of(op)):
        first = 0
        if block.is_split(-1, dim) and window != Window():
            starts = window.touching(shape[dim])
            first, strides[dim] = starts[0], starts.step
        edges.append((first, shape[dim] - first - pooled.shape[dim], 0))
    padding = _unless_split(block, (0, 0), op.params["padding"])
    spread = op.bind(cotangent, pooled, window_strides=tuple(strides), padding=padding)
    return lax.pad(spread, jnp.zeros((), spread.dtype), edges)


@kernel_for(*POOLING)
def _pool_block(block: Block, operand: Any) -> Any:
    params = block.op.params
    return block.op.bind(
        operand,
        padding=_unless_split(block, (0, 0), params["padding"]),
        base_dilation=_unless_split(block, 1, params["base_dilation"]),
    )

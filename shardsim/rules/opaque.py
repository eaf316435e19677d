"""Calls whose insides are not read: FFI targets, Pallas kernels and `custom_partitioning` functions."""

import contextlib
import functools
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shardsim.errors import ShapeError, ShardsimError
from shardsim.layout.axes import Shape, ceil_div
from shardsim.rules.notation import is_written_rule, parse_rule
from shardsim.rules.op import Block, Op
from shardsim.rules.rule import Rule

TRACED_WHOLE = ("pallas_call", "custom_partitioning")
"""Their parameters hold a jaxpr of the global shapes."""


def label_of(op: Op) -> str:
    """The name that the user gave it, or else the primitive's."""
    if op.name == "pallas_call":
        return op.params.get("name") or op.params["jaxpr"].debug_info.func_name
    if op.name == "custom_partitioning":
        return op.params["call"].jaxpr.debug_info.func_name
    return op.params["target_name"] if op.name == "ffi_call" else op.name


def name_of(function: Any) -> str | None:
    """That of the Python function inside any `custom_partitioning` or `partial`."""
    inner = function.func if isinstance(function, functools.partial) else getattr(function, "fun", None)
    return name_of(inner) if inner else getattr(function, "__name__", None)


def declared_rule(op: Op) -> Rule | None:
    """The `sharding_rule` of a `custom_partitioning` function, by which Shardy propagates through it."""
    if is_written_rule(declared := op.params.get("sharding_rule")):
        with contextlib.suppress(ShapeError):  # Shardy also lets one factor have two sizes
            return parse_rule(declared, op.shapes[: len(op.operands)], op.shapes[len(op.operands) :])
    return None


def call_foreign(block: Block, *operands: Any) -> Any:
    kinds = zip(block.shapes, block.op.params["result_avals"])
    avals = tuple(jax.core.ShapedArray(shape, aval.dtype) for shape, aval in kinds)
    return block.op.bind(*operands, result_avals=avals)


def call_whole(block: Block, *operands: Any) -> list[Any]:
    """It takes only the global shapes, so each block is repeated to fill them and the results are cut."""
    op, rule = block.op, block.op.rule
    results = op.bind(*(_repeated(x, kind.shape) for x, kind in zip(operands, op.operands)))
    if rule is None:
        return results
    copies = {
        factors[0]: size / held
        for dims, kind, x in zip(rule.operands, op.operands, operands)
        for factors, size, held in zip(dims, kind.shape, x.shape)
        if held != size and rule.reduced.intersection(factors)
    }
    if copies and (rule.reduction in ("prod", "xor") or any(count % 1 for count in copies.values())):
        raise ShardsimError(
            f"{label_of(op)} was traced for whole arrays, so it cannot run on these blocks of a reduced "
            "dimension. Check with compare_values=False, and test its rule with verify_rule."
        )
    blocks = []
    for index, (whole, shape, dims) in enumerate(zip(results, block.shapes, rule.results), len(operands)):
        starts = [block.offset(index, dim) for dim in range(whole.ndim)]
        part = lax.dynamic_slice(_repeated(whole, tuple(map(sum, zip(whole.shape, shape)))), starts, shape)
        surplus = prod(
            int(count) for factor, count in copies.items() if not any(factor in dim for dim in dims)
        )
        blocks.append(
            lax.div(part, jnp.full_like(part, surplus)) if rule.reduction == "sum" and surplus > 1 else part
        )
    return blocks


def _repeated(array: Any, shape: Shape) -> Any:
    copies = [ceil_div(wanted, size or 1) for wanted, size in zip(shape, array.shape)]
    return jnp.tile(array, copies)[tuple(map(slice, shape))]

"""Primitives that rearrange elements without reading them."""

from collections.abc import Hashable
from math import gcd
from typing import Any

import jax.numpy as jnp
from jax import lax

from shardsim.layout.axes import Shape
from shardsim.rules.op import Block, Family, Op
from shardsim.rules.registry import kernel_for, rule_for
from shardsim.rules.rule import Rule, make_rule


@rule_for("broadcast_in_dim", family=Family.BROADCAST)
def broadcast(op: Op) -> Rule:
    return make_rule([op.params["broadcast_dimensions"]], [range(len(op.shapes[1]))], op.shapes)


@kernel_for("broadcast_in_dim")
def _broadcast_block(block: Block, operand: Any) -> Any:
    return lax.broadcast_in_dim(operand, block.shapes[0], block.op.params["broadcast_dimensions"])


@rule_for("transpose", family=Family.TRANSPOSE)
def transpose(op: Op) -> Rule:
    return make_rule([range(len(op.shapes[0]))], [op.params["permutation"]], op.shapes)


@rule_for("reshape", family=Family.RESHAPE)
def reshape(op: Op) -> Rule | None:
    return None if 0 in op.shapes[0] else reshape_rule(*op.shapes)


@kernel_for("reshape")
def reshape_block(block: Block, operand: Any) -> Any:
    return lax.reshape(operand, block.shapes[0])


def reshape_rule(source: Shape, target: Shape) -> Rule:
    """Walks both shapes from the major end, sharing factors wherever they have consumed alike."""
    sizes: dict[Hashable, int] = {}
    sides = _Side(source, sizes), _Side(target, sizes)
    old, new = sides
    while old.has_more() | new.has_more():
        shared = gcd(old.left, new.left)
        if old.consumed != new.consumed:
            behind, ahead = sorted(sides, key=lambda side: side.consumed)
            gap, rest = divmod(ahead.consumed, behind.consumed)
            if rest or behind.left % gap:
                gap = behind.left // shared if behind.left > shared else behind.left
            behind.take(len(sizes), gap)
        elif shared > 1:
            label = len(sizes)
            old.take(label, shared)
            new.take(label, shared)
        else:
            old.take(len(sizes), old.left)
            new.take(len(sizes), new.left)
    return make_rule([old.dims], [new.dims], (), sizes=sizes)


class _Side:
    """One shape of a reshape, and how much of it has been cut into factors."""

    def __init__(self, shape: Shape, sizes: dict[Hashable, int]) -> None:
        self.shape, self.sizes = shape, sizes
        self.dims: list[list[Hashable]] = []
        self.left = self.consumed = 1

    def has_more(self) -> bool:
        while self.left == 1 and len(self.dims) < len(self.shape):
            self.left = self.shape[len(self.dims)]
            self.dims.append([])
            if self.left == 1:
                self.take(len(self.sizes), 1)
        return self.left > 1

    def take(self, label: int, size: int) -> None:
        self.sizes[label] = size
        self.dims[-1].append(label)
        self.left //= size
        self.consumed *= size


@rule_for("concatenate", family=Family.CONCATENATE)
def concatenate(op: Op) -> Rule:
    """Lowering sets `of_slices` where the operands are cuts of a tensor, as in a roll."""
    dims, joined = range(len(op.shapes[0])), [op.params["dimension"]]
    shifted, whole = (joined, []) if op.params["of_slices"] else ([], joined)
    sizes: dict[Hashable, int] = dict(enumerate(op.shapes[-1]))
    return make_rule([dims] * len(op.operands), [dims], (), sizes=sizes, shifted=shifted, whole=whole)


@kernel_for("concatenate")
def _concatenate_block(block: Block, *operands: Any) -> Any:
    return lax.concatenate(operands, block.op.params["dimension"])


@rule_for("rev", family=Family.REVERSE)
def reverse(op: Op) -> Rule:
    dims = range(len(op.shapes[0]))
    return make_rule([dims], [dims], op.shapes, shifted=op.params["dimensions"])


@rule_for("roll", family=Family.ROLL)
def roll(op: Op) -> Rule:
    """Not a JAX primitive: XLA finds it in two slices that are joined the other way round."""
    dims = range(len(op.shapes[0]))
    return make_rule([dims], [dims], op.shapes, shifted=[op.params["dimension"]])


@kernel_for("roll")
def _roll_block(block: Block, operand: Any) -> Any:
    dim = block.op.params["dimension"]
    return operand if block.is_split(0, dim) else jnp.roll(operand, block.op.params["shift"], dim)

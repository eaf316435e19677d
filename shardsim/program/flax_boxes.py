"""Finds the boxes that Flax keeps arrays in. One can exist only if Flax was imported, so this never does."""

import sys
from collections.abc import Callable
from typing import Any

import jax


def is_variable(node: Any) -> bool:
    """Of NNX, whose functions update them in place."""
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def is_box(node: Any) -> bool:
    return is_variable(node) or isinstance(node, getattr(sys.modules.get("flax.linen"), "Partitioned", ()))


def variables_in(tree: Any) -> list[Any]:
    return list(filter(is_variable, jax.tree.leaves(tree, is_variable))) if "flax.nnx" in sys.modules else []


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map`, except that a variable in two places, such as a tied weight, stays one variable."""
    if not variables_in(tree):
        return jax.tree.map(change, tree)
    copies: dict[int, Any] = {}

    def copy(node: Any) -> Any:
        changed = jax.tree.map(change, node)
        return copies.setdefault(id(node), changed) if is_variable(node) else changed

    return jax.tree.map(copy, tree, is_leaf=is_variable)

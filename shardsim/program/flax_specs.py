"""Reads Flax's partitioning metadata, through Flax's own resolvers. Flax stays optional."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from shardsim.errors import ShardingError, unknown

Rules = Sequence[tuple[str, Any]]


def specs_from_flax(tree: Any, rules: Rules | None = None) -> Any:
    """`in_specs` for a tree that holds linen's `Partitioned` boxes or NNX variables.

    `rules` map logical axis names to mesh axes; by default those of `flax.linen.logical_axis_rules`.
    Linen takes the first rule for a name and NNX the last, so each resolves its own. Unannotated
    NNX variables are replicated, and other leaves are left to their own shardings.
    """
    from flax import linen, nnx

    rules = tuple(linen.get_logical_axis_rules() if rules is None else rules)

    def resolve(node: Any) -> PartitionSpec | None:
        if isinstance(node, linen.LogicallyPartitioned):
            own = node.rules or rules
            _require_rules(node.names, own)
            return linen.logical_to_mesh_axes(node.names, own)
        if isinstance(node, linen.Partitioned):
            _require_rules(node.names if rules else (), rules)
            return linen.logical_to_mesh_axes(node.names, rules) if rules else node.get_partition_spec()
        if isinstance(node, nnx.Variable):
            with linen.logical_axis_rules(rules):
                (spec,) = jax.tree.leaves(nnx.get_partition_spec(node)) or [None]
            return spec
        return None

    return jax.tree.map(resolve, tree, is_leaf=_is_box)


def has_flax_metadata(tree: Any) -> bool:
    if "flax" not in sys.modules:
        return False
    boxes = filter(_is_box, jax.tree.leaves(tree, is_leaf=_is_box))
    return any(
        hasattr(box, "names") or box.get_metadata().keys() & {"sharding_names", "out_sharding"}
        for box in boxes
    )


def _is_box(node: Any) -> bool:
    from flax import linen, nnx

    return isinstance(node, linen.Partitioned | nnx.Variable)


def _require_rules(names: Sequence[Any], rules: Rules) -> None:
    """Linen would silently replicate a name that has no rule."""
    known = [name for name, _ in rules]
    for name in jax.tree.leaves(names):
        if name not in known:
            raise ShardingError(
                f"{unknown('logical axis', name, known)} To replicate it, add the rule ({name!r}, None)."
            )

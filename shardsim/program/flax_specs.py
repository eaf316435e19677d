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
    from flax import linen

    rules = tuple(linen.get_logical_axis_rules() if rules is None else rules)

    def resolve(node: Any) -> PartitionSpec | None:
        if isinstance(node, linen.Partitioned):
            own = getattr(node, "rules", None) or rules
            if not own and not isinstance(node, linen.LogicallyPartitioned):
                return node.get_partition_spec()
            _require_rules(node.names, own)
            return linen.logical_to_mesh_axes(node.names, own)
        if not _is_box(node):
            return None
        with linen.logical_axis_rules(rules):
            return next(iter(jax.tree.leaves(sys.modules["flax.nnx"].get_partition_spec(node))), None)

    return jax.tree.map(resolve, tree, is_leaf=_is_box)


def has_flax_metadata(tree: Any) -> bool:
    boxes = filter(_is_box, jax.tree.leaves(tree, is_leaf=_is_box)) if "flax" in sys.modules else ()
    return any(
        hasattr(box, "names") or box.get_metadata().keys() & {"sharding_names", "out_sharding"}
        for box in boxes
    )


def _is_box(node: Any) -> bool:
    """A box can exist only if its library has been imported, so this imports neither."""
    return any(
        isinstance(node, getattr(sys.modules.get(module), name, ()))
        for module, name in (("flax.linen", "Partitioned"), ("flax.nnx", "Variable"))
    )


def _require_rules(names: Sequence[Any], rules: Rules) -> None:
    """Linen would silently replicate a name that has no rule."""
    known = [name for name, _ in rules]
    for name in jax.tree.leaves(names):
        if name not in known:
            raise ShardingError(
                f"{unknown('logical axis', name, known)} To replicate it, add the rule ({name!r}, None)."
            )

"""Reads Flax's partitioning metadata, through Flax's own resolvers. Flax stays optional."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from shardsim.errors import ShardingError, unknown
from shardsim.program.arguments import boxes_of_arrays
from shardsim.program.flax_boxes import is_box, is_variable

Rules = Sequence[tuple[str, Any]]


def specs_from_flax(tree: Any, rules: Rules | None = None) -> Any:
    """`in_specs` for a tree that holds linen's `Partitioned` boxes or NNX variables.

    `rules` map logical axis names to mesh axes; by default those of `flax.linen.logical_axis_rules`.
    Linen takes the first rule for a name and NNX the last, so each resolves its own. Unannotated
    NNX variables are replicated, and other leaves are left to their own shardings.
    """
    rules = rules_in_force() if rules is None else tuple(rules)
    return jax.tree.map(lambda node: _spec_of(node, rules) if is_box(node) else None, tree, is_leaf=is_box)


def metadata_specs(function: Any, args: Any, is_wanted: Sequence[bool]) -> list[PartitionSpec | None]:
    """For each array among a traced function's arguments, the spec that its box has, if it `is_wanted`."""
    boxes = boxes_of_arrays(args) if "flax" in sys.modules and any(is_wanted) else []
    if not any(map(_is_annotated, boxes)):
        return [None] * len(is_wanted)
    rules = function.rules if isinstance(function, _UnderRules) else rules_in_force()
    return [
        _spec_of(box, rules) if wanted and box is not None else None for box, wanted in zip(boxes, is_wanted)
    ]


def rules_in_force() -> Rules:
    return tuple(sys.modules["flax"].linen.get_logical_axis_rules()) if "flax.linen" in sys.modules else ()


class _UnderRules(functools.partial[Any]):
    rules: Rules

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        with sys.modules["flax"].linen.logical_axis_rules(self.rules):
            return super().__call__(*args, **keywords)


def keeping_its_rules(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, bound to the logical axis rules in force, since it may be traced again after they end."""
    if isinstance(fn, _UnderRules) or not (rules := rules_in_force()):
        return fn
    bound = _UnderRules(fn)
    bound.rules = rules
    return functools.update_wrapper(bound, fn, updated=())


def _is_annotated(node: Any) -> bool:
    if is_variable(node):
        return bool(node.get_metadata().keys() & {"sharding_names", "out_sharding"})
    return is_box(node)


def _spec_of(box: Any, rules: Rules) -> PartitionSpec | None:
    from flax import linen

    if is_variable(box):
        with linen.logical_axis_rules(rules):
            return next(iter(jax.tree.leaves(sys.modules["flax.nnx"].get_partition_spec(box))), None)
    own = getattr(box, "rules", None) or rules
    if not own and not isinstance(box, linen.LogicallyPartitioned):
        return box.get_partition_spec()
    _require_rules(box.names, own)
    return linen.logical_to_mesh_axes(box.names, own)


def _require_rules(names: Sequence[Any], rules: Rules) -> None:
    """Linen would silently replicate a name that has no rule."""
    known = [name for name, _ in rules]
    for name in jax.tree.leaves(names):
        if not known:
            raise ShardingError(
                f"No rules map the logical axis {name!r} to the mesh. Predict inside "
                "flax.linen.logical_axis_rules(rules), or give specs_from_flax(tree, rules) in in_specs."
            )
        if name not in known:
            raise ShardingError(
                f"{unknown('logical axis', name, known)} To replicate it, add the rule ({name!r}, None)."
            )

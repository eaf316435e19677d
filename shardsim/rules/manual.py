"""Where users place data themselves: constraints, `shard_map`'s edges and the collectives inside it."""

from collections.abc import Hashable
from typing import Any

from jax import lax

from shardsim.rules.op import Block, Family, Op
from shardsim.rules.registry import kernel_for, rule_for
from shardsim.rules.rule import Rule, make_rule

COLLECTIVES = {
    **dict.fromkeys(("psum", "psum_invariant", "unreduced_psum", "pmax", "pmin"), "all-reduce"),
    **dict.fromkeys(("all_gather", "all_gather_invariant", "all_gather_reduced"), "all-gather"),
    **dict.fromkeys(("reduce_scatter", "unreduced_reduce_scatter"), "reduce-scatter"),
    "all_to_all": "all-to-all",
    "ppermute": "collective-permute",
}


@rule_for("sharding_constraint", family=Family.CONSTRAINT)
@rule_for("capture", family=Family.ELEMENTWISE)
@rule_for("carry", "output", "optimization_barrier", family=Family.HANDOVER)
def identity(op: Op) -> Rule:
    dims = range(len(op.shapes[0]))
    return make_rule([dims], [dims], op.shapes)


@kernel_for("sharding_constraint", "capture", "carry", "output", "shard_map_in", "shard_map_out")
def _same_block(block: Block, operand: Any) -> Any:
    return operand


@rule_for(*COLLECTIVES, family=Family.COLLECTIVE)
def collective(op: Op) -> Rule | None:
    """Axes that are not manual pass through the dimensions that the collective leaves alone."""
    if len(op.operands) > 1 or len(op.shapes[0]) != len(op.shapes[1]):
        return None
    names = ("all_gather_dimension", "scatter_dimension", "split_axis", "concat_axis")
    moved = [op.params[name] for name in names if name in op.params]
    dims = range(len(op.shapes[0]))
    return make_rule([dims], [dims], op.shapes, whole=moved, blocked=moved)


# The executor tracks no variance between devices, so collectives that insist on it run as the plain ones.
@kernel_for("psum_invariant", "unreduced_psum")
def _psum(block: Block, operand: Any) -> Any:
    return lax.psum(operand, block.op.params["axes"])


@kernel_for("all_gather_invariant", "all_gather_reduced")
def _all_gather(block: Block, operand: Any) -> Any:
    params = block.op.params
    return lax.all_gather(
        operand, params["axis_name"], axis=params["all_gather_dimension"], tiled=params["tiled"]
    )


@kernel_for("unreduced_reduce_scatter")
def _reduce_scatter(block: Block, operand: Any) -> Any:
    params = block.op.params
    return lax.psum_scatter(
        operand, params["axis_name"], scatter_dimension=params["scatter_dimension"], tiled=params["tiled"]
    )


@rule_for("shard_map_in", "shard_map_out", family=Family.BY_RULE)
def boundary(op: Op) -> Rule:
    """A global dimension is its manual pieces, then the block, which other axes may split further."""
    entering = op.name == "shard_map_in"
    whole, block = op.shapes if entering else reversed(op.shapes)
    sizes: dict[Hashable, int] = dict(enumerate(block))
    sizes |= {("manual", d): n // m for d, (n, m) in enumerate(zip(whole, block)) if n != m}
    inner = range(len(block))
    outer = [[("manual", d), d] if ("manual", d) in sizes else d for d in inner]
    return make_rule([outer if entering else inner], [inner if entering else outer], (), sizes=sizes)

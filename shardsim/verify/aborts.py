"""Recognises the programs on which XLA aborts or hangs the whole process, so that it is never given them."""

import math
import re
from collections.abc import Iterator

from shardsim.errors import CompileError
from shardsim.layout.axes import ceil_div, count, shards
from shardsim.layout.mesh import Mesh
from shardsim.planning.partitioning.lookup import hops_weighed
from shardsim.planning.plan import Plan
from shardsim.planning.resharding.held import Held
from shardsim.planning.resharding.hops import Halo, Hop, Permute
from shardsim.program.graph import Node
from shardsim.rules.elementwise import LINEAR_ALGEBRA
from shardsim.rules.op import Family
from shardsim.rules.registry import JAX_VERSION

_IS_OLD = JAX_VERSION < (0, 11)
_LEAST_WORK_TO_SPREAD = 50_000
_REPLICATE = "Constrain that dimension of its operand and result to be whole"


def require_safe(plan: Plan) -> None:
    if found := next(_hazards(plan), None):
        node, cause, fix = found
        where = f" at {node.origin.source}" if node.origin.source else ""
        raise CompileError(
            f"This JAX can abort the whole process on {cause}, so XLA was not asked. "
            f"There is one{where}. {fix}."
        )


def require_safe_names(mesh: Mesh) -> None:
    """The old XLA aborts on what it must escape, and the new one prints these as they are."""
    for name in mesh.axis_names:
        if found := re.search(r"[^\0-\x7f]|\\" if _IS_OLD else "['\"{]", name):
            raise CompileError(f"This JAX cannot compile with {found[0]!r} in axis name {name!r}. Rename it.")


def may_hang_on_cpu(plan: Plan) -> bool:
    """Old XLA spreads a large batch of matrices over threads that the other devices may be holding."""
    for node, part in zip(plan.program.nodes, plan.partitions) if _IS_OLD and plan.mesh.size > 1 else ():
        if LINEAR_ALGEBRA.get(node.op.name) == 2:
            blocks = [held.block for held in part.inputs]
            work = max(map(math.prod, blocks)) * max(blocks[0][-2:])
            if math.prod(blocks[0][:-2]) > 1 and work >= _LEAST_WORK_TO_SPREAD:
                return True
    return False


def _hazards(plan: Plan) -> Iterator[tuple[Node, str, str]]:
    """Each node, what is wrong with it, and the way around."""
    nodes = plan.program.nodes
    for node, hop in () if _IS_OLD else _reshards(plan):
        # Products are spared, since XLA partitions them on plain arrays of devices.
        is_product = node.op.family in (Family.DOT, Family.CONVOLUTION)
        if isinstance(hop, Permute) and hop.is_reordering and not is_product:
            yield node, "a reshard that recuts axes of coprime sizes", "Put a sharding constraint before it"
    pads = {node.outputs[0]: node for node in nodes if node.op.name == "pad"}
    for node, part in zip(nodes, plan.partitions):
        if _IS_OLD and node.op.family is Family.SCATTER and _pads_odd_indices(plan, node):
            yield node, "a scatter whose indices are split unevenly and are not int32", "Split them evenly"
        if node.op.family not in (Family.SLICE, Family.WINDOW, Family.CONVOLUTION):
            continue
        for view in (hop.view for x in part.inputs for hop in x.hops if isinstance(hop, Halo)):
            if view.start > 0 and view.start % view.dilation:
                yield node, "negative padding that cuts into the dilation of a split dimension", _REPLICATE
        if node.op.name in ("pad", "slice") and _starts_past_its_data(plan, node, pads):
            yield node, "a slice that holds only the padding after a split dimension", _REPLICATE
        if _IS_OLD and node.op.family is Family.CONVOLUTION and _breaks_its_groups(plan, node):
            yield (
                node,
                "a grouped convolution with its features split in this way",
                "Keep them whole, or use JAX 0.12",
            )


def _reshards(plan: Plan) -> Iterator[tuple[Node, Hop]]:
    """Those that happen, and those that XLA only tries out for a gather."""
    nodes = plan.program.nodes
    yield from ((nodes[transfer.node], transfer.message.hop) for transfer in plan.traffic.transfers)
    for node in dict(zip(plan.partitions, nodes)).values():
        if node.op.family is Family.GATHER and not node.manual and not any(0 in x for x in node.op.shapes):
            layouts = map(plan.layout_of, (*node.inputs, *node.outputs))
            held = [Held(*pair, plan.mesh.spanning_axes) for pair in zip(node.op.shapes, layouts)]
            yield from ((node, hop) for hop in hops_weighed(node.op, *held))


def _pads_odd_indices(plan: Plan, node: Node) -> bool:
    """XLA pads them with a -1 of type int32. The gradient of a sort has unsigned ones."""
    indices = plan.tensor(node.inputs[1])
    return indices.dtype != "int32" and not indices.is_even


def _starts_past_its_data(plan: Plan, node: Node, pads: dict[int, Node]) -> bool:
    """XLA merges a slice into the pad before it, drops the devices that it skips, and has too few left."""
    pad = node if node.op.name == "pad" else pads.get(node.inputs[0])
    if pad is None:
        return False
    starts = node.op.params.get("start_indices") or [0] * len(pad.op.shapes[0])
    rows = zip(pad.op.params["padding_config"], starts, pad.op.shapes[0], node.op.shapes[-1])
    for ((low, _, gap), start, size, kept), pieces in zip(rows, shards(plan.layout_of(node.outputs[0]))):
        if size and not gap and 0 < kept < pieces:
            skipped = start - low
            if skipped > size or skipped // ceil_div(size, pieces) - kept >= pieces - 1:
                return True
    return False


def _breaks_its_groups(plan: Plan, node: Node) -> bool:
    params, layout = node.op.params, plan.layout_of(node.outputs[0])
    _, kernel, (batch, features, *_) = params["dimension_numbers"]
    groups, pieces = params["feature_group_count"] * params["batch_group_count"], count(layout[features])
    if params["batch_group_count"] > 1:  # a kernel's gradient, whose batch is the channels of one group
        cuts_a_group = node.op.shapes[-1][batch] > 1 and (bool(layout[batch]) or groups % pieces > 0)
        return cuts_a_group and not any(plan.layout_of(node.inputs[0]))
    # XLA takes a window of one for a plain product. With replicas or uneven groups, it corrupts its memory.
    is_pointwise = {*(node.op.shapes[1][dim] for dim in kernel[2:]), *params["window_strides"]} <= {1}
    is_plain = groups % pieces == 0 and math.prod(shards(layout)) == plan.mesh.size
    return groups > 1 and is_pointwise and pieces > 1 and not is_plain

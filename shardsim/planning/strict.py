"""The `strict` policy: Paddle's classic merge. It refuses a conflict where XLA would reshard."""

from collections.abc import Sequence

from shardsim.errors import ShardingError
from shardsim.layout.axes import Axes, Axis, Layout, ceil_div, count, effective, up_to
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.planning.partitioning import Partition
from shardsim.planning.plan import Plan
from shardsim.planning.resharding.halos import halo
from shardsim.planning.resharding.held import Held
from shardsim.planning.resharding.hops import View
from shardsim.planning.step import Tensors
from shardsim.program.graph import Program
from shardsim.rules.op import Op
from shardsim.rules.rule import Dims, Rule

Merged = dict[int, Axes]
"""The axes of each factor that is split."""


def merge(op: Op, tensors: Sequence[Tensor], in_reverse: bool = False) -> Merged:
    """Merges the layouts of the inputs or, `in_reverse`, of the outputs."""
    rule = op.rule
    assert rule
    unread = () if in_reverse else op.primitive.shape_only
    claims: Merged = {}
    owners: dict[int, Tensor] = {}
    for index, (tensor, dims) in enumerate(zip(tensors, rule.results if in_reverse else rule.operands)):
        for size, axes, factors in zip(tensor.shape, tensor.layout, dims):
            if not axes or size == 1 or index in unread:
                continue
            factor = rule.leading(factors)
            is_whole = factor in rule.whole
            if is_whole and not in_reverse:
                continue
            if claims.setdefault(factor, axes) != axes and not is_whole:
                raise _conflict(op, owners[factor], tensor, claims[factor], axes)
            owners.setdefault(factor, tensor)

    merged: Merged = {}
    taken: list[Axis] = []
    for factor, axes in claims.items():
        axes = up_to(axes, taken) if taken else axes
        taken += axes
        if axes and factor not in rule.whole:
            merged[factor] = axes
    for dims in (*rule.operands, *rule.results):
        for factors in dims:
            if len(factors) > 1:
                _limit_to_leading(op, rule, factors, merged, owners)
    return merged


def _limit_to_leading(
    op: Op, rule: Rule, factors: Sequence[int], merged: Merged, owners: dict[int, Tensor]
) -> None:
    """Where factors share a dimension, only the leading one stays split: evenly, unless it may shift."""
    split = [factor for factor in factors if factor in merged]
    if len(split) > 1 and split[0] in rule.shifted:
        raise ShardingError(
            f"{op.name} flattens the leading dimensions of {owners[split[1]]} into one, and two of them are "
            "split. Replicate one of them, keep them apart (flat_stats=False), or pass policy='xla'."
        )
    for factor in split:
        is_even = rule.sizes[factor] % count(merged[factor]) == 0
        if factor != rule.leading(factors) or not (is_even or factor in rule.shifted):
            del merged[factor]


def _conflict(op: Op, first: Tensor, second: Tensor, one: Axes, other: Axes) -> ShardingError:
    names = ["/".join(map(str, axes)) for axes in (one, other)]
    return ShardingError(
        f"{op.name} lines up a dimension that {first} splits over {names[0]} with one that {second} splits "
        f"over {names[1]}. Use the same axis for both, replicate one, or pass policy='xla' to reshard."
    )


def _layout(rule: Rule, dims: Dims, merged: Merged) -> Layout:
    return tuple([merged.get(rule.leading(factors), ()) for factors in dims])


def stages(op: Op, mesh: Mesh, given: Sequence[Tensor], merged: Merged) -> tuple[Tensors, Tensors, Tensors]:
    """The op's inputs, outputs and results."""
    rule = op.rule
    assert rule
    inputs = [
        Tensor.bound(mesh, x.shape, _layout(rule, dims, merged), x.dtype)
        for x, dims in zip(given, rule.operands)
    ]
    for index in op.primitive.shape_only:
        inputs[index] = given[index]
    reduced = [factor for factor in rule.reduced if factor in merged]
    outputs, results = [], []
    for (shape, dtype), dims in zip(op.results, rule.results):
        results.append(result := Tensor.bound(mesh, shape, _layout(rule, dims, merged), dtype))
        if owed := [axis for factor in reduced if (factor,) not in dims for axis in merged[factor]]:
            result = Tensor.bound(mesh, shape, result.layout, dtype, mesh.in_order(owed), rule.reduction)
        outputs.append(result)
    return tuple(inputs), tuple(outputs), tuple(results)


def plan_strictly(
    program: Program, mesh: Mesh, feeds: Sequence[Tensor], wanted: Sequence[Tensor] = ()
) -> Plan:
    """Walks a hand-built program forwards. With `wanted` outputs, its one op is merged in reverse."""
    tensors = dict(zip(program.body.parameters, feeds))
    finals = dict(zip(program.body.results, wanted))
    partitions = []
    for node in program.nodes:
        given = [tensors[value] for value in node.inputs]
        if node.op.name == "output":
            results: Sequence[Tensor] = [finals.get(node.outputs[0], given[0])]
            arrived = _held(results[0], mesh)
            part = Partition([_held(given[0], mesh).to(arrived.layout)], [arrived.layout], [arrived])
        else:
            try:
                merged = merge(node.op, wanted or given, in_reverse=bool(wanted))
            except ShardingError as error:
                raise ShardingError(f"At {node.origin.source}: {error}") from None
            inputs, outputs, results = stages(node.op, mesh, given, merged)
            part = _partition(node.op, mesh, given, inputs, outputs)
        partitions.append(part.starting_from([effective(tensor.layout) for tensor in given]))
        tensors.update(zip(node.outputs, results))
    layouts = [
        effective(tensors[value].layout) if value in tensors else () for value in range(len(program.types))
    ]
    return Plan(program, mesh, layouts, range(len(layouts)), partitions, "strict")


def _held(tensor: Tensor, mesh: Mesh) -> Held:
    return Held(tensor.shape, effective(tensor.layout), mesh.spanning_axes, tensor.dtype.itemsize)


def _partition(op: Op, mesh: Mesh, given: Sequence[Tensor], inputs: Tensors, outputs: Tensors) -> Partition:
    rule = op.rule
    assert rule
    brought = [
        _held(old, mesh)
        .to(effective(new.layout))
        .masked([dim for dim, factors in enumerate(dims) if factors[0] in rule.reduced], rule.reduction)
        for old, new, dims in zip(given, inputs, rule.operands)
    ]
    owed = effective(tuple(output.owed for output in outputs))
    results = [
        _realigned(_held(output, mesh), rule, dims).reduced([axes], rule.reduction)
        for output, dims, axes in zip(outputs, rule.results, owed)
    ]
    return Partition(brought, [result.layout for result in results], results, owed)


def _realigned(result: Held, rule: Rule, dims: Dims) -> Held:
    """Flattening an uneven dimension leaves blocks whose borders differ from those of the flat layout."""
    for dim, (axes, factors) in enumerate(zip(result.layout, dims)):
        leading, size = rule.sizes[rule.leading(factors)], result.block[dim]
        made = ceil_div(leading, count(axes)) * (result.shape[dim] // max(leading, 1))
        if axes and made != size:
            block = (*result.block[:dim], made, *result.block[dim + 1 :])
            result = result.then(halo(dim, axes, result.shape[dim], block, View(0, size, size)))
    return result

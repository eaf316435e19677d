"""Ops whose partitioning follows from their rule: elementwise ops, reductions, and users' own."""

from collections.abc import Sequence
from math import prod

from shardsim.layout.axes import Axes, count, joined, replicated, up_to
from shardsim.planning.partitioning.base import Outcome, Partition, computed_as, handles, on_every_device
from shardsim.planning.propagation.projection import by_dimension, by_factor
from shardsim.planning.resharding.grouping import combined
from shardsim.planning.resharding.held import Held
from shardsim.planning.resharding.hops import Contest, Reshape, Send, Written
from shardsim.rules.elementwise import LINEAR_ALGEBRA, matrix_function
from shardsim.rules.manual import COLLECTIVES
from shardsim.rules.op import Family, Op
from shardsim.rules.registry import JAX_VERSION
from shardsim.rules.rule import Rule


@handles(Family.ELEMENTWISE, Family.CONSTRAINT, Family.HANDOVER)
def _elementwise(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    """If several operands agree with each other but not with the result, only the result moves."""
    layout = wanted[0].layout
    if len(operands) > 1 and all(x.shape and x.layout == operands[0].layout for x in operands):
        layout = operands[0].layout
    return computed_as([x.to(layout) if x.shape else x for x in operands], [layout] * len(wanted), wanted)


@handles(Family.BY_RULE)
def _other(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    is_library_call = op.name in LINEAR_ALGEBRA and op.rule == matrix_function(op)
    return (_linear_algebra if is_library_call else by_rule)(op, operands, wanted)


@handles(Family.BROADCAST, Family.TRANSPOSE)
def by_rule(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    """Factors take their axes from the results; those that no result has, from the operands."""
    rule = op.rule
    assert rule
    chosen: dict[int, Axes] = {}
    for tensor, dims in zip((*wanted, *operands), (*rule.results, *rule.operands)):
        for factor, axes in by_factor(tensor.layout, dims, rule.sizes)[0].items():
            if factor not in chosen:
                chosen[factor] = () if factor in rule.whole else up_to(axes, joined(*chosen.values()))
    return with_factors(rule, _expressible(rule, chosen), operands, wanted)


def _linear_algebra(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    """The batch is split as the operands have it, or as the first has it if they disagree."""
    assert op.rule
    rank = sum(factor not in op.rule.whole for (factor,) in op.rule.operands[0])
    batch = first = operands[0].layout[:rank]
    for operand in operands[1:]:
        batch = combined(batch, operand.layout[:rank]) or first
    inputs, outputs = ([batch + replicated(len(x.shape) - rank) for x in side] for side in (operands, wanted))
    return computed_as(list(map(Held.to, operands, inputs)), outputs, wanted)


@handles(Family.FFT)
def _fft(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    """Newer XLA keeps a batch split, but gives that up too if the result's transformed dimensions are."""
    is_batched = JAX_VERSION >= (0, 11) and not any(wanted[0].layout[-len(op.params["fft_lengths"]) :])
    return (by_rule if is_batched else on_every_device)(op, operands, wanted)


def _expressible(rule: Rule, chosen: dict[int, Axes]) -> dict[int, Axes]:
    """Drops the axes that some dimension made of several factors could not show."""
    compound = [dim for dims in (*rule.operands, *rule.results) for dim in dims if len(dim) > 1]
    for factors in compound * len(compound):
        is_reached = True
        for factor in factors:
            is_last = factor == factors[-1] and not any(chosen[major] == () for major in factors[:-1])
            if not is_reached or (rule.sizes[factor] % count(chosen[factor]) and not is_last):
                chosen[factor] = ()
            is_reached &= count(chosen[factor]) == rule.sizes[factor]
    return chosen


def with_factors(
    rule: Rule, chosen: dict[int, Axes], operands: Sequence[Held], wanted: Sequence[Held]
) -> Partition:
    """The partition in which each factor is split by the `chosen` axes."""
    inputs = [
        x.to(by_dimension(chosen, dims, rule.sizes)).masked(
            [dim for dim, factors in enumerate(dims) if factors[0] in rule.reduced], rule.reduction
        )
        for x, dims in zip(operands, rule.operands)
    ]
    outcomes = []
    for result, dims in zip(wanted, rule.results):
        owed = [chosen.get(f, ()) for f in sorted(rule.reduced) if not any(f in factors for factors in dims)]
        local = Outcome.local(inputs, by_dimension(chosen, dims, rule.sizes), result)
        outcomes.append(local.reduced(owed, rule.reduction).delivered(result))
    return Partition(
        inputs, [o.output for o in outcomes], [o.result for o in outcomes], [o.owed for o in outcomes]
    )


@handles(Family.REDUCE)
def _reduce(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    """The operand never moves."""
    assert op.rule
    chosen = by_factor(operands[0].layout, op.rule.operands[0], op.rule.sizes)[0]
    return with_factors(op.rule, chosen, operands, wanted)


@handles(Family.ARG_REDUCE)
def _arg_reduce(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    assert op.rule
    (operand,), (result,), (dim,) = operands, wanted, op.params["axes"]
    axes, layout = operand.layout[dim], (*operand.layout[:dim], *operand.layout[dim + 1 :])
    found = result._replace(layout=layout)
    if axes:
        block = (*found.block[:dim], 1, *found.block[dim:])
        sent = op.operands[0].dtype, op.results[0].dtype
        found = found.then(Contest(dim, axes, block, op.rule.reduction, sent), Reshape(found.block))
    return Partition([operand.masked([dim], op.rule.reduction)], [layout], [found.to(result.layout)], [axes])


@handles(Family.COLLECTIVE)
def _written_collective(op: Op, operands: Sequence[Held], wanted: Sequence[Held]) -> Partition:
    inner = by_rule(op, operands, wanted) if op.rule else on_every_device(op, operands, wanted)
    names, groups = op.params.get("axis_name") or op.params["axes"], op.params.get("axis_index_groups")
    axes = tuple(
        axis for axis in operands[0].manual if axis.name in (names if isinstance(names, tuple) else [names])
    )
    results = []
    for operand, layout, result in zip(inner.inputs, inner.outputs, inner.results):
        elements = max(prod(operand.block), prod(result._replace(layout=layout).block))
        hop = Written(Send(COLLECTIVES[op.name], axes, elements), len(groups[0]) if groups else count(axes))
        results.append(result._replace(hops=(hop, *result.hops), stops=()) if count(axes) > 1 else result)
    return Partition(inner.inputs, inner.outputs, results)

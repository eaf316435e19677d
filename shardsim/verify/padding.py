"""`jit` takes no uneven arguments, so a step is compared with XLA at sizes rounded up to divide."""

import math

from shardsim.errors import ShapeError
from shardsim.layout.axes import Shape, ceil_div, count
from shardsim.layout.tensor import Tensor
from shardsim.planning.infer import OpStep
from shardsim.rules.op import Type


def told_to_xla(step: OpStep) -> OpStep | None:
    """The same question as `jit` can be asked it: even, and with nothing partial. None if there is none."""
    told, rule = step.wanted or step.given, step.call.rule
    assert rule
    if all(tensor.is_even and not tensor.partial for tensor in told):
        return step
    definition, attrs, sizes = step.call.primitive, step.attrs, rule.sizes
    multiples = [1] * len(sizes)
    sides = (
        rule.results
        if step.wanted
        else [
            rule.results[definition.shape_only[i]] if i in definition.shape_only else dims
            for i, dims in enumerate(rule.operands)
        ]
    )
    for tensor, dims in zip(told, sides):
        for size, axes, factors in zip(tensor.shape, tensor.layout, dims):
            if size != 1 and (size % count(axes) or len(factors) == 1):
                leading = rule.leading(factors)
                multiples[leading] = math.lcm(multiples[leading], count(axes))
    padded = rule._replace(
        sizes=tuple(ceil_div(size, multiple) * multiple for size, multiple in zip(sizes, multiples))
    )
    operands, results = ([*map(padded.shape_of, side)] for side in (rule.operands, rule.results))
    for operand, result in definition.shape_only.items():
        operands[operand] = results[result]
    if definition.refit:
        attrs = definition.refit(attrs, results)
    try:
        call = definition.call(tuple(Type(shape, x.dtype) for shape, x in zip(operands, step.given)), attrs)
    except ShapeError:
        return None
    given = tuple(map(_resized, step.given, operands))
    wanted = tuple(_resized(tensor, kind.shape) for tensor, kind in zip(step.wanted, call.results))
    return (
        OpStep(call, step.mesh, step.policy, given, wanted)
        if all(x.is_even for x in wanted or given)
        else None
    )


def _resized(tensor: Tensor, shape: Shape) -> Tensor:
    """A dimension of size 1 may be broadcast, so it is replicated instead of padded."""
    assert tensor.mesh
    layout = tuple(() if size == 1 else axes for size, axes in zip(shape, tensor.layout))
    return Tensor.bound(tensor.mesh, shape, layout, tensor.dtype)

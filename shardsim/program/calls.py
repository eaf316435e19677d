"""Lowers primitives that call another jaxpr once: jit, remat, custom derivatives and shard_map."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import PartitionSpec

from shardsim.layout.axes import Shape
from shardsim.private import jaxprs_in_params
from shardsim.program.graph import Pin, Value
from shardsim.program.lowering import Lowering, Operands, barrier, lowers, pin_of, pin_of_sharding, type_of


@lowers("closed_call", "core_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "composite")
@lowers("xla_metadata_call", "compute_on", "remat_opt")
def _call(low: Lowering, equation: Any, operands: Operands) -> Operands:
    params = equation.params
    callee = params.get("call_jaxpr") or params.get("jaxpr") or next(iter(jaxprs_in_params(params)))
    return low.inline(callee, operands)


@lowers("custom_vmap_call")
def _custom_vmap(low: Lowering, equation: Any, operands: Operands) -> Operands:
    return low.inline(equation.params["call"], operands)


@lowers("custom_linear_solve")
def _linear_solve(low: Lowering, equation: Any, operands: Operands) -> Operands:
    """Only the solver runs; the other jaxprs serve differentiation."""
    lengths = equation.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    needed = [*operands[start : start + lengths.solve], *operands[sum(lengths) :]]
    return low.inline(equation.params["jaxprs"].solve, needed)


@lowers("jit")
def _jit(low: Lowering, equation: Any, operands: Operands) -> Operands:
    def constrained(values: Operands, shardings: Sequence[Any]) -> Operands:
        low.shardings += shardings
        pins = [pin_of_sharding(sharding, low.type_of(x).shape) for x, sharding in zip(values, shardings)]
        return [low.constrain(x, pin) if pin else x for x, pin in zip(values, pins)]

    params = equation.params
    results = low.inline(params["jaxpr"], constrained(operands, params["in_shardings"]))
    return constrained(results, params["out_shardings"])


@lowers("remat2")
def _remat(low: Lowering, equation: Any, operands: Operands) -> Operands:
    """A barrier keeps XLA from merging the recomputation with the forward pass."""
    params = equation.params
    if params["differentiated"]:
        kept_apart = params["prevent_cse"]
        flags = kept_apart if isinstance(kept_apart, tuple) else [kept_apart] * len(operands)
        operands = [barrier(low, equation, [x])[0] if flag else x for x, flag in zip(operands, flags)]
    return low.inline(params["jaxpr"], operands)


@lowers("shard_map")
def _shard_map(low: Lowering, equation: Any, operands: Operands) -> Operands:
    params, outer = equation.params, low.manual
    body = getattr(params["jaxpr"], "jaxpr", params["jaxpr"])
    taken = frozenset(params["newly_manual_axes"])
    low.uses_shard_map = True

    def edge(spec: PartitionSpec, shape: Shape) -> Pin:
        """Axes that stay automatic may split the blocks further."""
        some_stay_automatic = low.all_axes > outer | taken
        return pin_of(spec, shape)._replace(open=frozenset(range(len(shape)) if some_stay_automatic else ()))

    blocks: list[Value] = []
    for operand, spec, var in zip(operands, params["in_specs"], body.invars):
        pin = edge(spec, low.type_of(operand).shape)
        placed = low.constrain(operand, pin._replace(barred=taken))
        op = low.op("shard_map_in", [placed], [type_of(var)], {})
        blocks += low.add_node(op, [placed]).outputs
    low.manual = outer | taken
    results = []
    for block, spec, var in zip(low.inline(params["jaxpr"], blocks), params["out_specs"], equation.outvars):
        op = low.op("shard_map_out", [block], [type_of(var)], {})
        (result,) = low.add_node(op, [block]).outputs
        low.pins[result] = edge(spec, var.aval.shape)._replace(barred=taken)
        results.append(result)
    low.manual = outer
    return results

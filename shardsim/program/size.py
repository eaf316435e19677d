"""Refuses a program that is short as a jaxpr, but huge once its calls are inlined and its loops unrolled."""

from typing import Any

from shardsim.errors import ShardsimError
from shardsim.private import jaxprs_in_params

MOST_OPS = 1_000_000


def require_small_enough(jaxpr: Any) -> None:
    if (ops := _count(jaxpr, {})) > MOST_OPS:
        raise ShardsimError(
            f"With calls inlined and loops unrolled, the program has about {ops:,} ops, and shardsim takes "
            f"at most {MOST_OPS:,}. Write the repetition as a lax.scan, or lower its unroll."
        )


def _count(jaxpr: Any, known: dict[int, int]) -> int:
    if id(jaxpr) not in known:
        known[id(jaxpr)] = sum(_ops_of(equation, known) for equation in jaxpr.eqns)
    return known[id(jaxpr)]


def _ops_of(equation: Any, known: dict[int, int]) -> int:
    params = equation.params
    ops = len(equation.outvars)
    for inner in jaxprs_in_params(params) if params else ():
        ops += _count(inner, known)
    if equation.primitive.name != "scan":
        return ops
    length = params["length"]
    unroll = min(params["unroll"] or length, length) or 1
    return (ops + len(equation.invars)) * (unroll + length % unroll)

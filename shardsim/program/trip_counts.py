"""Recognises a `while_loop` that steps a counter from one constant to another."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardsim.private import Literal
from shardsim.program.builder import Operand
from shardsim.program.graph import Constant


class _Use(NamedTuple):
    """A primitive applied to the counter and a number."""

    name: str
    number: int
    is_counter_first: bool


def trip_count(params: Mapping[str, Any], operands: Sequence[Operand]) -> int | None:
    test, body = params["cond_jaxpr"].jaxpr, params["body_jaxpr"].jaxpr
    tested, stepped = params["cond_nconsts"], params["body_nconsts"]
    captured = dict(zip([*test.invars[:tested], *body.invars[:stepped]], operands))
    for index, initial in enumerate(operands[tested + stepped :]):
        start = _whole_number(initial)
        limit = _use_of(test.invars[tested + index], test.outvars[0], test, captured)
        change = _use_of(body.invars[stepped + index], body.outvars[index], body, captured)
        if start is None or not limit or not change or limit.name not in ("lt", "le", "gt", "ge", "ne"):
            continue
        step = {"add": 1, "sub": -change.is_counter_first}.get(change.name, 0) * change.number
        if not getattr(operator, limit.name)(*(start, limit.number)[:: 1 if limit.is_counter_first else -1]):
            return 0
        if step and (steps := (limit.number - start) / step) >= 0:
            return math.floor(steps) + 1 if limit.name in ("le", "ge") else math.ceil(steps)
    return None


def _use_of(counter: Any, result: Any, jaxpr: Any, captured: Mapping[Any, Operand]) -> _Use | None:
    for equation in jaxpr.eqns:
        others = [atom for atom in equation.invars if atom is not counter]
        if any(var is result for var in equation.outvars) and (len(equation.invars), len(others)) == (2, 1):
            number = _whole_number(others[0] if isinstance(others[0], Literal) else captured.get(others[0]))
            if number is not None:
                return _Use(equation.primitive.name, number, equation.invars[0] is counter)
    return None


def _whole_number(known: Literal | Operand | None) -> int | None:
    value = (
        known.val if isinstance(known, Literal) else known.literal if isinstance(known, Constant) else None
    )
    return (
        int(value)
        if value is not None and np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iu"
        else None
    )

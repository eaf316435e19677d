"""Calls the function under test on arrays of many shapes. Those that need a compile share one."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from shardsim.layout.mesh import Mesh
from shardsim.runtime.devices import devices_for
from shardsim.verify.compiler import compile_on
from shardsim.verify.rule_check.interpreter import can_interpret, interpret
from shardsim.verify.steps import side_by_side

Arrays = Sequence[np.ndarray]
"""One for each operand or result. Each has an extra first dimension, over several draws of values."""
Outcome = Arrays | Exception


class Request(NamedTuple):
    function: Callable[..., Any]
    arrays: Arrays


def evaluate(requests: Sequence[Request], is_jax: bool) -> list[Outcome]:
    """The results of each request, or what its function raised. Alike requests make one call."""
    alike: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, (function, arrays) in enumerate(requests):
        alike[function, *(array.shape[1:] for array in arrays)].append(index)
    calls = [
        Request(
            requests[group[0]].function, [*map(np.concatenate, zip(*(requests[i].arrays for i in group)))]
        )
        for group in alike.values()
    ]
    outcomes: dict[int, Outcome] = {}
    for group, outcome in zip(alike.values(), _with_jax(calls) if is_jax else map(_one_by_one, calls)):
        start = 0
        for index in group:
            stop = start + len(requests[index].arrays[0])
            outcomes[index] = outcome if isinstance(outcome, Exception) else [x[start:stop] for x in outcome]
            start = stop
    return [outcomes[index] for index in range(len(requests))]


def _with_jax(calls: Sequence[Request]) -> list[Outcome]:
    outcomes, waiting = list(map(_traced, calls)), {}
    for index, (jaxpr, call) in enumerate(zip(outcomes, calls)):
        if isinstance(jaxpr, Exception):
            continue
        if can_interpret(jaxpr):
            outcomes[index] = interpret(jaxpr, call.arrays)
        else:
            waiting[index] = jaxpr, call.arrays
    for index, results in zip(waiting, _compiled(list(waiting.values())) if waiting else ()):
        outcomes[index] = results
    return outcomes


def _compiled(calls: Sequence[tuple[Any, Arrays]]) -> list[Outcome]:
    """Some shapes pass tracing and fail only in the compiler. Halving finds which."""
    outcomes, half = _attempt(_compiled_together, calls), len(calls) // 2
    if not isinstance(outcomes, Exception):
        return outcomes
    return [*_compiled(calls[:half]), *_compiled(calls[half:])] if half else [outcomes]


def _compiled_together(calls: Sequence[tuple[Any, Arrays]]) -> list[Arrays]:
    """Much of a compile's cost does not depend on what is in it."""
    every = side_by_side([jaxpr_as_fun(jaxpr) for jaxpr, _ in calls], [len(arrays) for _, arrays in calls])
    operands = [array for _, arrays in calls for array in arrays]
    compiled = compile_on(devices_for(Mesh({"device": 1})).mesh, every, operands, [None] * len(operands))
    results = map(np.asarray, compiled.executable(*operands))
    return [[next(results) for _ in jaxpr.out_avals] for jaxpr, _ in calls]


def _traced(call: Request) -> Any:
    try:
        return jax.make_jaxpr(jax.vmap(call.function))(*call.arrays)
    except NotImplementedError:  # custom_partitioning, for one, has no batching rule
        return _attempt(jax.make_jaxpr(functools.partial(_looped, call.function)), *call.arrays)
    except Exception as error:
        return error


def _looped(function: Callable[..., Any], *arrays: Any) -> Any:
    return jax.lax.map(lambda draw: function(*draw), arrays)


def _one_by_one(call: Request) -> Outcome:
    def every_draw() -> Arrays:
        # Copies, since a function outside JAX may write to its arguments.
        results = [jax.tree.leaves(call.function(*map(np.array, draw))) for draw in zip(*call.arrays)]
        return [np.stack(draws) for draws in zip(*results)]

    with np.errstate(all="ignore"):
        return _attempt(every_draw)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """Blocks of the wrong shapes can make a user's function raise anything, and that is a finding."""
    try:
        return function(*arguments)
    except Exception as error:
        return error


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"

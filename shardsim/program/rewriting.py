"""Copies of a traced jaxpr, for XLA to compile when a plan is checked."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, DropVar, Jaxpr

from shardsim.program.graph import Traced
from shardsim.program.source import Origin, Source

Path = tuple[int, ...]
"""Identifies one call of one equation: its id, then those of the equations around it."""
TAG = "shardsim_"


def path_of(origin: Origin) -> Path:
    return tuple(id(link.equation) for link in origin.chain())


def tagged(traced: Traced) -> tuple[Callable[..., Any], dict[Path, int]]:
    """The function, with a numbered tag in each equation's name. Names reach HLO and change nothing."""
    numbers: dict[Path, int] = {}

    def tag(equation: Any, path: Path) -> Any:
        info = equation.source_info
        names = info.name_stack.extend(f"{TAG}{numbers.setdefault(path, len(numbers))}")
        return [equation.replace(source_info=info.replace(name_stack=names))]

    return _as_function(rewritten(traced.jaxpr, tag), traced), numbers


def unconstrained(traced: Traced) -> Callable[..., Any]:
    """The function without its sharding constraints."""

    def drop(equation: Any, _: Path) -> Any:
        is_constraint = equation.primitive.name == "sharding_constraint"
        return [equation.replace(primitive=jax.lax.copy_p, params={}) if is_constraint else equation]

    return _as_function(rewritten(traced.jaxpr, drop), traced)


def with_intermediates(traced: Traced) -> tuple[Callable[..., Any], list[Source]]:
    """A function that returns the result of every top-level equation, and the line of each."""
    fallback = Origin(None, None, Source.of(traced.function))
    found = [
        (var, Origin(equation, fallback).source)
        for equation in traced.jaxpr.eqns
        for var in equation.outvars
        if hasattr(var.aval, "dtype") and not isinstance(var, DropVar)
    ]
    info = traced.jaxpr.debug_info._replace(result_paths=None)
    jaxpr = traced.jaxpr.replace(outvars=[var for var, _ in found], debug_info=info)
    return _as_function(jaxpr, traced), [source for _, source in found]


def _as_function(jaxpr: Any, traced: Traced) -> Callable[..., Any]:
    return lambda *arrays: jax.core.eval_jaxpr(jaxpr, traced.consts, *arrays)


def rewritten(value: Any, change: Callable[[Any, Path], list[Any]], around: Path = ()) -> Any:
    """`value` with each equation replaced by the list that `change` gives. Every call gets its own copy."""
    if isinstance(value, Jaxpr):
        equations = []
        for equation in value.eqns:
            path = (id(equation), *around)
            params = {name: rewritten(param, change, path) for name, param in equation.params.items()}
            equations += change(equation.replace(params=params), path)
        return value.replace(eqns=equations)
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=rewritten(value.jaxpr, change, around))
    if isinstance(value, tuple) and any(isinstance(item, Jaxpr | ClosedJaxpr) for item in value):
        items = [rewritten(item, change, around) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return value

"""What a function that is already jitted says about its arguments and results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from shardsim.private import static_argnums_of


class Edges(NamedTuple):
    """A jaxpr, and for each of its inputs and outputs what `jit` was told."""

    jaxpr: Any
    consts: list[Any]
    in_shardings: Sequence[Any]
    out_shardings: Sequence[Any]
    donated: Sequence[bool]


def static_arguments(fn: Callable[..., Any], count: int) -> set[int]:
    inner, bound = _behind_partials(fn)
    numbers = static_argnums_of(getattr(inner, "jitted_fn", inner))  # as `nnx.jit` calls its own
    return {number + count if number < 0 else number - bound for number in numbers}


def edges_of(fn: Callable[..., Any], closed: Any) -> Edges:
    """`closed` is a trace of a call to `fn`."""
    jaxpr = closed.jaxpr
    calls = [equation for equation in jaxpr.eqns if equation.primitive.name == "jit"]
    is_jitted = isinstance(_behind_partials(fn)[0], jax.stages.Wrapped) and len(calls) == 1

    def given(name: str, side: str) -> list[Any]:
        told = dict(zip(map(id, getattr(calls[0], side)), calls[0].params[name])) if is_jitted else {}
        return [told.get(id(atom)) for atom in getattr(jaxpr, side)]

    edges = given("in_shardings", "invars"), given("out_shardings", "outvars")
    donated = list(map(bool, given("donated_invars", "invars")))
    if is_jitted and len(jaxpr.eqns) == 1 and (body := _body_in_place_of(jaxpr)) is not None:
        return Edges(body, list(calls[0].params["jaxpr"].consts), *edges, donated)
    return Edges(jaxpr, list(closed.consts), *edges, donated)


def _body_in_place_of(outer: Any) -> Any:
    """The body of the one call in `outer`, taking and giving what `outer` does. None if it cannot."""
    (call,) = outer.eqns
    body = call.params["jaxpr"].jaxpr
    inner = dict(zip(map(id, (*call.invars, *call.outvars)), (*body.invars, *body.outvars)))
    parameters, results = ([inner.get(id(x), x) for x in side] for side in (outer.invars, outer.outvars))
    if outer.constvars or not set(body.invars) <= set(parameters):
        return None
    return body.replace(invars=parameters, outvars=results, debug_info=outer.debug_info)


def _behind_partials(fn: Callable[..., Any]) -> tuple[Callable[..., Any], int]:
    """The function, and how many of its first arguments are bound."""
    bound = 0
    while isinstance(fn, functools.partial):
        bound += len(fn.args)
        fn = fn.func
    return fn, bound

"""A function's arguments: which of their leaves are arrays, what those are called, and which are static."""

import inspect
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from shardsim.program.flax_boxes import is_box, map_leaves

_NUMBER = int | float | complex
_ARRAY = jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic | _NUMBER


class Static(jax.ShapeDtypeStruct):
    """A number whose value the function is traced with. It stays among the arguments, and no op reads it."""

    value: Any

    def __init__(self, value: Any) -> None:
        kind = next((kind for kind in (bool, int, float, complex) if isinstance(value, kind)), type(value))
        super().__init__((), jax.dtypes.canonicalize_dtype(kind))
        object.__setattr__(self, "value", value)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAY)


def is_number(leaf: Any) -> bool:
    return isinstance(leaf, _NUMBER | np.generic)


def is_traced(leaf: Any) -> bool:
    return is_array(leaf) and not isinstance(leaf, Static)


def path_name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # some built-in callables have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"arg{index}" for index in range(len(names), count))][:count]


def named_arrays(fn: Callable[..., Any], args: Sequence[Any]) -> list[tuple[str, Any]]:
    """The arrays among the arguments, each with its path: `params/blocks/0/q`."""
    return [
        (f"{name}/{path_name(path)}".rstrip("/"), leaf)
        for name, arg in zip(argument_names(fn, len(args)), args)
        for path, leaf in jax.tree.leaves_with_path(arg)
        if is_array(leaf)
    ]


def boxes_of_arrays(args: Sequence[Any]) -> list[Any]:
    """For each array, the Flax box that holds it, or None."""
    nodes = jax.tree.leaves(args, is_box)
    return [x if is_box(x) else None for x in nodes for leaf in jax.tree.leaves(x) if is_array(leaf)]


def abstract(args: tuple[Any, ...], static: Container[int]) -> tuple[Any, ...]:
    """With arrays reduced to their types. Numbers keep their values in the arguments at `static`."""
    holds = iter([index in static for index, arg in enumerate(args) for _ in jax.tree.leaves(arg)])
    return map_leaves(lambda leaf: Static(leaf) if next(holds) and is_number(leaf) else _abstract(leaf), args)


def _abstract(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct) or not is_array(leaf):
        return leaf
    aval, sharding = jax.typeof(leaf), getattr(leaf, "sharding", None)
    named = sharding if isinstance(sharding, NamedSharding) else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=named, weak_type=aval.weak_type)


def filled(args: tuple[Any, ...], arrays: Sequence[Any]) -> tuple[Any, ...]:
    """Abstract arguments as the function is to see them, with `arrays` and static values put in."""
    remaining = iter(arrays)

    def fill(leaf: Any) -> Any:
        array = next(remaining) if is_array(leaf) else leaf
        return leaf.value if isinstance(leaf, Static) else array

    return map_leaves(fill, args)

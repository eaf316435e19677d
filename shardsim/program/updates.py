"""What a function writes into its arguments' NNX variables. As under `nnx.jit`, those are results too."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from shardsim.errors import ShardsimError
from shardsim.program.arguments import boxes_of_arrays, named_arrays
from shardsim.program.flax_boxes import is_variable, variables_in


class Updated(NamedTuple):
    """The outputs of a function that updates variables in place."""

    result: Any
    updates: dict[str, Any]
    """The variables' new values, by path, in the order of the arguments."""


def call_with_updates(fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    """`fn(*args)`, inside an `Updated` if it gives variables new values and does not return those."""
    if not variables_in(args):
        return fn(*args)
    before = {path: leaf for path, leaf, _ in _stored(fn, args)}
    result = fn(*args)
    returned = set(map(id, jax.tree.leaves(result)))
    updates = OrderedDict(
        (path, leaf)
        for path, leaf, _ in _stored(fn, args)
        if leaf is not before.get(path) and id(leaf) not in returned
    )
    return Updated(result, updates) if updates else result


def apply_updates(fn: Callable[..., Any], args: Sequence[Any], outputs: Any) -> Any:
    """The reverse: writes any updates among `outputs` into the variables, and gives what `fn` returns."""
    if not isinstance(outputs, Updated):
        return outputs
    variables = {path: variable for path, _, variable in _stored(fn, args)}
    for path, value in outputs.updates.items():
        if (variable := variables.get(path)) is None:
            raise ShardsimError(f"The function adds {path} to its arguments. Return that value instead.")
        variable.set_value(value)
    return outputs.result


def _stored(fn: Callable[..., Any], args: Sequence[Any]) -> Iterator[tuple[str, Any, Any]]:
    """The path of each array that a variable holds, the array and the variable. A shared one comes once."""
    seen = set()
    for (path, leaf), owner in zip(named_arrays(fn, args), boxes_of_arrays(args), strict=True):
        if is_variable(owner) and (id(owner), id(leaf)) not in seen:
            seen.add((id(owner), id(leaf)))
            yield path, leaf, owner

"""Reads `in_specs` and `out_specs` in the forms that users write, into one spec per array."""

import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardsim.errors import ShardingError, unknown
from shardsim.layout.axes import Shape
from shardsim.program.arguments import argument_names, is_array, is_traced, path_name
from shardsim.program.flax_boxes import map_leaves
from shardsim.program.flax_specs import metadata_specs
from shardsim.program.graph import Pin, Program
from shardsim.program.lowering import pin_of
from shardsim.program.tracing import trace
from shardsim.program.updates import Updated


def argument_pins(program: Program, in_specs: Any) -> list[Pin | None]:
    """One for each array argument. Where `in_specs` is silent, the argument's own sharding counts."""
    specs = argument_specs(program, in_specs)
    return [
        argument.pin if spec is None else _pin(spec, program.types[argument.value].shape, argument.path)
        for argument, spec in zip(program.arguments, specs)
    ]


def argument_specs(program: Program, in_specs: Any) -> list[PartitionSpec | None]:
    """Flax's metadata speaks for arrays that have neither a spec nor a sharding."""
    assert program.traced
    function, args = program.traced.function, program.traced.args
    if isinstance(in_specs, list) and not _is_pattern_list(in_specs):
        in_specs = tuple(in_specs)
    elif len(args) == 1 and not _is_leaf(in_specs) and type(in_specs) is not tuple:
        in_specs = (in_specs,)
    specs = _spread(
        _for_every_argument(in_specs, args), args, "in_specs", argument_names(function, len(args))
    )
    for position in _static_positions(program):
        specs[position] = None
    is_open = [spec is None and argument.pin is None for spec, argument in zip(specs, program.arguments)]
    boxed = metadata_specs(function, args, is_open)
    return [theirs if spec is None else spec for spec, theirs in zip(specs, boxed)]


@Program.derives
def _static_positions(program: Program) -> list[int]:
    assert program.traced
    arrays = filter(is_array, jax.tree.leaves(program.traced.args))
    return [position for position, array in enumerate(arrays) if not is_traced(array)]


def _for_every_argument(in_specs: Any, args: Sequence[Any]) -> Any:
    """As for `jit`, static arguments need no entry."""
    if type(in_specs) is not tuple or _is_pattern_list(in_specs) or len(in_specs) >= len(args):
        return in_specs
    needs_one = [any(map(is_traced, jax.tree.leaves(arg))) for arg in args]
    given = iter(in_specs)
    return (
        tuple(next(given) if x else None for x in needs_one) if sum(needs_one) == len(in_specs) else in_specs
    )


def result_pins(program: Program, out_specs: Any) -> list[Pin | None]:
    assert program.traced
    if out_specs is None:
        return program.traced.out_pins
    types = [jax.ShapeDtypeStruct(*program.types[value]) for value in program.body.results]
    outputs = program.traced.out_tree.unflatten(types)
    if isinstance(outputs, Updated) and not isinstance(out_specs, Updated):
        out_specs = Updated(out_specs, None)  # type: ignore[arg-type]
    specs = _spread(out_specs, outputs, "out_specs")
    return [
        own if spec is None else _pin(spec, kind.shape, f"output {index}")
        for index, (spec, kind, own) in enumerate(zip(specs, types, program.traced.out_pins))
    ]


def donated_arguments(program: Program, donate_argnums: int | Sequence[int]) -> list[bool]:
    assert program.traced
    args = program.traced.args
    numbers = [donate_argnums] if isinstance(donate_argnums, int) else donate_argnums
    for number in numbers:
        if number not in range(len(args)):
            raise ShardingError(unknown("argument in donate_argnums:", number, map(str, range(len(args)))))
    if not numbers:
        return [argument.is_donated for argument in program.arguments]
    return [
        index in numbers for index, arg in enumerate(args) for leaf in jax.tree.leaves(arg) if is_array(leaf)
    ]


def _pin(spec: PartitionSpec, shape: Shape, name: str) -> Pin:
    try:
        return pin_of(spec, shape)
    except ShardingError as error:
        raise ShardingError(f"For {name}: {error}") from None


def _is_pattern_list(node: Any) -> bool:
    return (
        isinstance(node, list | tuple)
        and len(node) > 0
        and all(
            isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str | re.Pattern)
            for pair in node
        )
    )


def _is_leaf(node: Any) -> bool:
    return node is None or type(node) is PartitionSpec or _is_pattern_list(node)


def _spread(specs: Any, tree: Any, what: str, names: Sequence[str] = ()) -> list[PartitionSpec | None]:
    """Gives each array of `tree` the spec that the prefix tree `specs` has above it."""
    structure: Any
    entries, structure = jax.tree.flatten(specs, is_leaf=_is_leaf)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ShardingError(
            f"{what} does not have the structure of the {'arguments' if names else 'results'}, nor of a "
            f"prefix of them. Give one spec for a whole subtree, or one for each leaf. ({str(error)[:300]})"
        ) from None
    matched: dict[str | re.Pattern[str], bool] = {}
    found: list[PartitionSpec | None] = []
    for entry, subtree in zip(entries, subtrees):
        if _is_pattern_list(entry):
            named = dict(enumerate(names)) if subtree is tree else {}
            for path, leaf in jax.tree.leaves_with_path(subtree):
                if is_array(leaf):
                    name = (
                        f"{named[path[0].idx]}/{path_name(path[1:])}".rstrip("/")
                        if named
                        else path_name(path)
                    )
                    found.append(_first_match(entry, name, leaf, matched))
        else:
            arrays = (
                1 if type(subtree) is jax.ShapeDtypeStruct else sum(map(is_array, jax.tree.leaves(subtree)))
            )
            found += [_as_spec(entry, what)] * arrays
    for pattern in [pattern for pattern, was_used in matched.items() if not was_used]:
        raise ShardingError(
            f"Pattern {pattern!r} in {what} matches no array. Paths join keys with '/', as in "
            f"'blocks/0/kernel'. Correct the pattern or remove it."
        )
    return found


def _first_match(patterns: Any, path: str, leaf: Any, matched: dict[Any, bool]) -> PartitionSpec | None:
    chosen, names = [], {path, path.removesuffix("/value")}  # Flax's boxes add that ending
    for pattern, spec in patterns:
        try:
            is_match = any(re.search(pattern, name) for name in names)
        except re.error as error:
            raise ShardingError(f"Pattern {pattern!r} is not a regular expression: {error}.") from None
        matched[pattern] = matched.get(pattern, False) or is_match
        chosen += [spec] * is_match
    if not leaf.shape:  # step counters and the like, whatever their names
        return PartitionSpec()
    if not chosen:
        raise ShardingError(
            f"No pattern matches {path!r}. Add one, or end the list with ('.*', P()) to replicate the rest."
        )
    return _as_spec(chosen[0], f"the pattern for {path}")


def _as_spec(entry: Any, what: str) -> PartitionSpec | None:
    if isinstance(entry, NamedSharding):
        return entry.spec
    if entry is not None and not isinstance(entry, PartitionSpec):
        raise ShardingError(
            f"{entry!r} in {what} is not a layout. Use a PartitionSpec, as in P('data', None)."
        )
    return entry


def typed_by(program: Program, in_specs: Any) -> Program:
    """On Explicit axes, layouts are part of the arguments' types, so `in_specs` must be traced in."""
    traced = program.traced
    if traced is None or in_specs is None or not traced.mesh.explicit:
        return program
    specs, mesh = iter(argument_specs(program, in_specs)), traced.mesh.abstract()

    def typed(leaf: Any) -> Any:
        spec = next(specs) if is_array(leaf) else None
        return leaf if spec is None else leaf.update(sharding=NamedSharding(mesh, spec))

    return trace(traced.function, *map_leaves(typed, traced.args), mesh=traced.mesh)

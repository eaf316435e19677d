"""Reads `in_specs` and `out_specs` in the forms that users write, into one spec per array."""

import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardsim.errors import ShardingError, unknown
from shardsim.layout.axes import Shape
from shardsim.program.flax_specs import has_flax_metadata, specs_from_flax
from shardsim.program.graph import Pin, Program
from shardsim.program.lowering import pin_of
from shardsim.program.tracing import argument_names, is_array, path_name, trace


def argument_pins(program: Program, in_specs: Any) -> list[Pin | None]:
    """One for each array argument. Where `in_specs` is silent, the argument's own sharding counts."""
    specs = argument_specs(program, in_specs)
    return [
        argument.pin if spec is None else _pin(spec, program.types[argument.value].shape, argument.path)
        for argument, spec in zip(program.arguments, specs)
    ]


def argument_specs(program: Program, in_specs: Any) -> list[PartitionSpec | None]:
    assert program.traced
    function, args = program.traced.function, program.traced.args
    if in_specs is None and has_flax_metadata(args):
        in_specs = specs_from_flax(args)
    elif isinstance(in_specs, list) and not _is_pattern_list(in_specs):
        in_specs = tuple(in_specs)
    elif len(args) == 1 and not _is_leaf(in_specs) and type(in_specs) is not tuple:
        in_specs = (in_specs,)
    return _spread(in_specs, args, "in_specs", argument_names(function, len(args)))


def result_pins(program: Program, out_specs: Any) -> list[Pin | None]:
    assert program.traced
    if out_specs is None:
        return program.traced.out_pins
    types = [jax.ShapeDtypeStruct(*program.types[value]) for value in program.body.results]
    specs = _spread(out_specs, program.traced.out_tree.unflatten(types), "out_specs")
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
    chosen = []
    for pattern, spec in patterns:
        try:
            is_match = re.search(pattern, path) is not None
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

    return trace(traced.function, *jax.tree.map(typed, traced.args), mesh=traced.mesh)

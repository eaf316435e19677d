"""Lowers loops and branches. A scan becomes a counted loop that slices its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardsim.program.builder import Operand
from shardsim.program.graph import Region, Scope, Value
from shardsim.program.lowering import Lowering, Operands, lowers, type_of
from shardsim.program.trip_counts import trip_count
from shardsim.rules.op import Family, Op, Type

_INDEX = Type((), np.dtype("int32"))
Body = Callable[[Operands], Operands]


def _control(
    low: Lowering,
    name: str,
    inputs: Operands,
    like: Sequence[Value],
    regions: Sequence[Region],
    captured: Operands,
) -> Operands:
    params = {"captured": [value for value in captured if isinstance(value, int)]}
    types = tuple(map(low.type_of, inputs)), tuple(map(low.type_of, like))
    node = low.add_node(Op(name, params, *types, Family.CONTROL), inputs, like)
    node.regions = tuple(regions)
    if any(effect.scope is not low.scope and low.scope in effect.scope.outwards() for effect in low.effects):
        low.effects.append(node)
    return node.outputs


def _captured(low: Lowering, operands: Operands) -> Operands:
    """What a loop reads from outside. If that has a given layout, Shardy lets the loop's copy gain axes."""
    copies = {
        x: low.add_node(low.op("capture", [x], [low.type_of(x)], {}), [x]).outputs[0]
        for x in dict.fromkeys(operands)
        if low.is_annotated(x)
    }
    return [copies.get(x, x) for x in operands]


def _loop(
    low: Lowering, name: str, initial: Operands, test: Body, body: Body, trips: int | None, captured: Operands
) -> Operands:
    carries = [low.hand_over("carry", operand) for operand in initial]
    scope, regions = Scope(low.scope, trips), []
    for build in (test, body):
        with low.inside(scope) as region:
            region.parameters = tuple(low.new_value(low.types[carry], carry) for carry in carries)
            results = build(region.parameters)
            if build is body:
                results = [low.hand_over("carry", result, carry) for result, carry in zip(results, carries)]
            region.results = tuple(map(low.use, results))
        regions.append(region)
    return _control(low, name, carries, carries, regions, captured)


@lowers("while")
def _while(low: Lowering, equation: Any, operands: Operands) -> Operands:
    params = equation.params
    tested, captured = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    operands = [*_captured(low, operands[:captured]), *operands[captured:]]

    def each_goes_on(carries: Operands) -> Operands:
        return low.inline(params["cond_jaxpr"], [*operands[:tested], *carries])

    # Under vmap, the loop runs until every member of the batch is done, and the finished ones stand still.
    is_batched = bool(params["cond_jaxpr"].out_avals[0].shape)

    def test(carries: Operands) -> Operands:
        return low.expand(jnp.any, each_goes_on(carries)) if is_batched else each_goes_on(carries)

    def body(carries: Operands) -> Operands:
        updated = low.inline(params["body_jaxpr"], [*operands[tested:captured], *carries])
        if not is_batched:
            return updated
        (goes_on,) = each_goes_on(carries)
        return [low.expand(_select_rows, [goes_on, new, old])[0] for new, old in zip(updated, carries)]

    return _loop(
        low, "while", operands[captured:], test, body, trip_count(params, operands), operands[:captured]
    )


def _select_rows(chosen: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(chosen, new.shape, range(chosen.ndim)), new, old)


@lowers("scan")
def _scan(low: Lowering, equation: Any, operands: Operands) -> Operands:
    params = equation.params
    if "ft_in" in params:
        consts, carries, xs = map(list, params["ft_in"].update(operands).unpack())
    else:
        first, last = params["num_consts"], params["num_consts"] + params["num_carry"]
        consts, carries, xs = list(operands[:first]), list(operands[first:last]), list(operands[last:])
    length, reverse, held = params["length"], params["reverse"], len(carries)
    unroll = params["unroll"] or length
    trips = 0 if unroll >= length and params["unroll"] != 1 else length // unroll
    stacked = [type_of(var) for var in equation.outvars[held:]]

    def once(carries: Operands, row: Operands, consts: Operands) -> Operands:
        return low.inline(params["jaxpr"], [*consts, *carries, *row])

    def unrolled(carries: Operands, rows: Operands, count: int, consts: Operands = consts) -> Operands:
        outputs: list[Operands] = [()] * count
        for index in reversed(range(count)) if reverse else range(count):
            results = once(carries, [low.expand(_row, [x], index=index)[0] for x in rows], consts)
            carries, outputs[index] = results[:held], results[held:]
        return [*carries, *(low.expand(_stack, column)[0] for column in zip(*outputs))]

    def looped(carries: Operands, rows: Operands) -> Operands:
        lead = (trips,) if unroll == 1 else (trips, unroll)
        rows = [low.reshape(x, (*lead, *low.type_of(x).shape[1:])) for x in rows]
        fixed, rows = _captured(low, consts), _captured(low, rows)
        empty = [low.expand(_zeros, [], shape=(*lead, *y.shape[1:]), dtype=y.dtype)[0] for y in stacked]

        def body(state: Operands) -> Operands:
            counter, index = low.expand(_count, state[:1], last=trips - 1 if reverse else None)
            row = [low.expand(_read_row, [x, index])[0] for x in rows]
            carries = state[1 : 1 + held]
            results = once(carries, row, fixed) if unroll == 1 else unrolled(carries, row, unroll, fixed)
            written = [
                low.expand(_write_row, [*pair, index])[0] for pair in zip(state[1 + held :], results[held:])
            ]
            return [counter, *results[:held], *written]

        def test(state: Operands) -> Operands:
            return low.apply(*_below(low, state[0], trips))

        initial = [low.literal(0, _INDEX), *carries, *empty]
        _, *final = _loop(low, "scan", initial, test, body, trips, [*fixed, *rows])
        return [
            *final[:held],
            *(low.reshape(y, (trips * unroll, *t.shape[1:])) for y, t in zip(final[held:], stacked)),
        ]

    if length == 0:
        return [*carries, *(low.expand(_zeros, [], shape=y.shape, dtype=y.dtype)[0] for y in stacked)]
    rest = length - trips * unroll
    if not rest or not trips:
        return looped(carries, xs) if trips else unrolled(carries, xs, rest)
    order = slice(None, None, -1 if reverse else 1)
    parts = [low.expand(lax.split, [x], sizes=(length - rest, rest)[order])[order] for x in xs]
    main = looped(carries, [part[0] for part in parts])
    final = unrolled(main[:held], [part[1] for part in parts], rest)
    return [
        *final[:held],
        *(low.expand(_join, list(pair)[order])[0] for pair in zip(main[held:], final[held:])),
    ]


def _below(low: Lowering, counter: Operand, trips: int) -> tuple[Op, Operands]:
    operands = [counter, low.literal(trips, _INDEX)]
    return low.op("lt", operands, [Type((), np.dtype(bool))], {}, lax.lt_p), operands


def _count(counter: jax.Array, *, last: int | None) -> tuple[jax.Array, jax.Array]:
    return counter + 1, counter if last is None else last - counter


def _zeros(*, shape: Sequence[int], dtype: Any) -> jax.Array:
    return lax.full(shape, 0, dtype)


def _row(x: jax.Array, *, index: int) -> jax.Array:
    return lax.index_in_dim(x, index, keepdims=False)


def _read_row(x: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def _write_row(x: jax.Array, row: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(x, row, index, 0, allow_negative_indices=False)


def _stack(*rows: jax.Array) -> jax.Array:
    return _join(*(lax.expand_dims(row, [0]) for row in rows))


def _join(*parts: jax.Array) -> jax.Array:
    return lax.concatenate(parts, 0)


@lowers("cond")
def _cond(low: Lowering, equation: Any, operands: Operands) -> Operands:
    branches, (index, *shared) = equation.params["branches"], operands
    if platforms := equation.params.get("branches_platforms"):
        portable = next((i for i, names in enumerate(platforms) if names is None or "cpu" in names), 0)
        return low.inline(branches[portable], shared)
    merged = [low.new_value(type_of(var)) for var in equation.outvars]
    rivals: list[Scope] = []
    regions = []
    for branch in branches:
        rivals.append(Scope(low.scope, rivals=rivals))
        with low.inside(rivals[-1]) as region:
            results = low.inline(branch, shared)
            region.results = tuple(low.hand_over("carry", x, like) for x, like in zip(results, merged))
        regions.append(region)
    return _control(low, "cond", [index], merged, regions, shared)

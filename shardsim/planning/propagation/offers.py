"""Propagation through one op: each factor makes an offer of axes, and each tensor takes what it can."""

import enum
import functools
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from shardsim.layout.axes import Axes, Axis, Layout, common_prefix, count, dividing, is_prefix, up_to
from shardsim.planning.propagation.projection import by_dimension, by_factor
from shardsim.rules.rule import Dims, Rule


class Direction(enum.Enum):
    NONE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    BOTH = enum.auto()


class State(NamedTuple):
    """A value's layout so far, and how it may still grow."""

    layout: Layout
    closed: frozenset[int] = frozenset()
    barred: Axes = ()


class Question(NamedTuple):
    """All that propagation needs to know of an op in one round."""

    rule: Rule
    is_elementwise: bool
    passing: Direction
    """For the factors that pass straight through the op."""
    other: Direction


@functools.lru_cache(maxsize=1 << 12)  # a search asks the same under many sets of constraints
def spread(question: Question, states: tuple[State, ...]) -> Sequence[Layout]:
    """The layouts of the operands and results after one visit to the op."""
    rule = question.rule
    layouts = [state.layout for state in states]
    tensors = (*rule.operands, *rule.results)
    projected = [by_factor(layout, dims, rule.sizes) for layout, dims in zip(layouts, tensors)]
    held = [found for found, _ in projected]
    offers = _offers(question, held)
    takers = [
        t for t, found in enumerate(held) if any(found.get(f, axes) != axes for f, axes in offers.items())
    ]
    if not takers:
        return layouts
    order = _by_priority(question, offers, held) if len(offers) > 1 else offers
    first_result = len(rule.operands)
    for t in sorted(takers, key=lambda t: t < first_result):
        found, overflow = projected[t]
        grew = False
        for factor in order:
            if factor not in found or found[factor] == offers[factor]:
                continue
            axes = _acceptable(offers[factor], factor, states[t], tensors[t], rule, found, overflow)
            if question.is_elementwise and t < first_result:
                for result in held[first_result:]:
                    axes = result[factor] if is_prefix(result[factor], axes) else axes
            if axes != found[factor] and is_prefix(found[factor], axes):
                found[factor], grew = axes, True
        if grew:
            layouts[t] = by_dimension(found, tensors[t], rule.sizes, overflow)
    return layouts


def depends_on_sizes(question: Question, states: Sequence[State]) -> bool:
    """Whether `spread` may treat whole axes of other sizes in another way."""
    tensors = (*question.rule.operands, *question.rule.results)
    if any(len(factors) > 1 for dims in tensors for factors in dims):
        return True
    places = {
        (axis, factors)
        for state, dims in zip(states, tensors)
        for axes, factors in zip(state.layout, dims)
        for axis in axes
    }
    return question.is_elementwise and len(places) > len(dict(places))  # two factors want one axis


def _offers(question: Question, held: Sequence[dict[int, Axes]]) -> dict[int, Axes]:
    """For each factor, the longest list of axes that contradicts none of its tensors."""
    rule, offers = question.rule, {}
    operands, results = held[: len(rule.operands)], held[len(rule.operands) :]
    for factor in {factor for found in held for factor, axes in found.items() if axes} - rule.blocked:
        passes = not (factor in rule.reduced or factor in rule.whole or factor in rule.shifted)
        direction = question.passing if passes else question.other
        if direction is Direction.NONE:
            continue
        offer: Axes = ()
        can_grow = True
        for side in (results, operands) if direction is Direction.BACKWARD else (operands, results):
            for found in side:
                axes = found.get(factor)
                if not axes or axes == offer:
                    continue
                shared = common_prefix(offer, axes)
                if shared == offer:
                    offer = axes if can_grow else offer
                elif shared != axes:
                    offer, can_grow = shared, False
            can_grow &= direction is Direction.BOTH
        if offer:
            offers[factor] = offer
    return offers


def _by_priority(question: Question, offers: dict[int, Axes], held: Sequence[dict[int, Axes]]) -> list[int]:
    """Where two factors want one axis, the one that has it from the larger tensor comes first."""
    sizes = question.rule.sizes
    elements = [prod([sizes[factor] for factor in found]) for found in held]

    def priority(factor: int) -> tuple[int, int, int, int]:
        offer = offers[factor]
        size, source = min(
            (-elements[t], t) for t, found in enumerate(held) if is_prefix(offer, found.get(factor, ()))
        )
        return size, -count(offer) if question.is_elementwise else 0, source, factor

    return sorted(offers, key=priority)


def _acceptable(
    offer: Axes,
    factor: int,
    state: State,
    dims: Dims,
    rule: Rule,
    found: dict[int, Axes],
    overflow: dict[int, Axes],
) -> Axes:
    dim = next(dim for dim, factors in enumerate(dims) if factor in factors)
    if dim in state.closed or (overflow and any(other in overflow for other in dims[dim])):
        return found[factor]
    if factor != dims[dim][-1]:
        offer = dividing(offer, rule.sizes[factor])[0]
    taken: list[Axis] = [axis for other, axes in found.items() if other != factor for axis in axes]
    return up_to(offer, [*taken, *state.barred, *(axis for axes in overflow.values() for axis in axes)])

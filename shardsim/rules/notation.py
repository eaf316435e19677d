"""Reads users' rules: in einsum's letters, in `custom_partitioning`'s words, or as a rule prints."""

import functools
import re
from collections.abc import Hashable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from shardsim.errors import ShapeError, ShardsimError, unknown
from shardsim.layout.axes import Shape
from shardsim.layout.tensor import REDUCTIONS
from shardsim.rules.rule import Rule, make_rule

_KINDS = (*REDUCTIONS, "whole", "shifted", "blocked")
_LETTER, _WORD = r"(?:z\d\d+(?!\d)|\w)", r"(?:\w+\b)"
_LEADING = "\u2026"
"""Stands for `...`. Shardy's rules number it, to have several."""
_NOTE = re.compile(r"\b(\w+)\s*=\s*(\w+(?:\s*,\s*\w+\b(?!\s*=))*),?")

Written = list[list[Hashable]]
"""One tensor: for each dimension, the names of its factors."""


class Reading(NamedTuple):
    """A rule before it has met any shapes."""

    text: str
    operands: Sequence[Written]
    results: Sequence[Written]
    marked: Mapping[str, Sequence[Hashable]]
    """The factors of each kind."""
    sizes: Mapping[Hashable, int]
    """Those that were stated."""


def is_written_rule(rule: object) -> bool:
    """Text, or the `SdyShardingRule` of a `custom_partitioning` function."""
    return isinstance(rule, str) or hasattr(rule, "operand_mappings")


def parse_rule(rule: Any, shapes: Sequence[Shape], results: Sequence[Shape] = ()) -> Rule:
    """Reads `ik,kj->ij`, `m k, k n -> m n` or `([i,k],[k,j])->([i,j]) sum=k`, for operands of these shapes.

    A factor that no result has is summed, unless a note such as `max=k` or `whole=k` says otherwise.
    `...` stands for the leading dimensions, `(ij)` for one dimension of two factors, and `i=4` gives a size.
    """
    misfits = []
    for reading in readings(rule):
        try:
            return _fitted(reading, shapes, results)
        except ShapeError as misfit:
            misfits.append(misfit)
    raise misfits[0]


@functools.lru_cache(maxsize=256)
def readings(rule: Any) -> list[Reading]:
    """Likeliest first. Only shapes can tell whether `ab, ab -> ab` has letters or words."""
    if not isinstance(rule, str):
        return [_from_shardy(rule)]
    body = _NOTE.sub(" ", rule).strip().replace("...", _LEADING)
    names = [_LETTER, _WORD] if re.search(r"\s", body) else [_LETTER]
    if re.search(rf"[\w{_LEADING})]\s+[\w(]", body):
        names.reverse()
    found, faults = [], []
    for name in names:
        try:
            found.append(_read(rule, body, name))
        except ShardsimError as fault:
            faults.append(fault)
    if not found:
        raise faults[0]
    return found


def _read(text: str, body: str, name: str) -> Reading:
    sides = [_read_side(side.strip(), name) for side in body.split("->")]
    if len(sides) != 2 or sides[0] is None or sides[1] is None:
        raise ShardsimError(
            f"Cannot read {text!r} as a rule. Write it as for einsum, then any notes: 'ik,kj->ij whole=k'."
        )
    dims = [dim for tensor in (*sides[0], *sides[1]) for dim in tensor]
    known = dict.fromkeys(str(factor) for dim in dims for factor in dim if factor != _LEADING)
    marked: dict[str, list[Hashable]] = {}
    sizes: dict[Hashable, int] = {}
    for key, value in _NOTE.findall(text):
        if key in known and re.fullmatch(r"[1-9][0-9]{0,18}", value):
            sizes[key] = int(value)
        elif key in _KINDS:
            marked.setdefault(key, []).extend(re.findall(name, value))
        else:
            raise ShardsimError(f"In rule {text!r}: {unknown('kind of factor', key, _KINDS)}")
    for factor in (factor for factors in marked.values() for factor in factors if factor not in known):
        raise ShardsimError(f"In rule {text!r}: {unknown('factor', factor, known)}")
    if len(reductions := [kind for kind in marked if kind in REDUCTIONS]) > 1:
        raise ShardsimError(f"Rule {text!r} has both {' and '.join(reductions)}; a rule has one reduction.")
    return Reading(text, sides[0], sides[1], marked, sizes)


def _read_side(text: str, name: str) -> list[Written] | None:
    if "[" in text:
        dim = rf"(?:{_LEADING}|\w+)"
        tensor = rf"\[\s*(?:{dim}(?:\s*,\s*{dim})*\s*)?\]"
        listed = rf"\s*{tensor}(?:\s*,\s*{tensor})*\s*"
        is_valid, tensors = re.fullmatch(rf"\({listed}\)|{listed}", text), re.findall(tensor, text)
    else:
        dim, tensors = rf"(?:{_LEADING}|\((?:\s*{name})+\s*\)|{name})", text.split(",")
        is_valid = re.fullmatch(rf"(?>[\s,]|{dim})*+", text)
    if not is_valid or any(tensor.count(_LEADING) > 1 for tensor in tensors):
        return None
    return [
        [re.findall(f"{_LEADING}|{name}", each) for each in re.findall(dim, tensor)] for tensor in tensors
    ]


def _from_shardy(rule: Any) -> Reading:
    operands, results = (
        [[list[Hashable]([dim] if isinstance(dim, str) else dim) for dim in tensor] for tensor in side]
        for side in (rule.operand_mappings, rule.result_mappings)
    )
    marked = {
        "sum": rule.reduction_factors,
        "whole": rule.need_replication_factors,
        "shifted": rule.permutation_factors,
    }
    return Reading(str(rule), operands, results, marked, rule.factor_sizes)


def _fitted(reading: Reading, shapes: Sequence[Shape], results: Sequence[Shape]) -> Rule:
    text, inputs, outputs, marked, _ = reading
    for what, written, given in ("operands", inputs, shapes), ("results", outputs, results or outputs):
        if len(written) != len(given):
            raise ShapeError(
                f"Rule {text!r} has {len(written)} {what}, and the op has {len(given)}. "
                "Write one for each, with commas between them."
            )
    every = (*shapes, *results)
    tensors = _without_ellipses([*inputs, *outputs], every)
    sizes = _solve_sizes(reading, tensors, every)
    kept = {factor for tensor in tensors[len(inputs) :] for dim in tensor for factor in dim}
    # No partitioner knows how far a user's op shifts elements, so it gets all of them.
    whole = [*marked.get("whole", ()), *marked.get("shifted", ())]
    reduction = next((kind for kind in marked if kind in REDUCTIONS), "sum")
    return make_rule(
        tensors[: len(inputs)],
        tensors[len(inputs) :],
        every,
        sizes=sizes,
        reduced=[name for name in sizes if name in marked.get(reduction, ()) or name not in (*kept, *whole)],
        whole=whole,
        blocked=marked.get("blocked", ()),
        reduction=reduction,
    )


def _without_ellipses(tensors: Sequence[Written], shapes: Sequence[Shape]) -> list[Written]:
    ranks: dict[Hashable, int] = {}
    for tensor, shape in zip(tensors, shapes):
        for name, *_ in tensor:
            if str(name).startswith(_LEADING):
                ranks.setdefault(name, len(shape) - len(tensor) + 1)

    def expanded(dim: list[Hashable]) -> Written:
        return [[f"{dim[0]}{at}"] for at in range(ranks[dim[0]])] if dim[0] in ranks else [dim]

    return [[each for dim in tensor for each in expanded(dim)] for tensor in tensors]


def _solve_sizes(reading: Reading, tensors: list[Written], shapes: Sequence[Shape]) -> dict[Hashable, int]:
    def misfit(cause: str) -> ShapeError:
        return ShapeError(f"Shapes {list(shapes)} do not fit rule {reading.text!r}: {cause}.")

    for tensor, shape in zip(tensors, shapes):
        if len(tensor) != len(shape):
            raise misfit(f"it gives {len(tensor)} dimensions to {shape}")
    dims = [pair for tensor, shape in zip(tensors, shapes) for pair in zip(tensor, shape)]
    sizes = dict(reading.sizes)
    for factors, size in sorted(dims, key=lambda dim: len(dim[0])) * 2:
        missing = [factor for factor in factors if factor not in sizes]
        if len(missing) == 1:
            sizes[missing[0]] = size // max(prod(sizes.get(factor, 1) for factor in factors), 1)
    order = dict.fromkeys(factor for tensor in reversed(tensors) for dim in tensor for factor in dim)
    if _LEADING in order:
        raise misfit("a result has ... and no operand has")
    for name in (name for name in order if name not in sizes):
        raise ShapeError(
            f"Rule {reading.text!r} leaves the size of {name!r} open; give it a dimension of its own, "
            f"or a note such as {name}=4."
        )
    for factors, size in dims:
        if (made := prod(sizes[factor] for factor in factors)) != size:
            raise misfit(f"{' '.join(map(str, factors))} would be both {made} and {size}")
    return {name: sizes[name] for name in order}

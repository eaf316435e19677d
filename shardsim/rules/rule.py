"""A rule names the factors that make up each dimension, as einsum does. It holds no mesh."""

import re
import string
from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from shardsim.errors import ShapeError, ShardsimError, unknown
from shardsim.layout.axes import Shape
from shardsim.layout.tensor import REDUCTIONS

Dims = tuple[tuple[int, ...], ...]
"""For each dimension of one tensor, its factors, major first."""
Labels = Sequence[Any]
"""For each dimension, a factor's label, a list of several, or None for a factor of its own."""

_LETTERS = string.ascii_lowercase[8:] + string.ascii_lowercase[:8]
_NONE: frozenset[int] = frozenset()


class Rule(NamedTuple):
    """Dimensions that share a factor can be split alike, and the op then runs block by block."""

    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    sizes: Shape
    reduced: frozenset[int] = _NONE
    """Splitting one of these leaves partial results."""
    whole: frozenset[int] = _NONE
    """The op needs all of these on one device."""
    shifted: frozenset[int] = _NONE
    """Elements change places along these, so splitting one costs traffic between neighbours."""
    blocked: frozenset[int] = _NONE
    """Layouts do not propagate along these."""
    reduction: str = "sum"

    def shape_of(self, dims: Dims) -> Shape:
        sizes = self.sizes
        return tuple([sizes[dim[0]] if len(dim) == 1 else prod([sizes[f] for f in dim]) for dim in dims])

    def __str__(self) -> str:
        def name(factor: int) -> str:
            return _LETTERS[factor] if factor < len(_LETTERS) else f"z{factor}"

        def side(tensors: Iterable[Dims]) -> str:
            return ",".join(f"[{','.join(''.join(map(name, dim)) for dim in dims)}]" for dims in tensors)

        kinds = {self.reduction: self.reduced, "whole": self.whole}
        kinds |= {"shifted": self.shifted, "blocked": self.blocked}
        notes = [f" {kind}={','.join(map(name, sorted(found)))}" for kind, found in kinds.items() if found]
        return f"({side(self.operands)})->({side(self.results)}){''.join(notes)}"


def make_rule(
    operands: Sequence[Labels],
    results: Sequence[Labels],
    shapes: Sequence[Shape],
    *,
    sizes: Mapping[Hashable, int] | None = None,
    reduced: Iterable[Hashable] = (),
    whole: Iterable[Hashable] = (),
    shifted: Iterable[Hashable] = (),
    blocked: Iterable[Hashable] = (),
    reduction: str = "sum",
) -> Rule:
    """Builds a rule from labels.

    A factor's size comes from `sizes`, else from the first of `shapes` (operands, then any results)
    that has it alone on a dimension. Factors are numbered in the order of `sizes`, then as the results
    name them, then the operands; Shardy breaks ties by that number.
    """
    tensors = [
        [(t, d) if label is None else label for d, label in enumerate(labels)] if None in labels else labels
        for t, labels in enumerate((*operands, *results))
    ]
    known = dict(sizes) if sizes else {}
    number = {label: i for i, label in enumerate(known)}
    for labels, shape in zip(tensors, shapes):
        for label, size in zip(labels, shape):
            if not isinstance(label, list) and label not in known:
                known[label] = size
    numbered = [
        tuple([
            tuple([number.setdefault(part, len(number)) for part in label])
            if isinstance(label, list)
            else (number.setdefault(label, len(number)),)
            for label in labels
        ])
        for labels in (*tensors[len(operands) :], *tensors[: len(operands)])
    ]  # fmt: skip

    def factors(labels: Iterable[Hashable]) -> frozenset[int]:
        return frozenset([number[label] for label in labels if label in number]) if labels else _NONE

    return Rule(
        tuple(numbered[len(results) :]),
        tuple(numbered[: len(results)]),
        tuple([known.get(label, 1) for label in number]),
        factors(reduced),
        factors(whole),
        factors(shifted),
        factors(blocked),
        reduction,
    )


def parse_rule(text: str, shapes: Sequence[Shape], results: Sequence[Shape] = ()) -> Rule:
    """Reads `ik,kj->ij`, or a rule as it prints: `([i,k],[k,j])->([i,j]) sum=k`.

    A factor that no result has is summed, unless a note such as `max=k` or `whole=k` says otherwise.
    `...` stands for the leading dimensions, and `(ij)` for one dimension made of two factors.
    """
    notes = {kind: list(names.replace(",", "")) for kind, names in re.findall(r"(\w+)=([\w,]+)", text)}
    sides = re.sub(r"\w+=[\w,]+|\s", "", text).split("->")
    if len(sides) != 2:
        raise ShardsimError(f"Cannot read {text!r} as a rule. Write it as for einsum: 'ik,kj->ij'.")
    for kind in notes.keys() - {*REDUCTIONS, "whole", "shifted", "blocked"}:
        raise ShardsimError(unknown("kind of factor", kind, (*REDUCTIONS, "whole", "shifted", "blocked")))
    inputs, outputs = map(_read_side, sides)
    if len(inputs) != len(shapes) or (results and len(results) != len(outputs)):
        raise ShapeError(
            f"Rule {text!r} has {len(inputs)} operands and {len(outputs)} results; the op differs."
        )
    leading = max((len(s) - len(t) + 1 for t, s in zip(inputs, shapes) if "..." in t), default=0)
    tensors = [_expand(labels, leading) for labels in (*inputs, *outputs)]
    every = (*shapes, *results)
    sizes = _solve_sizes(text, tensors, every)
    kept = {part for labels in tensors[len(inputs) :] for dim in labels for part in dim}
    whole = [*notes.get("whole", ()), *notes.get("shifted", ())]
    reduction = next((kind for kind in notes if kind in REDUCTIONS), "sum")
    return make_rule(
        tensors[: len(inputs)],
        tensors[len(inputs) :],
        every,
        sizes=sizes,
        reduced=[
            label for label in sizes if label in notes.get(reduction, ()) or label not in (*kept, *whole)
        ],
        whole=whole,
        blocked=notes.get("blocked", ()),
        reduction=reduction,
    )


def _read_side(text: str) -> list[list[str]]:
    if "[" in text:
        return [re.findall(r"\.\.\.|\w+", dims) for dims in re.findall(r"\[(.*?)\]", text)]
    return [[dim.strip("()") for dim in re.findall(r"\.\.\.|\(\w+\)|\w", dims)] for dims in text.split(",")]


def _expand(dims: list[str], leading: int) -> list[list[Hashable]]:
    expanded: list[list[Hashable]] = []
    for dim in dims:
        expanded += [[d] for d in range(leading)] if dim == "..." else [list(dim)]
    return expanded


def _solve_sizes(
    text: str, tensors: list[list[list[Hashable]]], shapes: Sequence[Shape]
) -> dict[Hashable, int]:
    misfit = ShapeError(f"Shapes {list(shapes)} do not fit rule {text!r}: ranks or sizes disagree.")
    if any(len(labels) != len(shape) for labels, shape in zip(tensors, shapes)):
        raise misfit
    dims = [pair for labels, shape in zip(tensors, shapes) for pair in zip(labels, shape)]
    sizes: dict[Hashable, int] = {}
    for parts, size in sorted(dims, key=lambda dim: len(dim[0])):
        missing = [part for part in parts if part not in sizes]
        if len(missing) == 1:
            sizes[missing[0]] = size // max(prod(sizes.get(part, 1) for part in parts), 1)
    order = dict.fromkeys(part for labels in reversed(tensors) for dim in labels for part in dim)
    if unsized := [label for label in order if label not in sizes]:
        raise ShapeError(
            f"Rule {text!r} leaves the size of {unsized[0]!r} open; give it a dimension of its own."
        )
    if any(prod(sizes[part] for part in parts) != size for parts, size in dims):
        raise misfit
    return {label: sizes[label] for label in order}

"""A rule names the factors that make up each dimension, as einsum does. It holds no mesh."""

import string
from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from shardsim.layout.axes import Shape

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

    def leading(self, factors: Sequence[int]) -> int:
        """The first of a dimension's factors that is larger than 1."""
        if len(factors) == 1:
            return factors[0]
        return next((factor for factor in factors if self.sizes[factor] > 1), factors[0])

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

"""The forms that a rule can take. Each turns questions about layouts into claims."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shardsim.errors import ShardingError, ShardsimError
from shardsim.layout.axes import count
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.planning.propagation.projection import by_dimension
from shardsim.planning.step import Step, Tensors
from shardsim.rules.rule import Dims, Rule
from shardsim.verify.rule_check.cases import Case, Types
from shardsim.verify.rule_check.function import summary
from shardsim.verify.rule_check.layouts import (
    Claim,
    count_dealings,
    dealings,
    every_tensor,
    placed,
    placements,
)
from shardsim.verify.rule_check.reading import is_layout, read_tensor

Question = tuple[Any, ...]
"""What a rule is asked, with no sizes in it, so that it can be asked again at smaller ones."""


class BadAnswer(Exception):
    """The rule crashed, or gave a layout that cannot exist. It holds the cause and what was asked."""

    def __init__(self, cause: str, asked: Tensors) -> None:
        self.cause, self.asked = cause, asked


class Form(abc.ABC):
    @abc.abstractmethod
    def count(self, operands: Types, results: Types, mesh: Mesh) -> int:
        """How many questions there are, found without listing them."""

    @abc.abstractmethod
    def questions(self, case: Case, mesh: Mesh) -> Iterable[Question]: ...

    @abc.abstractmethod
    def answer(self, case: Case, mesh: Mesh, question: Question) -> Claim | None:
        """None if the rule declines."""

    def asked(self, case: Case, mesh: Mesh, question: Question) -> Tensors:
        """The layouts that the rule was given, if it is given any."""
        return ()

    def fits(self, types: Types) -> object:
        """Raises if the rule does not apply at these sizes."""
        return True


class Factors(Form):
    """Any factor that is not needed whole may be split, alike wherever it appears."""

    def __init__(self, rule_at: Callable[[Types], Rule]) -> None:
        self.rule_at = functools.cache(rule_at)

    def fits(self, types: Types) -> Rule:
        return self.rule_at(types)

    def count(self, operands: Types, results: Types, mesh: Mesh) -> int:
        return count_dealings(len(mesh.spanning_axes), len(_splittable(self.rule_at(operands))))

    def questions(self, case: Case, mesh: Mesh) -> Iterable[Question]:
        factors = _splittable(self.rule_at(case.operands))
        return (tuple(zip(factors, dealt)) for dealt in dealings(mesh.spanning_axes, len(factors)))

    def answer(self, case: Case, mesh: Mesh, question: Question) -> Claim | None:
        rule, split = self.rule_at(case.operands), {factor: axes for factor, axes in question if axes}
        if not split.keys() <= set(_splittable(rule)):
            return None
        for factors in (dim for dims in (*rule.operands, *rule.results) for dim in dims if len(dim) > 1):
            # A dimension shows a factor's split only if it is even, and the major ones are split in full.
            for at, factor in enumerate(factors):
                is_reached = all(count(split.get(major, ())) == rule.sizes[major] for major in factors[:at])
                if factor in split and (not is_reached or rule.sizes[factor] % count(split[factor])):
                    return None

        def laid_out(kind: Any, dims: Dims, reduced: Iterable[int] = ()) -> Tensor:
            owed = [axis for f in reduced if not any(f in dim for dim in dims) for axis in split.get(f, ())]
            layout = by_dimension(split, dims, rule.sizes)
            return Tensor.bound(mesh, kind.shape, layout, kind.dtype, mesh.in_order(owed), rule.reduction)

        return Claim(
            mesh,
            tuple(map(laid_out, case.operands, rule.operands)),
            tuple(laid_out(kind, dims, rule.reduced) for kind, dims in zip(case.results, rule.results)),
        )


def _splittable(rule: Rule) -> list[int]:
    tensors = [[factor for dim in dims for factor in dim] for dims in (*rule.operands, *rule.results)]
    diagonal = {factor for factors in tensors for factor in factors if factors.count(factor) > 1}
    held = rule.whole | rule.shifted | diagonal
    return [factor for factor, size in enumerate(rule.sizes) if size > 1 and factor not in held]


class Inference(Form):
    """A function from the inputs' layouts, or `in_reverse` from the outputs', to layouts."""

    def __init__(self, infer: Callable[..., Any], in_reverse: bool, reductions: Sequence[str]) -> None:
        self.infer, self.in_reverse, self.reductions = infer, in_reverse, reductions

    def _side(self, case: Case) -> Types:
        return case.results if self.in_reverse else case.operands

    def count(self, operands: Types, results: Types, mesh: Mesh) -> int:
        axes, kinds = len(mesh.spanning_axes), len(self.reductions)
        side = results if self.in_reverse else operands
        return math.prod(count_dealings(axes, len(kind.shape), kinds) for kind in side)

    def questions(self, case: Case, mesh: Mesh) -> Iterable[Question]:
        choices = (every_tensor(kind, mesh, self.reductions) for kind in self._side(case))
        return itertools.product(*map(placements, choices))

    def asked(self, case: Case, mesh: Mesh, question: Question) -> Tensors:
        return placed(self._side(case), question, mesh)

    def answer(self, case: Case, mesh: Mesh, question: Question) -> Claim | None:
        asked = self.asked(case, mesh, question)
        try:
            if self.in_reverse:
                whole = [Tensor(kind.shape, None, kind.dtype, mesh=mesh) for kind in case.operands]
                answer = self.infer(*whole, outputs=asked)
            else:
                answer = self.infer(*asked)
        except (ShardingError, NotImplementedError):
            return None
        except Exception as error:
            raise BadAnswer(f"the rule raises {summary(error)}", asked) from error
        if answer is None:
            return None
        inputs, outputs = self._sides(answer, case, asked)
        try:
            return Claim(mesh, _bound(inputs, case.operands, mesh), _bound(outputs, case.results, mesh))
        except ShardingError as error:
            raise BadAnswer(f"the rule's answer is not a layout. {error}", asked) from error

    def _sides(self, answer: Any, case: Case, asked: Tensors) -> tuple[Sequence[Any], Sequence[Any]]:
        if isinstance(answer, Step):
            return answer.inputs, answer.outputs
        answered = case.operands if self.in_reverse else case.results
        if (layouts := _as_layouts(answer, len(answered))) is not None:
            return (layouts, asked) if self.in_reverse else (asked, layouts)
        if isinstance(answer, tuple | list) and len(answer) == 2:
            inputs, outputs = map(_as_layouts, answer, (len(case.operands), len(case.results)))
            if inputs is not None and outputs is not None:
                return inputs, outputs
        raise ShardsimError(
            f"The rule returned {answer!r}. The function has {len(case.operands)} inputs and "
            f"{len(case.results)} outputs; return a layout for each "
            f"{'input' if self.in_reverse else 'output'}, or a pair (inputs, outputs), or None to decline."
        )


def _as_layouts(value: Any, wanted: int) -> Sequence[Any] | None:
    listed = [value] if is_layout(value) else value
    is_valid = isinstance(listed, tuple | list) and len(listed) == wanted and all(map(is_layout, listed))
    return listed if is_valid else None


def _bound(layouts: Sequence[Any], types: Types, mesh: Mesh) -> Tensors:
    """Only the layout of a tensor counts, so a rule need not work out shapes."""
    given = [read_tensor(layout, kind.shape, mesh) for layout, kind in zip(layouts, types)]
    for x, (shape, _) in zip(given, types):
        if len(x.shape) != len(shape):
            raise ShardingError(
                f"{x} has {len(x.shape)} dimensions, and stands for a tensor of {len(shape)}."
            )
    return placed(types, placements(given), mesh)

"""Finds sound layouts that a rule does not offer.

What is sound on several axes is sound on each alone, so only mixtures of those are tried.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from shardsim.layout.axes import Axis
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.planning.step import Tensors
from shardsim.verify.rule_check.cases import Case, Types
from shardsim.verify.rule_check.layouts import Claim, Placements, placed, placements
from shardsim.verify.rule_check.trial import Trial

Use = tuple[int | str | None, ...]
"""What one mesh axis does to each input: the dimension it splits, the reduction it owes, or None."""

MOST_USES = 1000


class Misses:
    def __init__(
        self, trial: Trial, reductions: Sequence[str], in_reverse: bool, unread: Collection[int]
    ) -> None:
        self.trial, self.reductions, self.in_reverse, self.unread = trial, reductions, in_reverse, unread
        self.found: list[Claim] = []
        self._missed: list[Counter[Use]] = []
        self._is_sound: dict[tuple[int, Use], bool] = {}
        """By the size of the axis."""

    def can_search(self, operands: Types) -> bool:
        return math.prod(map(len, self._choices(operands))) <= MOST_USES

    def search(self, cases: Sequence[Case], mesh: Mesh, answers: Sequence[Claim]) -> None:
        """Looks at the first of `cases`. Layouts that only add to one already found are left out."""
        case, offered = cases[0], {placements(claim.inputs) for claim in answers}
        given_out = {placements(claim.outputs) for claim in answers}
        for count in range(1, len(mesh.spanning_axes) + 1):
            tried: dict[Claim, dict[Axis, Use]] = {}
            for uses in self._mixtures(case, mesh, count):
                inputs = _laid_out(case, mesh, uses)
                if inputs and placements(inputs) in offered:
                    self._remember(uses, True)
                elif inputs and self._is_new(uses):
                    tried.setdefault(Claim(mesh, inputs), uses)
            for (claim, uses), computed in zip(tried.items(), self.trial.compute([(case, c) for c in tried])):
                sound = self.trial.amended(case, claim, computed)
                self._remember(uses, sound is not None)
                if (
                    sound
                    and self._is_new(uses)
                    and self._matters(sound, given_out)
                    and self._holds(sound, cases[1:])
                ):
                    self.found.append(sound)
                    self._missed.append(Counter(uses.values()))
                    given_out.add(placements(sound.outputs))

    def _choices(self, operands: Types) -> list[list[int | str | None]]:
        return [
            [None]
            if index in self.unread
            else [None, *(d for d, size in enumerate(shape) if size > 1), *self.reductions]
            for index, (shape, _) in enumerate(operands)
        ]

    def _mixtures(self, case: Case, mesh: Mesh, count: int) -> Iterator[dict[Axis, Use]]:
        _, *every = itertools.product(*self._choices(case.operands))
        for axes in itertools.permutations(mesh.spanning_axes, count):
            sound = (
                [use for use in every if self._is_sound.get((axis.size, use), count == 1)] for axis in axes
            )
            yield from (dict(zip(axes, uses)) for uses in itertools.product(*sound))

    def _remember(self, uses: Mapping[Axis, Use], is_sound: bool) -> None:
        if len(uses) == 1:
            self._is_sound.update({(axis.size, use): is_sound for axis, use in uses.items()})

    def _is_new(self, uses: Mapping[Axis, Use]) -> bool:
        return not any(missed <= Counter(uses.values()) for missed in self._missed)

    def _matters(self, claim: Claim, given_out: Collection[Placements]) -> bool:
        """A reverse rule misses only outputs that it was asked for, and never kept."""
        was_asked = all(y.reduction in (None, *self.reductions) for y in claim.outputs)
        return not self.in_reverse or (was_asked and placements(claim.outputs) not in given_out)

    def _holds(self, claim: Claim, cases: Sequence[Case]) -> bool:
        """At other even sizes too, and so not by a coincidence of the first."""
        mesh, inputs, outputs = claim.mesh, placements(claim.inputs), placements(claim.outputs)
        resized = [
            (c, Claim(mesh, placed(c.operands, inputs, mesh), placed(c.results, outputs, mesh)))
            for c in cases
        ]
        even = [(case, other) for case, other in resized if all(x.is_even for x in other.inputs)]
        return not any(
            self.trial.fault(*pair, computed) for pair, computed in zip(even, self.trial.compute(even))
        )


def _laid_out(case: Case, mesh: Mesh, uses: Mapping[Axis, Use]) -> Tensors | None:
    """None unless all are even: how to pad depends on the outputs, which are yet to be found."""
    inputs = []
    for index, (shape, dtype) in enumerate(case.operands):
        layout = tuple(
            tuple(axis for axis, use in uses.items() if use[index] == d) for d in range(len(shape))
        )
        owed = {axis: kind for axis, use in uses.items() if isinstance(kind := use[index], str)}
        kinds = set(owed.values()) or {"sum"}
        inputs.append(Tensor.bound(mesh, shape, layout, dtype, mesh.in_order(list(owed)), min(kinds)))
        if len(kinds) > 1 or not inputs[-1].is_even:
            return None
    return tuple(inputs)

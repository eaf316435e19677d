"""Finds sound layouts that a rule does not offer.

What is sound on several axes is sound on each alone, so only mixtures of those are tried.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from shardsim.layout.axes import Axis
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.planning.step import Tensors
from shardsim.verify.rule_check.cases import Case
from shardsim.verify.rule_check.layouts import Claim
from shardsim.verify.rule_check.trial import Trial

Use = tuple[int | str | None, ...]
"""What one mesh axis does to each input: the dimension that it splits, the reduction that it owes, or None."""

MOST_USES = 1000


class Misses:
    def __init__(self, trial: Trial, reductions: Sequence[str]) -> None:
        self.trial, self.reductions = trial, reductions
        self.found: list[Claim] = []
        self._missed: list[Counter[Use]] = []
        self._sound: dict[Use, bool] = {}

    def can_search(self, case: Case) -> bool:
        return math.prod(map(len, _choices(case, self.reductions))) <= MOST_USES

    def search(self, case: Case, mesh: Mesh, offered: Collection[Tensors]) -> None:
        """Layouts that only add to one already found are left out."""
        axes = mesh.spanning_axes
        _, *every_use = itertools.product(*_choices(case, self.reductions))
        for count in range(1, len(axes) + 1):
            uses = [use for use in every_use if self._sound.get(use, count == 1)]
            tried: dict[Tensors, Counter[Use]] = {}
            for order, chosen in itertools.product(
                itertools.permutations(axes, count), itertools.product(uses, repeat=count)
            ):
                inputs = _laid_out(case, mesh, dict(zip(order, chosen)))
                if inputs is None:
                    continue
                if inputs not in offered:
                    tried.setdefault(inputs, Counter(chosen))
                elif count == 1:
                    self._sound[chosen[0]] = True
            self._try(case, mesh, {inputs: mix for inputs, mix in tried.items() if self._is_new(mix)})

    def _try(self, case: Case, mesh: Mesh, tried: dict[Tensors, Counter[Use]]) -> None:
        claims = [(case, Claim(mesh, inputs)) for inputs in tried]
        for (_, claim), mix, computed in zip(claims, tried.values(), self.trial.compute(claims)):
            sound = self.trial.amended(case, claim, computed)
            if mix.total() == 1:
                self._sound.setdefault(next(iter(mix)), sound is not None)
            if sound and self._is_new(mix):
                self.found.append(sound)
                self._missed.append(mix)

    def _is_new(self, mix: Counter[Use]) -> bool:
        return not any(missed <= mix for missed in self._missed)


def _choices(case: Case, reductions: Sequence[str]) -> list[list[int | str | None]]:
    return [
        [None, *(dim for dim, size in enumerate(kind.shape) if size > 1), *reductions]
        for kind in case.operands
    ]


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

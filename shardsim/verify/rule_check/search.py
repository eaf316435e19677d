"""Asks a rule about every layout, mesh by mesh, and shrinks the first failure that it finds."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardsim.errors import ShapeError
from shardsim.layout.mesh import Mesh
from shardsim.verify.rule_check.cases import Case, Cases, elements
from shardsim.verify.rule_check.layouts import Claim, axes_used
from shardsim.verify.rule_check.misses import Misses
from shardsim.verify.rule_check.report import Counterexample, RuleReport
from shardsim.verify.rule_check.rules import BadAnswer, Form, Question
from shardsim.verify.rule_check.trial import Trial


class _Failure(NamedTuple):
    case: Case
    question: Question
    shown: Counterexample

    @property
    def claim(self) -> Claim:
        return Claim(self.shown.mesh, self.shown.inputs, self.shown.outputs)

    def size(self) -> tuple[int, ...]:
        """An even failure comes first, since it shows that padding is not to blame."""
        shown = self.shown
        used = axes_used(shown.given or (*shown.inputs, *shown.outputs))
        return not self.is_even(), used, elements(self.case.operands)

    def is_even(self) -> bool:
        return self.claim.is_even and all(tensor.is_even for tensor in self.shown.given)


@dataclasses.dataclass
class Search:
    cases: Cases
    rule: Form
    trial: Trial
    misses: Misses | None
    even_only: bool

    def run(self, report: RuleReport, meshes: Sequence[Mesh]) -> None:
        for mesh in meshes:
            report.meshes.append(mesh)
            cases, known = self.cases.for_mesh(mesh), len(report.checked)
            asked = ((case, question) for case in cases for question in self.rule.questions(case, mesh))
            failures = self._failures(mesh, asked, report)
            if self.misses:
                self.misses.search(cases, mesh, report.checked[known:])
            if failures:
                smallest = self._shrunk(min(failures, key=_Failure.size))
                report.counterexample = self._explained(smallest, report)
                break
        report.missed = self.misses.found if self.misses else []
        if not report.counterexample and not any(axes_used(c.inputs + c.outputs) for c in report.checked):
            report.notes.append("The rule split nothing at the sizes tried, so this shows little.")

    def _failures(
        self, mesh: Mesh, asked: Iterable[tuple[Case, Question]], tally: RuleReport
    ) -> list[_Failure]:
        failures = []
        answers: dict[tuple[Case, Claim], list[Question]] = {}
        for case, question in asked:
            if self.even_only and not all(x.is_even for x in self.rule.asked(case, mesh, question)):
                continue
            tally.tried += 1
            try:
                claim = self.rule.answer(case, mesh, question)
            except BadAnswer as bad:
                failures.append(_Failure(case, question, Counterexample(mesh, bad.asked, (), (), bad.cause)))
                continue
            if claim is None:
                tally.declined += 1
            elif claim.is_even or not self.even_only:
                answers.setdefault((case, claim), []).append(question)
        tally.checked += [claim for _, claim in answers]
        for ((case, claim), questions), computed in zip(answers.items(), self.trial.compute(list(answers))):
            if cause := self.trial.fault(case, claim, computed):
                question = min(questions, key=lambda each: axes_used(self.rule.asked(case, mesh, each)))
                given = self.rule.asked(case, mesh, question)
                failures.append(_Failure(case, question, Counterexample(mesh, given, *claim[1:], cause)))
        return failures

    def _shrunk(self, failure: _Failure) -> _Failure:
        for types in self.cases.smaller(failure.case.operands):
            with contextlib.suppress(ShapeError):  # the function may give only NaN at so small a size
                asked = [(self.cases.at(types), failure.question)]
                for smaller in self._failures(failure.shown.mesh, asked, RuleReport("")):
                    if smaller.size() < failure.size():
                        return self._shrunk(smaller)
        return failure

    def _explained(self, failure: _Failure, report: RuleReport) -> Counterexample:
        case, claim = failure.case, failure.claim
        if not claim.inputs:
            return failure.shown
        if not claim.is_even and self.trial.is_padded and self.trial.op_at is None:
            unpadded = dataclasses.replace(self.trial, is_padded=False)
            if not unpadded.fault(case, claim, *unpadded.compute([(case, claim)])):
                report.notes.append(
                    "The padding is to blame. If your runtime cuts the last blocks short, pass uneven='cut'; "
                    "if it refuses such sizes, uneven='skip'."
                )
        amended = self.trial.amended(case, claim, *self.trial.compute([(case, claim)]))
        return failure.shown._replace(fix=amended.outputs) if amended else failure.shown

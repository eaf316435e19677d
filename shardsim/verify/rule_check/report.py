"""What `verify_rule` found."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardsim.layout.mesh import Mesh
from shardsim.planning.plan import FORMAT_VERSION
from shardsim.planning.step import Tensors
from shardsim.shown import Shown
from shardsim.verify.rule_check.layouts import Claim
from shardsim.words import first_of

_MOST_SHOWN = 8


class Counterexample(NamedTuple):
    mesh: Mesh
    given: Tensors
    """The layouts that a callable rule was given: the inputs', or in reverse the outputs'."""
    inputs: Tensors
    outputs: Tensors
    """These two are the rule's answer. They are empty if it gave none that can exist."""
    cause: str
    fix: Tensors = ()
    """The layouts that the outputs really have, if they have any."""

    def lines(self) -> list[str]:
        answer = " -> ".join(_listed(side) for side in (self.inputs, self.outputs) if side)
        given = "" if self.given in (self.inputs, self.outputs) else _listed(self.given)
        rows = {"mesh": self.mesh, "given": given, "rule says": answer, "but": self.cause}
        return [f"{name}: {row}" for name, row in (rows | {"really": _listed(self.fix)}).items() if row]

    def to_dict(self) -> dict[str, Any]:
        sides = {name: list(map(str, getattr(self, name))) for name in ("given", "inputs", "outputs", "fix")}
        return {"mesh": dict(self.mesh.shape), **sides, "cause": self.cause}

    def __str__(self) -> str:
        return "\n".join(self.lines())


@dataclass(repr=False)
class RuleReport(Shown):
    name: str
    meshes: list[Mesh] = field(default_factory=list)
    """Those that were tried. The search stops at the first that has a counterexample."""
    tried: int = 0
    """Layouts put to the rule, counted once for each set of sizes."""
    declined: int = 0
    checked: list[Claim] = field(default_factory=list)
    """The rule's distinct answers. Each was run."""
    counterexample: Counterexample | None = None
    """The smallest: by mesh, then by axes used, then by sizes."""
    missed: list[Claim] = field(default_factory=list)
    """Sound layouts whose inputs the rule would reshard, or declines."""
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """The rule gave answers, and all hold. A missed layout costs traffic, but is no fault."""
        return bool(self.checked) and self.counterexample is None

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "name": self.name,
            "ok": self.ok,
            "meshes": [dict(mesh.shape) for mesh in self.meshes],
            "tried": self.tried,
            "declined": self.declined,
            "checked": len(self.checked),
            "counterexample": self.counterexample and self.counterexample.to_dict(),
            "missed": list(map(str, self.missed)),
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        meshes = ", ".join("x".join(map(str, mesh.shape.values())) for mesh in self.meshes)
        uneven = sum(not claim.is_even for claim in self.checked)
        head = (
            f"{'ok' if self.ok else 'NOT OK'}: the rule for {self.name}, on meshes {meshes}: {self.tried:,} "
            f"layouts tried, {self.declined:,} declined, "
            f"{len(self.checked):,} answers run ({uneven:,} uneven)"
        )
        found = self.counterexample.lines() if self.counterexample else []
        missed = first_of((f"missed: {claim}" for claim in self.missed), _MOST_SHOWN, "missed")
        return "\n  ".join([head, *found, *missed, *self.notes])


def _listed(tensors: Tensors) -> str:
    return ", ".join(map(str, tensors))

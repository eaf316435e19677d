"""A sharding constraint, as a user reads it: on one line of the source, in every layer that runs it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec

from shardsim.layout.axes import Layout
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.program.constraining import Site
from shardsim.program.graph import Program
from shardsim.program.source import Source


class Constraint(NamedTuple):
    source: Source
    direction: str
    """`backward` if differentiation made the op."""
    op: str
    operand: int | None
    """Which of the op's operands, as this op alone reads it; None for its result."""
    tensor: Tensor
    sites: tuple[Site, ...]
    """One for each time that the line was traced."""

    @property
    def spec(self) -> PartitionSpec:
        return short_spec(self.tensor)

    @property
    def place(self) -> str:
        what = "the result" if self.operand is None else f"operand {self.operand}"
        times = f" (x{len(self.sites)})" if len(self.sites) > 1 else ""
        return f"{what} of {'the backward ' * (self.direction == 'backward')}{self.op}{times}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "source": str(self.source),
            "file": self.source.file,
            "line": self.source.line,
            "direction": self.direction,
            "op": self.op,
            "operand": self.operand,
            "tensor": str(self.tensor),
            "spec": list(self.spec),
            "count": len(self.sites),
        }

    def __str__(self) -> str:
        return f"{self.source}: {self.place}: {self.tensor}"


def constraints_at(program: Program, mesh: Mesh, sites: Sequence[Site], layout: Layout) -> list[Constraint]:
    """One for each line among `sites`, which are alike but for that."""
    lines = defaultdict(list)
    for site in sites:
        origin = program.nodes[site.node].origin
        lines[origin.source, origin.source.file, origin.is_backward].append(site)
    node, (shape, dtype) = program.nodes[sites[0].node], program.types[sites[0].value(program)]
    tensor, name = Tensor.bound(mesh, shape, layout, dtype), node.origin.equation.primitive.name
    return [
        Constraint(source, "backward" if is_backward else "forward", name, own[0].operand, tensor, tuple(own))
        for (source, _, is_backward), own in lines.items()
    ]


def merged(constraints: Iterable[Constraint]) -> list[Constraint]:
    """Those that read the same become one."""
    sites: defaultdict[Constraint, list[Site]] = defaultdict(list)
    for constraint in constraints:
        sites[constraint._replace(sites=())] += constraint.sites
    return [constraint._replace(sites=tuple(sorted(set(own)))) for constraint, own in sites.items()]


def specs_by_site(constraints: Iterable[Constraint]) -> dict[Site, PartitionSpec]:
    return {site: constraint.spec for constraint in constraints for site in constraint.sites}


def short_spec(tensor: Tensor) -> PartitionSpec:
    """Without trailing `None`s, so that it suits any rank."""
    entries = list(tensor.spec)
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)

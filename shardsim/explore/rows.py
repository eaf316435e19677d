"""What a sweep found, and its forms as a table."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardsim.cost.chips import Chip
from shardsim.cost.estimate import Estimate
from shardsim.errors import ShardsimError
from shardsim.layout.mesh import Mesh
from shardsim.planning.plan import FORMAT_VERSION, Plan
from shardsim.shown import Shown

_FIGURES = (
    "seconds",
    "compute",
    "memory_traffic",
    "exposed_communication",
    "bound",
    "mfu",
    "peak_memory",
    "fits",
)


class Row(NamedTuple):
    mesh: dict[str, int]
    plan: Plan
    estimate: Estimate

    def to_dict(self) -> dict[str, Any]:
        figures = {name: getattr(self.estimate, name) for name in _FIGURES}
        return {"mesh": self.mesh, **figures, "bytes_sent": self.plan.bytes_sent}

    def __repr__(self) -> str:
        return f"{Mesh(self.mesh)}: {self.estimate}"


class Rejected(NamedTuple):
    mesh: dict[str, int]
    reason: str
    row: Row | None = None
    """If it lacks only memory."""

    def to_dict(self) -> dict[str, Any]:
        return (self.row.to_dict() if self.row else {"mesh": self.mesh}) | {"reason": self.reason}


@dataclass(frozen=True, repr=False)
class Sweep(Sequence[Row], Shown):
    """The meshes that work, fastest first. The others are `rejected`, the nearest to fitting first."""

    name: str
    chip: Chip
    devices: int
    axes: tuple[str, ...]
    rows: tuple[Row, ...]
    rejected: tuple[Rejected, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if not self.rows and self.rejected and not isinstance(index, slice):
            nearest = self.rejected[0]
            raise IndexError(f"No mesh works. The nearest is {Mesh(nearest.mesh)}: {nearest.reason}.")
        return self.rows[index]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "name": self.name,
            "chip": self.chip.name,
            "devices": self.devices,
            "rows": [row.to_dict() for row in self.rows],
            "rejected": [out.to_dict() for out in self.rejected],
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_csv(self, rejected: bool = False) -> str:
        """One column for each axis, then the figures. With `rejected`, those follow, with their reasons."""
        columns, lines = self._table(rejected)
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_as_text, line) for line in [columns, *lines])
        return text.getvalue()

    def to_pandas(self, rejected: bool = False) -> Any:
        """The same table, as a `DataFrame`."""
        try:
            import pandas
        except ImportError:
            raise ShardsimError("to_pandas needs pandas. Install it, or use to_csv.") from None
        columns, lines = self._table(rejected)
        return pandas.DataFrame(lines, columns=columns)

    def _table(self, rejected: bool) -> tuple[list[str], list[list[Any]]]:
        names = [*_FIGURES, "bytes_sent", *["reason"] * rejected]
        records = [row.to_dict() for row in self.rows] + [out.to_dict() for out in self.rejected if rejected]
        axes = [f"mesh.{axis}" if axis in names else axis for axis in self.axes]
        return [*axes, *names], [[*record["mesh"].values(), *map(record.get, names)] for record in records]

    def __repr__(self) -> str:
        counts = f"{len(self.rows):,} meshes work, {len(self.rejected):,} do not"
        return "\n".join(
            [
                f"<Sweep of {self.name} on {self.devices:,} {self.chip.name}: {counts}>",
                *map(repr, self.rows[:5]),
            ]
        )


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

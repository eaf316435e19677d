"""What charts share: scales with round ticks, the frame around a plot, and bars."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from shardsim.views.pictures.drawing import ACCENT, INK, Drawing, label, note, stacked, table

Unit = Callable[[float], str]
_LEAST_LOGARITHMIC_RATIO = 2
_BAR_WIDTH = 160


class Scale(NamedTuple):
    low: float
    high: float
    ticks: Sequence[float]
    is_logarithmic: bool = False

    @staticmethod
    def linear(low: float, high: float) -> "Scale":
        span = high - low or 1
        power = 10 ** math.floor(math.log10(span / 5))
        step = next(n * power for n in (1, 2, 5, 10) if span / (n * power) <= 6)
        return Scale(low, low + span, [n * step for n in range(math.ceil(low / step), int(high / step) + 1)])

    @staticmethod
    def around(values: Sequence[float]) -> "Scale":
        """Logarithmic where a few large values would otherwise squash the rest."""
        low, high = min(values), max(values)
        if low <= 0 or high < _LEAST_LOGARITHMIC_RATIO * low:
            room = max(0.15 * (high - low), 0.05 * high)
            return Scale.linear(max(low - room, 0), high + room)
        margin = (high / low) ** 0.1
        low, high = low / margin, high * margin
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
        for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,)):
            ticks = [tick for power in powers for n in steps if low <= (tick := n * 10.0**power) <= high]
            if len(ticks) <= 9:
                break
        return Scale(low, high, ticks, is_logarithmic=True)

    def share(self, value: float) -> float:
        if self.is_logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def title(self, text: str) -> str:
        return text + " (log scale)" * self.is_logarithmic


class Plot:
    def __init__(self, width: float, height: float, across: Scale, up: Scale) -> None:
        self.width, self.height, self.across, self.up = width, height, across, up
        self.area = Drawing(width, height)
        for tick in up.ticks:
            self.area.line([(0, self.y(tick)), (width, self.y(tick))], opacity=0.12)
        self.area.line([(0, 0), (0, height), (width, height)], opacity=0.6)

    def x(self, value: float) -> float:
        return self.width * self.across.share(value)

    def y(self, value: float) -> float:
        return self.height * (1 - self.up.share(value))

    def labelled(self, across: tuple[str, Unit], up: tuple[str, Unit]) -> Drawing:
        """The plot with its ticks and titles."""
        whole, sides = Drawing(), {tick: note(up[1](tick)) for tick in self.up.ticks}
        left, top = 8 + max(side.width for side in sides.values()), 24
        whole.put(note(self.up.title(up[0])))
        whole.put(self.area, left, top)
        bottom = top + self.height
        for tick, side in sides.items():
            whole.put(side, left - 6, top + self.y(tick), 1, 0.5)
        for tick in self.across.ticks:
            x = left + self.x(tick)
            whole.line([(x, bottom), (x, bottom + 4)], opacity=0.6)
            whole.put(note(across[1](tick)), x, bottom + 5, 0.5)
        whole.put(note(self.across.title(across[0])), left + self.width / 2, bottom + 22, 0.5)
        return whole


def bars(title: str, amounts: Mapping[str, float], total: float, unit: Unit) -> Drawing:
    """A row for each amount above 0: its name, its share of `total` as a bar, and the figures."""

    def row(name: str, amount: float) -> list[Drawing]:
        bar, share = Drawing(_BAR_WIDTH, 12), min(amount / (total or 1), 1)
        bar.box(0, 0, _BAR_WIDTH, 12, fill=INK, opacity=0.08)
        bar.box(0, 0, max(_BAR_WIDTH * share, 1), 12, fill=ACCENT)
        return [label(name), bar, label(unit(amount)), note(f"{share:.0%}")]

    rows = [row(name, amount) for name, amount in amounts.items() if amount > 0]
    return stacked([label(title, "bold"), table(rows, (10, 3), [0, 0, 1, 1])], 4) if rows else Drawing()

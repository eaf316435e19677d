"""A plan's memory over its run, and where its time goes."""

import itertools

import numpy as np

from shardsim.cost.chips import Chip
from shardsim.cost.estimate import Estimate
from shardsim.cost.memory import Memory
from shardsim.views.pictures.axes import Plot, Scale, bars
from shardsim.views.pictures.drawing import ACCENT, INK, WARNING, Picture, beside, label, note, stacked
from shardsim.words import format_bytes, format_seconds

_WIDTH, _HEIGHT, _MOST_STRETCHES, _MOST_BARS = 720, 170, 360, 6


def memory_picture(memory: Memory, chip: Chip | None = None) -> Picture:
    """The chip's limit is drawn unless it is so far above that it would flatten the curve."""
    timeline = memory.timeline
    limit = chip.memory if chip and chip.memory < 2.5 * memory.peak else 0
    across = Scale.linear(0, len(timeline))
    across = across._replace(ticks=[tick for tick in across.ticks if tick == int(tick)])
    plot = Plot(_WIDTH, _HEIGHT, across, Scale.linear(0, 1.17 * max(memory.peak, limit)))
    # Each stretch shows its most, so that the peak is never missed.
    edges = np.linspace(0, len(timeline), min(len(timeline), _MOST_STRETCHES) + 1).astype(int)
    tops = np.maximum.reduceat(timeline, edges[:-1])
    curve = [
        (round(plot.x(edge), 1), round(plot.y(top), 1))
        for top, ends in zip(tops, itertools.pairwise(edges))
        for edge in ends
    ]
    plot.area.polygon([(0, _HEIGHT), *curve, (_WIDTH, _HEIGHT)], fill=ACCENT, opacity=0.25)
    plot.area.line(curve, ACCENT, weight=1.5)

    x, y = plot.x(int(timeline.argmax()) + 0.5), plot.y(memory.peak)
    plot.area.polygon([(x, y), (x - 5, y - 9), (x + 5, y - 9)], fill=INK)
    peak = f"peak {format_bytes(memory.peak)}" + f" at {memory.peak_source}" * bool(memory.peak_source)
    plot.area.put(label(peak, "bold"), x + (9 if x < _WIDTH / 2 else -9), y - 2, x >= _WIDTH / 2, 1)
    if limit:
        plot.area.line([(0, plot.y(limit)), (_WIDTH, plot.y(limit))], WARNING, weight=2, is_dashed=True)
    if chip:
        words = [label(f"{chip.name} limit", size=11), label(format_bytes(chip.memory), size=11)]
        words += [note("(off the chart)")] * (not limit)
        plot.area.put(stacked(words), _WIDTH + 8, plot.y(limit) if limit else 0, down=0.5 * bool(limit))
    chart = plot.labelled(("ops, in program order", "{:,.0f}".format), ("memory per device", format_bytes))
    parts = bars("At the peak", memory.parts, memory.peak, format_bytes)
    return Picture(stacked([chart, parts], 12), f"Memory per device over the run: {peak}")


def time_picture(estimate: Estimate) -> Picture:
    seconds = estimate.seconds
    head = f"{format_seconds(seconds)} on {estimate.chip.name}, "
    head += f"bound by {estimate.bound}, MFU {estimate.mfu:.0%}"
    parts = {
        "compute": estimate.compute,
        "memory traffic": estimate.memory_traffic,
        "exposed communication": estimate.exposed_communication,
    }
    lines = {
        source or "no line": spent
        for source, spent in itertools.islice(estimate.by_source.items(), _MOST_BARS)
    }
    exposed = dict(itertools.islice(estimate.by_collective.items(), _MOST_BARS))
    hidden = max(estimate.communication - estimate.exposed_communication, 0)
    left = [
        bars("By what the chip waits for", parts, seconds, format_seconds),
        bars("Exposed, by collective", exposed, seconds, format_seconds),
        *[note(f"Another {format_seconds(hidden)} of communication hides behind compute.")] * bool(hidden),
    ]
    columns = beside([stacked(left, 12), bars("By line", lines, seconds, format_seconds)], 36)
    return Picture(stacked([label(head, "bold", 13), columns], 10), f"The time of one call: {head}")

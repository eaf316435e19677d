"""Memory per device, by liveness."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from shardsim.cost.buffers import Copy, copies_of
from shardsim.cost.lifetimes import TICKS, lifetimes_of
from shardsim.cost.roles import computed_values
from shardsim.cost.sizes import local_bytes, once_per_plan
from shardsim.layout.tensor import Tensor
from shardsim.planning.plan import FORMAT_VERSION, Plan
from shardsim.program.graph import Argument, Program, Value
from shardsim.program.source import Source
from shardsim.shown import Shown
from shardsim.words import format_bytes

PARTS = ("arguments", "outputs", "activations", "gathered weights", "communication", "constants")
_POINTER_BYTES = 8
_MOST_LENT_SIZES = 12


class Buffer(NamedTuple):
    bytes: int
    part: str
    """One of `PARTS`."""
    name: str
    """An argument's path, or the op that makes it."""
    tensor: Tensor
    source: Source

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"tensor": str(self.tensor), "source": str(self.source)}


class Memory(Shown):
    """Bytes on one device. `parts` add up to `peak`."""

    peak: int
    arguments: int
    """As in XLA's `memory_analysis`, without those that the function never reads."""
    outputs: int
    """As in `memory_analysis`, with a pointer to each if there are several."""
    aliased: int
    """Of the outputs, those written over donated arguments."""
    timeline: np.ndarray
    """The most that is live during each of `plan.program.nodes`."""

    def __init__(self, plan: Plan) -> None:
        self._plan, program = plan, plan.program
        sizes, lifetimes = local_bytes(plan), lifetimes_of(program)
        results = list(program.body.results)
        self._overwriting = list(waits := _overwriting(plan))
        self.arguments = int(sizes[[argument.value for argument in _read_arguments(program)]].sum())
        self.outputs = int(sizes[results].sum()) + _POINTER_BYTES * len(results) * (len(results) > 1)
        self.aliased = int(sizes[self._overwriting].sum())
        self._constants = int(sizes[_stored_constants(program)].sum())

        own = sizes[lifetimes.stored]
        is_guest = (lifetimes.hosts != lifetimes.stored) & (own == sizes[lifetimes.hosts])
        is_output = np.isin(lifetimes.stored, results)
        self._own, self._copies = np.where(is_guest | is_output, 0, own), copies_of(plan)
        self._copies += filter(None, waits.values())
        spans = np.column_stack([lifetimes.starts, lifetimes.ends, self._own])
        copied = np.array([copy[:3] for copy in self._copies], float).reshape(-1, 3)
        spans = np.vstack([spans[self._own > 0], copied])
        is_fresh = is_output & ~np.isin(lifetimes.stored, self._overwriting)
        ticks = TICKS * max(len(program.nodes), 1)
        live = _live(spans, spans[:, 2], ticks) - _lent(
            spans, lifetimes.starts[is_fresh], own[is_fresh], ticks
        )
        live += self.arguments + self.outputs - self.aliased + self._constants
        self._tick = int(live.argmax())
        self.peak, self.timeline = int(live[self._tick]), live.reshape(-1, TICKS).max(1)

    @property
    def temporaries(self) -> int:
        """What the peak needs beyond the arguments and outputs."""
        return self.peak - self.arguments - self.outputs + self.aliased

    @property
    def peak_source(self) -> Source:
        """The line that is running at the peak."""
        nodes = self._plan.program.nodes
        return nodes[self._tick // TICKS].origin.source if nodes else Source()

    @functools.cached_property
    def by_argument(self) -> dict[str, int]:
        """By path, such as `params/blocks/0/q`."""
        sizes = local_bytes(self._plan)
        return {argument.path: int(sizes[argument.value]) for argument in _read_arguments(self._plan.program)}

    @functools.cached_property
    def live(self) -> tuple[Buffer, ...]:
        """Everything that is live at the peak, largest first."""
        plan, program, tick = self._plan, self._plan.program, self._tick
        lifetimes, computed = lifetimes_of(program), computed_values(program)

        def made(size: float, part: str, tensor: Tensor, index: int) -> Buffer:
            node = program.nodes[index]
            return Buffer(int(size), part, node.op.name, tensor, node.origin.source)

        defined = Source.of(program.traced.function) if program.traced else Source()
        found = [
            Buffer(size, "arguments", path, plan.arguments[path], defined)
            for path, size in self.by_argument.items()
        ]
        for value in _stored_constants(program):
            tensor = plan.tensor(value)
            found.append(Buffer(tensor.local_bytes, "constants", "constant", tensor, defined))
        for row in np.flatnonzero((lifetimes.starts <= tick) & (tick <= lifetimes.ends) & (self._own > 0)):
            tensor = plan.tensor(int(lifetimes.stored[row]))
            found.append(made(self._own[row], "activations", tensor, lifetimes.makers[row]))
        is_fresh = np.isin(lifetimes.stored, list(set(program.body.results) - set(self._overwriting)))
        for row in np.flatnonzero(is_fresh & (lifetimes.starts <= tick)):
            tensor = plan.tensor(int(lifetimes.stored[row]))
            found.append(made(tensor.local_bytes, "outputs", tensor, lifetimes.makers[row]))
        for copy in self._copies:
            if copy.start <= tick <= copy.end:
                is_weight = copy.is_gathered and copy.value not in computed
                is_output = copy.value in lifetimes.claims
                part = "gathered weights" if is_weight else "outputs" if is_output else "communication"
                found.append(made(copy.bytes, part, plan.tensor(copy.value, copy.layout), copy.node))
        return tuple(sorted(found, key=lambda buffer: -buffer.bytes))

    @functools.cached_property
    def parts(self) -> dict[str, int]:
        """The peak, by what it holds. Outputs count from the start, unless they are aliased or lent."""
        parts = dict.fromkeys(PARTS, 0)
        for buffer in self.live:
            parts[buffer.part] += buffer.bytes
        parts["outputs"] += self.peak - sum(parts.values())  # reserved, but not yet written
        return parts

    @property
    def activations(self) -> int:
        return self.parts["activations"]

    @property
    def gathered_weights(self) -> int:
        return self.parts["gathered weights"]

    def largest(self, count: int = 10) -> tuple[Buffer, ...]:
        return self.live[:count]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            **{name: getattr(self, name) for name in ("peak", "arguments", "outputs", "aliased")},
            "peak_source": str(self.peak_source),
            "parts": self.parts,
            "by_argument": self.by_argument,
            "largest": [buffer.to_dict() for buffer in self.largest()],
        }

    def __repr__(self) -> str:
        parts = ", ".join(f"{format_bytes(size)} {part}" for part, size in self.parts.items() if size)
        return f"<Memory: {format_bytes(self.peak)} per device at the peak: {parts}>"


@once_per_plan
def memory_of(plan: Plan) -> Memory:
    return Memory(plan)


def _live(spans: np.ndarray, amounts: np.ndarray | None, ticks: int) -> np.ndarray:
    """For each tick, the sum of `amounts` over the (start, end, bytes) rows that are live then."""
    starts, ends = spans[:, :2].astype(int).T
    changes = np.bincount(starts, amounts, ticks + 1) - np.bincount(ends + 1, amounts, ticks + 1)
    return np.cumsum(changes[:ticks], dtype=float)


def _lent(spans: np.ndarray, written: np.ndarray, sizes: np.ndarray, ticks: int) -> np.ndarray:
    """Until an output is `written`, XLA lends its buffer to one temporary at a time, largest first."""
    lent, taken = np.zeros((2, ticks))
    fitting = np.unique(spans[spans[:, 2] <= sizes.max(initial=0), 2])[::-1]
    for size in fitting[:_MOST_LENT_SIZES]:
        roomy = written[sizes >= size]
        free = len(roomy) - np.cumsum(np.bincount(roomy, minlength=ticks)) - taken
        placed = np.minimum(_live(spans[spans[:, 2] == size], None, ticks), free)
        lent, taken = lent + size * placed, taken + placed
    return lent


def _overwriting(plan: Plan) -> dict[Value, Copy | None]:
    """The outputs that take over a donated argument's buffer, which needs blocks of the same size.

    One that is ready before any such argument is dead comes with the copy in which it waits.
    """
    program, sizes, lifetimes = plan.program, local_bytes(plan), lifetimes_of(plan.program)
    read = {argument.value for argument in _read_arguments(program)}
    deaths: defaultdict[float, list[int]] = defaultdict(list)
    for argument, is_donated in zip(program.arguments, plan.donated):
        if is_donated and argument.value in read:
            deaths[sizes[argument.value]].append(lifetimes.last_read[argument.value])
    heirs: defaultdict[float, list[Value]] = defaultdict(list)
    for value in program.body.results if deaths else ():
        heirs[sizes[value]].append(value)
    found: dict[Value, Copy | None] = {}
    for size, ticks in deaths.items():
        served = heirs[size][: len(ticks)]  # as in jit, the first come first
        for value, death in zip(sorted(served, key=lifetimes.claims.__getitem__), sorted(ticks)):
            start = lifetimes.claims[value]
            found[value] = None
            if start <= death:
                found[value] = Copy(start, death, int(size), value, start // TICKS, plan.layout_of(value))
    return found


@Program.derives
def _read_arguments(program: Program) -> list[Argument]:
    read = {value for node in program.nodes for value in node.inputs}
    return [argument for argument in program.arguments if argument.value in read]


@Program.derives
def _stored_constants(program: Program) -> list[Value]:
    """The arrays that the function closes over. Other constants are worked out where they are read."""
    read = {value for node in program.nodes for value in node.inputs}
    arrays = {
        constant: value
        for value, constant in program.constants.items()
        if constant.literal is not None and constant.type.shape and value in read
    }
    return list(arrays.values())

"""Runs propagation over a whole program, in Shardy's order, which decides every conflict."""

import functools
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shardsim.errors import ShardingError
from shardsim.layout.axes import Axes, effective, replicated
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import resolve
from shardsim.planning.propagation.network import ROUNDS, Network, network_of
from shardsim.planning.propagation.offers import State, depends_on_sizes, spread
from shardsim.program.graph import Pin, Program, Value

Change = tuple[int, Value, int]
"""A link, the slot that it changed, and that slot's new state."""
Asked = tuple[int, tuple[int, ...], list[tuple[int, int]]]
"""A question, the states that it was asked about, and its answer."""
_MOST_RECORDINGS = 4


@dataclass(eq=False)
class Propagated:
    """States are numbered, since a program has many values but few distinct layouts."""

    states: list[State]
    initial: list[int]
    final: list[int]
    changes: list[Change]
    given: Mapping[Value, Pin]


def propagate(program: Program, mesh: Mesh, given: Mapping[Value, Pin]) -> Propagated:
    """`given` pins arguments and results; the program's constraints pin the rest."""
    network = network_of(program)
    pins = (
        {value: program.pins[source] for value, source in network.borrowed.items()}
        | program.pins
        | dict(given)
    )
    pinned: dict[Pin, State] = {}
    for value, pin in pins.items():
        if pin not in pinned:
            pinned[pin] = _pinned(pin, mesh, program, value)
    walk = _Walk(network, pinned.values())
    initial = network.ranks.copy()  # the open, replicated state of rank r has number r
    numbers = {pin: walk.number(state) for pin, state in pinned.items()}
    for value, pin in pins.items():
        initial[program.slots[value]] = numbers[pin]

    earlier = _recordings(program)
    for recording in [each for each in tuple(earlier) if each.initial == initial]:
        again = _Walk(network, pinned.values())
        if again.repeats(recording, mesh):
            return Propagated(again.states, initial, recording.final, recording.changes, given)
    state = initial.copy()
    for index in range(ROUNDS):
        walk.run_round(index, state)
    earlier.appendleft(_Recording(network, walk.states, initial, walk.asked, state, walk.changes))
    return Propagated(walk.states, initial, state, walk.changes, given)


@dataclass
class _Recording:
    """A walk sees the mesh only through its answers, so any mesh that gives the same ones ends alike."""

    network: Network
    states: list[State]
    initial: list[int]
    asked: list[Asked]
    final: list[int]
    changes: list[Change]

    def states_on(self, mesh: Mesh) -> list[State]:
        """With that mesh's axes of the same names. None of them, if any holds only part of an axis."""
        used = {axis for state in self.states for axes in (*state.layout, state.barred) for axis in axes}
        if not all(axis.is_whole and axis.name in mesh.shape for axis in used):
            return []
        resized = {axis: mesh.axis(axis.name) for axis in used}

        def same(axes: Axes) -> Axes:
            return tuple([resized[axis] for axis in axes])

        return [
            State(tuple(map(same, layout)), closed, same(barred)) for layout, closed, barred in self.states
        ]

    @functools.cached_property
    def asked_about_sizes(self) -> list[Asked]:
        return [
            (question, numbers, answer)
            for question, numbers, answer in self.asked
            if depends_on_sizes(self.network.questions[question], [self.states[n] for n in numbers])
        ]


@Program.derives
def _recordings(program: Program) -> deque[_Recording]:
    return deque(maxlen=_MOST_RECORDINGS)


def _pinned(pin: Pin, mesh: Mesh, program: Program, value: Value) -> State:
    try:
        layout = effective(resolve(pin.dims, mesh))
    except ShardingError as error:
        places = [f"argument {argument.path}" for argument in program.arguments if argument.value == value]
        places += [
            f"the {node.op.name} at {node.origin.source}" for node in program.nodes if value in node.outputs
        ]
        raise ShardingError(f"In the layout of {places[0] if places else 'a constant'}: {error}") from None
    return State(layout, frozenset(range(len(layout))) - pin.open, tuple(map(mesh.axis, sorted(pin.barred))))


class _Walk:
    def __init__(self, network: Network, pinned: Iterable[State]) -> None:
        self.network = network
        unsplit = [State(replicated(rank)) for rank in range(max(network.ranks, default=0) + 1)]
        self.states = list(dict.fromkeys([*unsplit, *pinned]))
        self.numbers = {state: number for number, state in enumerate(self.states)}
        self.answers: list[dict[tuple[int, ...], list[tuple[int, int]]]] = [{} for _ in network.questions]
        self.asked: list[Asked] = []
        self.changes: list[Change] = []
        self.left_due = bytearray()

    def number(self, state: State) -> int:
        if state not in self.numbers:
            self.numbers[state] = len(self.states)
            self.states.append(state)
        return self.numbers[state]

    def answer(self, question: int, numbers: tuple[int, ...]) -> list[tuple[int, int]]:
        """Which of the op's tensors change, and to which states."""
        before = tuple([self.states[number] for number in numbers])
        after = spread(self.network.questions[question], before)
        changes = [
            (position, self.number(State(layout, old.closed, old.barred)))
            for position, (old, layout) in enumerate(zip(before, after))
            if layout != old.layout
        ]
        self.answers[question][numbers] = changes
        self.asked.append((question, numbers, changes))
        return changes

    def repeats(self, recording: _Recording, mesh: Mesh) -> bool:
        """Whether this mesh gives every answer that was recorded. A few hundred stand for all the visits."""
        asked, resized = recording.asked, recording.states_on(mesh)
        if resized[: len(self.states)] == self.states:
            asked = recording.asked_about_sizes
            for state in resized:
                self.number(state)
        return all(self.answer(question, numbers) == answer for question, numbers, answer in asked)

    def run_round(self, index: int, state: list[int]) -> None:
        """Shardy queues every op, and pushes those around a change on top of that queue.

        Visiting an op for which nothing changed does nothing, so a cursor skips to the next that
        is `due`. Only ops behind the cursor have left the queue and can be pushed.
        """
        network, answers, log = self.network, self.answers, self.changes.append
        links, neighbours, asks = network.links, network.neighbours, network.asks[index]
        wakes = network.wakes[index]
        due = bytearray(map(max, wakes, self.left_due) if True in self.left_due else wakes)
        stack: list[int] = []
        cursor = -1

        def visit(link: int) -> None:
            _, slots, read = links[link]
            numbers = read(state)
            changes = answers[asks[link]].get(numbers)
            if changes is None:
                changes = self.answer(asks[link], numbers)
            for position, number in changes:
                slot = slots[position]
                state[slot] = number
                log((link, slot, number))
                for other in neighbours[slot]:
                    if not due[other] and asks[other] >= 0:
                        due[other] = True
                        if other <= cursor:
                            stack.append(other)

        outputs = range(len(due), len(links))
        for link in outputs:
            visit(link)
        while (cursor := due.find(True, cursor + 1)) >= 0:
            stack.append(cursor)
            while stack:
                link = stack.pop()
                due[link] = False
                visit(link)
        for link in outputs:
            visit(link)  # with the cursor back at -1, this only marks ops for the next round
        self.left_due = due

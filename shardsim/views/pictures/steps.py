"""One op, left to right: the given layouts, the reshards, the local work, and the psum."""

import textwrap
from collections.abc import Sequence

from shardsim.layout.axes import count
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.planning.step import Step, Tensors
from shardsim.views.blocks import abridged, names
from shardsim.views.moves import (
    AFTER,
    BEFORE,
    WHY_SHARED,
    WITHIN,
    Move,
    free_change,
    is_any_shared,
    looks_same,
    moves_of,
)
from shardsim.views.pictures.devices import DOWN, draw_groups, draw_mesh
from shardsim.views.pictures.drawing import (
    INK,
    Drawing,
    Picture,
    arrow,
    beside,
    framed,
    label,
    note,
    paragraph,
    stacked,
    table,
)
from shardsim.views.pictures.tensors import draw_tensor, legend
from shardsim.words import format_bytes, the_rest

_MOST_TENSORS, _MOST_MOVES = 5, 8


def _captions(moves: Sequence[Move]) -> list[Drawing]:
    captions = []
    for move in moves[:3]:
        collective = move.collective
        captions += [
            label(f"({move.number}) {collective.kind}", "bold", 11),
            note(format_bytes(collective.bytes_sent)),
        ]
    return captions + list(map(note, the_rest(len(moves), 3)))


def _change(before: Tensor, after: Tensor, moves: Sequence[Move]) -> Drawing:
    captions = _captions(moves) or [note(words) for words in textwrap.wrap(free_change(before, after), 8)]
    length = max(44, *(caption.width for caption in captions))
    return stacked([*captions, arrow(length, bool(moves))], 0, 0.5)


def _half(
    stages: tuple[Tensors, Tensors], titles: tuple[str, str, str], side: str, moves: Sequence[Move]
) -> tuple[Drawing, Drawing]:
    """The headings and the tensors on one side of the op. Two stages that agree are drawn once."""
    ours = [move for move in moves if move.place[0] == side]
    changes = bool(ours) or not all(map(looks_same, *stages))
    rows = []
    for at in abridged(len(stages[0]), _MOST_TENSORS):
        if at is None:
            rows.append([note(DOWN)] * (3 if changes else 1))
            continue
        before, after = stages[0][at], stages[1][at]
        rows.append([draw_tensor(before)])
        if changes:
            rows[-1] += [
                _change(before, after, [move for move in ours if move.place[1] == at]),
                draw_tensor(after),
            ]
    words = titles if changes else (f"{titles[0]} = {titles[2]}",)
    headings = [label(word.upper(), "faint", 11) for word in words]
    widths = [max(cell.width for cell in column) for column in zip(headings, *rows)]
    spacers = [Drawing(width, 0) for width in widths]
    aligns = [0, 0.5, 0]
    return table([spacers, headings], (12, 0), aligns), table([spacers, *rows], (12, 14), aligns)


def _work(step: Step, moves: Sequence[Move]) -> Drawing:
    def shapes(tensors: Tensors) -> list[Drawing]:
        shown = abridged(len(tensors), _MOST_TENSORS)
        return [note(DOWN if at is None else f"[{names(tensors[at].local_shape)}]") for at in shown]

    inner = _captions([move for move in moves if move.place[0] == WITHIN])
    lines = [label(step.op, "bold", 13), *shapes(step.inputs), note("↓"), *shapes(step.outputs), *inner]
    box = framed(stacked(lines, 0, 0.5), 8, stroke=INK, weight=1.5)
    return beside([arrow(18), box, arrow(18)], 2, 0.5)


def _explained(move: Move, mesh: Mesh) -> Drawing:
    head = beside([label(f"({move.number}) {move.name}", "bold"), label(move.cost(mesh.size))], 10)
    groups = draw_groups(mesh, move.axes) if move.group == count(move.axes) else Drawing()
    return stacked([head, groups, paragraph(move.collective.reason, 110)], 4)


def step_picture(step: Step) -> Picture:
    mesh, moves = step.plan.mesh, moves_of(step)
    finish = "psum" if any(tensor.reduction == "sum" for tensor in step.outputs) else "reshard"
    if any(tensor.reduction not in (None, "sum") for tensor in step.outputs):
        finish = "reduce"
    columns = [
        _half((step.given, step.inputs), ("given", "reshard", "needed"), BEFORE, moves),
        (label("LOCAL WORK", "faint", 11), _work(step, moves)),
        _half((step.outputs, step.results), ("computed", finish, "result"), AFTER, moves),
    ]
    flow = table(list(zip(*columns)), (8, 14))
    flow.line([(0, 20), (flow.width, 20)], opacity=0.25)
    explained = [_explained(move, mesh) for move in moves[:_MOST_MOVES]] or [label("Nothing is sent.")]
    explained += map(note, the_rest(len(moves), _MOST_MOVES, "collectives"))
    explained += [paragraph(f"Caution: {step.doubt}", 100)] if step.doubt else []
    explained += [note(WHY_SHARED)] * is_any_shared(step, moves)
    below = beside([draw_mesh(mesh, 8 if mesh.size <= 16 else 4), stacked(explained, 12)], 36)
    below.line([(0, -10), (max(flow.width, below.width), -10)], opacity=0.25)
    marks = legend([*step.given, *step.inputs, *step.outputs, *step.results])
    return Picture(stacked([flow, stacked([below, marks], 10)], 22), repr(step))

"""Every small halo exchange delivers all that each device's view needs."""

import itertools

import pytest

from shardsim.layout.axes import Axis, ceil_div, count
from shardsim.planning.resharding.halos import halo
from shardsim.planning.resharding.hops import View


def held_after(hop, piece, size):
    held = set(range(piece * size, (piece + 1) * size))
    for turn in hop.rounds:
        for sender in (sender for sender, receiver in turn.pairs(count(hop.axes)) if receiver == piece):
            held.update(range(sender * size + turn.start, sender * size + turn.stop))
    return held


@pytest.mark.parametrize("pieces", [2, 3, 4, 6])
def test_views_are_complete(pieces):
    cases = itertools.product((1, 2, 5, 12), range(-11, 8), (1, 2, 3, 6), (0, 1, 4), (1, 2), (pieces, 1, 2))
    for length, start, step, overlap, dilation, active in cases:
        size, view = ceil_div(length, pieces), View(start, step, step + overlap, dilation)
        hop = halo(0, (Axis("x", pieces),), length, (size,), view, active=active)
        for piece in range(active):
            positions = range(start + piece * step, start + piece * step + view.width)
            needed = {at // dilation for at in positions if at % dilation == 0} & set(range(length))
            assert needed <= held_after(hop, piece, size), (length, view, active, piece)


@pytest.mark.parametrize("pieces", [2, 3, 8])
def test_rolls_are_complete(pieces):
    for length, shift in itertools.product((1, 2, 5, 12, 26), range(-3, 27)):
        size = ceil_div(length, pieces)
        hop = halo(0, (Axis("x", pieces),), length, (size,), View(-shift, size, size, is_cyclic=True))
        for position in range(length):
            assert (position - shift) % length in held_after(hop, position // size, size), (length, shift)

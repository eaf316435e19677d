"""Every small halo exchange delivers all that each device's view needs."""

import itertools

import pytest

from shardsim.layout.axes import Axis, ceil_div
from shardsim.planning.resharding.halos import halo
from shardsim.planning.resharding.hops import View


def held_after(hop, piece, size):
    held = set(range(piece * size, (piece + 1) * size))
    for turn in hop.rounds:
        senders = [sender for sender, receiver in turn.pairs or () if receiver == piece]
        for sender in senders if turn.pairs else [piece + turn.distance]:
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

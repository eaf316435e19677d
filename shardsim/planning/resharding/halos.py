"""Schedules the permutes that bring each device the part of its view that others hold."""

from collections import deque

from shardsim.layout.axes import Axes, Shape, ceil_div, count
from shardsim.planning.resharding.hops import Halo, Round, View


def halo(
    dim: int,
    axes: Axes,
    length: int,
    block: Shape,
    view: View,
    padding: str = "sum",
    active: int | None = None,
) -> Halo:
    """Only the first `active` pieces need their view."""
    pieces, size = count(axes), block[dim]
    if view.is_cyclic:
        rounds = _round_the_ring(-view.start % length, size, length, pieces)
    elif _reaches_far(view, size, active or pieces):
        rounds = _point_to_point(view, size, length, active or pieces)
    else:
        rounds = _from_neighbours(view, size, pieces, active or pieces)
    return Halo(dim, axes, length, block, view, tuple(rounds), padding)


def is_worth_it(view: View, size: int, pieces: int) -> bool:
    """XLA gathers instead once the halos come to about the whole dimension."""
    if _reaches_far(view, size, pieces):
        return 2 * ceil_div(view.width, view.dilation) < pieces * size
    left, right = _overhangs(view, size, pieces)
    most_left, most_right = max(left[1:], default=0), max(right[:-1], default=0)
    return most_left + most_right + size < size * pieces or max(most_left, most_right) <= size


def _needed(view: View, piece: int) -> tuple[int, int]:
    """The range of the undilated tensor in one piece's view."""
    first = view.start + piece * view.step
    before, after = view.unread
    return ceil_div(first + before, view.dilation), ceil_div(first + view.width - after, view.dilation)


def _overhangs(view: View, size: int, pieces: int) -> tuple[list[int], list[int]]:
    """How far views reach past their own blocks. Without dilation that is linear, so the ends suffice."""
    sampled = range(pieces) if view.dilation > 1 or pieces < 5 else (0, 1, pieces - 2, pieces - 1)
    ranges = [(piece * size, *_needed(view, piece)) for piece in sampled]
    return [own - first for own, first, _ in ranges], [last - own - size for own, _, last in ranges]


def _reaches_far(view: View, size: int, pieces: int) -> bool:
    left, right = _overhangs(view, size, pieces)
    return max(*left, *right) > 2 * ceil_div(view.width, view.dilation)


def _from_neighbours(view: View, size: int, pieces: int, active: int) -> list[Round]:
    """Every device receives the same ranges of its neighbours, enough for whichever reaches furthest."""
    left, right = _overhangs(view, size, active)
    lowest, highest = -max(left), size + max(right)
    first = -max(left[1:], default=0)
    last = size + max(right if active < pieces else right[:-1], default=0)
    rounds = []
    for distance in (
        range(max(lowest // size, 1 - pieces), min(ceil_div(highest, size), pieces)) if size else ()
    ):
        start = max(distance * size, first if distance < 0 else lowest)
        stop = min((distance + 1) * size, highest if distance < 0 else last)
        if distance and start < stop:
            rounds.append(Round(start - distance * size, stop - distance * size, distance))
    return rounds


def _round_the_ring(shift: int, size: int, length: int, pieces: int) -> list[Round]:
    """A roll. If the last block is padded, what wraps round must skip that, so XLA rolls twice."""
    ring = ceil_div(length, size)
    rounds = []
    for amount in dict.fromkeys([shift, (shift - length) % (ring * size)] if shift else []):
        far, cut = ceil_div(amount, size), -amount % size
        for distance, start, stop in ((far, cut, size), (far - 1, 0, cut)):
            # A permute that goes full circle is dropped only if every device is in it.
            if start < stop and distance % pieces:
                rounds.append(Round(start, stop, -distance, ring))
    return rounds


def _point_to_point(view: View, size: int, length: int, active: int) -> list[Round]:
    """Each device is sent just what it needs, in as few rounds as one message per device allows."""
    wanted: dict[int, list[tuple[int, int, int, int]]] = {}
    for piece in range(active):
        first, last = _needed(view, piece)
        position = max(first, 0)
        while position < min(last, length):
            sender, start = divmod(position, size)
            stop = min(size, start + last - position, length - sender * size)
            if sender != piece:
                wanted.setdefault(sender, []).append((position - first, piece, start, stop))
            position += stop - start
    queues = {sender: deque(sorted(wanted[sender])) for sender in sorted(wanted)}
    rounds = []
    while queues := {sender: queue for sender, queue in queues.items() if queue}:
        senders: dict[int, int] = {}
        low, high = size, 0
        for sender, queue in queues.items():
            _, receiver, start, stop = queue[0]
            is_at_other_end = (low > stop and (high, start) == (size, 0)) or (
                high < start and (low, stop) == (0, size)
            )
            if not senders or not (receiver in senders or is_at_other_end):
                senders[receiver], low, high = sender, min(low, start), max(high, stop)
                queue.popleft()
        rounds.append(
            Round(low, high, listed=tuple((sender, receiver) for receiver, sender in senders.items()))
        )
    return rounds

"""Keeps Python's cycle collector from walking the same large graphs again and again."""

import contextlib
import gc
from collections.abc import Iterator

_NEW_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
_LARGE_GRAPH = 100_000
_FROZEN_BY_PYTHON = 1_000
_last_aged_at = -1
"""How many full collections there had been when objects last skipped the young generations."""


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """At the usual pace, collections take a fifth of a large prediction, and free almost nothing."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and _NEW_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if usual[0] != _NEW_OBJECTS_BETWEEN_COLLECTIONS:  # else another thread, or a caller, restores it
            _age_large_graph()
            gc.set_threshold(*usual)


def _age_large_graph() -> None:
    """A new graph would be walked twice on its way to the oldest generation. Thawing puts it there at once.

    Only one graph takes this way between two full collections, so that garbage cannot pile up unseen.
    """
    global _last_aged_at
    full_collections = gc.get_stats()[-1]["collections"]
    is_due = gc.get_count()[0] > _LARGE_GRAPH and full_collections > _last_aged_at
    if is_due and gc.get_freeze_count() < _FROZEN_BY_PYTHON:  # what the user froze must stay frozen
        _last_aged_at = full_collections
        gc.freeze()
        gc.unfreeze()

"""Keeps Python's cycle collector from walking the same large graphs again and again."""

import contextlib
import gc
from collections.abc import Iterator

_NEW_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """At the usual pace, collections take a fifth of a large prediction, and free almost nothing."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and _NEW_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if usual[0] != _NEW_OBJECTS_BETWEEN_COLLECTIONS:  # else another thread, or a caller, restores it
            gc.set_threshold(*usual)

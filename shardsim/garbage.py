"""Keeps Python's cycle collector from walking the same large graphs again and again."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_NEW_OBJECTS_BETWEEN_COLLECTIONS = 3_000_000
_LARGE_GRAPH = 100_000
_FROZEN_BY_PYTHON = 1_000


class _Pace:
    """The collector is the process's, so the first caller slows it and the last restores it."""

    def __init__(self) -> None:
        self._lock, self._callers, self._usual = threading.Lock(), 0, gc.get_threshold()
        self._last_aged_at = -1

    @contextlib.contextmanager
    def slowed(self) -> Iterator[None]:
        """At the usual pace, collections take a fifth of a large prediction, and free almost nothing."""
        with self._lock:
            if not self._callers:
                self._usual = gc.get_threshold()
                gc.set_threshold(self._usual[0] and _NEW_OBJECTS_BETWEEN_COLLECTIONS)
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._age_large_graph()
                    gc.set_threshold(*self._usual)

    def _age_large_graph(self) -> None:
        """A new graph would be walked twice on its way to the oldest generation. Thawing puts it there.

        Only one graph takes this way between two full collections, so that garbage cannot pile up unseen.
        """
        if gc.get_count()[0] < _LARGE_GRAPH or gc.get_freeze_count() > _FROZEN_BY_PYTHON:
            return  # what the user froze must stay frozen
        if (full_collections := gc.get_stats()[-1]["collections"]) > self._last_aged_at:
            self._last_aged_at = full_collections
            gc.freeze()
            gc.unfreeze()


collecting_rarely = _Pace().slowed

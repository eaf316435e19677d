import gc
import weakref

import pytest

from shardsim import garbage


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture(autouse=True)
def after_a_full_collection():
    gc.collect()


def large_graph():
    with garbage.collecting_rarely():
        return [[] for _ in range(200_000)], weakref.ref(Cycle())


def test_the_users_thresholds_are_restored():
    before = gc.get_threshold()
    large_graph()
    assert gc.get_threshold() == before


def test_callers_may_leave_in_any_order():
    before, (first, second) = gc.get_threshold(), (garbage.collecting_rarely() for _ in range(2))
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert gc.get_threshold() != before
    second.__exit__(None, None, None)
    assert gc.get_threshold() == before


def test_only_one_graph_skips_the_young_generations_between_full_collections():
    (_, first), (_, second) = large_graph(), large_graph()
    gc.collect(1)
    assert second() is None
    gc.collect()
    assert first() is None


def test_what_the_user_froze_stays_frozen():
    gc.freeze()
    try:
        large_graph()
        assert gc.get_freeze_count() > 10_000
    finally:
        gc.unfreeze()

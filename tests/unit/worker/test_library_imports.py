import gc
import weakref

import pytest

from latebloom.worker.library_imports import collector_paused


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture(autouse=True)
def collector():
    gc.unfreeze()
    yield
    gc.unfreeze()
    gc.enable()


def test_collection_goes_on_afterwards_even_after_an_error():
    with pytest.raises(ImportError), collector_paused():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()


@pytest.mark.slow
def test_garbage_from_before_and_meanwhile_is_still_freed():
    before = weakref.ref(Cycle())
    with collector_paused():
        meanwhile = weakref.ref(Cycle())
    gc.collect()
    assert before() is None and meanwhile() is None


def test_a_collector_that_was_off_stays_off():
    gc.disable()
    with collector_paused():
        pass
    assert not gc.isenabled()


def test_what_was_frozen_stays_frozen():
    gc.freeze()
    with collector_paused():
        pass
    assert gc.get_freeze_count()

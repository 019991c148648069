"""The property tests of odd text and values, on many more seeds."""

import pytest

from latebloom.storage.store import Store
from latebloom.tracking.location import locate_tracker
from latebloom.tracking.mlflow_sync import MlflowSync
from support.odd_text import go_through_everything, odd_sweep, read_or_refuse

pytestmark = [pytest.mark.slow, pytest.mark.faults]


@pytest.mark.parametrize("start", range(1000, 3000, 1000))
def test_a_mangled_file_is_read_or_refused(tmp_path, start):
    taken = sum(read_or_refuse(tmp_path, seed) for seed in range(start, start + 1000))
    assert 100 < taken < 900


@pytest.mark.parametrize("start", range(10, 40, 10))
def test_odd_sweeps_go_from_check_to_the_report_and_sync(tmp_path, start):
    tracker = locate_tracker(Store(tmp_path), None)
    states = [
        go_through_everything(tmp_path, odd_sweep(seed), MlflowSync(tracker)) for seed in range(start, start + 10)
    ]
    assert states.count(None) <= 3

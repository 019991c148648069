"""No text or value in a sweep file, a parameter, a metric's name or an error gives a traceback anywhere."""

import pytest

from latebloom.storage.store import Store
from latebloom.tracking.location import locate_tracker
from latebloom.tracking.mlflow_sync import MlflowSync
from support.odd_text import LATIN_1_NAME, go_through_everything, odd_sweep

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


def synced(folder, keys):
    return go_through_everything(folder, keys, MlflowSync(locate_tracker(Store(folder), None)))


@pytest.mark.parametrize("seed", range(4))
def test_an_odd_sweep_goes_from_check_to_the_report_and_sync(folder, seed):
    assert synced(folder, odd_sweep(seed))


def test_an_error_that_names_a_latin_1_file_is_shown_with_an_escape(folder):
    keys = {
        "name": "latin",
        "task": "support.echo_tasks:Echo",
        "task_args": {"message": LATIN_1_NAME, "how": "raise"},
        "params": {"lr": {"grid": [0.01, 0.1]}},
        "loop": {"epochs": 1},
        "tracking": {"model": False},
    }
    failed = synced(folder, keys).trials["t0002"]
    assert r"caf\udce9.png" in failed.detail
    assert r"caf\udce9.png" in failed.traceback

import shutil

import pytest

from latebloom.storage.store import Store
from latebloom.tracking.location import locate_tracker


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Making MLflow's tables takes seconds."""
    from latebloom.tracking.client import open_client

    tracker = locate_tracker(Store(tmp_path_factory.mktemp("empty")), None)
    open_client(tracker)
    return tracker.database


@pytest.fixture
def dir(tmp_path, empty_database):
    shutil.copy(empty_database, tmp_path)
    return tmp_path

"""What the user is told of MLflow, and when."""

from types import SimpleNamespace

import pytest

from latebloom.cli.options import command_for
from latebloom.errors import InputError
from latebloom.storage.store import Store
from latebloom.tracking import sync_watch
from latebloom.tracking.location import Tracker, locate_tracker
from latebloom.tracking.sync_watch import SyncWatch


@pytest.mark.parametrize(
    "uri",
    [
        "https://me:hunter2@host/mlflow",
        "https://hunter2@host",
        "https://me:a@b/c hunter2@host",
        "https://me:hunter%32@host",
        "postgresql+psycopg2://me:hunter2@host/db",
        "postgresql://host/db?user=me&password=hunter2",
        "postgresql://host/db?password=a@hunter2",
    ],
)
def test_no_message_holds_the_password(uri):
    tracker = Tracker(uri, None)
    secret = next(each for each in ("a@b/c hunter2", "a@hunter2", "hunter2", "hunter%32") if each in uri)
    explained = tracker.explain(OSError(f"{uri}/api failed, as {secret} is wrong"))
    for text in (tracker.shown, explained, command_for("ui", "s", "runs", uri)):
        assert "host" in text and "hunter" not in text


def test_nor_a_token_nor_the_password_of_an_address_that_is_refused(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "hunter2")
    assert Tracker("http://host", None).explain(OSError("bad token hunter2")) == "bad token ***"
    for uri in ("htp://me:hunter2@host", "me:hunter2@host:5000"):
        with pytest.raises(InputError) as raised:
            locate_tracker(Store("runs"), uri)
        assert "hunter2" not in str(raised.value)


def test_a_path_with_an_at_sign_is_shown_whole():
    assert Tracker("sqlite:////home/a@b/mlflow.db", None).shown == "sqlite:////home/a@b/mlflow.db"


def test_each_outage_is_told_once_and_so_is_a_call_that_hangs(monkeypatch):
    clock, said = SimpleNamespace(now=1.0), []
    monkeypatch.setattr(sync_watch, "time", SimpleNamespace(monotonic=lambda: clock.now))
    watch = SyncWatch(Tracker("http://host", None), said.append, said.append)
    for problem in (None, "refused", "refused", None):
        watch.begin()
        watch.end(problem, None, report=True)
    assert len(said) == 2 and "refused" in said[0] and "caught up" in said[1]
    watch.begin()
    for _ in range(3):  # slow, but answering
        clock.now += 20
        watch.check(is_uploading=False)
        watch.heard()
    assert len(said) == 2
    for _ in range(3):
        clock.now += 20
        watch.check(is_uploading=False)
    assert len(said) == 3 and "has not answered" in said[2]

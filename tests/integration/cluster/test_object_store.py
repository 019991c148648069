"""Results on S3 and a remote MLflow: real servers, on loopback."""

import json
import os
import signal
import time
import uuid
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from latebloom.errors import InputError
from latebloom.storage import lease, store
from latebloom.storage.checkpoints import read_file, read_manifest, write_checkpoint
from latebloom.storage.store import Store
from latebloom.tracking import artifacts
from latebloom.training import held_tensors
from latebloom.training.checkpoints import deserialize, load_checkpoint
from support.checks import assert_whole, curves, mlflow_runs
from support.frozen_tasks import Tuned
from support.frozen_writers import store_at_once, tensors_of
from support.loop_tasks import fit, same
from support.nodes import Command, living, wait_until
from support.servers import BIN, serving_mlflow

pytestmark = [pytest.mark.slow, pytest.mark.faults, pytest.mark.timeout(1200)]


@pytest.fixture
def mlflow_server(tmp_path):
    with serving_mlflow(tmp_path, tmp_path / "artifacts") as uri:
        yield uri


def test_a_sweep_on_s3_survives_its_driver_and_uploads_its_winner(bucket, mlflow_server, project, tmp_path, request):
    def start(program, *arguments):
        command = Command([BIN / program, *arguments], os.environ, project.folder)
        request.addfinalizer(command.kill_family)
        return command

    def status():
        shown = start("latebloom", "status", "line", "--dir", project.dir, "--json")
        assert shown.wait() == 0, shown.output
        return json.loads(shown.output)["status"]

    project.dir = f"{bucket}/my runs"
    command = project.command("--tracking-uri", mlflow_server, "search.concurrency=1")
    project.crawl()
    first = start(*command)
    first.until(project.crawling, "a trial had reached epoch 5")
    second = start(*command)
    assert second.wait() == 2 and "already in use by process" in second.output, second.output
    assert status() == "running"

    family = first.family()
    first.signal(signal.SIGKILL)
    first.wait()
    assert status() == "interrupted"
    project.hurry()
    again = start(*command)
    again.until(lambda: len(project.starts()) > 1, "a trial had resumed")
    family += again.family()
    assert again.wait() == 0, again.output
    assert again.output.count("Warning") == again.output.count("Warning: params.copy has no effect"), again.output
    assert sorted(begun["epoch"] for begun in project.starts()) == [0, 0, 4]
    rows = assert_whole(project.dir, "line", mlflow_server, trials=2)
    one, other = curves(project.dir, "line").values()
    assert one == other
    assert status() == "finished"
    wait_until(lambda: not living(family), lambda: f"these to end: {[p.cmdline() for p in living(family)]}", 90)

    client, parent, children = mlflow_runs(project.dir, "line", mlflow_server)
    for row in rows:
        run = children[row["trial"]].info.run_id
        copy = Path(client.download_artifacts(run, "checkpoints", str(tmp_path / run)))
        assert json.loads((copy / "manifest.json").read_text())["best"] == row["checkpoint"]
        if row["trial"] == parent.data.tags["winner"]:
            assert (copy / "best/model.pt").read_bytes() == Store(row["checkpoint"]).read("model.pt")
        else:
            assert not (copy / "best").exists()

    rebuilt = start("latebloom", "sync", "line", "--dir", project.dir)
    assert rebuilt.wait() == 0, rebuilt.output
    assert_whole(project.dir, "line", trials=2)


def test_a_large_file_is_read_in_one_request(bucket, s3):
    content = os.urandom(3_000_000)
    Store(bucket).write("model.pt", content)
    assert Store(bucket).read("model.pt") == content
    assert s3.output.count(f"GET /{bucket.removeprefix('s3://')}/model.pt") == 1


def test_a_bucket_that_does_not_exist_is_bad_input(s3):
    with pytest.raises(InputError, match="cannot write in s3://missing/runs"), lease.Lease(Store("s3://missing/runs")):
        pass


@pytest.fixture
def folder(bucket, monkeypatch):
    """Where every lease seems to be held from another machine."""
    monkeypatch.setattr(lease, "_machine", lambda: uuid.uuid4().hex)
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 1.0)
    return Store(bucket)


def test_a_live_owner_on_another_machine_keeps_the_lease(folder):
    with lease.Lease(folder) as owner:
        with pytest.raises(lease.Held), lease.Lease(folder):
            pass
        assert lease.is_held(folder) and not owner.lost
    assert not lease.is_held(folder)


def test_a_silent_owner_loses_the_lease_and_finds_out(folder, monkeypatch):
    with lease.Lease(folder) as stalled:
        monkeypatch.setattr(stalled, "_write", lambda: None)
        time.sleep(2)
        successor = lease.Lease(folder).__enter__()
        wait_until(lambda: stalled.lost, "the first owner to notice", 30)
    assert lease.is_held(folder) and not successor.lost
    successor.__exit__()


def test_frozen_weights_and_large_files_are_streamed_to_and_from_a_bucket(bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_UPLOADING_BYTES", 2**23)
    sweep = Store(bucket) / "s"
    assert store_at_once(sweep, [tensors_of(range(3), size=4_000_000)] * 2) < 12_001_000
    large = torch.arange(6_000_000.0)
    write_checkpoint(sweep, {"model.pt": partial(torch.save, large)}, {})
    assert torch.equal(deserialize(read_file(sweep, read_manifest(sweep), "model.pt")), large)

    straight = fit(Tuned(), epochs=2)
    fit(Tuned(), epochs=1, dir=bucket, save_frozen=False)
    monkeypatch.setattr(Tuned, "base", 1)
    held_tensors._by_content.clear()
    with pytest.warns(UserWarning, match="other frozen weights"):
        resumed = fit(Tuned(), epochs=2, dir=bucket, save_frozen=False)
    same(resumed.model.state_dict(), straight.model.state_dict())

    repository = LocalArtifactRepository(str(tmp_path))
    client = SimpleNamespace(
        log_artifact=lambda _, *given: repository.log_artifact(*given),
        list_artifacts=lambda _, path: repository.list_artifacts(path),
    )
    artifacts.publish(
        client, SimpleNamespace(id="r", artifact_uri=str(tmp_path)), {"best": f"{bucket}/epoch_2"}, "best"
    )
    held_tensors._by_content.clear()
    same(load_checkpoint(Store(tmp_path / "checkpoints/best"))[1]["model"], straight.model.state_dict())

"""A browser follows the printed links during and after a search, and finds what the record says."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import latebloom as lb
from latebloom.config.sweep_file import read_sweep
from latebloom.results.report.page import write_report
from latebloom.storage.events import SweepClosed, SweepOpened, TrialEnded, TrialSampled, TrialStarted, WinnerTested
from latebloom.storage.journal import Journal
from latebloom.storage.lease import Lease
from support.checks import mlflow_runs
from support.commands import SUPPORT, Command, run, wait_for
from support.pages import links_in, mlflow_column, ranked_rows
from support.searches import search_locally
from support.servers import serving_mlflow
from support.tracking import evaluated, invent, sync_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
STATE = "tags.`trial state`"


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(SUPPORT / "watched_project", tmp_path / "project")


def expected_order(dir):
    """From the evaluations alone: the highest value, then the soonest, then the oldest. Errors come last."""

    def key(trial):
        values = [row["val/accuracy"] for row in trial.history]
        best = max(values, default=None)
        return (
            trial.reason == "error" or not values,
            not values,
            -(best or 0),
            values and values.index(best),
            trial.name,
        )

    return sorted(lb.load("watched", dir).trials, key=key)


def state_of(trial):
    return {"max_epochs": "completed"}.get(trial.reason, trial.reason or trial.state)


def assert_report_shows(page, trials):
    """`page` may be a frame."""
    rows = page.locator(".trials tr:has(td)").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(c => c.textContent))"
    )
    headings = page.locator(".trials").first.locator("th").all_text_contents()
    assert len(rows) == len(trials)
    for cells, trial in zip(rows, trials, strict=True):
        shown = dict(zip(headings, cells, strict=True))
        assert (shown["trial"], shown["state"]) == (trial.name, state_of(trial))
        assert shown["val/accuracy"] == ("" if trial.best_value is None else f"{trial.best_value:g}")
        assert float(shown["lr"]) == pytest.approx(trial.params["lr"], rel=1e-3)
        assert re.search(r"encoder-\w-", shown["encoder"])[0] in trial.params["encoder"]
        assert bool(shown["momentum"]) == (trial.params["optimizer"] == "sgd")


def assert_mlflow_shows(page, link, trials, first):
    def is_synced():
        page.goto("about:blank")
        page.goto(link)
        return ranked_rows(page) == [trial.name for trial in trials] and mlflow_column(page, STATE) == states

    states = [f"★ {first}, {state_of(trials[0])}", *map(state_of, trials[1:])]
    page.set_viewport_size({"width": 1280, "height": 1500})
    wait_for(is_synced, 60)
    values = mlflow_column(page, "metrics.`best/val/accuracy`")
    assert [None if text == "-" else float(text) for text in values] == [trial.best_value for trial in trials]
    state, table = (page.locator(each).first.bounding_box() for each in (f".ag-row [col-id='{STATE}']", ".ag-root"))
    assert state["x"] + state["width"] <= table["x"] + table["width"]


def test_the_links_that_are_printed_before_any_result_hold_during_and_after_the_search(project, page):
    dir = project / "runs"
    for gate in ("start", "middle"):
        (project / gate).touch()
    with Command("run", "sweep.yaml", cwd=project, env={"GATES": str(project)}) as search:
        offered = wait_for(lambda: re.search(r"To watch it, open (.*), or run: latebloom (.*)\n", search.output))
        with Command(*shlex.split(offered[2]), "--port", 0, cwd=project) as server:
            wait_for(lambda: "Ctrl-C" in server.output or server.process.poll() is not None)
            links = links_in(server.output)
            assert list(links) == ["report", "table", "curves", "verdict"] and "viewStateShareKey" in links["table"]
            report = page.context.new_page()  # It is never loaded again but by itself.
            report.set_default_timeout(200_000)
            report.goto(links["report"])
            assert report.inner_text("#verdict") == "No trial has a usable val/accuracy yet."
            early = page.context.new_page()
            early.goto(links["table"])
            early.get_by_text("Ranked trials").first.wait_for()

            (project / "start").unlink()
            report.locator("#training", has_text="t0017").wait_for()
            report.locator("#status", has_not_text="saving").wait_for()
            with report.expect_event("load"):  # The next five seconds are ours.
                trials = expected_order(dir)
            assert_report_shows(report, trials)
            assert "17 of 24" in report.inner_text("#spending") and "left" in report.inner_text("#time-left")
            assert_mlflow_shows(page, links["table"], trials, "leader")
            wait_for(lambda: "<td>t0017</td><td>0 of 8</td>" in Path(offered[1]).read_text())
            wait_for(lambda: re.search(r"1 running.* left\.", search.output))

            (project / "middle").unlink()
            assert search.finish() == 0
            trials = expected_order(dir)
            values = [trial.best_value for trial in trials]
            assert len(set(values[:8])) < 8 and values[0] < max(filter(None, values))  # ties, and a crashed best
            report.locator("#status", has_text="Finished.").wait_for()
            assert_report_shows(report, trials)
            listed = json.loads(run("status", "watched", "--json", cwd=project)[1])["trials"]
            assert [row["trial"] for row in listed] == [trial.name for trial in trials]
            assert report.locator(".error").count() == 2
            for width in (1280, 390):
                report.set_viewport_size({"width": width, "height": 900})
                assert report.evaluate("document.documentElement.scrollWidth") <= width
            assert_mlflow_shows(page, links["table"], trials, "winner")

            assert ranked_rows(early)  # MLflow has fetched them by itself.
            early.reload()
            assert mlflow_column(early, STATE)[0] == "★ winner, completed"
            early.locator(".ag-row a").filter(has_text=trials[0].name).click()
            early.get_by_role("tab", name="Artifacts").wait_for()
            early.go_back()
            assert mlflow_column(early, STATE)[0] == "★ winner, completed"

            page.goto(links["curves"])
            page.get_by_text(f"{trials[0].name} (val/accuracy)").first.wait_for()
            assert ranked_rows(page)[:10] == [trial.name for trial in trials[:10]]
            page.goto(links["verdict"])
            page.get_by_text(lb.load("watched", dir).verdict).wait_for()
            assert page.blocked == []


def test_a_remote_server_with_s3_artifacts_has_the_order_the_report_and_the_checkpoints(
    project, bucket, page, tmp_path
):
    import boto3

    dir = project / "runs"
    sweep = read_sweep(project / "sweep.yaml", [f"task={project}/train.py:train", "search.trials=12"])
    state = search_locally(dir, sweep).state
    journal = Journal(state.folder)
    with serving_mlflow(tmp_path, bucket) as uri:
        with Lease(state.folder):  # as while it is extended
            journal.append(SweepOpened(id=state.id, sweep=state.sweep, task=state.task, environment=state.environment))
            journal.flush()
            status, output = run("sync", "watched", "--tracking-uri", uri, cwd=project)
            assert status == 0 and "Warning" not in output
            links = links_in(run("ui", "watched", "--tracking-uri", uri, cwd=project)[1])
            assert all(link.startswith(uri) for link in links.values()) and len(links) == 4
            page.goto(links["report"])
            frame = page.frame_locator("iframe")
            assert frame.locator("#status").inner_text().startswith("Running.") and frame.locator("#copy").is_visible()
            journal.append(SweepClosed(status="finished", detail="", findings=None, paused={}))
            journal.close()
        assert write_report(journal.state) is None
        assert links_in(run("ui", "watched", "--tracking-uri", uri, cwd=project)[1]) == links

        trials = expected_order(dir)
        page.reload()
        frame.locator("#status", has_text="Finished.").wait_for()
        assert_report_shows(frame, trials)
        assert_mlflow_shows(page, links["table"], trials, "winner")
        page.locator(".ag-row a").filter(has_text=trials[0].name).click()
        page.get_by_role("tab", name="Artifacts").click()
        for name in ("checkpoints", "manifest.json"):
            page.get_by_text(name, exact=True).first.click()
        page.get_by_text(trials[0].checkpoint).first.wait_for()
        page.get_by_text("best", exact=True).first.wait_for()
        children = mlflow_runs(dir, "watched", uri)[2]

    s3, name = boto3.client("s3"), bucket.removeprefix("s3://")
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket=name)["Contents"]]

    def stored(ending):
        (key,) = [key for key in keys if key.endswith(ending)]
        return s3.get_object(Bucket=name, Key=key)["Body"].read()

    assert stored("/report.html") == (dir / "watched/report.html").read_bytes()
    for trial in [trial for trial in trials if trial.checkpoint]:
        listed = json.loads(stored(f"{children[trial.name].info.run_id}/artifacts/checkpoints/manifest.json"))
        assert listed["best"] == trial.checkpoint and all(Path(folder).is_dir() for folder in listed.values())
    files = [file for file in Path(trials[0].checkpoint).rglob("*") if file.is_file()]
    for file in files:
        assert stored(f"/checkpoints/best/{file.relative_to(trials[0].checkpoint)}") == file.read_bytes()
    assert len(files) > 1


def test_while_a_sweep_is_extended_the_parent_run_shows_only_the_leaders_figures(dir):
    def parent_and_marks():
        sync.update(journal.state, live=journal.state.status == "running")
        _, parent, children = mlflow_runs(dir, "s")
        marks = {name: (run.data.tags["trial state"], run.data.tags["winner"]) for name, run in children.items()}
        return parent.data.tags["winner"], repr(dict(sorted(parent.data.metrics.items()))), marks

    def close(trial, test):
        journal.append(TrialEnded(trial=trial, reason="max_epochs", detail=""))
        journal.append(WinnerTested(trial=trial, checkpoint="epoch_1", metrics={"test/loss": test}))
        journal.append(SweepClosed(status="finished", detail="", findings=None, paused={}))

    state = invent(dir)
    journal, sync = Journal(state.folder), sync_of(dir)
    close("t0001", 1.5)
    won = ("★ winner, completed", "true")
    assert parent_and_marks() == ("t0001", "{'best/val/loss': 1.0, 'test/loss': 1.5}", {"t0001": won})

    journal.append(SweepOpened(id=state.id, sweep=state.sweep, task=state.task, environment=state.environment))
    journal.append(TrialSampled(trial="t0002", point={}, params={}, loop={}, origin="sampler", rerun_of=None))
    journal.append(TrialStarted(trial="t0002", until=5))
    journal.append(replace(evaluated(1, {"val/loss": 0.5}), trial="t0002"))
    marks = {"t0001": ("completed", "false"), "t0002": ("★ leader, running", "false")}
    assert parent_and_marks() == ("t0002", "{'best/val/loss': 0.5, 'test/loss': nan}", marks)

    close("t0002", -0.7)
    journal.close()
    assert parent_and_marks() == ("t0002", "{'best/val/loss': 0.5, 'test/loss': -0.7}", marks | {"t0002": won})

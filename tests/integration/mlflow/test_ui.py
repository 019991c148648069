import shlex
import signal
import socket
import time
from dataclasses import replace

import pytest

from latebloom.storage.events import Environment, Evaluated, RecordedTask, SweepOpened, TrialSampled
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from latebloom.tracking.location import locate_tracker
from support.checks import mlflow_runs
from support.commands import Command, run, wait_for
from support.pages import links_in, ranked_rows

pytestmark = pytest.mark.slow


def own_tuner(dir):
    """An experiment as `lb.MLflowCallback` leaves one: in MLflow, with no record."""
    from latebloom.tracking.mlflow_sync import MlflowSync

    state = SweepState(Store(dir / "elsewhere"))
    rest = {"search": {"confirm": None}, "resources": {"workers": 1}, "tracking": {}, "params": {}, "loop": {}}
    sweep = {"name": "own", "metric": "score", "mode": "max", **rest}
    events = [SweepOpened(id="abc", sweep=sweep, task=RecordedTask(), environment=Environment())]
    for name, score in (("low_0", 1.0), ("high_1", 3.0), ("mid_2", 2.0)):
        events.append(TrialSampled(trial=name, point={}, params={"lr": score}, loop={}, origin="tune", rerun_of=None))
        for n in (1, 2):
            events.append(Evaluated(trial=name, epoch=n, step=n, samples=n, seconds=0, metrics={"score": n * score}))
    for event in events:
        state.apply(replace(event, time=time.time()))
    MlflowSync(locate_tracker(Store(dir), None), complete=False).update(state, live=False)


@pytest.fixture(scope="module")
def server(hostile):
    """`ui` on a sweep that has no MLflow yet."""
    assert not (hostile.dir / "mlflow.db").exists()
    with Command("ui", "--dir", hostile.dir, "--port", 0, cwd=hostile.dir) as command:
        wait_for(lambda: "Ctrl-C" in command.output or command.process.poll() is not None)
        command.links = links_in(command.output)
        command.address = command.links["curves"].partition("/#")[0]
        yield command


def test_the_link_opens_on_ranked_trials_and_curves_and_leads_to_a_checkpoint(server, hostile, page):
    page.goto(server.links["curves"])
    assert ranked_rows(page, r"^t\d{4}") == [trial.name for trial in hostile.result.trials]
    page.locator(".js-plotly-plot .scatterlayer path.js-line").first.wait_for(state="attached")
    page.locator(".ag-row a").filter(has_text=hostile.result.best.name).click()
    page.get_by_role("tab", name="Artifacts").click()
    for name in ("checkpoints", "best"):
        page.get_by_text(name, exact=True).first.click()
    page.get_by_text("model.pt", exact=True).wait_for()

    page.goto(server.links["verdict"])
    page.get_by_text(hostile.result.verdict).wait_for()
    assert page.locator('img[src="x"], a[href="x"]').count() == 0
    command = page.locator("code", has_text="latebloom train").inner_text()
    assert f"params.note={hostile.text}" in shlex.split(command)
    metric = page.get_by_text(str(hostile.result.best.best_value)).first.bounding_box()
    assert metric["x"] + metric["width"] < page.viewport_size["width"]
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("report.html", exact=True).first.click()
    assert page.frame_locator("iframe").locator("#verdict").inner_text() == hostile.result.verdict
    assert page.evaluate("window.hacked") is None


def test_the_report_is_served_only_for_a_sweep_and_only_under_this_machines_names(server, hostile, page):
    page.goto(server.links["report"])
    assert page.inner_text("h1") == hostile.name and page.inner_text("#verdict") == hostile.result.verdict
    for name in ("other", "project", "%2e%2e", "mlflow.db"):
        assert page.request.get(f"{server.address}/reports/{name}/report.html").status == 404
    assert page.request.get(server.links["report"], headers={"Host": "other.example"}).status == 403


def test_with_a_server_it_only_prints_the_link_even_to_an_experiment_with_no_record(server, hostile, page, tmp_path):
    own_tuner(hostile.dir)
    status, output = run("ui", "own", "--tracking-uri", server.address, cwd=tmp_path)
    assert status == 0 and list(tmp_path.iterdir()) == [] and "report" not in links_in(output)
    page.goto(links_in(output)["table"])
    assert ranked_rows(page, r"_\d$") == ["high_1", "mid_2", "low_0"]


def test_a_taken_port_and_an_unknown_name_are_bad_input(server, hostile, tmp_path):
    status, output = run("ui", "--dir", hostile.dir, "--port", server.address.rpartition(":")[2], cwd=tmp_path)
    assert status == 2 and "Give another --port" in output
    status, output = run("ui", "digits", cwd=tmp_path)
    assert status == 2 and 'no sweep "digits"' in output and list(tmp_path.iterdir()) == []


def test_it_has_synced_listens_on_loopback_and_leaves_nothing_when_ended(server, hostile):
    import psutil

    assert mlflow_runs(hostile.dir, hostile.name)[2].keys() == hostile.state.trials.keys()
    sockets = psutil.Process(server.process.pid).net_connections()
    (listening,) = [found.laddr for found in sockets if found.status == psutil.CONN_LISTEN]
    assert listening.ip == "127.0.0.1"
    server.process.send_signal(signal.SIGTERM)
    assert server.finish(30) == 0 and "Traceback" not in server.output
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(listening)

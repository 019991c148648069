"""`add` and `stop`, as requests to a real search in this process."""

import ast
from concurrent.futures import ThreadPoolExecutor

import pytest

from latebloom.cli.steering import add, stop
from latebloom.config.added_point import as_words, completed, read_values
from latebloom.config.space_notation import read_space
from latebloom.config.sweep_file import read_sweep
from latebloom.errors import InputError, Interrupted, SearchError
from latebloom.search import controller
from latebloom.search.steering import STOPPED
from latebloom.storage.events import TrialEnded
from latebloom.storage.lease import holder
from latebloom.storage.requests import Request, send, wait_for_answer
from latebloom.storage.state import read_state
from latebloom.storage.store import Store
from latebloom.training.events import Ending
from latebloom.worker.protocol import Failed, WorkerDied
from support.commands import wait_for
from support.searches import curve, kill_driver, search_locally, sweep_of
from support.tasks import Troubled, straight

SPACE = read_space(
    {
        "params": {
            "lr": {"loguniform": [1e-4, 1e-2]},
            "layers": {"int": [1, 4]},
            "optimizer": {"choice": ["adam", "sgd", "1"]},
            "momentum": {"uniform": [0, 1], "when": {"optimizer": ["sgd"]}},
            "width": 8,
        },
        "loop": {"epochs": 2},
    }
)
LEADER = {"params.lr": 0.005, "params.layers": 3, "params.optimizer": "adam"}


@pytest.mark.parametrize(
    ("words", "leader", "expected"),
    [
        (["lr=1e-3", "width=8"], LEADER, [0.001, 3, "adam"]),
        (["params.layers=2.0", "optimizer=1"], LEADER, [0.005, 2, "1"]),
        (["momentum=1"], LEADER, [0.005, 3, "sgd", 1.0]),
        (["layers=1"], {"params.lr": 7.0}, [0.001, 1, "sgd", 0.5]),
    ],
)
def test_keys_that_are_left_out_come_from_the_leader_or_the_middle(words, leader, expected):
    point = completed(SPACE, read_values(SPACE, words), leader)
    assert list(point.values()) == pytest.approx(expected)
    assert list(map(type, point.values())) == list(map(type, expected))
    assert read_values(SPACE, as_words(point)) == point


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["lr=0.5"], "outside its range, 0.0001 to 0.01"),
        (["lr=.nan"], "outside its range"),
        (["lr=true"], "needs a number"),
        (["layers=1.5"], "needs a whole number"),
        (["layer=2"], 'Did you mean "layers"'),
        (["optimizer=lion"], "is not among"),
        (["width=16"], "is 8 in every trial"),
        (["loop.epochs=9"], "is 2 in every trial"),
        (["lr"], "Write key=value"),
        (["lr=0.001", "params.lr=0.002"], "given twice"),
        (["optimizer=adam", "momentum=0.9"], "exists only where optimizer"),
    ],
)
def test_values_that_the_space_does_not_hold_are_refused(words, said):
    with pytest.raises(InputError, match=said):
        completed(SPACE, read_values(SPACE, words), LEADER)


class Asking:
    """For `intercept`: sends its requests once, when `is_time(run, messages)` gives some."""

    def __init__(self, is_time):
        self._is_time = is_time
        self._sent = []

    def __call__(self, run, messages):
        if not self._sent and (requests := self._is_time(run, messages)):
            self._folder = run.state.folder
            self._run = holder(self._folder)
            self._sent = [send(self._folder, self._run, request) for request in requests]
            run.inbox.exchange()
        return messages

    @property
    def answers(self):
        return [wait_for_answer(self._folder, self._run, name) for name in self._sent]


def once_there_is(trial, *requests):
    return Asking(lambda run, messages: trial in run.state.trials and requests)


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["none", "promote"])
def test_an_added_trial_is_trained_once_on_top_of_the_sweeps_own(tmp_path, scheduler):
    request = Request("add", values=["lr=0.07"])
    asking = once_there_is("t0002", request, request)
    sweep = sweep_of({"lr": {"loguniform": [1e-4, 0.1]}}, epochs=3, search={"trials": 3, "scheduler": scheduler})
    state = search_locally(tmp_path, sweep, intercept=asking).state
    assert sorted(trial.origin for trial in state.trials.values()) == ["added"] + ["sampler"] * 3
    (added,) = [trial for trial in state.trials.values() if trial.origin == "added"]
    assert added.epochs > 0
    assert curve(added) == straight(Troubled(), {"lr": 0.07}, epochs=3, seed=0)[: added.epochs]
    assert [answer.text.split()[:3] for answer in asking.answers] == [
        [added.name, "is", "added,"],
        [added.name, "has", "these"],
    ]
    assert len(search_locally(tmp_path, read_sweep(sweep, ["search.trials=4"])).state.trials) == 5


@pytest.mark.slow
@pytest.mark.parametrize("is_stored", [True, False])
def test_after_a_crash_the_command_tells_whether_the_trial_was_added(tmp_path, capsys, is_stored):
    sweep = sweep_of(epochs=2, search={"trials": 2, "scheduler": "none"})
    asked = []

    def crash(run, messages):
        if not asked:
            run.journal.flush()
            run.inbox.answer = lambda *_: None
            asked.append(pool.submit(add, "s", ["lr=0.05"], str(tmp_path)))
            wait_for(lambda: any(tmp_path.glob("s/requests/*.request")), 30)
            run.inbox.exchange()
            if is_stored:
                return messages
        run.journal.flush()
        kill_driver(run)

    with ThreadPoolExecutor() as pool:
        search_locally(tmp_path, sweep, intercept=crash)
        error = asked[0].exception(30)
    if is_stored:
        assert error is None and "is in the record" in capsys.readouterr().out
    else:
        assert isinstance(error, SearchError) and "ended before it took the trial" in str(error)
    trials = search_locally(tmp_path, sweep).state.trials.values()
    assert [trial.epochs for trial in trials if trial.origin == "added"] == [2] * is_stored


@pytest.mark.slow
def test_a_request_for_an_earlier_run_is_dropped_and_a_garbled_one_does_no_harm(tmp_path):
    folder = Store(tmp_path) / "s"
    send(folder, "a run that has died", Request("stop"))
    folder.write("requests/garbled.request", b"[")
    run = search_locally(tmp_path, sweep_of(epochs=1), intercept=lambda run, messages: run.inbox.exchange() or messages)
    assert (run.state.status, folder.names("requests")) == ("finished", ["garbled.answer"])


@pytest.mark.slow
def test_once_the_search_is_over_add_gives_the_overrides_that_try_the_values(tmp_path):
    sweep = sweep_of(epochs=1, search={"trials": 2, "confirm": {"top": 1, "seeds": 2}})
    late = Asking(
        lambda run, _: (
            [Request("add", values=["lr=0.05"]), Request("stop", run.state.reruns[0].name)]
            if run.state.reruns
            else None
        )
    )
    state = search_locally(tmp_path, sweep, intercept=late).state
    assert [answer.is_refusal for answer in late.answers] == [True, True]
    assert [rerun.reason for rerun in state.reruns] == ["max_epochs"] * 2
    with pytest.raises(InputError, match="nothing to stop"):
        stop("s", None, str(tmp_path))
    with pytest.raises(InputError, match="is not running") as refusal:
        add("s", ["lr=0.05"], str(tmp_path))
    overrides = ast.literal_eval(str(refusal.value).partition("lb.search: ")[2])
    state = search_locally(tmp_path, read_sweep(sweep, overrides)).state
    assert [trial.point for trial in state.searched_trials][2:] == [{"params.lr": 0.05}]


@pytest.mark.slow
@pytest.mark.parametrize(("status", "workers"), [("running", 3), ("paused", 1), ("closing", 2)])
def test_a_stopped_trial_keeps_its_results_and_never_trains_again(tmp_path, workers, status):
    sweep = sweep_of({"lr": {"grid": [0.05, 0.1, 0.002, 0.003]}}, epochs=4, search={"trials": 4})

    def is_time(run, messages):
        trial = run.state.trials.get("t0001")
        is_closing = any("t0001" in worker.closing for worker in run.controller.pool.workers.values())
        is_there = trial and (is_closing if status == "closing" else trial.status.value == status)
        if is_there and status == "closing":
            run.controller.end_run("t0001", STOPPED)
        return is_there and [Request("stop", "t0001")]

    asking = Asking(is_time)
    search_locally(tmp_path, sweep, workers=workers, intercept=asking)
    state = search_locally(tmp_path, sweep, accept_edits=True).state
    stopped = state.trials["t0001"]
    assert (stopped.reason, stopped.usable, stopped.best_checkpoint is None) == ("stopped", True, False)
    assert curve(stopped) == straight(Troubled(), {"lr": 0.05}, epochs=4, seed=0)[: len(curve(stopped))]
    assert stopped.epochs < 4 == max(trial.epochs for trial in state.trials.values())
    assert sum(isinstance(event, TrialEnded) for event in stopped.log) == 1
    assert asking.answers[0].text.startswith(f"t0001 is stopped at epoch {stopped.epochs}")


@pytest.mark.slow
def test_a_queued_trial_can_be_stopped_before_it_starts(tmp_path):
    asking = once_there_is("t0001", Request("add", values=["lr=0.05"]), Request("stop", "t0002"))
    sweep = sweep_of(epochs=2, search={"trials": 1, "scheduler": "asha"})
    state = search_locally(tmp_path, sweep, intercept=asking).state
    assert state.trials["t0001"].reason == "max_epochs"
    assert (state.trials["t0002"].reason, len(state.trials["t0002"].log), state.status) == ("stopped", 1, "finished")


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["hangs", "dies", "fails"])
def test_a_run_that_is_to_end_is_not_tried_again_whatever_becomes_of_its_worker(tmp_path, monkeypatch, fate):
    monkeypatch.setattr(controller, "_SAVE_SECONDS", 0)
    instead = {"hangs": [], "dies": [WorkerDied("gone")], "fails": [Failed(trial="t0002", detail="Error: no")]}[fate]

    def intercept(run, messages):
        trial = run.state.trials.get("t0002")
        if trial is None or trial.status.is_finished:
            return messages
        run.controller.end_run("t0002", Ending("pruned", "for a reason"))
        return instead

    state = search_locally(tmp_path, sweep_of(epochs=2, search={"trials": 3, "scheduler": "none"}), 1, intercept).state
    assert [trial.reason for trial in state.trials.values()] == ["max_epochs", "pruned", "max_epochs"]
    assert (state.trials["t0002"].detail, state.trials["t0002"].epochs) == ("for a reason", 0)


@pytest.mark.slow
def test_a_stopped_sweep_resumes_to_the_same_results(tmp_path):
    sweep = sweep_of(epochs=3, search={"trials": 3, "scheduler": "none"})
    with pytest.raises(Interrupted):
        search_locally(tmp_path, sweep, intercept=once_there_is("t0001", Request("stop"), Request("stop")))
    state = read_state(Store(tmp_path), "s")
    assert state.status == "interrupted" and sum(trial.epochs for trial in state.trials.values()) < 9
    for trial in search_locally(tmp_path, sweep).state.trials.values():
        assert curve(trial) == straight(Troubled(), {"lr": trial.point["params.lr"]}, epochs=3, seed=0)


@pytest.mark.slow
def test_an_averaged_trial_is_added_and_stopped_as_one(tmp_path):
    def when_one_run_is_ahead(run, messages):
        if messages and "t0001-m2" in run.controller.pool.busy_trials() and len(run.state.averaged) == 1:
            run._planner.add({"params.lr": 0.07})
            for member in run.state.whole("t0001").members:
                run.controller.end_run(member.name, STOPPED)
        return messages

    search = {"trials": 1, "grace": 1, "average_over": {"loop.seed": [1, 2, 3]}}
    sweep = sweep_of(epochs=4, search=search, tracking={"model": False})
    search_locally(tmp_path, sweep, intercept=when_one_run_is_ahead)
    stopped, added = search_locally(tmp_path, sweep).state.searched_trials

    assert [run.reason for run in stopped.members] == ["stopped"] * 3
    assert stopped.epochs == min(run.epochs for run in stopped.members) < max(run.epochs for run in stopped.members)
    assert (added.origin, [run.loop["seed"] for run in added.members]) == ("added", [1, 2, 3])
    assert len({run.epochs for run in added.members}) == 1

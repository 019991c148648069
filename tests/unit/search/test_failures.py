"""One trial's fault harms no other, and ends no search in which others work."""

from types import SimpleNamespace

import pytest
from torch import nn

import latebloom as lb
from latebloom.errors import SearchError
from latebloom.results.failures import signature
from latebloom.search import controller
from latebloom.storage.status import TrialStatus
from latebloom.training.events import Ending
from latebloom.worker.protocol import Closed, Failed, Heartbeat, Ready, WorkerDied
from support.searches import search_locally, sweep_of
from support.tasks import Line, straight


def statuses(state):
    return [trial.status.value for trial in state.searched_trials]


def about(messages, trial):
    return any(getattr(message, "trial", None) == trial for message in messages)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(controller, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


class Picky(Line):
    """Three heads divide none of the widths, a high rate is refused, and only the head `full` reports `mae`."""

    def model(self, hp):
        nn.MultiheadAttention(hp.get("width", 2), hp.get("heads", 1))
        if hp.lr > hp.get("highest", 1):
            raise ValueError(f"{hp.lr} is too high")
        return super().model(hp)

    def scores(self, output, batch):
        extra = {"mae": lb.metrics.mae(output[:, 0], batch[1])} if self.hp.get("head") == "full" else {}
        return {**self.losses(output, batch), **extra}


def test_a_grid_that_begins_with_many_impossible_cells_is_searched_to_its_end(tmp_path):
    widths = [width for width in range(2, 70, 2) if width % 3]
    params = {"lr": 0.01, "heads": {"grid": [3, 2]}, "width": {"grid": widths}}
    run = search_locally(tmp_path, sweep_of(params, epochs=1, task=Picky, search={"trials": None}))
    assert run.error is None and len(widths) > 20
    assert statuses(run.state) == ["error"] * len(widths) + ["completed"] * len(widths)
    assert f"{len(widths)} of {2 * len(widths)} trials ended in an error" in str(lb.load("s", tmp_path).warnings)


def test_the_one_choice_in_thirty_that_works_is_reached(tmp_path):
    params = {"lr": 0.01, "width": 4, "heads": {"choice": [*range(5, 34), 2]}}
    for seed in range(3):
        sweep = sweep_of(params, epochs=1, task=Picky, search={"trials": 30, "seed": seed})
        assert search_locally(tmp_path / str(seed), sweep).error is None


def test_a_search_that_stopped_for_failures_goes_further_when_run_again(tmp_path):
    sweep = sweep_of({"highest": 0}, epochs=1, task=Picky, search={"trials": 100})
    assert [len(search_locally(tmp_path, sweep).state.trials) for _ in range(2)] == [20, 40]


def test_a_configuration_that_lacks_the_metric_fails_alone(tmp_path):
    params = {"lr": 0.01, "head": {"grid": ["none", "full"]}}
    run = search_locally(tmp_path, sweep_of(params, epochs=2, task=Picky, metric="val/mae"))
    assert run.error is None and statuses(run.state) == ["error", "completed"]


class Leaky(Line):
    """Each worker builds its own, and runs out of memory at its third trial."""

    built = 0

    def model(self, hp):
        self.built += 1
        if self.built > 2:
            raise MemoryError
        return super().model(hp)


class Spoiler(Line):
    def model(self, hp):
        if self.splits is None:
            raise RuntimeError("the data is gone")
        return super().model(hp)

    def callbacks(self, hp):
        task = self

        class Spoil(lb.Callback):
            def on_fit_end(self, ending):
                if hp.spoils:
                    task.splits = None

        return [Spoil()]


@pytest.mark.parametrize(
    ("task", "params", "left"),
    [(Leaky, {}, "memory"), (Spoiler, {"spoils": {"grid": [True, False]}}, "changed state")],
)
def test_what_a_trial_leaves_on_its_worker_fails_no_later_one(tmp_path, task, params, left):
    sweep = sweep_of(params, epochs=2, task=task, search={"scheduler": "none"}, tracking={"model": False})
    state = search_locally(tmp_path, sweep).state
    assert statuses(state) == ["completed"] * 6
    for trial in state.trials.values():
        assert trial.evaluations[-1].metrics["val/loss"] == straight(Line(), trial.params, epochs=2)[-1][1]
    result = lb.load("s", tmp_path)
    assert f"Trials may be leaving {left} behind" in str(result.warnings)
    assert result.best.test["test/loss"] > 0


def test_an_error_that_proves_to_be_the_trials_own_costs_one_worker(tmp_path):
    workers = []

    def count_workers(run, messages):
        workers.extend(message for message in messages if isinstance(message, Ready))
        return messages

    params = {"lr": 0.01, "width": 4, "heads": {"grid": [2, 3, 5, 6, 7, 4]}}
    state = search_locally(tmp_path, sweep_of(params, epochs=1, task=Picky), intercept=count_workers).state
    assert statuses(state) == ["completed", *["error"] * 4, "completed"] and len(workers) == 2


@pytest.mark.parametrize("fault", [{"fault": "raise", "fault_at": 1}, {"fault": "nan", "batch_size": 8}])
def test_trials_that_fail_before_any_evaluation_spend_the_budget(tmp_path, clock, fault):
    def take_a_minute(run, messages):
        clock.now += 60
        return messages

    sweep = sweep_of(fault, search={"trials": None, "retries": 0, "budget": {"worker_hours": 0.1}})
    run = search_locally(tmp_path, sweep, intercept=take_a_minute)
    assert len(run.state.trials) == 6 and isinstance(run.error, SearchError)
    assert lb.load("s", tmp_path)._state.worker_seconds == 360


def test_a_constructor_that_hangs_is_timed_out(tmp_path, clock):
    def never_ready(run, messages):
        clock.now += 10
        return [message for message in messages if isinstance(message, Heartbeat)]

    run = search_locally(tmp_path, sweep_of(search={"timeout": 100}), intercept=never_ready)
    assert "constructor has not returned in 100 s" in str(run.error) and clock.now < 300


def test_a_worker_that_waits_for_a_machine_is_not_timed_out(tmp_path, clock):
    held = []

    def placed_late(run, messages):
        if clock.now < 1000:
            clock.now += 100
            held.extend(messages)
            return []
        return [held.pop(0) for _ in held[:]] + messages

    run = search_locally(tmp_path, sweep_of(epochs=1, search={"timeout": 100, "trials": 1}), intercept=placed_late)
    assert run.error is None


@pytest.mark.parametrize("dies", [False, True])
def test_the_next_trial_is_not_blamed_when_closing_one_hangs_or_crashes(tmp_path, clock, dies):
    stuck = []

    def stick_while_closing(run, messages):
        if not stuck and any(isinstance(message, Closed) for message in messages):
            stuck.append(clock.now)
            return [WorkerDied("killed")] if dies else []
        if stuck and run.state.trials["t0001"].status is TrialStatus.RUNNING and not run.state.trials["t0002"].epochs:
            clock.now += 25
        return messages

    sweep = sweep_of(search={"trials": 3, "timeout": 60, "retries": 0})
    state = search_locally(tmp_path, sweep, intercept=stick_while_closing).state
    assert state.trials["t0002"].usable and state.trials["t0003"].usable
    assert state.trials["t0001"].usable if dies else "being saved and closed" in state.trials["t0001"].detail


GOOD_AND_BAD = {"lr": {"grid": [0.1, 1e-5]}}
CONFIRM = {"scheduler": "none", "confirm": {"top": 2, "seeds": 3}}


def failing_reruns(names, times, ending=None):
    """An intercept under which each of these reruns fails so many times."""
    left = dict.fromkeys(names, times)

    def intercept(run, messages):
        for name in names:
            if about(messages, name) and left[name]:
                left[name] -= 1
                failure = Closed(trial=name, ending=ending) if ending else Failed(trial=name, detail="OSError: stale")
                return [message for message in messages if not about([message], name)] + [failure]
        return messages

    return intercept


def test_a_rerun_that_fails_once_is_tried_again(tmp_path):
    search_locally(tmp_path, sweep_of(GOOD_AND_BAD, search=CONFIRM), intercept=failing_reruns(["t0001-s2"], 2))
    result = lb.load("s", tmp_path)
    assert result.best.name == "t0001" and None not in result.finalists[0].values
    assert result.verdict.endswith("ahead of every other finalist.")


@pytest.mark.parametrize("reruns", [["t0001-s2"], ["t0001-s1", "t0001-s2", "t0001-s3"]])
@pytest.mark.slow
def test_a_lasting_error_in_reruns_costs_no_win_and_the_next_run_mends_it(tmp_path, reruns):
    sweep = sweep_of(GOOD_AND_BAD, epochs=4, search=CONFIRM)
    search_locally(tmp_path, sweep, intercept=failing_reruns(reruns, 100))
    result = lb.load("s", tmp_path)
    assert result.best.name == "t0001"
    assert f"{reruns[-1]} failed with an error" in result.verdict and "OSError: stale" in result.verdict
    search_locally(tmp_path, sweep)
    assert None not in lb.load("s", tmp_path).finalists[0].values


def test_a_rerun_that_diverges_counts_against_its_finalist_and_the_verdict_says_so(tmp_path):
    diverging = failing_reruns(["t0001-s2"], 1, Ending("diverged", "NaN."))
    search_locally(tmp_path, sweep_of(GOOD_AND_BAD, epochs=2, search=CONFIRM), intercept=diverging)
    result = lb.load("s", tmp_path)
    assert result.best.name == "t0002" and "t0001 diverged on 1 of 3 seeds" in result.verdict


def test_an_error_is_the_same_wherever_a_node_keeps_the_code():
    def on(folder, line):
        return signature("KeyError: 'x'", f'Traceback:\n  File "/{folder}/task.py", line {line}, in losses\n')

    assert on("one", 4) == on("other", 4) != on("one", 5)

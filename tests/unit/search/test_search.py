import itertools
import random
from types import SimpleNamespace

import pytest
import torch

import latebloom as lb
from latebloom.config.sweep import Keep
from latebloom.errors import SearchError
from latebloom.results.selection import select_winner
from latebloom.search import controller, maintenance
from latebloom.search.retention import surplus
from latebloom.storage.events import Evaluated, TrialPaused, TrialStarted
from latebloom.storage.status import TrialStatus
from latebloom.worker.protocol import Closed, Failed, WorkerDied
from support.checks import table
from support.searches import curve, kill_driver, search_locally, sweep_of
from support.tasks import Line, Troubled, started_epochs, straight


def assert_as_if_straight(state, epochs=8):
    for trial in state.trials.values():
        expected = straight(Line(), trial.params, epochs=epochs, seed=trial.loop["seed"])
        assert curve(trial) == expected[: trial.epochs]


@pytest.mark.slow
def test_continued_trials_match_straight_runs_and_repeat_no_epoch(tmp_path):
    sweep = sweep_of({"dropout": 0.2}, search={"trials": 10}, task_args={"notes": str(tmp_path)})
    state = search_locally(tmp_path, sweep).state
    kinds = [[type(event) for event in trial.log] for trial in state.trials.values()]
    assert any(TrialStarted in log[log.index(TrialPaused) :] for log in kinds if TrialPaused in log)
    assert select_winner(state).winner.epochs == 8
    assert_as_if_straight(state)
    assert len(started_epochs(tmp_path)) == sum(trial.epochs for trial in state.trials.values()) < 80


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_no_evaluation_is_lost_or_doubled_whatever_dies(tmp_path, seed):
    chance = random.Random(seed)
    scheduler, sampler = ("promote", "none")[seed % 2], ("random", "tpe")[seed // 2]
    search = {"scheduler": scheduler, "sampler": sampler, "retries": 100, "confirm": {"top": 2, "seeds": 2}}

    def mishap(run, messages):
        if chance.random() < 0.08:
            messages = [WorkerDied("killed")]
        if chance.random() < 0.3:
            run.journal.flush()
        if chance.random() < 0.06:
            kill_driver(run)
        return messages

    for _ in range(200):
        state = search_locally(tmp_path, sweep_of(search=search), 3, mishap).state
        if state.status == "finished":
            break
    assert len(state.trials) == 6 + 4
    assert {trial.reason for trial in state.trials.values()} <= {None, "max_epochs"}
    assert len(select_winner(state).finalists) == 2
    assert select_winner(state).winner.test_metrics["test/loss"] > 0
    assert_as_if_straight(state)
    for trial in state.trials.values():
        assert set(state.trial_folder(trial.name).names()) == {*trial.checkpoints, "log.txt"}


def test_kept_checkpoints_are_powers_of_two_best_and_last(tmp_path):
    state = search_locally(tmp_path, sweep_of({"lr": 0.3}, epochs=13, search={"scheduler": "none"})).state
    (trial,) = state.trials.values()
    best_epoch = min(curve(trial), key=lambda point: point[1])[0]
    assert {saved.epoch for saved in trial.checkpoints.values()} == {1, 2, 4, 8, 13, best_epoch}
    x, y = Line().splits["val"].tensors
    model = lb.load("s", tmp_path).best.load_model()
    assert torch.nn.functional.mse_loss(model(x)[:, 0], y).item() == pytest.approx(trial.best_value, rel=1e-5)


def test_more_trials_and_a_longer_horizon_extend_the_sweep(tmp_path):
    notes = {"task_args": {"notes": str(tmp_path)}}
    first = search_locally(tmp_path, sweep_of(epochs=3, search={"trials": 2, "scheduler": "none"}, **notes)).state
    state = search_locally(tmp_path, sweep_of(epochs=8, search={"trials": 3, "scheduler": "none"}, **notes)).state
    assert state.id == first.id
    assert [trial.epochs for trial in state.trials.values()] == [8, 8, 8]
    assert len(started_epochs(tmp_path)) == 24
    assert_as_if_straight(state)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path):
    notes = {"task_args": {"notes": str(tmp_path)}}
    search_locally(tmp_path, sweep_of({"lr": 0.01}, epochs=4, **notes))
    (tmp_path / "s/trials/t0001/epoch_4/state.pt").write_bytes(b"PK")
    state = search_locally(tmp_path, sweep_of({"lr": 0.01}, epochs=8, **notes)).state
    assert [epoch for _, epoch, *_ in started_epochs(tmp_path)] == [1, 2, 3, 4, 3, 4, 5, 6, 7, 8]
    assert_as_if_straight(state)
    assert lb.load("s", tmp_path).best.load_model("epoch_4")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"metric": "full_train/loss"}, 'metric was "val/loss" and is now "full_train/loss"'),
        ({"params": {"batch_size": 8}}, "params.batch_size was unset and is now 8"),
        ({"task_args": {"notes": "."}}, "task_args.notes"),
        ({"loop": {"clip_norm": 1}}, "loop.clip_norm"),
        ({"epochs": 1}, "loop.epochs was 2 and is now 1"),
    ],
)
def test_an_incomparable_change_is_refused_by_name(tmp_path, change, said):
    search_locally(tmp_path, sweep_of(epochs=2, search={"trials": 1}))
    with pytest.raises(lb.InputError, match=said):
        search_locally(tmp_path, sweep_of(**{"epochs": 2, **change}))
    assert len(lb.load("s", tmp_path).trials) == 1


def test_an_edit_to_the_task_is_noticed_but_a_comment_is_not(tmp_path):
    sweep = sweep_of(epochs=1, search={"trials": 1})
    search_locally(tmp_path, sweep, sources={"task.py": "width = 1\n"})
    search_locally(tmp_path, sweep, sources={"task.py": '"""Words."""\nwidth  =  1  # one\n'})
    with pytest.raises(lb.InputError, match=r"task\.py changed.*--accept-edits"):
        search_locally(tmp_path, sweep, sources={"task.py": "width = 2\n"})
    assert (
        search_locally(tmp_path, sweep, sources={"task.py": "width = 2\n"}, accept_edits=True).state.status
        == "finished"
    )


def test_a_grid_tries_each_cell_once_after_the_first_configurations(tmp_path):
    params = {"lr": {"grid": [0.01, 0.1]}, "kind": {"grid": ["a", "b"]}, "n": {"grid": [1, 2], "when": {"kind": "b"}}}
    search = {"trials": None, "first": [{"lr": 0.1, "kind": "b", "n": 2}]}
    state = search_locally(tmp_path, sweep_of(params, epochs=1, search=search)).state
    cells = [(t.params["lr"], t.params["kind"], t.params.get("n")) for t in state.trials.values()]
    assert cells[0] == (0.1, "b", 2)
    assert sorted(cells, key=str) == [(lr, *rest) for lr in (0.01, 0.1) for rest in (("a", None), ("b", 1), ("b", 2))]


def test_a_failing_or_diverging_trial_ends_alone(tmp_path):
    params = {"lr": 0.01, "fault": {"grid": ["raise", "nan", "memory", None]}}
    state = search_locally(tmp_path, sweep_of(params, search={"scheduler": "none"}), 2).state
    rows = table(tmp_path, "s", "trials")
    assert [row["reason"] for row in rows] == ["error", "diverged", "error", "max_epochs"]
    assert "the user's own mistake" in rows[0]["detail"] and "out of memory" in rows[2]["detail"]
    assert state.trials["t0001"].traceback.splitlines()[1].endswith("in on_epoch_start")
    assert select_winner(state).winner.name == "t0004"


def test_the_search_stops_when_its_first_trials_all_fail_and_starts_over_once_mended(tmp_path, capsys):
    run = search_locally(tmp_path, sweep_of({"fault": "raise", "fault_at": 1}, search={"trials": 50}))
    failed = run.state
    assert len(failed.trials) == 20
    assert "the first 20 trials all failed" in str(run.error)
    assert capsys.readouterr().err.count("Traceback") == 1
    state = search_locally(tmp_path, sweep_of()).state
    assert state.retired == [failed.id] and select_winner(state).winner


def test_a_metric_that_no_trial_reports_is_bad_input_and_lists_the_reported(tmp_path):
    run = search_locally(tmp_path, sweep_of(metric="val/los"))
    assert isinstance(run.error, lb.InputError)
    assert "It reports full_train/loss" in str(run.error)
    assert max(trial.epochs for trial in run.state.trials.values()) == 0


def test_a_trial_that_keeps_losing_its_worker_runs_out_of_retries(tmp_path):
    def kill_first(run, messages):
        if any(getattr(message, "trial", None) == "t0001" for message in messages):
            return [WorkerDied("killed")]
        return messages

    state = search_locally(tmp_path, sweep_of(search={"trials": 2, "retries": 2}), 1, kill_first).state
    assert state.trials["t0001"].detail == "lost its worker 3 times: killed"
    assert state.trials["t0002"].reason == "max_epochs"


@pytest.mark.slow
def test_a_budget_is_kept_the_leader_finishes_and_raising_it_extends(tmp_path, monkeypatch):
    def budgeted(seconds):
        return sweep_of(search={"trials": None, "budget": {"worker_hours": seconds / 3600}})

    # A clock that moves when it is read, so that the budget buys the same epochs on any machine.
    monkeypatch.setattr(
        "latebloom.training.trainer.time", SimpleNamespace(monotonic=itertools.count(0, 0.005).__next__)
    )
    first = search_locally(tmp_path, budgeted(1.5), 2).state
    assert first.worker_seconds == pytest.approx(1.5, rel=0.1)
    assert max(trial.epochs for trial in first.trials.values()) == 8
    state = search_locally(tmp_path, budgeted(first.worker_seconds + 1.5), 2).state
    assert state.epochs_trained > first.epochs_trained and state.id == first.id


@pytest.mark.slow
def test_finalists_share_fresh_seeds_and_the_test_split_is_scored_once(tmp_path):
    sweep = sweep_of(search={"confirm": {"top": 2, "seeds": 3}})
    search_locally(tmp_path, sweep)
    state = search_locally(tmp_path, sweep).state
    seeds = {}
    for trial in state.trials.values():
        seeds.setdefault(trial.rerun_of, []).append(trial.loop["seed"])
    searched, (ours, theirs) = seeds.pop(None), seeds.values()
    assert ours == theirs and len({*ours, *searched}) == 4
    record = "".join(path.read_text() for path in (tmp_path / "s/record").iterdir())
    assert record.count('"kind": "tested"') == 1
    y = Troubled().splits["val"].tensors[1]
    assert state.baselines["baseline/zero/val/loss"] == pytest.approx(y.square().mean().item())


def test_retention_spares_the_winner_and_what_paused_trials_need(tmp_path):
    state = search_locally(tmp_path, sweep_of(search={"trials": 12})).state
    removals = surplus(state, Keep(trials=1))
    assert select_winner(state).winner.name not in removals
    for trial in state.trials.values():
        left = trial.checkpoints.keys() - set(removals.get(trial.name, ()))
        if trial.status is TrialStatus.PAUSED:
            assert left == {trial.last_checkpoint, trial.best_checkpoint}
        elif trial is not select_winner(state).winner:
            assert not left
    assert not surplus(state, Keep())


@pytest.mark.slow
@pytest.mark.parametrize(("scheduler", "sampler"), [("asha", "random"), ("median", "sobol"), ("asha", "tpe")])
def test_a_resumed_search_decides_as_an_unbroken_one(tmp_path, scheduler, sampler):
    def searched(dir, *counts):
        for count in counts:
            state = search_locally(
                dir, sweep_of(search={"trials": count, "scheduler": scheduler, "sampler": sampler})
            ).state
        return [(trial.point, trial.epochs, trial.reason) for trial in state.trials.values()]

    whole = searched(tmp_path / "whole", 16)
    assert searched(tmp_path / "parts", 5, 12, 16) == whole
    assert "pruned" in {reason for *_, reason in whole}


def test_retention_frees_checkpoints_while_the_search_runs_and_when_it_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(maintenance, "RETENTION_SECONDS", 0)
    monkeypatch.setattr(maintenance, "time", SimpleNamespace(monotonic=lambda: 0.0))
    held = []

    def count_holders(run, messages):
        run.journal.flush()
        held.append(len({path.parents[1].name for path in tmp_path.glob("s/trials/*/*/manifest.json")}))
        return messages

    sweep = sweep_of(epochs=2, search={"trials": 8, "scheduler": "none"}, keep={"trials": 1})
    winner = select_winner(search_locally(tmp_path, sweep, intercept=count_holders).state).winner
    assert max(held) == 2  # the leader, and the trial that has just trained
    assert {path.parents[1].name for path in tmp_path.glob("s/trials/*/*/manifest.json")} == {winner.name}


def test_a_silent_worker_is_found_hung_and_replaced(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(controller, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def silence_first(run, messages):
        if run.state.trials["t0001"].status is TrialStatus.RUNNING:
            clock.now += 25
            return []
        return messages

    sweep = sweep_of(epochs=2, search={"trials": 2, "scheduler": "none", "timeout": 60})
    state = search_locally(tmp_path, sweep, intercept=silence_first).state
    assert state.trials["t0001"].detail.startswith("hung: no batch finished in 60 s") and clock.now == 75
    assert state.trials["t0002"].status is TrialStatus.COMPLETED


def test_a_stopped_search_records_its_interruption_and_resumes(tmp_path):
    def stop_at_third(run, messages):
        if any(isinstance(message, Evaluated) and message.trial == "t0003" for message in messages):
            run.controller.stop(SearchError("enough"))
        return messages

    stopped = search_locally(tmp_path, sweep_of(), intercept=stop_at_third)
    assert (stopped.state.status, stopped.state.detail) == ("failed", "enough")
    assert stopped.state.trials["t0003"].status is TrialStatus.INTERRUPTED
    state = search_locally(tmp_path, sweep_of()).state
    assert state.status == "finished" and len(state.trials) == 6
    assert_as_if_straight(state)


def test_a_failed_trial_that_the_budget_cannot_retry_stays_failed(tmp_path):
    params = {"lr": 0.05, "fault": {"grid": ["raise", None]}, "fault_at": 8}
    search_locally(tmp_path, sweep_of(params, search={"scheduler": "none"}))
    spent = sweep_of(params, search={"scheduler": "none", "budget": {"worker_hours": 1e-12}})
    state = search_locally(tmp_path, spent, accept_edits=True).state
    assert state.trials["t0001"].status is TrialStatus.ERROR and not state.trials["t0001"].usable


def test_a_rank_that_fails_after_its_trial_was_closed_costs_no_other_trial(tmp_path):
    def fail_late(run, messages):
        if run.state.trials["t0001"].status is TrialStatus.RUNNING and any(type(m) is Closed for m in messages):
            closed = next(message for message in messages if type(message) is Closed)
            return [closed, Failed(trial="t0001", detail="in on_fit_end"), WorkerDied("lost touch")]
        return messages

    state = search_locally(tmp_path, sweep_of(search={"trials": 3}), intercept=fail_late).state
    assert state.trials["t0001"].status is TrialStatus.ERROR
    assert state.trials["t0002"].epochs > 0 and state.trials["t0002"].status is not TrialStatus.INTERRUPTED

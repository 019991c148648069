import itertools
import random
from types import SimpleNamespace

import pytest
import torch

import latebloom as lb
from latebloom.config.sweep import Keep
from latebloom.results.selection import select_winner
from latebloom.search.retention import surplus
from support.checks import table
from support.searches import curve, stage, sweep_of
from support.tasks import Line, Troubled, started_epochs, straight


def assert_as_if_straight(state, epochs=8):
    for trial in state.trials.values():
        expected = straight(Line(), trial.params, epochs=epochs, seed=trial.loop["seed"])
        assert curve(trial) == expected[: trial.epochs]


def test_continued_trials_match_straight_runs_and_repeat_no_epoch(tmp_path):
    sweep = sweep_of({"dropout": 0.2}, search={"trials": 10}, task_args={"notes": str(tmp_path)})
    _, state = stage(tmp_path, sweep)
    kinds = [[event["kind"] for event in trial.log] for trial in state.trials.values()]
    assert any("started" in log[log.index("paused") :] for log in kinds if "paused" in log)
    assert select_winner(state).winner.epochs == 8
    assert_as_if_straight(state)
    assert len(started_epochs(tmp_path)) == sum(trial.epochs for trial in state.trials.values()) < 80


@pytest.mark.parametrize("seed", range(4))
def test_no_evaluation_is_lost_or_doubled_whatever_dies(tmp_path, seed):
    chance = random.Random(seed)
    scheduler, sampler = ("promote", "none")[seed % 2], ("random", "tpe")[seed // 2]
    search = {"scheduler": scheduler, "sampler": sampler, "retries": 100, "confirm": {"top": 2, "seeds": 2}}

    def mishap(controller, name):
        if chance.random() < 0.08:
            controller.lose(name, "killed")
        if chance.random() < 0.3:
            controller._journal.flush()
        return chance.random() < 0.06

    for _ in range(200):
        _, state = stage(tmp_path, sweep_of(search=search), 3, mishap)
        if state.status == "finished":
            break
    assert len(state.trials) == 6 + 4
    assert {trial.reason for trial in state.trials.values()} <= {None, "max_epochs"}
    assert len(select_winner(state).finalists) == 2
    assert select_winner(state).winner.test["metrics"]["test/loss"] > 0
    assert_as_if_straight(state)
    for trial in state.trials.values():
        assert set(state.trial_folder(trial.name).names()) == set(trial.checkpoints)


def test_kept_checkpoints_are_powers_of_two_best_and_last(tmp_path):
    _, state = stage(tmp_path, sweep_of({"lr": 0.3}, epochs=13, search={"scheduler": "none"}))
    (trial,) = state.trials.values()
    best_epoch = min(curve(trial), key=lambda point: point[1])[0]
    assert {saved["epoch"] for saved in trial.checkpoints.values()} == {1, 2, 4, 8, 13, best_epoch}
    x, y = Line().splits["val"].tensors
    model = lb.load("s", tmp_path).best.load_model()
    assert torch.nn.functional.mse_loss(model(x)[:, 0], y).item() == pytest.approx(trial.best_value, rel=1e-5)


def test_more_trials_and_a_longer_horizon_extend_the_sweep(tmp_path):
    notes = {"task_args": {"notes": str(tmp_path)}}
    _, first = stage(tmp_path, sweep_of(epochs=3, search={"trials": 2, "scheduler": "none"}, **notes))
    _, state = stage(tmp_path, sweep_of(epochs=8, search={"trials": 3, "scheduler": "none"}, **notes))
    assert state.id == first.id
    assert [trial.epochs for trial in state.trials.values()] == [8, 8, 8]
    assert len(started_epochs(tmp_path)) == 24
    assert_as_if_straight(state)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path):
    notes = {"task_args": {"notes": str(tmp_path)}}
    stage(tmp_path, sweep_of({"lr": 0.01}, epochs=4, **notes))
    (tmp_path / "s/trials/t0001/epoch_4/state.pt").write_bytes(b"PK")
    _, state = stage(tmp_path, sweep_of({"lr": 0.01}, epochs=8, **notes))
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
    stage(tmp_path, sweep_of(epochs=2, search={"trials": 1}))
    with pytest.raises(lb.InputError, match=said):
        stage(tmp_path, sweep_of(**{"epochs": 2, **change}))
    assert len(lb.load("s", tmp_path).trials) == 1


def test_an_edit_to_the_task_is_noticed_but_a_comment_is_not(tmp_path):
    sweep = sweep_of(epochs=1, search={"trials": 1})
    stage(tmp_path, sweep, sources={"task.py": "width = 1\n"})
    stage(tmp_path, sweep, sources={"task.py": '"""Words."""\nwidth  =  1  # one\n'})
    with pytest.raises(lb.InputError, match=r"task\.py changed.*--accept-edits"):
        stage(tmp_path, sweep, sources={"task.py": "width = 2\n"})
    assert stage(tmp_path, sweep, sources={"task.py": "width = 2\n"}, accept_edits=True)[1].status == "finished"


def test_a_grid_tries_each_cell_once_after_the_first_configurations(tmp_path):
    params = {"lr": {"grid": [0.01, 0.1]}, "kind": {"grid": ["a", "b"]}, "n": {"grid": [1, 2], "when": {"kind": "b"}}}
    search = {"trials": None, "first": [{"lr": 0.1, "kind": "b", "n": 2}]}
    _, state = stage(tmp_path, sweep_of(params, epochs=1, search=search))
    cells = [(t.params["lr"], t.params["kind"], t.params.get("n")) for t in state.trials.values()]
    assert cells[0] == (0.1, "b", 2)
    assert sorted(cells, key=str) == [(lr, *rest) for lr in (0.01, 0.1) for rest in (("a", None), ("b", 1), ("b", 2))]


def test_a_failing_or_diverging_trial_ends_alone(tmp_path):
    params = {"lr": 0.01, "fault": {"grid": ["raise", "nan", "memory", None]}}
    _, state = stage(tmp_path, sweep_of(params, search={"scheduler": "none"}), 2)
    rows = table(tmp_path, "s", "trials")
    assert [row["reason"] for row in rows] == ["error", "diverged", "error", "max_epochs"]
    assert "the user's own mistake" in rows[0]["detail"] and "out of memory" in rows[2]["detail"]
    assert state.trials["t0001"].traceback.splitlines()[1].endswith("in on_epoch_start")
    assert select_winner(state).winner.name == "t0004"


def test_the_search_stops_when_the_first_trials_fail_alike_and_starts_over_once_mended(tmp_path, capsys):
    controller, failed = stage(tmp_path, sweep_of({"fault": "raise", "fault_at": 1}, search={"trials": 50}))
    assert len(failed.trials) == 5
    assert "failed alike" in str(controller.error)
    assert capsys.readouterr().err.count("Traceback") == 1
    _, state = stage(tmp_path, sweep_of())
    assert state.retired == [failed.id] and select_winner(state).winner


def test_an_unreported_metric_stops_the_search_and_lists_the_reported(tmp_path):
    controller, state = stage(tmp_path, sweep_of(metric="val/los"))
    assert isinstance(controller.error, lb.InputError)
    assert "It reports full_train/loss" in str(controller.error)
    assert len(state.trials) == 1


def test_a_trial_that_keeps_losing_its_worker_runs_out_of_retries(tmp_path):
    def kill_first(controller, name):
        slot = controller._slots.get(name)
        if slot and slot.work and slot.work.trial == "t0001":
            controller.lose(name, "killed")

    _, state = stage(tmp_path, sweep_of(search={"trials": 2, "retries": 2}), 1, kill_first)
    assert state.trials["t0001"].detail == "lost its worker 3 times: killed"
    assert state.trials["t0002"].reason == "max_epochs"


def test_a_budget_is_kept_the_leader_finishes_and_raising_it_extends(tmp_path, monkeypatch):
    def budgeted(seconds):
        return sweep_of(search={"trials": None, "budget": {"worker_hours": seconds / 3600}})

    # A clock that moves when it is read, so that the budget buys the same epochs on any machine.
    monkeypatch.setattr(
        "latebloom.training.trainer.time", SimpleNamespace(monotonic=itertools.count(0, 0.005).__next__)
    )
    _, first = stage(tmp_path, budgeted(1.5), 2)
    assert first.worker_seconds == pytest.approx(1.5, rel=0.1)
    assert max(trial.epochs for trial in first.trials.values()) == 8
    _, state = stage(tmp_path, budgeted(first.worker_seconds + 1.5), 2)
    assert state.epochs_trained > first.epochs_trained and state.id == first.id


def test_finalists_share_fresh_seeds_and_the_test_split_is_scored_once(tmp_path):
    sweep = sweep_of(search={"confirm": {"top": 2, "seeds": 3}})
    stage(tmp_path, sweep)
    _, state = stage(tmp_path, sweep)
    seeds = {}
    for trial in state.trials.values():
        seeds.setdefault(trial.confirms, []).append(trial.loop["seed"])
    searched, (ours, theirs) = seeds.pop(None), seeds.values()
    assert ours == theirs and len({*ours, *searched}) == 4
    record = "".join(path.read_text() for path in (tmp_path / "s/record").iterdir())
    assert record.count('"kind": "tested"') == 1
    y = Troubled().splits["val"].tensors[1]
    assert state.baselines["baseline/zero/val/loss"] == pytest.approx(y.square().mean().item())


@pytest.mark.parametrize("keep", [Keep(trials=1), Keep(gigabytes=1e-9)])
def test_retention_spares_the_winner_and_what_paused_trials_need(tmp_path, keep):
    _, state = stage(tmp_path, sweep_of(search={"trials": 12}))
    removals = surplus(state, keep)
    assert select_winner(state).winner.name not in removals
    for trial in state.trials.values():
        left = trial.checkpoints.keys() - set(removals.get(trial.name, ()))
        if trial.state == "paused":
            assert left == {trial.last_checkpoint, trial.best_checkpoint}
        elif trial is not select_winner(state).winner:
            assert not left
    assert not surplus(state, Keep())


@pytest.mark.slow
@pytest.mark.parametrize(("scheduler", "sampler"), [("asha", "random"), ("median", "sobol"), ("asha", "tpe")])
def test_a_resumed_search_decides_as_an_unbroken_one(tmp_path, scheduler, sampler):
    def searched(dir, *counts):
        for count in counts:
            _, state = stage(dir, sweep_of(search={"trials": count, "scheduler": scheduler, "sampler": sampler}))
        return [(trial.point, trial.epochs, trial.reason) for trial in state.trials.values()]

    whole = searched(tmp_path / "whole", 16)
    assert searched(tmp_path / "parts", 5, 12, 16) == whole
    assert "pruned" in {reason for *_, reason in whole}

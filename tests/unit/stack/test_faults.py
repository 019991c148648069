"""What goes wrong for one member, or for a whole stack, and what the others notice of it."""

import re

import pytest
import torch

import latebloom as lb
from latebloom.cli.check import check
from latebloom.storage.events import Evaluated, WorkerLost
from latebloom.training.events import Ending
from latebloom.training.stack import checking, stacker, steps
from latebloom.training.stack.pace import Pace
from latebloom.worker.protocol import WorkerDied
from latebloom.worker.stack import lanes
from support import stack_tasks as tasks
from support.searches import kill_driver
from support.stack_tasks import assert_as_alone, search_stacked, stack_sweep

pytestmark = pytest.mark.slow


def reasons(run):
    return [trial.reason for trial in run.state.trials.values()]


def test_a_member_that_diverges_or_fails_or_is_skipped_harms_no_other(tmp_path):
    params = {"lr": 0.02, "fault": {"grid": [None, "nan", "raise", "skip", "none", "nothing"]}}
    run = search_stacked(tmp_path, stack_sweep(tasks.Faulty, params, {"epochs": 4}, search={"trials": None}))
    assert reasons(run) == ["max_epochs", "diverged", "error", "skipped", "max_epochs", "max_epochs"]
    assert run.stacked > 0.8
    assert_as_alone(run, tasks.Faulty, [run.state.trials[name] for name in ("t0001", "t0005", "t0006")])


def test_each_member_has_its_own_stopping_rule_checkpoints_and_best_model(tmp_path):
    loop = {"epochs": 8, "stop": {"target": 0.55}}
    run = search_stacked(tmp_path, stack_sweep(tasks.Faulty, {"lr": {"grid": [1e-4, 2e-4, 0.02, 0.05]}}, loop))
    assert reasons(run) == ["max_epochs", "max_epochs", "target_reached", "target_reached"]
    assert_as_alone(run, tasks.Faulty)
    assert {"epoch_1", "epoch_2", "epoch_4", "epoch_8"} <= run.state.trials["t0002"].checkpoints.keys()
    for trial in lb.load("s", dir=tmp_path).trials:
        x, y, known = tasks.Faulty().sets["val"].tensors
        loss = torch.nn.functional.cross_entropy(trial.load_model(task=tasks.Faulty())(x)[known], y[known])
        assert loss.item() == pytest.approx(trial.best_value, abs=1e-5)


@pytest.mark.parametrize(("first", "then"), [(8, 1), (1, 8), (8, 3)])
def test_a_killed_search_resumes_with_any_stack(tmp_path, first, then):
    def kill(run, messages):
        if sum(len(trial.evaluations) for trial in run.state.trials.values()) >= 6:
            run.journal.flush()
            kill_driver(run)
        return messages

    def sweep(stack):
        return stack_sweep(loop={"epochs": 4}, stack=stack, search={"scheduler": "promote", "trials": 8})

    search_stacked(tmp_path, sweep(first), intercept=kill)
    run = search_stacked(tmp_path, sweep(then))
    assert (run.stacked > 0) == (then > 1)
    assert "max_epochs" in reasons(run)
    assert_as_alone(run, tasks.Blobs)


def test_a_trial_that_kills_its_worker_takes_no_other_with_it(tmp_path):
    def die(run, messages):
        if any(isinstance(each, Evaluated) and each.trial == "t0003" for each in messages):
            return [WorkerDied("a segmentation fault")]
        return messages

    run = search_stacked(tmp_path, stack_sweep(), intercept=die)
    assert reasons(run) == ["max_epochs"] * 2 + ["error"] + ["max_epochs"] * 3
    losses = [sum(isinstance(each, WorkerLost) for each in trial.log) for trial in run.state.trials.values()]
    assert losses == [2, 2, 3, 2, 2, 2]
    assert_as_alone(run, tasks.Blobs, [trial for trial in run.state.trials.values() if trial.name != "t0003"])


def test_one_member_is_stopped_and_then_the_search_is(tmp_path):
    def steer(run, messages):
        trials = run.state.trials
        if "t0002" in trials and trials["t0002"].epochs and not trials["t0002"].status.is_finished:
            run.controller.end_run("t0002", Ending("stopped", "by hand"))
        elif "t0002" in trials and trials["t0002"].status.is_finished and not run.controller.is_stopping:
            run.controller.stop()
        return messages

    sweep = stack_sweep(loop={"epochs": 16}, search={"scheduler": "asha", "trials": 8})
    stopped = search_stacked(tmp_path, sweep, intercept=steer)
    assert stopped.state.trials["t0002"].reason in ("stopped", "pruned")
    assert "interrupted" in reasons(stopped)
    assert all(trial.last_checkpoint for trial in stopped.state.trials.values())
    assert_as_alone(search_stacked(tmp_path, sweep), tasks.Blobs)


def test_trials_that_turn_out_to_share_state_are_set_aside_where_they_are(tmp_path):
    first = [{"shift": 0.0, "lr": lr} for lr in (0.05, 0.004, 0.003)]
    search = {"trials": 5, "first": first}
    loop = {"epochs": 6, "stop": {"target": 0.55}}
    run = search_stacked(tmp_path, stack_sweep(tasks.SharesAList, {"shift": {"uniform": [0, 1]}}, loop, 3, search))
    assert "opening t0004 changed" in run.state.warnings["stack/shared"]
    assert run.stacked > 0
    assert_as_alone(run, tasks.SharesAList)


def test_two_workers_share_the_trials(tmp_path):
    run = search_stacked(tmp_path, stack_sweep(stack=32, search={"trials": 8}), workers=2)
    assert {len(host.lanes) for host in run.controller._hosts.values()} <= {2, 3, 4}
    assert_as_alone(run, tasks.Blobs)


def test_a_stack_that_runs_out_of_memory_in_mid_epoch_shrinks(tmp_path, monkeypatch):
    compute = steps.Stack.compute_gradients

    def run_out(self, *arguments, **options):
        losses = compute(self, *arguments, **options)
        if len(self.weights.rows.flat) > 3 and self.steps == 2:
            raise torch.OutOfMemoryError
        return losses

    monkeypatch.setattr(steps.Stack, "compute_gradients", run_out)
    run = search_stacked(tmp_path, stack_sweep(tasks.Normed))
    assert "ran out of memory" in run.state.warnings["stack/memory"]
    assert run.stacked > 0.8
    assert 3 <= run.mean_size < 4
    assert_as_alone(run, tasks.Normed)


def test_one_comparison_that_fails_by_chance_does_not_end_stacking(tmp_path, monkeypatch):
    are_near = checking._are_near
    flukes = [False]
    monkeypatch.setattr(checking, "_are_near", lambda *values: flukes.pop() if flukes else are_near(*values))
    run = search_stacked(tmp_path, stack_sweep())
    assert not flukes and run.stacked > 0.8
    assert_as_alone(run, tasks.Blobs)


def test_no_more_trials_are_opened_than_memory_holds(tmp_path, monkeypatch):
    free = iter([100, 90, 80])
    monkeypatch.setattr(lanes, "free_bytes", lambda device: next(free, 10))
    run = search_stacked(tmp_path, stack_sweep())
    assert "only 3 of these trials" in run.state.warnings["stack/open"]
    assert run.mean_size == 3
    assert reasons(run) == ["max_epochs"] * 6


def test_a_stack_that_is_no_faster_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("latebloom.training.stack.pace._LEAST_GAIN", 1e9)
    monkeypatch.setattr(stacker, "_FEWEST_TIMED_STEPS", 1)
    run = search_stacked(tmp_path, stack_sweep(loop={"epochs": 5}, search={"trials": 10}))
    assert any("a stack of 8 is no faster" in text for text in run.state.warnings.values())
    assert 0 < run.stacked < 0.5
    assert_as_alone(run, tasks.Blobs)


def test_a_small_stack_is_judged_by_its_own_pace_or_else_by_a_larger_ones(monkeypatch):
    monkeypatch.setattr("latebloom.training.stack.pace._LEAST_GAIN", 1.05)
    pace = Pace(alone=1.0)
    for seconds in (9.0, 30.0, 8.5):
        assert pace.is_worthwhile(8)
        pace.note_stacked(8, seconds)
    assert [pace.is_worthwhile(size) for size in (4, 8, 32)] == [False, False, True]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"resources": {"workers": 2}}, "one trial on several"),
        ({"task": None, "command": ["true"], "loop": {}}, "a loop of its own"),
        ({"stack": 1025}, "1024"),
    ],
)
def test_what_cannot_be_stacked_at_all_is_refused(keys, said):
    with pytest.raises(lb.InputError, match=f"search.stack: .*{said}"):
        stack_sweep(**keys)


@pytest.mark.parametrize(
    ("task", "said"),
    [("Meddled", r"in stacks, against one trial at a time: [\d.]+x at 8, [\d.]+x at 12\."), ("Recurrent", "vmap")],
)
def test_check_measures_the_gain_or_says_why_there_is_none(tmp_path, capsys, task, said):
    (tmp_path / "s.yaml").write_text(
        f"task: support.stack_tasks:{task}\nparams: {{lr: {{loguniform: [0.01, 0.1]}}, batch_size: 8}}\n"
        "loop: {epochs: 2}\nsearch: {trials: 12}\n"
    )
    check(str(tmp_path / "s.yaml"), dir=str(tmp_path))
    assert re.search(said, capsys.readouterr().out)

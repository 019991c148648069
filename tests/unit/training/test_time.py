"""Epochs, the evaluation schedule, and why passes and trials end."""

import time

import pytest

import latebloom as lb
from latebloom.training.evaluation_schedule import is_power_of_two
from latebloom.training.events import Pass
from support.loop_tasks import Blobs, Poisoned, StopAt, build, drive, fit, same


def evaluated(**loop):
    return list(drive(Blobs(train=2, val=1), full_train=False, **loop).metrics)


def test_epoch_zero_is_the_untrained_model_and_is_evaluated_on_request():
    assert evaluated(epochs=2) == [1, 2]
    rows = fit(Blobs(), epochs=1, eval_at_start=True).history
    assert [(row["epoch"], row["step"]) for row in rows] == [(0, 0), (1, 4)]
    assert rows[0]["val/loss"] == fit(Blobs(), {"lr": 0}, epochs=1).metrics["val/loss"]


def test_checkpoints_pauses_and_the_last_epoch_add_to_the_schedule():
    assert evaluated(epochs=11, eval_every=3) == [1, 2, 3, 4, 6, 8, 9, 11]
    assert evaluated(epochs=11, eval_every=3, until=7) == [1, 2, 3, 4, 6, 7]


def test_growth_spaces_evaluations_from_the_scheduled_ones_alone():
    assert evaluated(epochs=30, eval_growth=1.5) == sorted([1, 2, 3, 4, 6, 9, 13, 19, 28, 8, 16, 30])


def test_powers_of_two_are_exact_where_floats_are_not():
    assert [n for n in (0, 1, 6, 2**29, 2**60 - 1, 2**60) if is_power_of_two(n)] == [1, 2**29, 2**60]


def test_step_counted_epochs_go_on_through_the_data():
    stepped = drive(Blobs(dropout=0.3), epochs=4, steps_per_epoch=3)
    same(stepped.weights, drive(Blobs(dropout=0.3), epochs=3).weights)
    assert [p for p in stepped.passes if p.phase == "train"] == [Pass("train", n, 3, "step_limit") for n in range(1, 5)]


def test_every_pass_says_why_it_ended():
    assert drive(Blobs(), epochs=3, max_steps=6, max_batches={"full_train": 3, "val": 2}).passes == [
        Pass("train", 1, 4, "data_exhausted"),
        Pass("val", 1, 2, "data_exhausted"),
        Pass("full_train", 1, 3, "step_limit"),
        Pass("train", 2, 2, "max_steps"),
        Pass("val", 2, 2, "data_exhausted"),
        Pass("full_train", 2, 3, "step_limit"),
    ]
    assert drive(Blobs(), epochs=3, halt=2).passes == [Pass("train", 1, 2, "stop_requested")]


@pytest.mark.parametrize(
    ("steps", "epochs", "reason"), [(6, 2, "max_steps"), (8, 2, "max_steps"), (12, 3, "max_epochs")]
)
def test_max_steps_ends_the_trial_with_an_evaluation(steps, epochs, reason):
    result = fit(Blobs(), epochs=3, max_steps=steps)
    assert (result.reason, result.epochs, result.history[-1]["step"]) == (reason, epochs, steps)


@pytest.mark.parametrize(("event", "step"), [("before_update", 1), ("on_evaluation", 4)])
def test_max_seconds_ends_the_trial_without_another_step(event, step, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    class Slow(Blobs):
        def evaluate(self, model, split, evaluator):
            now[0] += 30 * (event == "on_evaluation")
            return super().evaluate(model, split, evaluator)

    class Waiting(lb.Callback):
        def before_update(self, update):
            now[0] += 60 * (event == "before_update")

    outcome = drive(Slow(), epochs=9, max_seconds=50, callbacks=[Waiting()])
    assert (outcome.ending.reason, outcome.step, list(outcome.metrics)) == ("max_seconds", step, [1])
    assert outcome.ending.detail == "ran for 60.0 s; 50 s were allowed."


def test_the_drivers_time_is_not_the_trials(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    class Second(lb.Callback):
        def before_update(self, update):
            now[0] += 0.5

    for evaluation in build(Blobs(), epochs=3, callbacks=[Second()]).run(3):
        now[0] += 100
        assert (evaluation.seconds, evaluation.metrics["steps_per_second"]) == (2, 2)
    assert evaluation.samples == 75


def test_a_callback_ends_the_trial_in_mid_epoch_with_its_own_reason():
    outcome = drive(Blobs(), epochs=9, callbacks=[StopAt(10)])
    assert (outcome.ending.reason, outcome.ending.detail, outcome.step) == ("enough", "step 10 will do.", 10)
    assert outcome.passes[-3] == Pass("train", 3, 2, "stop_requested")


@pytest.mark.parametrize("event", ["on_train_end", "on_epoch_end"])
def test_a_stop_between_scheduled_evaluations_still_gets_one(event):
    def stop(self, value):
        if getattr(value, "epoch", value) == 3:
            raise lb.Stop("enough")

    outcome = drive(Blobs(), epochs=9, eval_every=5, callbacks=[type("Late", (lb.Callback,), {event: stop})()])
    assert (outcome.ending.reason, outcome.step) == ("enough", 12)
    assert outcome.metrics[3] == drive(Blobs(), epochs=3).metrics[3]


def test_a_loss_that_is_not_finite_ends_the_trial_at_once():
    result = fit(Poisoned(call=6), epochs=5)
    assert (result.reason, result.epochs, result.best_epoch) == ("diverged", 1, 1)
    assert "step 6" in result.detail
    same(result.best_weights, fit(Blobs(), epochs=1).model.state_dict())


def test_a_finite_loss_with_a_nan_gradient_is_divergence_too(tmp_path):
    class Root(Blobs):
        def losses(self, output, batch):
            return {"loss": lb.mean((output * 0).sqrt())}

    result = fit(Root(train=8), epochs=5, dir=tmp_path)
    assert (result.reason, result.best_weights, list(tmp_path.glob("*/manifest.json"))) == ("diverged", None, [])

"""Whatever a callback does to the model or the optimizer, a pause changes nothing and the saved model is that one."""

import csv
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import latebloom as lb
from latebloom.training.checkpoint_writer import as_blob
from latebloom.training.checkpoints import deserialize
from latebloom.training.weights import load_weights
from support.loop_tasks import Blobs, build, drive, fit, same
from support.meddling import CHANGES, MODEL_CODE, MODULES, TRAINING_CODE, VALUES, Changed, Net, Unnormed
from support.searches import search_locally

pytestmark = pytest.mark.filterwarnings("ignore:A callback has changed", "error:After a pause")

LOOP = {"epochs": 4, "full_train": False}


def assert_pauses_change_nothing(task, **options):
    """One in the middle of the second epoch, and one after the third."""
    options = LOOP | options
    whole = drive(task, **options)
    first = drive(task, saved=drive(task, until=1, **options).saved, halt=2, **options)
    second = drive(task, saved=first.saved, until=3, **options)
    third = drive(task, saved=second.saved, **options)
    assert (first.step, second.step) == (5, 9)
    same(third.weights, whole.weights)
    assert second.metrics | third.metrics == {epoch: whole.metrics[epoch] for epoch in (2, 3, 4)}
    return whole


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.slow
def test_a_callbacks_change_survives_pauses(name):
    whole = assert_pauses_change_nothing(Changed(name))
    assert whole.metrics[4]["val/loss"] != drive(Changed(), **LOOP).metrics[4]["val/loss"]


@pytest.mark.parametrize("name", ["unfreeze", "freeze", "eval mode", "prune", "adapter", "weight norm"])
def test_a_callbacks_change_survives_pauses_under_averaging(name):
    assert_pauses_change_nothing(Changed(name), average={"kind": "ema", "decay": 0.8})


class Steps(lb.Callback):
    def __init__(self):
        self.seen = []

    def before_update(self, update):
        self.seen.append(update.step)


@pytest.mark.parametrize(("name", "replayed"), [("unfreeze", []), ("prune", []), ("forward hook", [1, 2, 3, 4, 5, 6])])
def test_only_code_is_replayed_and_only_to_the_epoch_that_changed_it(name, replayed):
    steps = Steps()
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        saved = drive(Changed(name), until=3, **LOOP).saved
    drive(Changed(name), saved=saved, callbacks=[steps], **LOOP)
    assert steps.seen == [*replayed, 10, 11, 12]
    assert any("trains again from the start" in str(warning.message) for warning in told) == bool(replayed)


def test_an_interrupted_replay_loses_nothing():
    task = Changed("adapter")
    cut = drive(task, saved=drive(task, until=3, **LOOP).saved, halt=2, **LOOP)
    assert (cut.step, cut.metrics) == (9, {})
    same(drive(task, saved=cut.saved, **LOOP).weights, drive(task, **LOOP).weights)


def test_a_replay_that_does_not_make_the_change_again_says_so():
    saved = drive(Changed("forward hook"), until=3, **LOOP).saved
    with pytest.warns(UserWarning, match='After a pause, forward hook 1 on "middle" is not as it was'):
        drive(Changed(), saved=saved, **LOOP)


def test_a_replay_adds_no_rows_to_the_history_or_the_log(tmp_path):
    for epochs in (3, 4, 4):
        result = fit(Changed("adapter"), epochs=epochs, dir=tmp_path, callbacks=[lb.Statistics(), lb.CsvLog()])
    logged = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [row["epoch"] for row in result.history] == [int(row["epoch"]) for row in logged] == [1, 2, 3, 4]
    same(result.model.state_dict(), fit(Changed("adapter"), epochs=4).model.state_dict())


class EachEpoch(lb.Callback):
    def __init__(self, task):
        self.task = task
        self.epochs = 0

    def on_fit_start(self, start):
        self.task.net.middle.requires_grad_(False)

    def on_epoch_start(self, epoch):
        self.epochs += 1
        self.task.net.temperature += self.epochs

    def on_train_end(self, done):
        self.task.net.head.weight.data.add_(0.1 * torch.randn(3, 6))

    def on_epoch_end(self, epoch):
        self.task.net.drop.p *= 0.5
        self.task.net.middle.requires_grad_(True)

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class Annealed(Blobs):
    def model(self, hp):
        self.net = Net()
        return self.net

    def callbacks(self, hp):
        return [EachEpoch(self)]


def test_the_events_that_a_pause_repeats_do_not_act_twice():
    assert_pauses_change_nothing(Annealed(train=24))


def test_what_on_fit_start_froze_and_a_later_event_unfroze_stays_unfrozen(tmp_path):
    for epochs in (2, 3):
        resumed = fit(Annealed(train=24), epochs=epochs, dir=tmp_path)
    same(resumed.model.state_dict(), fit(Annealed(train=24), epochs=3).model.state_dict())


class SelfMade(nn.Module):
    """Counts its steps, and makes an object for itself in its first call."""

    def __init__(self, counts):
        super().__init__()
        self.linear = nn.Linear(4, 3) if counts else nn.LazyLinear(3)
        self.counts = counts
        self.steps = 0
        self.is_ready = counts

    def forward(self, x):
        if not self.is_ready:
            self.noise = torch.distributions.Normal(0, 0.1)
            self.is_ready = True
        self.steps += self.training and self.counts
        return self.linear(x) * (1 + self.steps) + (0 if self.counts else self.noise.sample())


@pytest.mark.filterwarnings("error:A callback has changed")
@pytest.mark.parametrize("has_callbacks", [False, True])
@pytest.mark.parametrize("counts", [False, True])
def test_what_a_model_does_to_itself_needs_no_replay(counts, has_callbacks, tmp_path):
    class Own(Blobs):
        def model(self, hp):
            return SelfMade(counts)

    options = {"callbacks": [Steps()] if has_callbacks else [], "eval_at_start": True}
    for epochs in (1, 2, 3):
        resumed = fit(Own(), epochs=epochs, dir=tmp_path, **options)
    same(resumed.model.state_dict(), fit(Own(), epochs=3, **options).model.state_dict())


def test_a_parameter_changed_at_a_resume_still_reaches_the_model():
    trainer = build(Blobs(dropout=0.4), callbacks=[Steps()], **LOOP)
    trainer.load_state_dict(deserialize(drive(Blobs(dropout=0.1), until=1, **LOOP).saved))
    list(trainer.run(2))
    assert trainer.learner.model[2].p == 0.4


def test_an_added_parameters_gradient_starts_from_zero_at_each_step():
    class Still(Unnormed):
        def optimizer(self, model, hp):
            return torch.optim.SGD(model.head.parameters(), lr=0)

    gradients = drive(Still("adapter", step=1), {"batch_size": 24}, epochs=3).gradients
    torch.testing.assert_close(gradients[2], gradients[1])


def val_loss(task, model):
    x, y = task.splits["val"].tensors
    return F.cross_entropy(model.eval()(x), y).item()


def saved_model(outcome):
    return deserialize(bytes(as_blob(deserialize(outcome.saved)["model"])))


@pytest.mark.filterwarnings("error:This model may not")
@pytest.mark.parametrize("name", VALUES | MODULES | TRAINING_CODE)
def test_a_new_model_with_the_saved_weights_scores_as_the_trained_one_did(name):
    task, model = Changed(name), Net()
    outcome = drive(task, epochs=2)
    load_weights(model, saved_model(outcome))
    assert val_loss(task, model) == pytest.approx(outcome.metrics[2]["val/loss"], rel=1e-5)


@pytest.mark.parametrize("name", MODEL_CODE)
def test_code_that_a_new_model_lacks_is_named_on_saving_and_on_loading(name):
    with pytest.warns(UserWarning, match='"(middle|squash)", which a checkpoint cannot hold'):
        outcome = drive(Changed(name), epochs=2)
    with pytest.warns(UserWarning, match='may not predict as the trained one did.*"(middle|squash)"'):
        load_weights(Net(), saved_model(outcome))


@pytest.mark.parametrize("name", ["temperature", "prune", "adapter", "activation"])
def test_the_test_split_is_scored_with_the_model_as_it_was_at_its_best(name):
    class BestFirst(Changed):
        def evaluate(self, model, split, evaluator):
            return {**evaluator.score(split), "epoch": evaluator.epoch}

    task = BestFirst(name)
    result = fit(task, epochs=2, metric="val/epoch", mode="min", test=True)
    assert result.test["test/loss"] == fit(task, epochs=1, test=True).test["test/loss"]
    assert val_loss(task, result.model) == pytest.approx(result.metrics["val/loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unfreeze", "adapter"])
def test_a_searchs_pauses_change_no_trial_and_its_winner_loads(name, tmp_path):
    params = {"lr": {"grid": [0.01, 0.02, 0.03, 0.05]}, "batch_size": 8}
    sweep = lb.Sweep(
        name="s", task=Changed, task_args={"name": name, "step": 1}, params=params, loop={"epochs": 8}, search={}
    )
    assert search_locally(tmp_path, sweep).error is None
    result = lb.load("s", dir=tmp_path)
    task = Changed(name, step=1)
    for trial in result.trials:
        assert trial.history[-1]["val/loss"] == fit(task, trial.params, epochs=trial.epochs).metrics["val/loss"]
    assert val_loss(task, result.best.load_model()) == pytest.approx(result.best.best_value, rel=1e-5)

"""Averaged and schedule-free weights, and their BatchNorm statistics, against the arithmetic written out."""

import copy

import pytest
import schedulefree
import torch
from torch import nn
from torch.nn import functional as F

import latebloom as lb
from latebloom.config.loop_settings import Average
from latebloom.training.averaging import Averaging
from latebloom.training.checkpoints import deserialize
from support.loop_tasks import Blobs, Normed, drive, fit, same
from support.meddling import Changed


def averaged(history, **settings):
    model = nn.ParameterList([history[0].clone()])
    averaging = Averaging(model, Average(**settings))
    for value in history:
        model[0].data.copy_(value)
        averaging.update()
    averaging.apply()
    return model[0].detach()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.parametrize("kind", ["mean", "ema"])
def test_the_average_is_the_weighted_sum_of_the_steps_in_every_dtype(kind, dtype):
    history = (torch.linspace(1, 2, 600)[:, None] * (1 + 1j if dtype.is_complex else 1)).to(dtype)
    shares = (0.999 if kind == "ema" else 1.0) ** torch.arange(599, -1, -1, dtype=torch.float64)[:, None]
    expected = ((shares * history).sum(0) / shares.sum()).to(dtype)
    rounding = 1e-12 if dtype == torch.float64 else max(torch.finfo(dtype).eps, 3e-5)  # of 600 updates
    torch.testing.assert_close(averaged(history, kind=kind), expected, rtol=rounding, atol=0)


class Halved(Blobs):
    def model(self, hp):
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)).bfloat16()

    def forward(self, model, batch):
        return model(batch[0].bfloat16()).float()


@pytest.mark.parametrize("task", [Halved(24), Normed(24, dropout=0.3)])
@pytest.mark.parametrize("halt", [2, 9, 22])
@pytest.mark.slow
def test_the_average_goes_on_exactly_after_a_pause(task, halt):
    options = {"epochs": 5, "average": {"kind": "ema"}}
    whole = drive(task, **options)
    first = drive(task, halt=halt, **options)
    second = drive(task, saved=first.saved, **options)
    assert first.step < whole.step and first.metrics | second.metrics == whole.metrics
    same(deserialize(second.saved)["model"], deserialize(whole.saved)["model"])
    same(second.weights, whole.weights)


def test_averaged_weights_get_their_own_statistics_and_training_keeps_the_raw_ones(tmp_path):
    task, params = Normed(24), {"batch_size": 24}
    result = fit(task, params, epochs=4, average={}, dir=tmp_path)
    reference = copy.deepcopy(result.model)
    torch.optim.swa_utils.update_bn([task.splits["train"].tensors[0]], reference)
    saved = torch.load(tmp_path / "epoch_4" / "model.pt", weights_only=True)
    for name in ("1.running_mean", "1.running_var"):
        torch.testing.assert_close(saved[name], reference.state_dict()[name])
    x, y = task.splits["val"].tensors
    assert result.metrics["val/loss"] == pytest.approx(F.cross_entropy(reference(x), y).item(), rel=1e-5)
    same(saved["1.num_batches_tracked"], torch.tensor(4))
    same(drive(task, params, epochs=4, average={}).weights, drive(task, params, epochs=4).weights)


def test_uneven_batches_count_by_their_samples_in_the_statistics():
    task = Normed(27)
    model = fit(task, epochs=2, average={}).model
    torch.testing.assert_close(model[1].running_mean, model[0](task.splits["train"].tensors[0]).mean(0))


def test_a_batch_norm_left_in_eval_mode_keeps_its_statistics():
    class Frozen(Normed):
        def model(self, hp):
            model = super().model(hp)
            model[1].requires_grad_(False).eval()
            return model

    same(fit(Frozen(24), epochs=2, average={}).model[1].running_var, torch.ones(6))


def test_a_layer_that_is_unfrozen_later_is_averaged_over_all_steps():
    class Keep(lb.Callback):
        def __init__(self):
            self.weights = []

        def before_update(self, update):
            self.layer = update.model.first

        def on_batch_end(self, step):
            if step.phase == "train":
                self.weights.append(self.layer.weight.detach().clone())

    keep = Keep()
    model = fit(Changed("unfreeze"), epochs=3, average={}, callbacks=[keep]).model
    torch.testing.assert_close(model.first.weight, torch.stack(keep.weights).mean(0))


SCHEDULE_FREE = {
    "AdamW": lambda weights: schedulefree.AdamWScheduleFree(weights, lr=0.05, warmup_steps=2),
    "SGD": lambda weights: schedulefree.SGDScheduleFree(weights, lr=0.3),
    "reference": lambda weights: schedulefree.AdamWScheduleFreeReference(weights, lr=0.05),
    "wrapper": lambda weights: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(weights, lr=0.3)),
    "closure": lambda weights: schedulefree.AdamWScheduleFreeClosure(weights, lr=0.05),
}


def schedule_free(name, base=Blobs):
    class Free(base):
        def optimizer(self, model, hp):
            return SCHEDULE_FREE[name](model.parameters())

    return Free(24)


@pytest.mark.parametrize("name", SCHEDULE_FREE)
def test_a_schedule_free_optimizer_is_scored_and_saved_as_its_authors_say(name, tmp_path):
    task = schedule_free(name)
    torch.manual_seed(0)
    model = task.model(None)
    optimizer = task.optimizer(model, None)
    x, y = task.splits["train"].tensors

    def closure():
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()

    getattr(optimizer, "train", tuple)()
    for _ in range(8):
        optimizer.step(closure)
    getattr(optimizer, "eval", tuple)()

    result = fit(task, {"batch_size": 24}, epochs=8, dir=tmp_path)
    torch.testing.assert_close(result.model.state_dict(), model.state_dict())
    torch.testing.assert_close(torch.load(tmp_path / "epoch_8" / "model.pt", weights_only=True), model.state_dict())
    assert result.metrics["full_train/loss"] == pytest.approx(F.cross_entropy(model(x), y).item(), rel=1e-5)


@pytest.mark.parametrize("name", SCHEDULE_FREE)
@pytest.mark.parametrize("average", [None, {"at_latest": 1}])
@pytest.mark.slow
def test_neither_pauses_nor_evaluations_change_schedule_free_training(name, average):
    task, options = schedule_free(name, Normed), {"epochs": 3, "average": average}
    whole = drive(task, **options)
    first = drive(task, saved=drive(task, until=1, **options).saved, halt=2, **options)
    second = drive(task, saved=first.saved, **options)
    assert second.metrics == {epoch: whole.metrics[epoch] for epoch in (2, 3)}
    same(second.weights, whole.weights)
    same(drive(task, epochs=3, eval_every=3).weights, whole.weights)


def test_a_longer_horizon_keeps_a_schedule_free_optimizers_own_counts():
    class Warmed(type(schedule_free("AdamW"))):
        def scheduler(self, optimizer, hp, steps):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (1 + step) / 3))

    task = Warmed(24)
    same(drive(task, epochs=4, saved=drive(task, epochs=2).saved).weights, drive(task, epochs=4).weights)

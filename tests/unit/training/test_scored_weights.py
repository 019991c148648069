"""What a callback does around an evaluation never changes which weights count as the scored ones."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F
from torch.optim import lr_scheduler

import latebloom as lb
from support.loop_tasks import Blobs, Normed, fit, same, timeless


def meddler(event):
    class Meddler(lb.Callback):
        def on_fit_start(self, start):
            self.model = start.model

    def shrink(self, _):
        for weight in self.model.parameters():
            weight.data.clamp_(-0.4, 0.4).mul_(0.9)

    setattr(Meddler, event, shrink)
    return Meddler()


def loss_of(task, weights, split):
    model = task.model(None).eval()
    model.load_state_dict(weights)
    x, y = task.splits[split].tensors
    return F.cross_entropy(model(x), y).item()


def curve(result):
    return [timeless(row) for row in result.history]


@pytest.mark.parametrize("event", ["on_eval_start", "on_eval_end", "on_evaluation", "on_epoch_end"])
@pytest.mark.parametrize("average", [None, {}])
@pytest.mark.parametrize(("metric", "split"), [("val/loss", "val"), ("full_train/loss", "train")])
@pytest.mark.slow
def test_the_best_weights_give_the_best_value_and_a_resume_keeps_the_change(event, average, metric, split, tmp_path):
    def run(epochs, folder=None):
        callbacks = [meddler(event), lb.Statistics()]
        return fit(Blobs(), epochs=epochs, metric=metric, average=average, callbacks=callbacks, dir=folder)

    whole = run(5)
    run(3, tmp_path)
    resumed = run(5, tmp_path)
    assert curve(resumed) == curve(whole)
    same(resumed.model.state_dict(), whole.model.state_dict())
    for result in (whole, resumed):
        assert loss_of(Blobs(), result.best_weights, split) == pytest.approx(result.best_value, rel=1e-5)


def test_what_a_callback_does_at_the_start_is_not_done_again_at_a_resume(tmp_path):
    class Halver(lb.Callback):
        def on_fit_start(self, start):
            start.model[0].weight.data.mul_(0.5)
            start.optimizer.param_groups[0]["lr"] *= 0.5

    def run(epochs, folder=None):
        return fit(Blobs(), epochs=epochs, callbacks=[Halver(), lb.Statistics()], dir=folder)

    run(2, tmp_path)
    assert curve(run(4, tmp_path)) == curve(run(4)) != curve(fit(Blobs(), epochs=4))


class Scheduled(Blobs):
    scheduler_interval = "epoch"

    def __init__(self, make):
        super().__init__()
        self.make = make

    def optimizer(self, model, hp):
        return torch.optim.SGD(model[0].parameters(), lr=hp.lr, momentum=0.9)

    def scheduler(self, optimizer, hp, steps):
        return self.make(optimizer, steps)


class Dropper(lb.Callback):
    def __init__(self, adds_group=False):
        self.adds_group = adds_group

    def before_update(self, update):
        if update.step == 6:
            update.optimizer.param_groups[0]["lr"] *= 0.1
            if self.adds_group:
                update.optimizer.add_param_group({"params": list(update.model[3].parameters()), "lr": 0.2})


@pytest.mark.parametrize("adds_group", [False, True])
def test_more_epochs_change_nothing_where_the_scheduler_ignores_the_horizon(adds_group, tmp_path):
    def run(epochs, folder=None):
        task = Scheduled(lambda optimizer, steps: lr_scheduler.ExponentialLR(optimizer, 0.8))
        return fit(task, epochs=epochs, callbacks=[Dropper(adds_group), lb.Statistics()], dir=folder)

    run(3, tmp_path)
    assert curve(run(6, tmp_path)) == curve(run(6))


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer, steps: lr_scheduler.ExponentialLR(optimizer, 1 - 1 / steps),
        lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 - epoch / steps),
    ],
)
def test_under_a_longer_horizon_the_rate_is_the_longer_trials_with_the_callbacks_factor(make, tmp_path):
    def rates(epochs, folder=None):
        result = fit(Scheduled(make), epochs=epochs, callbacks=[Dropper(), lb.Statistics()], dir=folder)
        return [row["lr"] for row in result.history]

    rates(3, tmp_path)
    assert rates(6, tmp_path)[3:] == pytest.approx(rates(6)[3:])


@pytest.mark.filterwarnings("ignore")
def test_quantisation_observers_may_first_run_in_an_evaluation():
    class Aware(Blobs):
        def model(self, hp):
            model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), quantization.DeQuantStub())
            model.qconfig = quantization.get_default_qat_qconfig("x86")
            return quantization.prepare_qat(model)

    assert curve(fit(Aware(), epochs=2, eval_at_start=True))[1:] == curve(fit(Aware(), epochs=2))


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_batchnorm_gets_statistics_for_the_averaged_weights():
    class Compiled(Normed):
        def model(self, hp):
            return torch.jit.script(super().model(hp))

    task = Compiled(train=64)
    weights = fit(task, {"batch_size": 64}, epochs=6, average={}).model.state_dict()
    hidden = F.linear(task.splits["train"].tensors[0], weights["0.weight"], weights["0.bias"])
    torch.testing.assert_close(weights["1.running_mean"], hidden.mean(0))
    torch.testing.assert_close(weights["1.running_var"], hidden.var(0))


def test_the_csv_log_takes_a_metric_whose_name_is_not_unicode(tmp_path):
    class Odd(Blobs):
        def derived_metrics(self, means):
            return {"caf\udce9": 1.0}

    for epochs in (1, 2):
        fit(Odd(), epochs=epochs, dir=tmp_path, callbacks=[lb.CsvLog()])
    header, *rows = (tmp_path / "log.csv").read_text().splitlines()
    assert header.count("val/caf\\udce9") == 1
    assert len(rows) == 2

"""A likely mistake gets a message that names it."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import latebloom as lb
from support.loop_tasks import Blobs, Text, fit

X, Y = torch.ones(9, 4), torch.zeros(9, dtype=torch.int64)
State = namedtuple("State", "h")


def changed(base=Blobs, **members):
    return type("Mine", (base,), members)()


def stream_state(make):
    return changed(Text, forward_stream=lambda self, model, batch, state: make(model(batch[0], None)[0]))


TASKS = {
    r"Mine.model returned None": changed(model=lambda self, hp: None),
    r'data\("train"\) returned None': changed(data=lambda self, split, hp: None),
    r"a pass over val has no batches": changed(data=lambda self, split, hp: [] if split == "val" else [(X[0], Y[0])]),
    r"returned a DataLoader": changed(data=lambda self, split, hp: DataLoader(TensorDataset(X, Y))),
    r"returned a dict": changed(data=lambda self, split, hp: {"x": X, "y": Y}),
    r"Return TensorDataset\(inputs, targets\)": changed(data=lambda self, split, hp: (X, Y)),
    r"a batch is a Tensor": changed(data=lambda self, split, hp: X),
    r"a batch is a dict": changed(data=lambda self, split, hp: [{"x": X[0]}]),
    r"losses must return named means": changed(losses=lambda self, output, batch: output.sum()),
    r"scores must return named means": changed(scores=lambda self, output, batch: {"loss": output.sum()}),
    r"do not depend on any trainable weight": changed(losses=lambda self, out, batch: {"loss": lb.mean(out.detach())}),
    r"is not a plain mean": changed(losses=lambda self, output, batch: {"loss": lb.metrics.rmse(output, output)}),
    r"cannot broadcast a weight of shape \(8,\)": changed(losses=lambda self, out, b: {"loss": lb.mean(out, b[1])}),
    r"predictions of shape \(8, 1\)": changed(scores=lambda self, out, b: {"mae": lb.metrics.mae(out[:, :1], b[1])}),
    r'names "los".*Did you mean "loss"': changed(loss_weights=lambda self, hp: {"los": 2}),
    r"hp.learning_rate, which params does not set": changed(model=lambda self, hp: hp.learning_rate),
    r"subclass of lb.Params": changed(Params=type("Params", (), {"hidden": 3})),
    r"Return one torch.optim optimizer": changed(optimizer=lambda self, model, hp: ([], [])),
    r"not a parameter of the model": changed(optimizer=lambda *_: torch.optim.SGD(nn.Linear(1, 1).parameters())),
    r"Return one torch.optim scheduler": changed(scheduler=lambda *_: {"interval": "step"}),
    r'Did you mean "epoch"': changed(scheduler_interval="epochs"),
    r"must return a dict of single numbers": changed(evaluate=lambda *_: {"each": torch.ones(3)}),
    r"hides the method data": changed(__init__=lambda self: setattr(self, "data", X)),
    r"Put the batch axis first": stream_state(lambda output: (output, torch.zeros(1, 8, 6))),
    r"must return \(output, state\)": stream_state(lambda output: output),
    r"returned a State as state": stream_state(lambda output: (output, State(output))),
}


@pytest.mark.parametrize("message", TASKS)
def test_a_mistake_in_a_task(message):
    with pytest.raises(lb.InputError, match=message):
        fit(TASKS[message], epochs=1)


class Misspelt(lb.Callback):
    def on_epoch_ends(self, epoch): ...


CALLS = {
    r'epoch: unknown key. Did you mean "epochs"': {"epoch": 3},
    r"lr is one of the params": {"lr": 0.1},
    r"epochs: should be greater than or equal to 1": {"epochs": 0},
    r'stop.patiance: unknown key. Did you mean "patience"': {"stop": {"patiance": 3}},
    r"min_rate works over a window": {"stop": {"min_rate": 0.1}},
    r"only the last segment": {"schedule": [{"kind": "linear"}, {"kind": "cosine"}]},
    r'"val/acc" is not reported by Blobs.*val/accuracy': {"metric": "val/acc"},
    r"the test split never steers": {"metric": "test/loss"},
    r"would maximise the loss": {"mode": "max"},
    r"Give fit a dir": {"activations": {}},
    r'cannot train on the device "gpu"': {"device": "gpu"},
    r'"cuda:99" was asked for': {"device": "cuda:99"},
    r"is not a callback": {"callbacks": [lb.Statistics]},
    r'on_epoch_ends is no event.*Did you mean "on_epoch_end"': {"callbacks": [Misspelt()]},
}


@pytest.mark.parametrize("message", CALLS)
def test_a_mistake_in_the_call(message):
    with pytest.raises(lb.InputError, match=message):
        fit(Blobs(), **{"epochs": 1} | CALLS[message])


def test_trials_may_share_frozen_weights_but_not_trained_ones():
    shared = nn.Linear(4, 4).requires_grad_(False)
    task = changed(model=lambda self, hp: nn.Sequential(shared, nn.Linear(4, 3)))
    assert fit(task, epochs=1).best_value == fit(task, epochs=1).best_value
    shared.requires_grad_()
    fit(task, epochs=1)
    with pytest.raises(lb.InputError, match="an earlier trial has used"):
        fit(task, epochs=1)


def test_a_class_is_not_a_task():
    with pytest.raises(lb.InputError, match=r"such as MyTask\(\)"):
        lb.fit(Blobs, epochs=1)


def test_an_unknown_module_is_refused_before_training(tmp_path):
    with pytest.raises(lb.InputError, match='the model has no "9"'):
        fit(changed(losses=None), epochs=1, dir=tmp_path, activations={"modules": ["9"]})


def test_state_that_would_need_unpickling_is_refused(tmp_path):
    hoard = type("Hoard", (lb.Callback,), {"state_dict": lambda self: {"seen": np.ones(2)}})()
    with pytest.raises(lb.InputError, match=r"Hoard#0\.seen holds a ndarray"):
        fit(Blobs(), epochs=1, dir=tmp_path, callbacks=[hoard])


def test_a_loss_that_comes_and_goes_is_refused_under_accumulation():
    task = changed(losses=lambda self, output, batch: {f"of_{len(output)}": lb.mean(output)})
    with pytest.raises(lb.InputError, match='"of_1" for some batches only'):
        fit(task, epochs=1, micro_batch_size=4)


def test_a_loss_that_is_already_a_mean_draws_a_warning():
    task = changed(losses=lambda self, output, batch: {"loss": lb.mean(F.cross_entropy(output, batch[1]))})
    with pytest.warns(UserWarning, match='reduction="none"') as caught:
        fit(task, epochs=2)
    assert len(caught) == 1


def test_typed_parameters_have_defaults_derive_others_and_refuse_a_misspelling():
    class Typed(Blobs):
        class Params(lb.Params):
            hidden: int = 5
            wide: int = 0

        def derived_params(self, hp):
            return {"wide": 2 * hp.hidden}

        def model(self, hp):
            return nn.Linear(4, hp.wide)

    assert fit(Typed(), epochs=1).model.out_features == 10
    with pytest.raises(lb.InputError, match=r'params\.hiden: unknown key\. Did you mean "hidden"'):
        fit(Typed(), {"hiden": 3}, epochs=1)

"""Trial after trial with `compile`, in one process."""

import pytest
import torch
from torch import nn

from support.loop_tasks import Blobs, Normed, fit

pytestmark = pytest.mark.slow


@pytest.fixture
def counts(monkeypatch):
    """Of graphs compiled and of their calls. The real backend would spend a minute in a C++ compiler."""
    counts = {"graphs": 0, "calls": 0}

    def backend(graph, inputs):
        def counted(*arguments):
            counts["calls"] += 1
            return graph(*arguments)

        counts["graphs"] += 1
        return counted

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=backend))
    torch.compiler.reset()
    yield counts
    torch.compiler.reset()


class Net(nn.Module):
    def __init__(self, label):
        super().__init__()
        self.label = label  # Its repr does not show this, and the compiled code depends on it.
        self.out = nn.Linear(4, 3)

    def forward(self, x):
        return self.out(x) * len(self.label)


class InModel(Blobs):
    def model(self, hp):
        return Net(hp.label)


class InForward(Blobs):
    def model(self, hp):
        return Net("a")

    def forward(self, model, batch):
        return model(batch[0]) * len(self.hp.label)


class FromRate(Blobs):
    def model(self, hp):
        return Net(str(hp.lr))


class ByItself(Blobs):
    def model(self, hp):
        return torch.compile(Net(hp.label))


@pytest.mark.parametrize("kind", [InModel, InForward, FromRate, ByItself])
def test_every_trial_runs_compiled_whatever_is_searched(counts, kind):
    task = kind(train=8, val=8)
    with torch._dynamo.config.patch(recompile_limit=2):  # one for training, one for evaluation
        for trial in (1, 2):
            params = {"lr": trial / 100} if kind is FromRate else {"label": "a" * trial}
            fit(task, params, epochs=1, full_train=False, compile=kind is not ByItself)
            assert counts["calls"] == 2 * trial


@pytest.mark.parametrize("kind", [InModel, InForward])
def test_another_learning_rate_compiles_nothing_anew(counts, kind):
    task = kind(train=8, val=8)
    for lr in (0.1, 0.01):
        fit(task, {"lr": lr, "label": "a"}, epochs=1, full_train=False, compile=True)
    assert counts == {"graphs": 2, "calls": 4}


def test_a_compiled_batchnorm_copes_with_a_single_sample(counts):
    task, options = Normed(train=17, val=0), {"full_train": False, "epochs": 4}
    with pytest.warns(UserWarning, match="one sample"):
        fit(task, compile=True, max_steps=1, **options)
        compiled, eager = (fit(task, compile=flag, **options) for flag in (True, False))
    torch.testing.assert_close(compiled.model.state_dict(), eager.model.state_dict())
    assert counts["calls"] == 1 + 4 * 2
    assert counts["graphs"] <= 3

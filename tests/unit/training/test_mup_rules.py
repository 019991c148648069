"""`loop.mup` against muP as its paper has it: written by hand, with multipliers in the forward pass."""

import math
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler

import latebloom as lb
from support.mup_tasks import BASE, LENGTH, VOCABULARY, Tokens, Transformer, learner_of, mlp, tokens

pytestmark = pytest.mark.slow

STEPS = 4
OPTIMIZERS = {
    "Adam": partial(optim.Adam, lr=0.01, eps=1e-3, weight_decay=0.01),
    "AdamW": partial(optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0.5),
    "decoupled": partial(optim.Adam, lr=0.01, eps=1e-3, weight_decay=0.5, decoupled_weight_decay=True),
    "SGD": partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1),
}


class Net(nn.Module):
    """Each ending leaves another place for a tied readout's factor, or none."""

    def __init__(self, width, ending, tied):
        super().__init__()
        self.ending = ending
        self.embed = nn.Embedding(VOCABULARY, width)
        self.layer = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width) if ending == "norm" else nn.Identity()
        self.head = nn.Linear(width, VOCABULARY)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)
        if tied:
            self.head.weight = self.embed.weight
        self.readout_factor = 1.0

    def forward(self, inputs):
        h = self.embed(inputs)
        z = self.layer(h).relu() if self.ending == "relu" else self.layer(h).tanh()
        h = h + z if self.ending in ("norm", "residual") else z
        return self.head(self.norm(h) * self.readout_factor)


def by_hand(width, ending, tied, kind, clip_norm):
    m = width / BASE["width"]
    torch.manual_seed(0)
    net = Net(width, ending, tied).double()
    net.readout_factor = 1 / m
    net.layer.weight.data /= math.sqrt(m)
    vectors = [each for each in net.parameters() if each is not net.layer.weight and each is not net.head.bias]
    options = OPTIMIZERS[kind].keywords
    groups = []
    for members, adam, sgd, eps in [
        (vectors, 1, m, 1 / m),
        ([net.layer.weight], 1 / m, 1, 1 / m),
        ([net.head.bias], 1, 1, 1),
    ]:
        rate = sgd if kind == "SGD" else adam
        decay = options["weight_decay"] / (sgd if kind in ("Adam", "SGD") else adam)
        groups.append({"params": members, "lr": options["lr"] * rate, "weight_decay": decay, "eps": 1e-3 * eps})
    optimizer = OPTIMIZERS[kind](groups)
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.cross_entropy(net(tokens()).flatten(0, 1), tokens().flip(1).flatten()).backward()
        if clip_norm:
            squares = [
                each.grad.square().sum() * (m if any(each is v for v in vectors) else 1) for each in net.parameters()
            ]
            assert sum(squares).sqrt() > clip_norm
            for each in net.parameters():
                each.grad *= clip_norm / (sum(squares).sqrt() + 1e-6)
        optimizer.step()
    return net(tokens())


@pytest.mark.filterwarnings("ignore:No layer can take")
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    ("width", "ending", "tied", "clip_norm"),
    [
        (32, "tanh", False, None),
        (4, "norm", False, 0.01),
        (24, "norm", True, 0.01),
        (32, "relu", True, None),
        (32, "tanh", True, 0.01),
        (32, "residual", True, None),
    ],
)
def test_training_follows_a_model_with_mup_written_in(kind, width, ending, tied, clip_norm):
    task = Tokens(lambda hp: Net(hp.width, ending, tied).double(), OPTIMIZERS[kind])
    model = lb.fit(task, {"width": width}, epochs=STEPS, mup=BASE, clip_norm=clip_norm, callbacks=[]).model
    torch.testing.assert_close(model(tokens()), by_hand(width, ending, tied, kind, clip_norm), rtol=0, atol=1e-9)
    assert not any(part._forward_pre_hooks or part._forward_hooks for part in model.modules())
    assert (model.head.weight is model.embed.weight) == (tied and ending != "residual")


@pytest.mark.parametrize("tie", [None, "parameter"])
def test_at_the_base_width_nothing_changes(tie):
    task = Tokens(lambda hp: nn.Sequential(Transformer(hp.width, tie), nn.Dropout(0.2)))
    params = {"width": 8, "weight_decay": 0.1, "batch_size": 4}
    plain, under_mup = (lb.fit(task, params, epochs=2, clip_norm=0.1, callbacks=[], mup=mup) for mup in (None, BASE))
    torch.testing.assert_close(under_mup.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        nn.init.normal_(self.embed.weight, std=width**-0.5)
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, inputs):
        h, _ = self.lstm(self.embed(inputs) * self.embed.embedding_dim**0.5)
        return F.linear(h, self.embed.weight)


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD])
@pytest.mark.parametrize(
    "build",
    [
        mlp,
        lambda hp: Transformer(hp.width, "matmul", heads=2, scale=lambda size: 2 / size),
        lambda hp: Recurrent(hp.width),
    ],
)
def test_the_change_in_the_output_keeps_its_size_across_widths(build, kind):
    def change(width, mup):
        task = Tokens(build, partial(kind, lr=1e-4))
        before = learner_of(task, width, mup).model(tokens())
        after = lb.fit(task, {"width": width}, epochs=2, mup=mup, callbacks=[]).model(tokens())
        return (after - before).detach().square().mean().sqrt()

    assert 0.6 < change(256, BASE) / change(32, BASE) < 1.5
    assert change(256, None) / change(32, None) > 2


def _lambdas(optimizer, steps):
    return lr_scheduler.LambdaLR(optimizer, [lambda step: 1 / (1 + step), lambda step: 0.5**step])


class _SetRate(lb.Callback):
    def before_update(self, update):
        update.optimizer.param_groups[1]["lr"] = 0.01 / update.step


@pytest.mark.parametrize(
    "scheduler",
    [
        _lambdas,
        lambda optimizer, steps: lr_scheduler.OneCycleLR(
            optimizer, max_lr=[0.1, 0.3], total_steps=steps, cycle_momentum=False
        ),
        lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=0.05),
        lambda optimizer, steps: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, min_lr=0.03),
        None,
    ],
)
def test_whatever_sets_the_rates_sees_the_tasks_own_groups(scheduler):
    """Under plain SGD, a step over its gradient is the rate that was used."""
    used = []

    class Grouped(Tokens):
        def optimizer(self, model, hp):
            head = model[-1].weight
            optimizer = optim.SGD([{"params": model[:-1].parameters()}, {"params": [head], "lr": 0.2}], lr=0.1)
            before = []

            def note(optimizer, *_):
                assert len(optimizer.param_groups) == 2
                used.append(float((before.pop() - head.detach()).norm() / head.grad.norm()))

            optimizer.register_step_pre_hook(lambda *_: before.append(head.detach().clone()))
            optimizer.register_step_post_hook(note)
            return optimizer

        def scheduler(self, optimizer, hp, steps):
            return scheduler and scheduler(optimizer, steps)

        def callbacks(self, hp):
            return [] if scheduler else [_SetRate()]

    loop = {"epochs": 5, "schedule": [{"kind": "linear", "end": 0.5}], "callbacks": []}
    task = Grouped(lambda hp: mlp(hp).double())
    plain, under_mup = (lb.fit(task, {"width": 32}, mup=mup, **loop) for mup in (None, BASE))
    assert used[5:] == pytest.approx([rate / 4 for rate in used[:5]], rel=1e-6)
    assert under_mup.metrics["lr"] == plain.metrics["lr"]


def initialised(scheme):
    def build(hp):
        model = nn.Sequential(mlp(hp), nn.Linear(VOCABULARY, VOCABULARY))
        for parameter in model.parameters():
            if parameter.ndim == 2:
                scheme(parameter)
        return model

    return build


@pytest.mark.parametrize(
    ("scheme", "std_at_base"),
    [
        (partial(nn.init.kaiming_uniform_, a=5**0.5), lambda rows, columns: (3 * columns) ** -0.5),
        (partial(nn.init.kaiming_normal_, mode="fan_out"), lambda rows, columns: (2 / rows) ** 0.5),
        (partial(nn.init.normal_, std=0.02), lambda rows, columns: 0.02),
        (partial(nn.init.trunc_normal_, std=0.02, a=-0.04, b=0.04), lambda rows, columns: 0.02 * 0.8796),
        (nn.init.xavier_uniform_, lambda rows, columns: (2 / (rows + columns)) ** 0.5),
        (nn.init.orthogonal_, lambda rows, columns: max(rows, columns) ** -0.5),
        (nn.init.zeros_, lambda rows, columns: 0),
    ],
)
def test_initial_weights_scale_from_the_tasks_own_at_the_base(scheme, std_at_base):
    weights = learner_of(initialised(scheme), 256, {"width": 16}).model[0].state_dict()
    expected = {
        "0.weight": std_at_base(VOCABULARY, 16),
        "1.weight": std_at_base(64, 16) / 4,
        "3.weight": std_at_base(16, 64) / 4,
        "5.weight": std_at_base(VOCABULARY, 16) / 16,
        "1.bias": (3 * 16) ** -0.5,
    }
    assert {name: float(weights[name].square().mean().sqrt()) for name in expected} == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize("seed", range(4))
def test_a_bias_of_one_number_is_scaled_by_its_law_and_not_by_its_luck(seed):
    def build(hp):
        return nn.Sequential(nn.Embedding(VOCABULARY, hp.width), nn.Linear(hp.width, 1), nn.Linear(1, VOCABULARY))

    plain, under_mup = (learner_of(build, 72, mup, seed=seed).model for mup in (None, BASE))
    torch.testing.assert_close(under_mup[1].bias, plain[1].bias * 3)
    torch.testing.assert_close(under_mup[1].weight, plain[1].weight / 3)
    assert torch.equal(under_mup[2].weight, plain[2].weight)


def test_constants_among_the_initial_weights_stay():
    class Gated(Recurrent):
        def __init__(self, width):
            super().__init__(width)
            torch.manual_seed(1)
            self.table = nn.Embedding(LENGTH, width, padding_idx=0)
            nn.init.normal_(self.table.weight[1:], std=1 / width)
            nn.init.constant_(self.lstm.bias_ih_l0[width : 2 * width], 1.0)
            self.norm = nn.BatchNorm1d(width)
            nn.init.normal_(self.norm.weight, 1.0, 0.1 / width)
            self.identity = nn.Linear(width, width)
            nn.init.eye_(self.identity.weight)

    plain, under_mup = (learner_of(lambda hp: Gated(hp.width), 32, mup).model for mup in (None, BASE))
    assert torch.equal(under_mup.lstm.bias_ih_l0[32:64], torch.ones(32))
    torch.testing.assert_close(under_mup.lstm.bias_ih_l0[:32], plain.lstm.bias_ih_l0[:32] * 2)
    torch.testing.assert_close(under_mup.table.weight, plain.table.weight * 4)
    torch.testing.assert_close(under_mup.norm.weight - 1, (plain.norm.weight - 1) * 4)
    assert torch.equal(under_mup.identity.weight, torch.eye(32))

"""What a step does, against trainers written by hand."""

import copy
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.optim import swa_utils

import latebloom as lb
from support.loop_tasks import PARAMS, Blobs, Masked, Newton, Normed, Scripted, Text, Watch, build, drive, fit, same


def recording(task):
    """The task, with a list `seen` of the batches that it trained on."""

    class Recording(type(task)):
        def losses(self, output, batch):
            if torch.is_grad_enabled():
                self.seen.append(batch)
            return super().losses(output, batch)

    task.__class__, task.seen = Recording, []
    return task


def untrained(task):
    torch.manual_seed(0)
    return task.model(None)


def by_hand(task, batches, clip=None, after_step=lambda model: None, dtype=None):
    model = untrained(task)
    optimizer = torch.optim.AdamW(model.parameters(), lr=PARAMS["lr"], weight_decay=PARAMS["weight_decay"])
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
        after_step(model)
    return model


def close(first, second, within=1e-5):
    torch.testing.assert_close(first, second, rtol=0, atol=within)


@pytest.mark.parametrize("clip", [None, 0.1])
def test_training_equals_a_hand_written_loop_down_to_its_dropout(clip):
    task = recording(Blobs(dropout=0.3))
    result = fit(task, epochs=3, clip_norm=clip)
    assert [len(x) for x, _ in task.seen] == [8, 8, 8, 1] * 3
    close(result.model.state_dict(), by_hand(task, task.seen, clip).state_dict())


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_equals_autocast_and_a_scaler_by_hand(precision, dtype):
    task = recording(Blobs())
    result = fit(task, epochs=3, precision=precision, clip_norm=0.5)
    close(result.model.state_dict(), by_hand(task, task.seen, 0.5, dtype=dtype).state_dict())
    assert result.metrics["val/loss"] != fit(Blobs(), epochs=3, clip_norm=0.5).metrics["val/loss"]


def test_an_overflow_under_loss_scaling_skips_the_step_and_is_no_divergence():
    class Steep(Blobs):
        def loss_weights(self, hp):
            return {"loss": 100.0}

    outcome = drive(Steep(), epochs=5, precision="fp16")
    finite = [all(part.isfinite().all() for part in gradient.values()) for gradient in outcome.gradients]
    assert (finite[0], finite[-2], outcome.ending.reason) == (False, True, "max_epochs")


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 20), st.integers(1, 21), st.integers(1, 9), st.integers(1, 2), st.integers(1, 2))
@pytest.mark.slow
def test_any_accumulation_gives_the_gradient_of_the_weighted_mean(count, batch_size, micro, losses, repeats):
    names, params = ("square", "absolute")[:losses], {"batch_size": batch_size, "lr": 0}
    task, options = recording(Masked(names, train=count)), {"epochs": 2, "max_steps": 5, "full_train": False}
    drive(task, params, **options)
    outcome = drive(Masked(names, train=count), params, micro_batch_size=micro, training_samples=repeats, **options)
    for (x, y, mask, weight), found in zip(task.seen, outcome.gradients, strict=True):
        model = untrained(task)
        error = model(x) - y
        loss = 0.3 * (error[mask] ** 2).sum() / max(mask.sum(), 1)
        if "absolute" in names and weight.any():
            loss = loss + (error.abs().mean(1, keepdim=True) * weight).sum() / weight.sum()
        loss.backward()
        close(found, {name: p.grad for name, p in model.named_parameters() if p.grad is not None})


def test_training_samples_average_the_loss_over_dropout_draws():
    task = recording(Blobs(dropout=0.5))
    outcome = drive(task, epochs=1, max_steps=1, training_samples=3)
    model, (x, y) = untrained(task), task.seen[0]
    loss = sum(F.cross_entropy(model(x), y) for _ in range(3)) / 3
    loss.backward()
    close(outcome.gradients[0], {name: weight.grad for name, weight in model.named_parameters()})
    assert outcome.metrics[1]["train/loss"] == pytest.approx(loss.item())


def test_the_counting_pass_leaves_batch_norm_alone():
    outcome = drive(Normed(train=8), epochs=1, micro_batch_size=4)
    assert outcome.weights["1.num_batches_tracked"] == 2


def test_each_loss_is_logged_beside_the_weighted_sum():
    metrics = fit(Masked(), {"lr": 0}, epochs=1).metrics
    x, y, mask, weight = Masked().data("train", None).tensors
    error = (untrained(Masked())(x) - y).detach()
    square, absolute = (error[mask] ** 2).mean(), (error.abs() * weight).sum() / (3 * weight.sum())
    for phase in ("train", "full_train"):
        found = [metrics[f"{phase}/{name}"] for name in ("square", "absolute", "loss")]
        close(torch.tensor(found), torch.stack([square, absolute, 0.3 * square + absolute]))


@pytest.mark.parametrize(("steps_per_epoch", "micro_batch_size"), [(None, None), (4, None), (4, 3)])
def test_streams_carry_their_state_like_a_loop_over_each_stream(steps_per_epoch, micro_batch_size):
    task, model = Text(), untrained(Text())
    result = fit(task, epochs=3, steps_per_epoch=steps_per_epoch, micro_batch_size=micro_batch_size)
    optimizer = torch.optim.SGD(model.parameters(), lr=PARAMS["lr"], momentum=0.9)

    def window(data, streams, states, place):
        losses = []
        for row, stream in enumerate(streams):
            if place < len(stream):
                x, y = data[stream[place]]
                output, state = model(x[None], states.get(row))
                states[row] = tuple(part.detach() for part in state)
                losses.append(F.cross_entropy(output[0], y, reduction="none"))
        return torch.cat(losses)

    states = {}
    for step in range(3 * (steps_per_epoch or 5)):
        if step % 5 == 0 and not steps_per_epoch:
            states = {}
        optimizer.zero_grad()
        window(task.data("train", None), torch.arange(34).tensor_split(8), states, step % 5).mean().backward()
        optimizer.step()
    close(result.model.state_dict(), model.state_dict())
    states, streams = {}, torch.arange(19).tensor_split(8)
    scored = torch.cat([window(task.data("val", None), streams, states, place) for place in range(3)])
    assert result.metrics["val/loss"] == pytest.approx(scored.mean().item(), abs=1e-5)


def test_an_optimizer_that_needs_a_closure_works():
    task = recording(Newton(train=8))
    result, model = fit(task, {"lr": 0.5}, epochs=2), untrained(task)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(task.seen[0][0]), task.seen[0][1])
        loss.backward()
        return loss

    optimizer.step(closure), optimizer.step(closure)
    close(result.model.state_dict(), model.state_dict(), 1e-4)


def test_weights_that_the_optimizer_leaves_out_do_not_count_towards_clipping():
    class Head(Blobs):
        def optimizer(self, model, hp):
            return torch.optim.SGD(model[3].parameters(), lr=0)

    outcome = drive(Head(train=8), epochs=3, clip_norm=1e-3)
    close(outcome.gradients[2], outcome.gradients[0])
    head = torch.cat([outcome.gradients[2][name].flatten() for name in ("3.weight", "3.bias")])
    assert head.norm() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_a_sparse_gradient_is_accumulated(micro_batch_size):
    class Lookup(Blobs):
        def model(self, hp):
            return nn.Embedding(3, 3, sparse=True)

        def forward(self, model, batch):
            return model(batch[1])

        def optimizer(self, model, hp):
            return torch.optim.SparseAdam(model.parameters(), lr=0.3)

    assert fit(Lookup(), epochs=5, micro_batch_size=micro_batch_size).metrics["val/accuracy"] == 1


def test_a_lazy_model_trains_and_resumes(tmp_path):
    class Lazy(Blobs):
        def model(self, hp):
            return nn.Sequential(nn.LazyLinear(3))

    fit(Lazy(), epochs=1, dir=tmp_path)
    same(fit(Lazy(), epochs=3, dir=tmp_path).model.state_dict(), fit(Lazy(), epochs=3).model.state_dict())


@pytest.mark.parametrize("kind", ["mean", "ema"])
def test_averaging_equals_torchs_and_training_goes_on_from_the_raw_weights(kind):
    task = recording(Blobs())
    result = fit(task, epochs=5, average={"kind": kind, "decay": 0.8, "at_latest": 1})

    def without_start_bias(mean, weight, count):
        earlier = sum(0.8**age for age in range(1, count + 1))
        return (earlier * mean + weight) / (earlier + 1)

    averaged = swa_utils.AveragedModel(untrained(task), avg_fn=without_start_bias if kind == "ema" else None)
    steps = itertools.count(1)
    by_hand(task, task.seen, after_step=lambda model: next(steps) > 8 and averaged.update_parameters(model))
    close(result.model.state_dict(), averaged.module.state_dict())
    for phase, split in (("val", "val"), ("full_train", "train")):
        x, y = task.splits[split].tensors
        assert result.metrics[f"{phase}/loss"] == pytest.approx(F.cross_entropy(averaged(x), y).item(), abs=1e-5)


@pytest.mark.parametrize("kept", [False, True])
def test_averaging_starts_after_a_stall_and_the_best_weights_are_the_average(kept, tmp_path):
    task, weights = recording(Scripted([None, 3, 2, 2.5, 2.5, 2.5, 1, 4])), []
    result = fit(task, epochs=7, metric="val/value", average={"after": 2}, dir=tmp_path if kept else None)
    by_hand(task, task.seen, after_step=lambda model: weights.append(copy.deepcopy(model.state_dict())))
    close(result.best_weights, {name: (weights[4][name] + weights[5][name]) / 2 for name in weights[0]})


def test_a_part_left_in_eval_mode_stays_there_and_a_whole_model_does_not():
    class Frozen(Normed):
        def model(self, hp):
            model = super().model(hp)
            (model if hp.whole else model[1]).eval()
            return model

    counts = [drive(Frozen(24), {"whole": whole}, epochs=2).weights["1.num_batches_tracked"] for whole in (False, True)]
    assert counts == [0, 6]


def test_the_seed_decides_the_trial_and_the_callers_streams_are_left_alone():
    before = torch.get_rng_state()
    first, again, other = (fit(Blobs(dropout=0.3), epochs=1, seed=seed).metrics["val/loss"] for seed in (1, 1, 2))
    assert first == again != other
    same(torch.get_rng_state(), before)


def test_two_trainers_on_one_task_can_alternate():
    class Scaled(Blobs):
        def forward(self, model, batch):
            return model(batch[0]) * self.hp.scale

    task = Scaled(dropout=0.3)
    trainers = [build(task, {"scale": scale}, epochs=3) for scale in (1, 2)]
    for _ in zip(*(trainer.run(3) for trainer in trainers), strict=True):
        torch.rand(1)
    same(trainers[0].learner.model.state_dict(), drive(task, {"scale": 1}, epochs=3).weights)


def test_a_batch_with_nothing_to_score_is_harmless():
    class Sometimes(Blobs):
        def losses(self, output, batch):
            return super().losses(output, batch) if len(output) > 1 else {"loss": lb.mean(0.0, 0)}

    watch = Watch()
    assert fit(Sometimes(), epochs=2, callbacks=[watch]).reason == "max_epochs"
    assert [bool(gradient) for gradient in watch.gradients] == [True, True, True, False] * 2


@pytest.mark.slow
def test_a_compiled_model_trains_like_an_eager_one_and_saves_plain_keys(tmp_path, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.out = nn.Linear(4, 6), nn.Linear(6, 3)

        def forward(self, x):
            return self.out(self.hidden(x).tanh())

    class Own(Blobs):
        def model(self, hp):
            return Net()

    # The real backend would spend a minute in a C++ compiler.
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=backend))
    for task, module in ((Own(), "hidden"), (Blobs(), "0")):
        graphs.clear()
        result = fit(task, epochs=2, compile=True, dir=tmp_path / module, activations={"modules": [module]})
        assert graphs
        close(result.best_weights, fit(task, epochs=2).best_weights)
        assert list(torch.load(tmp_path / module / "epoch_2/activations.pt")["activations"]) == [module]


def test_the_default_optimizers_shortcut_equals_its_own_step_bit_for_bit():
    class Default(Masked):
        optimizer = lb.Task.optimizer

    class Hooks(lb.Callback):
        def on_fit_start(self, start):
            start.optimizer.register_step_post_hook(lambda *_: steps.append(None))

    steps = []
    options = {"epochs": 3, "schedule": [{"kind": "cosine"}]}
    watchers = [Hooks(), lb.Statistics()]
    direct, hooked = (fit(Default(), {"batch_size": 2}, callbacks=seen, **options) for seen in ([], watchers))
    same(direct.model.state_dict(), hooked.model.state_dict())
    assert len(steps) == hooked.history[-1]["step"]

"""Metrics are exact, and evaluating leaves no trace."""

import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk
from torch.nn import functional as F

import latebloom as lb
from latebloom.training.means import Sums
from support.loop_tasks import Augmented, Blobs, Normed, Text, drive, fit, same


def pooled(metric, *columns, cut):
    sums = Sums()
    for batch in zip(*(column.split(cut) for column in columns), strict=True):
        sums.add({"it": metric(*batch)})
    return sums.values()["it"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 9), st.integers(3, 5))
def test_ready_made_metrics_equal_scikit_learns_however_they_are_batched(seed, count, cut, classes):
    torch.manual_seed(seed)
    logits, target, weight = torch.randn(count, classes), torch.randint(classes, (count,)), torch.randn(count).relu()
    weight[0] = 1
    weighted, labels, chances = {"sample_weight": weight.double()}, range(classes), logits.double().softmax(1)
    for ours, theirs in [
        (lb.metrics.accuracy, sk.accuracy_score(target, logits.argmax(1), **weighted)),
        (lb.metrics.matthews, sk.matthews_corrcoef(target, logits.argmax(1), **weighted)),
        (
            lambda x, y, w: lb.metrics.top_k_accuracy(x, y, 2, w),
            sk.top_k_accuracy_score(target, logits, k=2, labels=labels, **weighted),
        ),
        (
            lambda x, y, w: lb.metrics.perplexity(F.cross_entropy(x, y, reduction="none"), w),
            math.exp(sk.log_loss(target.numpy(), chances.numpy(), labels=labels, sample_weight=weight.numpy())),
        ),
        (lambda x, y, w: lb.metrics.rmse(x[:, 0], y, w), sk.root_mean_squared_error(target, logits[:, 0], **weighted)),
        (lambda x, y, w: lb.metrics.mae(x[:, 0], y, w), sk.mean_absolute_error(target, logits[:, 0], **weighted)),
    ]:
        assert pooled(ours, logits, target, weight, cut=cut) == pytest.approx(theirs, rel=1e-5, abs=1e-6)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.floats(0.1, 1), st.booleans()), min_size=1), st.integers(1, 9))
def test_matthews_is_zero_when_one_class_is_always_predicted(rows, cut):
    weight, target = (torch.tensor(column) for column in zip(*rows, strict=True))
    logits = torch.tensor([1.0, 0.0]).expand(len(rows), 2)
    assert pooled(lb.metrics.matthews, logits, target.long(), weight, cut=cut) == pytest.approx(0, abs=1e-6)


def test_a_mask_broadcasts_and_hides_nan():
    values, mask = torch.tensor([[1.0, 3.0], [math.nan, math.inf], [5.0, 7.0]]), torch.tensor([[1], [0], [3]])
    assert pooled(lb.mean, values, mask, cut=1) == (1 + 3 + 15 + 21) / 8
    assert lb.mean(values, 0).total == 0
    assert math.isnan(pooled(lb.mean, values, 0 * mask, cut=2))


def test_half_precision_values_do_not_overflow_their_sum():
    assert pooled(lb.mean, torch.full((100,), 6e4, dtype=torch.float16), cut=100) == 6e4


@pytest.mark.parametrize("options", [{}, {"eval_batch_size": 100}, {"micro_batch_size": 3}])
def test_each_split_is_scored_whole_in_eval_mode(options):
    task = Blobs(dropout=0.5)
    result = fit(task, epochs=2, **options)
    for phase, split in (("val", "val"), ("full_train", "train")):
        x, y = task.splits[split].tensors
        assert result.metrics[f"{phase}/loss"] == pytest.approx(F.cross_entropy(result.model(x), y).item())
        assert result.metrics[f"{phase}/accuracy"] == sk.accuracy_score(y, result.model(x).argmax(1))
    assert result.metrics["train/loss"] != pytest.approx(result.metrics["full_train/loss"], rel=0.01)


def test_weight_norms_are_root_mean_squares():
    result = fit(Blobs(), epochs=1)
    named = {name: weight.detach().flatten() for name, weight in result.model.named_parameters()}
    for name, weight in (named | {"total": torch.cat(list(named.values()))}).items():
        assert result.metrics[f"weight_norm/{name}"] == pytest.approx(weight.square().mean().sqrt().item())


def test_a_cap_takes_the_first_validation_batches():
    task = Blobs()
    result, (x, y) = fit(task, epochs=1, max_batches={"val": 1}), task.splits["val"][:8]
    assert result.metrics["val/loss"] == pytest.approx(F.cross_entropy(result.model(x), y).item())


def test_without_validation_data_the_training_set_decides():
    result = fit(Blobs(val=0), epochs=2)
    assert result.best_value == min(row["full_train/loss"] for row in result.history)
    result = fit(Blobs(val=0), epochs=2, full_train=False, eval_at_start=True)
    assert result.best_value == min(row["train/loss"] for row in result.history[1:])


def test_derived_metrics_come_from_the_pooled_means():
    class Balanced(Blobs):
        def scores(self, output, batch):
            said, true = output.argmax(1) == 0, batch[1] == 0
            return {"hit": lb.mean(said & true), "said": lb.mean(said), "true": lb.mean(true)}

        def derived_metrics(self, means):
            return {"f1": 2 * means["hit"] / (means["said"] + means["true"])}

    task = Balanced()
    result, (x, y) = fit(task, epochs=2, metric="val/f1", mode="max"), task.splits["val"].tensors
    assert result.metrics["val/f1"] == pytest.approx(sk.f1_score(y == 0, result.model(x).argmax(1) == 0))


class Guessing(Blobs):
    def baselines(self, hp):
        return {"even": lambda batch: torch.zeros(len(batch[0]), 3), "rule": lambda batch: batch[0][:, :3]}

    def data(self, split, hp):
        self.asked = [*getattr(self, "asked", []), split]
        return super().data(split, hp)


def test_baselines_are_scored_by_the_same_metrics_and_the_test_split_is_left_alone():
    task = Guessing()
    result = fit(task, epochs=1)
    assert result.baselines["baseline/even/val/loss"] == pytest.approx(math.log(3))
    assert result.baselines["baseline/rule/val/accuracy"] == 1
    assert (task.asked, result.test) == (["train", "val"], {})


def test_on_request_the_best_weights_are_scored_on_the_test_split():
    task = Guessing()
    result = fit(task, epochs=3, metric="val/loss", mode="max", test=True)
    assert (result.best_epoch, result.baselines["baseline/rule/test/accuracy"]) == (1, 1)
    same(result.model.state_dict(), fit(task, epochs=3).model.state_dict())
    x, y = task.splits["test"].tensors
    assert result.test["test/loss"] == pytest.approx(F.cross_entropy(fit(task, epochs=1).model(x), y).item())


class Meddling(Normed):
    """An evaluation that does all it can to change training."""

    def evaluate(self, model, split, evaluator):
        scores = evaluator.score(split)
        model.train()
        for x, y in evaluator.batches(split, 100):
            with torch.enable_grad():
                F.cross_entropy(model(x), y).backward()
            for weight in model.parameters():
                weight -= weight.grad * (random.random() + np.random.rand())
        model[2].eval()
        return scores

    def forward(self, model, batch):
        return model(batch[0] + model.training * 0.1 * (random.random() + np.random.normal()))


class Drawing(lb.Callback):
    def on_evaluation(self, evaluation):
        torch.rand(1), random.random(), np.random.normal()


@pytest.mark.parametrize("task", [Meddling(27, dropout=0.3), Augmented(dropout=0.3), Text(0.3)])
def test_how_often_a_trial_is_evaluated_never_changes_its_training(task):
    options = {"epochs": 7, "steps_per_epoch": 3, "average": {"kind": "ema"}, "callbacks": [Drawing()]}
    often, seldom = drive(task, eval_at_start=True, **options), drive(task, eval_every=7, **options)
    same(often.weights, seldom.weights)
    assert often.metrics[7] == seldom.metrics[7]


def test_an_evaluator_scores_with_a_forward_call_and_scores_of_ones_own():
    class Counting(Text):
        def evaluate(self, model, split, evaluator):
            def count(batch, state):
                seen = torch.ones(len(batch[0])) if state is None else state + 1
                return seen, seen

            own = evaluator.score(split, count, lambda output, batch: {"place": lb.mean(output)})
            return own | {"batches": evaluator.once(lambda: len(list(evaluator.batches(split, 1))))}

    metrics = fit(Counting(), epochs=1, micro_batch_size=3).metrics
    assert (metrics["val/place"], metrics["val/batches"]) == (pytest.approx((8 + 16 + 9) / 19), 19)

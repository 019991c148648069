"""AUROC and F1 against scikit-learn."""

import math

import pytest
import torch
from sklearn import metrics as sk

import latebloom as lb
from latebloom.training import kept_scores
from latebloom.training.means import Sums
from support.loop_tasks import Classified, drive, fit

auroc, f1 = lb.metrics.auroc, lb.metrics.f1


def pooled(metric, *columns, cut=3, **options):
    sums = Sums()
    for batch in zip(*(column.split(cut) for column in columns), strict=True):
        sums.add({"it": metric(*batch, **options)})
    return sums.values()["it"]


def samples(classes, count=60):
    """Logits with many ties, and weights of which some are 0."""
    generator = torch.Generator().manual_seed(classes)
    logits = torch.randn(8, classes, generator=generator)[torch.randint(8, (count,), generator=generator)]
    target = torch.randint(max(classes, 2), (count,), generator=generator)
    return logits, target, torch.randint(3, (count,), generator=generator) / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("classes", [1, 2, 4])
def test_they_equal_scikit_learns_from_logits_or_probabilities_however_batched(classes, dtype):
    logits, target, weight = samples(classes)
    logits = logits.to(dtype)
    chances = logits.double().sigmoid() if classes == 1 else logits.double().softmax(1)
    predicted = chances[:, 0] > 0.5 if classes == 1 else chances.argmax(1)
    area = sk.roc_auc_score(target, chances if classes > 2 else chances[:, -1], multi_class="ovr", sample_weight=weight)
    harmonic = sk.f1_score(target, predicted, average="macro" if classes > 2 else "binary", sample_weight=weight)
    for scores, threshold, cut in ((logits, 0, 1), (logits, 0, 60), (chances, 0.5, 7)):
        options = {"threshold": threshold} if classes == 1 else {}
        assert pooled(auroc, scores, target, weight, cut=cut) == pytest.approx(area, abs=1e-12)
        assert pooled(f1, scores, target, weight, cut=cut, **options) == pytest.approx(harmonic, abs=1e-12)


def test_rounded_probabilities_are_not_taken_for_logits():
    chances = torch.randn(200, 5, generator=torch.Generator().manual_seed(0)).softmax(1).bfloat16()
    target = torch.arange(200) % 5
    expected = sum(sk.roc_auc_score(target == label, chances[:, label].float()) for label in range(5)) / 5
    assert pooled(auroc, chances, target, cut=50) == pytest.approx(expected, abs=1e-12)


def test_confident_logits_are_not_rounded_to_a_tie():
    assert pooled(auroc, torch.tensor([[0.0, 50.0], [0.0, 60.0]]), torch.tensor([0, 1])) == 1


def test_one_score_a_sample_may_come_in_any_usual_shape():
    logits, target, _ = samples(1)
    expected = sk.roc_auc_score(target, logits)
    for scores, labels in (
        (logits[:, 0], target.bool()),
        (logits, target[:, None].float()),
        (logits.view(6, 2, 5, 1), target.view(6, 2, 5)),
    ):
        assert pooled(auroc, scores, labels) == pytest.approx(expected)


@pytest.mark.parametrize("metric", [auroc, f1])
def test_masked_and_ignored_samples_count_for_nothing(metric):
    logits, target, weight = samples(4)
    kept = weight > 0
    expected = pooled(metric, logits[kept], target[kept])
    logits[~kept] = math.nan
    assert pooled(metric, logits.view(12, 5, 4), target.where(kept, -100).view(12, 5)) == pytest.approx(expected)
    assert pooled(metric, logits, target.where(kept, 99), kept) == pytest.approx(expected)
    assert math.isnan(pooled(metric, logits, target))
    assert math.isnan(pooled(metric, logits, target, 0 * weight))


def test_a_class_that_never_occurs_is_left_out_of_the_mean():
    logits, target, _ = samples(4)
    target = target.clamp(max=2)
    logits[:, 3] = -math.inf
    chances = logits[:, :3].double().softmax(1)
    assert pooled(auroc, logits, target) == pytest.approx(sk.roc_auc_score(target, chances, multi_class="ovr"))
    assert pooled(f1, logits, target) == pytest.approx(sk.f1_score(target, logits.argmax(1), average="macro"))
    assert pooled(f1, -torch.ones(4), torch.zeros(4), threshold=0) == 0


@pytest.mark.parametrize("metric", [auroc, f1])
@pytest.mark.parametrize(
    ("logits", "target", "weight", "said"),
    [
        (torch.eye(3), torch.eye(3), torch.ones(3), "one-hot"),
        (torch.ones(3, 4, 5), torch.ones(3, 5), torch.ones(3), "last axis"),
        (torch.eye(3), torch.tensor([0, 1, 3]), torch.ones(3), "from 0 to 2"),
        (torch.eye(3), torch.tensor([0, 1, -1]), torch.ones(3), "from 0 to 2"),
        (torch.eye(3), torch.tensor([0, 1, 0.9]), torch.ones(3), "whole numbers"),
        (torch.eye(3), torch.arange(3), torch.tensor([1, -1, 0]), "weights of 0 or more"),
        (torch.eye(3), torch.arange(3), torch.ones(3, 2), "cannot broadcast"),
    ],
)
def test_bad_input_is_refused(metric, logits, target, weight, said):
    with pytest.raises(lb.InputError, match=said):
        pooled(metric, logits, target, weight)


def test_f1_never_guesses_a_threshold():
    with pytest.raises(lb.InputError, match="threshold=0 for logits"):
        f1(torch.rand(3), torch.ones(3))
    with pytest.raises(lb.InputError, match="only with one score"):
        f1(torch.rand(3, 2), torch.ones(3), threshold=0.3)


def test_too_many_scores_are_refused(monkeypatch):
    monkeypatch.setattr(kept_scores, "MOST_SCORES", 239)
    with pytest.raises(lb.InputError, match="max_batches"):
        pooled(auroc, *samples(4)[:2])


@pytest.mark.parametrize("name", ["auroc", "f1"])
def test_fit_maximises_them_and_refuses_them_as_a_loss(name):
    task = Classified()
    result = fit(task, epochs=3, metric=f"val/{name}", micro_batch_size=3)
    assert result.best_value == max(row[f"val/{name}"] for row in result.history)
    for phase, split in (("val", "val"), ("full_train", "train")):
        x, y = task.splits[split].tensors
        chances = result.model(x).detach().double().softmax(1)
        assert result.metrics[f"{phase}/auroc"] == pytest.approx(sk.roc_auc_score(y, chances, multi_class="ovr"))
        assert result.metrics[f"{phase}/f1"] == pytest.approx(sk.f1_score(y, chances.argmax(1), average="macro"))
    mistaken = type(
        "Mistaken", (Classified,), {"losses": lambda _, out, batch: {name: vars(lb.metrics)[name](out, batch[1])}}
    )
    with pytest.raises(lb.InputError, match="Report it in scores"):
        fit(mistaken(), epochs=1)


@pytest.mark.filterwarnings("error:.*is NaN")
def test_one_class_is_explained_for_a_split_and_not_for_a_batch():
    fit(Classified(), epochs=1, eval_batch_size=1, callbacks=[lb.Statistics(per="batch")])
    with pytest.warns(UserWarning, match="val/auroc is NaN: every sample scored is of class"):
        assert math.isnan(fit(Classified(val=1), epochs=1).metrics["val/auroc"])


@pytest.mark.parametrize("halt", [2, 6], ids=["in training", "in an evaluation"])
def test_a_resume_in_mid_epoch_changes_neither(halt):
    before = drive(Classified(), epochs=2, halt=halt)
    assert not before.metrics
    assert drive(Classified(), epochs=2, saved=before.saved).metrics == drive(Classified(), epochs=2).metrics

"""BatchNorm in a forward call of one sample."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import latebloom as lb
from latebloom.search.dry_run import dry_run
from latebloom.training.parallel import DistributedContext
from support.loop_tasks import Blobs, Normed, build, drive, fit, on_ranks, same

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot take statistics")


class Plain(Normed):
    def optimizer(self, model, hp):
        return torch.optim.SGD(model.parameters(), lr=hp.lr)


class Images(Plain):
    """Its first BatchNorm has two values a channel even for one sample."""

    def model(self, hp):
        head = [nn.BatchNorm1d(4)] if hp.head else []
        return nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten(), *head, nn.Linear(4, 3))


class Untracked(Plain):
    def model(self, hp):
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, track_running_stats=False), nn.Linear(6, 3))


def by_hand(task, params, prepare=lambda model, x: None):
    """One epoch of plain torch over the loop's batches."""
    learner = build(task, params, epochs=1).learner
    model = copy.deepcopy(learner.model)
    optimizer = task.optimizer(model, learner.hp)
    for local_batch in learner.loader("train").batches(0, shuffle=True):
        ((_, (x, y)),) = local_batch.parts
        prepare(model, x)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.state_dict()


def test_a_last_sample_is_trained_on_with_the_running_statistics_of_the_layers_that_need_them():
    task = Images(train=25)
    with pytest.warns(UserWarning, match='25 samples in batches of 8 .* BatchNorm1d "3" .* running statistics') as said:
        result = fit(task, {"head": True}, epochs=1)
    expected = by_hand(task, {"head": True}, lambda model, x: model[3].train(len(x) > 1))
    torch.testing.assert_close(result.model.state_dict(), expected)
    assert [int(expected[f"{layer}.num_batches_tracked"]) for layer in (1, 3)] == [4, 3]
    assert len(said) == 1
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in result.model.modules())


@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_batchnorm_with_several_values_for_one_sample_trains_as_in_torch_without_a_word(batch_size):
    task, params = Images(train=9), {"head": False, "batch_size": batch_size}
    with warnings.catch_warnings(action="error"):
        result = fit(task, params, epochs=1)
    torch.testing.assert_close(result.model.state_dict(), by_hand(task, params))


def test_running_statistics_that_lag_far_behind_do_not_blow_up_the_step():
    class Offset(Plain):
        def model(self, hp):
            return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))

    task = Offset(train=17, val=0)
    task.splits["train"].tensors[0].add_(1000)
    outcome = drive(task, epochs=1)
    assert outcome.gradients[-1]["1.weight"].abs().max() < 3.5
    assert outcome.weights["0.running_var"].max() < 2


@pytest.mark.parametrize(
    "loop", [{}, {"steps_per_epoch": 3}, {"micro_batch_size": 7}, {"training_samples": 2}, {"precision": "bf16"}]
)
def test_a_resume_just_before_the_single_sample_is_bit_for_bit(loop):
    task, options = Normed(train=25, val=0, dropout=0.3), {"epochs": 3, "full_train": False, **loop}
    before = drive(task, halt=3, **options)
    whole = drive(task, **options)
    assert (before.step, whole.ending.reason) == (3, "max_epochs")
    same(drive(task, saved=before.saved, **options).weights, whole.weights)


def test_a_batch_size_changed_in_mid_pass_may_leave_a_single_sample():
    task = Normed(train=24)
    before = drive(task, {"batch_size": 7}, halt=1, epochs=1)
    after = drive(task, {"batch_size": 8}, saved=before.saved, epochs=1)
    assert (after.step, after.weights["1.num_batches_tracked"]) == (4, 3)


def test_streams_and_unsliced_data_cope_too():
    task = Normed(train=25)
    samples = list(task.splits["train"])
    for dataset in (samples, lb.Streams(samples)):
        task.splits["train"] = dataset
        outcome = drive(task, epochs=1)
        assert (outcome.step, outcome.weights["1.num_batches_tracked"]) == (4, 3)


@pytest.mark.parametrize(
    ("task", "params", "loop", "setting"),
    [
        (Normed(), {"batch_size": 1}, {}, "batch_size"),
        (Normed(), {}, {"micro_batch_size": 1}, "micro_batch_size"),
        (Untracked(train=24), {}, {"eval_batch_size": 1}, "eval_batch_size"),
    ],
)
def test_single_samples_alone_are_refused_at_the_first_batch(task, params, loop, setting):
    with pytest.raises(lb.InputError, match=f'every forward call one sample, .* "1" .* Raise {setting} '):
        fit(task, params, epochs=1, steps_per_epoch=1, max_batches={"val": 1}, **loop)


def test_a_frozen_batchnorm_takes_single_samples_without_a_word():
    class Frozen(Plain):
        def model(self, hp):
            model = super().model(hp)
            model[1].eval()
            return model

    with warnings.catch_warnings(action="error"):
        result = fit(Frozen(train=5), {"batch_size": 1}, epochs=1)
    torch.testing.assert_close(result.model.state_dict(), by_hand(Frozen(train=5), {"batch_size": 1}))


def test_without_running_statistics_a_single_sample_comes_out_as_the_bias_and_a_warning_says_so():
    task = Untracked(train=24, val=9)
    with pytest.warns(UserWarning, match="9 samples in batches of 8 .* its bias alone"):
        result = fit(task, epochs=1)
    model, (x, y) = result.model, task.splits["val"].tensors
    output = torch.cat([model(x[:8]), model[2](model[1].bias[None])])
    assert result.metrics["val/loss"] == pytest.approx(F.cross_entropy(output, y).item(), rel=1e-4)


class Long(Normed):
    def data(self, split, hp):
        return TensorDataset(torch.randn(65, 4), torch.arange(65) % 3)


def test_check_tells_of_a_single_sample_beyond_the_batches_that_it_tries():
    def said(batch_size):
        return dry_run(lb.Sweep(name="s", task=Long, params={"batch_size": batch_size}, loop={"epochs": 1})).warnings

    (warning,) = said(8)
    assert "65 samples in batches of 8 leave a forward call with one sample" in warning
    assert said(9) == []
    with pytest.raises(lb.InputError, match="Raise batch_size"):
        said(1)


def test_rank_0_tells_of_another_ranks_single_sample():
    learner = build(Blobs(train=27), epochs=1).learner
    context = DistributedContext()
    context.size = 2  # The last batch of 3 gives this rank 2 samples.
    learner = type(learner)(Normed(train=27), {"batch_size": 8}, learner.settings, context)
    _, batch = next(learner.loader("train").batches()).parts[0]
    with pytest.warns(UserWarning, match="27 samples in batches of 8 on 2 ranks"):
        learner.forward(learner.model, batch)


@pytest.fixture
def two(tmp_path):
    yield from on_ranks(2, tmp_path)


@pytest.mark.slow
def test_two_ranks_cope_with_shares_of_one_sample(two):
    for count, updates in ((25, 6), (26, 6), (27, 8)):
        first, second = two(Normed(train=count), epochs=2)
        same(first.weights, second.weights)
        assert (first.ending.reason, first.step, first.weights["1.num_batches_tracked"]) == ("max_epochs", 8, updates)
    with pytest.raises(AssertionError, match="Raise batch_size"):
        two(Normed(), {"batch_size": 2}, epochs=1)

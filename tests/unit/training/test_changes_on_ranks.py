"""Callbacks' changes, averaging and sparse gradients on three real processes."""

import pytest
import torch

from latebloom.training.checkpoints import deserialize
from support.loop_tasks import Normed, drive, on_ranks, same
from support.meddling import Changed, Lookup, OnOneRank, Unnormed

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:A callback has changed")]


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    yield from on_ranks(3, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", ["unfreeze", "freeze", "prune", "parametrization"])
def test_after_a_change_three_ranks_still_train_like_one(three, name):
    alone = drive(Unnormed(name), epochs=3)
    for outcome in three(Unnormed(name), epochs=3):
        torch.testing.assert_close(outcome.weights, alone.weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["unfreeze", "prune", "adapter", "forward hook"])
def test_a_change_survives_a_pause_on_every_rank(three, name):
    task, options = Changed(name), {"epochs": 3, "average": {}, "full_train": False}
    whole = three(task, **options)[0]
    first = three(task, saved=three(task, until=1, **options)[0].saved, halt=2, **options)[0]
    for outcome in three(task, saved=first.saved, **options):
        same(outcome.weights, whole.weights)
        assert outcome.metrics[3] == whole.metrics[3]


def test_the_averages_statistics_come_from_the_samples_of_all_ranks(three):
    task = Normed(24)
    saved = deserialize(three(task, epochs=2, average={})[0].saved)["model"]
    inputs = task.splits["train"].tensors[0] @ saved["0.weight"].T + saved["0.bias"]
    torch.testing.assert_close(saved["1.running_mean"], inputs.mean(0))


def test_sparse_gradients_are_clipped_on_three_ranks_as_dense_ones_on_one(three):
    dense = drive(Lookup(sparse=False), epochs=2, clip_norm=0.1)
    for outcome in three(Lookup(sparse=True), epochs=2, clip_norm=0.1):
        torch.testing.assert_close(outcome.weights, dense.weights)


def test_unfreezing_on_one_rank_alone_is_refused(three):
    with pytest.raises(AssertionError, match="must do so on every rank"):
        three(Unnormed(), epochs=1, callbacks=[OnOneRank("unfreeze", step=1)])

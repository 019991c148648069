"""Three real processes on gloo, against one process."""

import pytest
import torch

from latebloom.training.checkpoints import deserialize
from support.loop_tasks import Augmented, Blobs, Masked, Newton, Normed, Poisoned, StopAt, Text, drive, on_ranks, same

pytestmark = pytest.mark.slow

EVERYTHING = {
    "epochs": 5,
    "steps_per_epoch": 3,
    "average": {"at_latest": 1},
    "lr_drop": {"at_latest": 1},
    "clip_norm": 0.5,
    "schedule": [{"kind": "linear", "steps": 2}, {"kind": "cosine"}],
}


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Like `drive`, on three ranks; returns each one's outcome."""
    yield from on_ranks(3, tmp_path_factory.mktemp("ranks"))


def close(outcome, alone):
    torch.testing.assert_close(outcome.gradients, alone.gradients, rtol=0, atol=1e-5)
    torch.testing.assert_close(outcome.metrics, alone.metrics, rtol=0, atol=1e-5)


@pytest.mark.parametrize("micro_batch_size", [None, 2])
@pytest.mark.parametrize(
    ("task", "batch_size"),
    [
        pytest.param(Blobs(), 8, id="last batch of one sample"),
        pytest.param(Blobs(train=7, val=1), 2, id="a rank that never has samples"),
        pytest.param(Masked(), 8, id="two masks and unused parameters"),
        pytest.param(Masked(["square"]), 8, id="one mask"),
        pytest.param(Text(), 8, id="streams"),
        pytest.param(Text(), 2, id="fewer streams than ranks"),
        pytest.param(Augmented(), 8, id="augmentation"),
        pytest.param(Newton(train=24), 12, id="L-BFGS"),
    ],
)
def test_three_uneven_workers_train_and_score_like_one(three, task, batch_size, micro_batch_size):
    options = {"epochs": 2, "max_steps": 8, "eval_at_start": True}
    alone = drive(task, {"batch_size": batch_size}, **options)
    outcomes = three(task, {"batch_size": batch_size}, micro_batch_size=micro_batch_size, **options)
    for outcome in outcomes:
        close(outcome, alone)
        same(outcome.weights, outcomes[0].weights)


@pytest.mark.parametrize(
    ("task", "batch_size", "micro_batch_size", "halt"),
    [(Text(0.3), 8, None, 2), (Text(0.3), 8, 2, 24), (Text(0.3), 8, 2, 28), (Normed(30, dropout=0.3), 12, None, 10)],
)
def test_a_resume_in_mid_pass_is_bit_for_bit(three, task, batch_size, micro_batch_size, halt):
    arguments, options = (task, {"batch_size": batch_size}), EVERYTHING | {"micro_batch_size": micro_batch_size}
    whole = three(*arguments, **options)[0]
    before = three(*arguments, halt=halt, halt_rank=2, **options)
    assert {(outcome.ending, outcome.step) for outcome in before} == {(None, before[0].step)}
    assert [outcome.saved is None for outcome in before] == [False, True, True]
    for after in three(*arguments, saved=before[0].saved, **options):
        same(after.weights, whole.weights)
        assert before[0].metrics | after.metrics == whole.metrics


@pytest.mark.parametrize(("task", "batch_size"), [(Text(), 8), (Text(), 2), (Masked(), 8)])
def test_a_checkpoint_moves_between_worker_counts(three, task, batch_size):
    arguments, options = (task, {"batch_size": batch_size}), EVERYTHING | {"epochs": 3}
    whole = drive(*arguments, **options)
    first = three(*arguments, halt=2, **options)[0]
    second = drive(*arguments, saved=first.saved, until=1, **options)
    second = drive(*arguments, saved=second.saved, halt=1, **options)
    third = three(*arguments, saved=second.saved, **options)[0]
    assert (first.step, second.step) == (2, 4)
    torch.testing.assert_close(third.weights, whole.weights, rtol=0, atol=1e-5)
    torch.testing.assert_close(third.metrics, {epoch: whole.metrics[epoch] for epoch in (2, 3)}, rtol=0, atol=1e-5)


def test_ranks_draw_different_dropout(three):
    outcome = three(Blobs(dropout=0.5), epochs=1, max_steps=1)[0]
    streams = [rank["random"]["torch"] for rank in deserialize(outcome.saved)["ranks"]]
    assert len({bytes(stream[:64].tolist()) for stream in streams}) == 3


def test_nan_on_one_rank_ends_all_together(three):
    outcomes = three(Poisoned(call=2, rank=1), epochs=3)
    assert {(outcome.ending.reason, outcome.step, outcome.saved) for outcome in outcomes} == {("diverged", 2, None)}


def test_a_callback_on_one_rank_stops_all(three):
    outcomes = three(Blobs(), epochs=3, callbacks=[StopAt(6, rank=2)])
    assert {(o.ending.reason, o.ending.detail, o.step) for o in outcomes} == {("enough", "step 6 will do.", 6)}


def test_the_clock_stops_all_ranks_at_one_step(three):
    outcomes = three(Blobs(), epochs=10**5, max_seconds=0.2, checkpoint_seconds=0.05)
    assert len({(outcome.ending, outcome.step) for outcome in outcomes}) == 1
    assert outcomes[0].ending.reason == "max_seconds"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_the_ranks_alike(three, precision):
    outcomes = three(Masked(), epochs=2, precision=precision, micro_batch_size=2)
    same(outcomes[1].weights, outcomes[0].weights)
    alone = drive(Masked(), epochs=2, precision=precision, micro_batch_size=2)
    assert outcomes[0].metrics[2]["val/loss"] == pytest.approx(alone.metrics[2]["val/loss"], rel=0.1)

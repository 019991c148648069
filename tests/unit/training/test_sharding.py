"""Two and three real processes with a sharded model, against one process with a whole one."""

import json
import pickle
import shutil
import zlib
from functools import partial
from pathlib import Path

import pytest
import torch
from sklearn import metrics as sk
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from latebloom.errors import InputError
from latebloom.storage.checkpoints import DamagedCheckpoint
from latebloom.storage.store import Store
from latebloom.training.checkpoints import load_checkpoint
from support import mup_tasks
from support import sharded_tasks as tasks
from support.loop_tasks import Blobs, Classified, Newton, Normed, Text, same
from support.ranks import on_sharded_ranks
from support.sharded_tasks import Deep, DeepAdam, Tokens, train
from support.tiny_language_models import prose, save_model

pytestmark = pytest.mark.slow

SAMPLE = Path(__file__).parents[2] / "samples/sharded_checkpoint_v3"
EVERYTHING = {
    "epochs": 3,
    "average": {"at_latest": 1},
    "clip_norm": 0.3,
    "schedule": [{"kind": "linear", "steps": 2}, {"kind": "cosine"}],
    "eval_at_start": True,
}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    yield from on_sharded_ranks(2, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    yield from on_sharded_ranks(3, tmp_path_factory.mktemp("ranks"))


def close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def require_like_one_worker(ranks, task, params=None, **options):
    alone = train(task, params, **options)
    outcomes = ranks(train, task, params, **options)
    for outcome in outcomes:
        close(outcome.gradients, alone.gradients)
        close(outcome.metrics, alone.metrics)
        close(outcome.weights, alone.weights)
    return alone, outcomes


@pytest.mark.parametrize("ranks", ["two", "three"])
@pytest.mark.parametrize(
    ("task", "options"),
    [
        pytest.param(Deep(), {}, id="two masks and unused parameters"),
        pytest.param(Deep(["square"]), {"micro_batch_size": 3}, id="accumulation"),
        pytest.param(Tokens(), {"activation_checkpointing": True}, id="tied, with activation checkpointing"),
    ],
)
def test_sharded_ranks_train_and_score_like_one_worker(request, ranks, task, options):
    alone, outcomes = require_like_one_worker(request.getfixturevalue(ranks), task, **EVERYTHING, **options)
    assert max(outcome.held for outcome in outcomes) < 0.65 * alone.held


@pytest.mark.parametrize(
    ("task", "batch_size", "options"),
    [
        pytest.param(Deep(), 8, {"micro_batch_size": 2}, id="two losses under accumulation"),
        pytest.param(DeepAdam(), 8, {"clip_norm": 0.3}, id="AdamW"),
        pytest.param(tasks.Factored(), 8, {}, id="an optimizer that sums over rows"),
        pytest.param(Blobs(train=7, val=1), 2, {}, id="a rank that never has samples"),
        pytest.param(Text(), 2, {"max_steps": 5}, id="fewer streams than ranks"),
        pytest.param(tasks.InPlace(), 8, {}, id="a view changed in place"),
        pytest.param(tasks.RoutedWhole(), 8, {}, id="experts inside a block"),
        pytest.param(tasks.Generating(), 8, {}, id="an evaluation that differs between ranks"),
        pytest.param(Deep(), 8, {"callbacks": [tasks.Thaws()]}, id="unfreezing"),
        pytest.param(Deep(), 8, {"callbacks": [tasks.Normalises(gathers=True)]}, id="a callback that takes a norm"),
    ],
)
def test_unusual_tasks_do_too(three, task, batch_size, options):
    require_like_one_worker(three, task, {"batch_size": batch_size}, epochs=2, **options)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_that_of_one_worker(two, precision):
    """Each forward call has the same rows as on one worker, so 16 bits round alike."""
    options = {"epochs": 2, "precision": precision, "micro_batch_size": 4, "clip_norm": 0.3}
    alone = train(Deep(train=24), **options)
    outcome = two(train, Deep(train=24), **options)[0]
    torch.testing.assert_close(outcome.gradients, alone.gradients, rtol=0, atol=1e-5, equal_nan=True)
    close(outcome.weights, alone.weights)


def test_a_model_on_the_meta_device_is_never_whole(three):
    alone, outcomes = require_like_one_worker(three, tasks.MetaTokens(), epochs=1)
    block = sum(weight.numel() for name, weight in alone.weights.items() if name.startswith("layers.0"))
    assert alone.most_whole == alone.held
    assert outcomes[0].most_whole <= alone.held - block


def test_a_compiled_sharded_model_trains_like_the_eager_one(two):
    options = {"epochs": 1, "max_steps": 2, "full_train": False}
    alone = train(tasks.InPlace(), **options)
    for outcome in two(tasks.train_compiled, tasks.InPlace(), **options):
        close(outcome.gradients, alone.gradients)
        close(outcome.metrics, alone.metrics)


def test_batch_norm_keeps_the_ranks_alike(two):
    first, second = two(train, Normed(24), epochs=2, average={"at_latest": 1})
    same(first.weights, second.weights)
    assert first.weights["1.num_batches_tracked"] == 6


@pytest.mark.parametrize(
    ("task", "callbacks", "message"),
    [
        (tasks.Routed(), [], 'same blocks in the same order, but only some came to "experts.1"'),
        (tasks.Penalised(train=8), [], "used outside it"),
        (tasks.Renormed(), [], 'a copy of "embed.weight"'),
        (Newton(), [], "LBFGS cannot work on sharded"),
        (Deep(), [tasks.Grows()], 'replaced "last.weight"'),
        (Deep(), [tasks.Samples()], "Move the call from the callback to evaluate"),
        (Deep(), [tasks.Normalises(gathers=False)], r"Call full_tensor\(\) on it first"),
        (tasks.ReportsNorm(), [], r"Call full_tensor\(\) on it first"),
    ],
)
def test_what_sharding_would_get_wrong_is_refused_on_every_rank(two, task, callbacks, message):
    with pytest.raises(InputError, match=message):
        two(train, task, epochs=1, callbacks=callbacks)
    require_like_one_worker(two, Blobs(), epochs=1)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_hugging_face_model_is_fine_tuned_as_on_one_worker(two, tmp_path, method):
    from latebloom.trainables.fine_tuning import FineTuning

    (tmp_path / "text.txt").write_text(prose(150))
    task = partial(
        FineTuning, save_model(tmp_path / "llama", "llama"), tmp_path / "text.txt", max_length=16, val_share=0.2
    )
    params = {"method": method, "lr": 1e-3}
    alone = tasks.train_later(task, params, epochs=1, max_steps=2)
    for outcome in two(tasks.train_later, task, params, epochs=1, max_steps=2, activation_checkpointing=True):
        close(outcome.gradients, alone.gradients)
        close(outcome.metrics[1]["val/loss"], alone.metrics[1]["val/loss"])


@pytest.mark.parametrize(
    ("task", "callbacks"),
    [
        pytest.param(Tokens(dropout=0.2), [], id="tied, with dropout"),
        pytest.param(DeepAdam(), [tasks.Shrinks(), tasks.Remembers()], id="callbacks that change and keep weights"),
        pytest.param(tasks.Factored(), [], id="state that is not sharded"),
    ],
)
def test_a_sharded_resume_is_the_uninterrupted_run_bit_for_bit(two, tmp_path, task, callbacks):
    options = {**EVERYTHING, "callbacks": callbacks}
    straight = two(train, task, **options)[0]
    paused = two(train, task, folder=tmp_path, halt=17, **options)[0]
    assert 0 < max(paused.metrics) < 3
    resumed = two(train, task, folder=tmp_path, resume=[paused.last], **options)[0]
    same(paused.metrics | resumed.metrics, straight.metrics)
    same(resumed.weights, straight.weights)


def test_a_trial_moves_between_worker_counts_and_in_and_out_of_sharding(two, three, tmp_path):
    def alone(function, *arguments, **options):
        return [function(*arguments, **options)]

    options = {**EVERYTHING, "epochs": 5, "callbacks": [tasks.Shrinks()]}
    straight = train(DeepAdam(), **options)
    metrics, resume = {}, []
    legs = [(alone, train), (two, train), (three, train), (two, tasks.on_whole_copies), (three, train), (alone, train)]
    for number, (ranks, function) in enumerate(legs, 1):
        halt = 7 if number < len(legs) else None
        leg = ranks(function, DeepAdam(), folder=tmp_path, resume=resume, halt=halt, **options)[0]
        assert [leg.last] != resume
        metrics |= leg.metrics
        resume = [leg.last]
    close(metrics, straight.metrics)
    close(leg.weights, straight.weights)


def test_a_sharded_checkpoint_gives_ordinary_weights_and_torch_reads_it(two, tmp_path):
    trained = two(train, Tokens(), folder=tmp_path, epochs=1, activations={"modules": ["layers.0"]})[0]
    weights = load_checkpoint(Store(tmp_path / "epoch_1"), weights_only=True)[1]["model"]
    same(dict(weights), trained.weights)
    assert {type(weight) for weight in weights.values()} == {torch.Tensor}
    dcp_to_torch_save(tmp_path / "epoch_1", tmp_path / "whole.pt")
    by_torch = torch.load(tmp_path / "whole.pt", weights_only=True)
    same(by_torch["model.embed.weight"], trained.weights["embed.weight"])
    assert "model.head.1.weight" not in by_torch  # It is tied to that one.
    train(Tokens(), folder=tmp_path / "alone", epochs=1, activations={"modules": ["layers.0"]})
    close(*(torch.load(folder / "epoch_1/activations.pt") for folder in (tmp_path, tmp_path / "alone")))


def test_every_rank_passes_over_a_checkpoint_with_one_damaged_shard(two, tmp_path):
    straight = two(train, Deep(), folder=tmp_path, epochs=2)[0]
    shard = tmp_path / "epoch_2/__1_0.distcp"
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    for resumed in two(train, Deep(), folder=tmp_path, resume=["epoch_2", "epoch_1"], epochs=2):
        assert resumed.damaged == ["epoch_2"]
        same(resumed.weights, straight.weights)


def test_a_shard_that_only_one_mount_has_wrong_is_not_called_damaged(two, tmp_path):
    straight = two(train, Deep(), folder=tmp_path / "0", epochs=2)[0]
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    shutil.copy(tmp_path / "1/epoch_1/__1_0.distcp", tmp_path / "1/epoch_2")
    for resumed in two(tasks.on_own_mount, tmp_path, resume=["epoch_2", "epoch_1"], epochs=2):
        assert (resumed.damaged, list(resumed.metrics)) == ([], [2])
        same(resumed.weights, straight.weights)


def test_all_ranks_fail_when_one_cannot_write_and_no_checkpoint_appears(two, tmp_path):
    (tmp_path / "1").touch()
    with pytest.raises(OSError, match="cannot write"):
        two(tasks.on_own_mount, tmp_path, epochs=1)
    assert not list(tmp_path.rglob("manifest.json"))
    assert two(train, Deep(), folder=tmp_path / "sound", epochs=1)[0].last == "epoch_1"


def test_a_sharded_checkpoint_of_format_3_still_resumes(tmp_path):
    """The sample is this call with epochs=1, on two ranks. It was written once and is never regenerated."""
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    resumed = train(tasks.Factored(), folder=tmp_path, resume=["epoch_1"], epochs=2)
    assert list(resumed.metrics) == [2]
    close(resumed.weights, train(tasks.Factored(), epochs=2).weights)


def test_opening_a_sharded_checkpoint_runs_no_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    folder = shutil.copytree(SAMPLE / "epoch_1", tmp_path / "epoch_1")
    index = pickle.dumps(Touches())
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][".metadata"] = {"bytes": len(index), "crc32": zlib.crc32(index)}
    (folder / ".metadata").write_bytes(index)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DamagedCheckpoint, match="names pathlib"):
        load_checkpoint(Store(folder))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("run", [train, tasks.on_whole_copies], ids=["fsdp", "ddp"])
@pytest.mark.parametrize("batch_size", [2, 8], ids=["a rank without samples", "uneven shares"])
def test_auroc_and_f1_on_three_ranks_equal_scikit_learns(three, run, batch_size):
    task = Classified()
    outcomes = three(run, task, {"batch_size": batch_size}, epochs=1, max_steps=2, micro_batch_size=2)
    model = task.model(None)
    model.load_state_dict(outcomes[0].weights)
    x, y = task.splits["val"].tensors
    chances = model(x).detach().double().softmax(1)
    expected = sk.roc_auc_score(y, chances, multi_class="ovr"), sk.f1_score(y, chances.argmax(1), average="macro")
    for outcome in outcomes:
        assert (outcome.metrics[1]["val/auroc"], outcome.metrics[1]["val/f1"]) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("run", "task"), [(train, mup_tasks.HookedTokens()), (tasks.on_whole_copies, mup_tasks.TiedTokens())]
)
@pytest.mark.filterwarnings("ignore:No layer can take")
def test_ranks_train_under_mup_like_one_worker(two, run, task):
    task.make_optimizer = partial(torch.optim.SGD, lr=0.1, weight_decay=0.1)
    params = {"width": 32, "batch_size": 8}
    loop = {"epochs": 2, "mup": mup_tasks.BASE, "clip_norm": 0.3}
    alone = train(task, params, **loop)
    for outcome in two(run, task, params, **loop):
        close(outcome.weights, alone.weights)

"""What is kept, and that a resume continues bit for bit."""

import json
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import latebloom as lb
from latebloom.storage.outages import StorageFailed
from latebloom.storage.store import Store
from latebloom.training.checkpoints import Checkpointer
from support.loop_tasks import (
    Augmented,
    Blobs,
    Masked,
    Newton,
    Normed,
    Poisoned,
    Scripted,
    StopAt,
    Text,
    build,
    drive,
    fit,
    same,
    timeless,
)

SAMPLES = Path(__file__).parents[2] / "samples"
EVERYTHING = {
    "epochs": 5,
    "steps_per_epoch": 3,
    "eval_at_start": True,
    "eval_every": 2,
    "full_train": False,
    "average": {"at_latest": 1},
    "lr_drop": {"at_latest": 1},
    "clip_norm": 0.5,
    "schedule": [{"kind": "linear", "steps": 2}, {"kind": "cosine"}],
}
TRIALS = {
    "streams": (Text(0.3), {}),
    "streams, accumulated": (Text(0.3), {"micro_batch_size": 3, "training_samples": 2}),
    "batch norm": (Normed(27, dropout=0.3), {"average": {"kind": "ema", "decay": 0.5}}),
    "augmentation": (Augmented(dropout=0.3), {"steps_per_epoch": None}),
    "masks in fp16": (Masked(), {"precision": "fp16", "micro_batch_size": 3}),
    "L-BFGS": (Newton(train=24), {}),
}


def kept(folder):
    return {path.parent.name for path in folder.glob("*/manifest.json")}


def pointers(folder):
    return json.loads((folder / "pointers.json").read_text())


def weights(checkpoint):
    return torch.load(checkpoint / "model.pt", weights_only=True)


@pytest.mark.parametrize("name", TRIALS)
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 5)), min_size=2, max_size=4))
@pytest.mark.slow
def test_any_pauses_and_interruptions_give_the_uninterrupted_run(name, breaks):
    task, options = TRIALS[name][0], EVERYTHING | TRIALS[name][1]
    whole, saved, metrics = drive(task, **options), None, {}
    for halt, until in [*breaks, (None, 5)]:
        part = drive(task, saved=saved, halt=halt, until=until, **options)
        assert not metrics.keys() & part.metrics.keys()
        saved, metrics = part.saved, metrics | part.metrics
    same(part.weights, whole.weights)
    assert whole.metrics.items() <= metrics.items()


def test_an_interruption_at_every_point_of_an_epoch_and_its_evaluation_is_harmless():
    task, options, phases = Text(0.3), EVERYTHING | {"epochs": 2, "full_train": True, "eval_at_start": False}, set()
    whole = drive(task, **options)
    for halt in range(1, 13):
        first = drive(task, halt=halt, **options)
        second = drive(task, saved=first.saved, **options)
        phases.add(first.passes[-1].phase)
        same(second.weights, whole.weights)
        assert first.metrics | second.metrics == whole.metrics
    assert phases == {"train", "val", "full_train"}


def test_a_state_keeps_the_stored_names_of_format_1():
    trainer = build(Blobs(), epochs=1)
    list(trainer.run(1))
    state = trainer.state_dict()
    assert " ".join(state) == (
        "model carry ranks batch_size counts optimization averaging position ending rules callbacks"
    )
    assert " ".join(state["position"]) == (
        "epoch step samples epoch_steps trained cut_short lap offset evaluated_epoch evaluated_step evaluated_seconds "
        "seconds training_seconds best best_epoch metrics undecided"
    )
    assert " ".join(state["rules"]) == "t value best best_t bests drops last_drop_t"
    assert " ".join(state["ending"]) == "reason detail"
    assert " ".join(state["ranks"][0]) == "random sums"


def test_a_state_is_frozen_and_can_be_loaded_again_even_into_a_used_trainer():
    class Decaying(Text):
        def scheduler(self, optimizer, hp, steps):
            return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    trainer = build(Decaying(0.3), **EVERYTHING)
    list(trainer.run(3))
    state, ends = trainer.state_dict(), []
    for _ in range(3):
        ends.append(timeless(list(trainer.run(5))[-1].metrics))
        trainer.load_state_dict(state)
    assert ends[0] == ends[1] == ends[2]


@pytest.mark.parametrize("task", [Blobs(), Text()])
def test_a_new_batch_size_takes_up_the_pass(task):
    after = drive(task, {"batch_size": 5}, epochs=1, saved=drive(task, epochs=1, halt=2).saved)
    assert after.passes[0].steps == 2 + (2 if isinstance(task, Blobs) else 4)


def test_powers_of_two_the_best_and_the_last_are_kept(tmp_path):
    task = Scripted([None, 9, 8, 7, 6, 5, 4, 5, 5, 5, 5, 5])
    result = fit(task, epochs=11, metric="val/value", dir=tmp_path)
    assert kept(tmp_path) == {"epoch_1", "epoch_2", "epoch_4", "epoch_8", "step_6", "step_11"}
    assert pointers(tmp_path) == {"best": "step_6", "last": "step_11"}
    for name, epochs in (("epoch_4", 4), ("step_6", 6), ("step_11", 11)):
        same(weights(tmp_path / name), fit(task, epochs=epochs, metric="val/value").model.state_dict())
        assert json.loads((tmp_path / name / "manifest.json").read_text())["format"] == 3
        assert torch.load(tmp_path / name / "state.pt", weights_only=True)["position"]["epoch"] == epochs
    same(result.best_weights, weights(tmp_path / "step_6"))


def test_the_same_call_again_trains_nothing_and_gives_the_same_result(tmp_path):
    first = fit(Blobs(), epochs=3, dir=tmp_path)
    again = fit(Blobs(), epochs=3, dir=tmp_path, callbacks=[lb.Statistics(), StopAt(1)])
    assert (again.reason, again.history, again.best_value) == ("max_epochs", first.history, first.best_value)
    same(again.best_weights, first.best_weights)


def test_a_longer_horizon_continues_as_if_it_had_been_there_from_the_start(tmp_path):
    options = {"lr_drop": {"at_latest": 2}, "average": {"at_latest": 2}}
    fit(Text(0.3), epochs=3, dir=tmp_path, **options)
    longer, whole = fit(Text(0.3), epochs=5, dir=tmp_path, **options), fit(Text(0.3), epochs=5, **options)
    same(longer.model.state_dict(), whole.model.state_dict())
    assert list(map(timeless, longer.history)) == list(map(timeless, whole.history))


class Signal(lb.Callback):
    def __init__(self, step, number=signal.SIGINT):
        self.step, self.number, self.endings = step, number, []

    def before_update(self, update):
        if update.step == self.step:
            signal.raise_signal(self.number)

    def on_fit_end(self, ending):
        self.endings.append(ending.reason)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_and_then_reaches_its_handler(number, tmp_path):
    def handler(number, frame):
        found.append(pointers(tmp_path)["last"])
        raise KeyboardInterrupt

    found, sender, before = [], Signal(11, number), signal.signal(number, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(Text(0.3), epochs=4, dir=tmp_path, callbacks=[sender])
    finally:
        assert signal.signal(number, before) is handler
    assert (found, sender.endings) == (["step_11_partial"], ["interrupted"])
    same(fit(Text(0.3), epochs=4, dir=tmp_path).model.state_dict(), fit(Text(0.3), epochs=4).model.state_dict())
    assert "step_11_partial" not in kept(tmp_path)


class Crash(lb.Callback):
    def __init__(self, step):
        self.step = step

    def before_update(self, update):
        if update.step == self.step:
            raise MemoryError


def test_a_horizon_cut_to_where_the_trial_stands_ends_it(tmp_path):
    with pytest.raises(MemoryError):
        fit(Blobs(), epochs=9, dir=tmp_path, callbacks=[Crash(10)])
    assert fit(Blobs(), epochs=2, dir=tmp_path).reason == "max_epochs"
    with pytest.raises(lb.InputError, match="already reached epoch 2"):
        fit(Blobs(), epochs=1, dir=tmp_path)


@pytest.mark.parametrize("kind", ["max_steps", "enough"])
def test_a_trial_cut_short_is_saved_by_its_step_and_stays_ended(kind, tmp_path):
    options = {"max_steps": 14} if kind == "max_steps" else {"callbacks": [StopAt(14)]}
    first = fit(Blobs(), epochs=9, dir=tmp_path, **options)
    assert (pointers(tmp_path)["last"], "epoch_4" in kept(tmp_path)) == ("step_14", False)
    again = fit(Blobs(), epochs=20, dir=tmp_path, **options)
    assert (again.reason, again.detail, again.metrics) == (kind, first.detail, first.metrics)


def test_an_improving_trial_is_still_saved_by_the_clock(tmp_path, monkeypatch):
    now, saved = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    class Clock(lb.Callback):
        def before_update(self, update):
            now[0] += 1

        def after_checkpoint(self, checkpoint):
            saved.append(Path(checkpoint.path).name)

    task = Scripted(range(20, 0, -1))
    fit(task, epochs=15, metric="val/value", dir=tmp_path, checkpoint_seconds=3, callbacks=[Clock()])
    assert [name for name in saved if "partial" in name] == [f"step_{step}_partial" for step in range(3, 16, 3)]


def test_divergence_leaves_the_good_checkpoints_and_writes_the_best(tmp_path):
    result = fit(Poisoned(call=14), epochs=9, dir=tmp_path, checkpoint_seconds=1e-9)
    assert (result.reason, result.best_epoch) == ("diverged", 3)
    assert pointers(tmp_path) == {"best": "step_12", "last": "step_13_partial"}
    assert all(tensor.isfinite().all() for name in kept(tmp_path) for tensor in weights(tmp_path / name).values())


@pytest.mark.parametrize("file", ["model.pt", "state.pt", "manifest.json"])
@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_a_damaged_checkpoint_is_passed_over(file, tmp_path):
    fit(Text(0.3), epochs=3, dir=tmp_path)
    damaged = tmp_path / "step_15" / file
    damaged.write_bytes(damaged.read_bytes()[:-7])
    resumed, whole = fit(Text(0.3), epochs=5, dir=tmp_path), fit(Text(0.3), epochs=5)
    same(resumed.model.state_dict(), whole.model.state_dict())
    same(resumed.best_weights, whole.best_weights)


def test_damage_is_reported_and_a_lost_best_does_not_cost_the_result(tmp_path):
    task, options = Scripted([None, 1, 2, 3]), {"epochs": 3, "metric": "val/value", "dir": tmp_path}
    fit(task, **options)
    for name in ("epoch_1", "step_3"):
        (tmp_path / name / "model.pt").write_bytes(b"")
    with pytest.warns(UserWarning, match="step_3 is damaged"), pytest.warns(UserWarning, match="best weights are lost"):
        result = fit(task, **options)
    assert (result.reason, result.best_epoch, result.best_weights) == ("max_epochs", 1, None)


def test_a_failed_write_is_an_error_that_names_the_place(tmp_path):
    (tmp_path / "epoch_1").write_text("a file in the way")
    trainer = build(Blobs(), epochs=1)
    checkpointer = Checkpointer(trainer, Store(tmp_path), {}, lambda written: None)
    with pytest.raises(StorageFailed, match="epoch_1"):
        checkpointer.after(next(trainer.run(1)))
        checkpointer.flush()


def test_a_folder_refuses_another_trial(tmp_path):
    fit(Blobs(), epochs=1, dir=tmp_path)
    with pytest.raises(lb.InputError, match=r"params\.lr was 0\.05 and is now 0\.1"):
        fit(Blobs(), {"lr": 0.1}, epochs=1, dir=tmp_path)
    with pytest.raises(lb.InputError, match='task was "Blobs" and is now "Augmented"'):
        fit(Augmented(), epochs=1, dir=tmp_path)


def test_parameters_that_json_cannot_hold_do_not_block_a_resume(tmp_path):
    functions = [lambda x: x for _ in range(2)]
    fit(Blobs(), {"activation": functions[0], "batch_size": np.int64(8)}, epochs=1, dir=tmp_path)
    assert fit(Blobs(), {"activation": functions[1]}, epochs=2, dir=tmp_path).epochs == 2


def test_keys_are_free_of_wrapper_prefixes(tmp_path):
    class Wrapped(Blobs):
        def model(self, hp):
            model = super().model(hp)
            model[0] = torch.compile(model[0], backend="eager")
            return nn.DataParallel(model)

        def forward(self, model, batch):
            return model[3](batch[0].repeat(1, 2)[:, :6])

    for epochs in (1, 2):
        fit(Wrapped(), epochs=epochs, dir=tmp_path)
    assert list(weights(tmp_path / "epoch_2")) == ["0.weight", "0.bias", "3.weight", "3.bias"]


def test_activations_are_those_of_the_checkpoints_weights(tmp_path):
    task, options = Blobs(dropout=0.5), {"epochs": 3, "average": {}}
    result = fit(task, dir=tmp_path, activations={"modules": ["1"]}, **options)
    assert {path.parent.name for path in tmp_path.glob("*/activations.pt")} == {"epoch_1", "epoch_2"}
    model, (x, y) = task.model(None).eval(), task.splits["val"][:8]
    model.load_state_dict(weights(tmp_path / "epoch_2"))
    found = torch.load(tmp_path / "epoch_2/activations.pt", weights_only=True)
    torch.testing.assert_close(found, {"inputs": [x, y], "outputs": model(x), "activations": {"1": model[:2](x)}})
    same(result.model.state_dict(), fit(task, **options).model.state_dict())


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_still_resumes(tmp_path, version):
    """The sample is this same call, interrupted at step 11. It was written once and is never regenerated."""
    shutil.copytree(SAMPLES / f"checkpoint_v{version}", tmp_path / "step_11_partial")
    steps = []

    class Steps(lb.Callback):
        def before_update(self, update):
            steps.append(update.step)

    resumed = fit(Text(0.3), dir=tmp_path, callbacks=[lb.Statistics(), Steps()], **EVERYTHING)
    assert (steps, [row["epoch"] for row in resumed.history]) == ([12, 13, 14, 15], [0, 1, 2, 4, 5])
    torch.testing.assert_close(resumed.model.state_dict(), fit(Text(0.3), **EVERYTHING).model.state_dict())

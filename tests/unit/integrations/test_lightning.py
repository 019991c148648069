"""The callback for Lightning, against plain Lightning that is run straight through."""

import inspect
import pickle
import random
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import latebloom as lb
from latebloom.cli.check import check
from latebloom.cli.starter import init
from latebloom.errors import SearchError
from latebloom.worker.own_code import link
from latebloom.worker.own_code.trial import as_current
from support.file_searches import working_in
from support.own_code import only_trial, search_function, search_script, values, was_resumed

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

RATES = {"lr": {"grid": [0.1, 0.003, 0.03]}}
ONE_RATE = {"lr": {"grid": [0.1]}}
PROMOTE = {"scheduler": "promote"}

# Lightning is imported only by the tests that run, as that takes seconds.
PLAIN = """
import random

import lightning.pytorch as L
import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

X = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(X[torch.randperm(16)])


class Net(L.LightningModule):
    def __init__(self, lr, schedule="cycle", data="shuffled", extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.register_buffer("validations", torch.zeros(()))

    def loss(self, x):
        return (self.layers(x) - x.sum(1, keepdim=True)).square().mean()

    def training_step(self, x):
        loss = self.loss(x + 0.1 * (random.random() + np.random.random()))
        self.log("train/loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, x):
        self.log("val/loss", self.loss(x))
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"] if self.trainer.optimizers else 0.0)

    def on_validation_epoch_end(self):
        self.validations += 1

    def train_dataloader(self):
        if self.hparams.data == "stream":
            return DataLoader(Stream(), 4)
        generator = torch.Generator().manual_seed(1) if self.hparams.data == "generators" else None
        return DataLoader(X, 4, shuffle=True, generator=generator, num_workers=int(self.hparams.data == "worker"))

    def val_dataloader(self):
        if self.hparams.data == "generators":
            return DataLoader(X, 6, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(2))
        return DataLoader(torch.randn(8, 3) if self.hparams.data == "drawn" else X + 1, 16)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        match self.hparams.schedule:
            case "cycle":
                steps = self.trainer.estimated_stepping_batches
                config = {"scheduler": lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, steps), "interval": "step"}
            case "cosine":
                config = {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)}
            case "numpy":
                config = {"scheduler": lr_scheduler.LambdaLR(optimizer, lambda epoch: np.exp(-epoch / 3))}
            case "plateau":
                plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.9)
                config = {"scheduler": plateau, "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": config}


class Manual(Net):
    def __init__(self, lr):
        super().__init__(lr)
        self.automatic_optimization = False

    def training_step(self, x):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(x))
            optimizer.step()
        self.lr_schedulers().step()

    def on_train_epoch_end(self):
        if self.current_epoch == 1:
            self.layers[1].eval().requires_grad_(False)

    def configure_optimizers(self):
        first = torch.optim.Adam(self.layers[:2].parameters(), self.hparams.lr)
        second = torch.optim.SGD(self.layers[3].parameters(), 0.01, momentum=0.9)
        return [first, second], [lr_scheduler.StepLR(first, 3, 0.7)]


class Recorder(L.Callback):
    def __init__(self):
        self.values = []

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.values.append(trainer.callback_metrics["val/loss"].item())

    def on_train_epoch_end(self, trainer, module):
        if not trainer.enable_validation:
            self.values.append(trainer.callback_metrics["train/loss"].item())


def trainer_with(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(each, L.callbacks.ModelCheckpoint) for each in callbacks)
    return L.Trainer(callbacks=list(callbacks), enable_checkpointing=saves, **quiet, **options)
"""

TRAIN = """
from latebloom.integrations.lightning import LatebloomCallback


def train(trial, schedule="cycle", passes_on=True, **options):
    callback = LatebloomCallback()
    trainer = trainer_with(callback, **{"max_epochs": trial.horizon, **options})
    trainer.fit(Net(trial.params.lr, schedule), ckpt_path=callback.resume_from if passes_on else None)
"""


def defined_by(text):
    names = {"__name__": "plain"}
    exec(text, names)
    return SimpleNamespace(**names)


@pytest.fixture(scope="module")
def plain():
    return defined_by(PLAIN)


@pytest.fixture
def new_callback():
    from latebloom.integrations.lightning import LatebloomCallback

    return LatebloomCallback


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    with working_in(tmp_path, monkeypatch):
        yield tmp_path


def seed_all():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def straight(plain, build, *callbacks, **options):
    """The curve and the module, from Lightning alone."""
    seed_all()
    recorder = plain.Recorder()
    module = build()
    plain.trainer_with(recorder, *callbacks, accelerator="cpu", **options).fit(module)
    return recorder.values, module


class PausingSearch:
    """The search's end of the link. It pauses after every evaluation, which no scheduler would."""

    def __init__(self, folder, metric="val/loss"):
        self.values = []
        self.warnings = {}
        self.starts = 0
        self.can_save = False
        self._folder = folder
        self._metric = metric
        self._resume = link.Resume()

    def run(self, train, horizon):
        """Returns what `train` does when at last it ends."""
        self._horizon = horizon
        setup = link.Setup("t0001", {}, 0, horizon, self._metric, "cpu", str(self._folder))
        for _ in range(horizon + 1):
            self.starts += 1
            seed_all()
            with as_current(lb.Trial(setup, link.Channel(setup, self))), suppress(link.Paused):
                return train()
        raise AssertionError("it never ends")

    def send(self, message):
        self._last = message
        match message:
            case link.Reported(metrics) if self._metric in metrics:
                self.values.append(metrics[self._metric])
            case link.Began(can_save=can_save):
                self.can_save = can_save
            case link.Warned(topic, text):
                self.warnings[topic] = text
            case link.Saved(files):
                self._resume = link.Resume(len(self.values), files, self._horizon)

    def recv(self):
        match self._last:
            case link.EpochEnded():
                return link.SAVE if self.can_save else link.GO
            case link.Saved():
                return link.GO if len(self.values) == self._horizon else link.LEAVE
        return self._resume


def fitting(plain, new_callback, build, others=list, **options):
    def train():
        callback = new_callback()
        trainer = plain.trainer_with(*others(), callback, **options)
        trainer.fit(build(), ckpt_path=callback.resume_from)
        return trainer

    return train


BY_STEPS = {"max_steps": 15, "val_check_interval": 3, "check_val_every_n_epoch": None}
CASES = {
    "one cycle": ({}, {"max_epochs": 4}),
    "rates from numpy": ({"schedule": "numpy"}, {"max_epochs": 3}),
    "plateau": ({"schedule": "plateau"}, {"max_epochs": 6}),
    "plateau by max_steps": ({"schedule": "plateau"}, {"max_steps": 24}),
    "accumulation": ({}, {"max_epochs": 3, "accumulate_grad_batches": 3}),
    "own generators": ({"data": "generators"}, {"max_epochs": 6, "check_val_every_n_epoch": 2}),
    "drawn validation data": ({"data": "drawn", "schedule": "cosine"}, {"max_epochs": 3}),
    "no sanity check": ({"data": "drawn", "schedule": "cosine"}, {"max_epochs": 3, "num_sanity_val_steps": 0}),
    "a loader's worker": ({"data": "worker"}, {"max_epochs": 3}),
    "no length": ({"data": "stream", "schedule": "cosine"}, {"max_epochs": 3}),
    "twice an epoch": ({"schedule": "plateau"}, {"max_epochs": 4, "val_check_interval": 0.5}),
    "across epochs": ({}, BY_STEPS),
    "no validation": ({}, {"max_epochs": 3, "limit_val_batches": 0}),
    "manual": (None, {"max_epochs": 4}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_pause_after_every_evaluation_changes_no_bit(project, plain, new_callback, case):
    arguments, options = CASES[case]

    def build():
        return plain.Manual(0.05) if arguments is None else plain.Net(0.05, **arguments)

    expected, module = straight(plain, build, **options)
    search = PausingSearch(project, "train/loss" if case == "no validation" else "val/loss")
    trainer = search.run(fitting(plain, new_callback, build, **options), len(expected))
    assert search.values == expected and search.starts == len(expected) > 2
    torch.testing.assert_close(trainer.lightning_module.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert trainer.fit_loop.epoch_progress == module.trainer.fit_loop.epoch_progress
    assert set(search.warnings) == ({"within_epochs"} if "val_check_interval" in options else set())


@pytest.mark.parametrize("options", [{}, {"min_epochs": 5}, {"val_check_interval": 0.5}], ids=str)
def test_early_stopping_and_the_best_checkpoint_outlast_pauses(project, plain, new_callback, options):
    def others(folder=None):
        stopping = plain.L.callbacks.EarlyStopping("val/loss", patience=3, min_delta=100)
        return [stopping, plain.L.callbacks.ModelCheckpoint(folder, monitor="val/loss", mode="max")]

    options = {"max_epochs": 8, **options}
    alone = others(project / "alone")
    expected, _ = straight(plain, lambda: plain.Net(0.05), *alone, **options)
    search = PausingSearch(project / "trial")
    trainer = search.run(fitting(plain, new_callback, lambda: plain.Net(0.05), others, **options), 8)
    assert search.values == expected and len(expected) < 8
    best = Path(trainer.checkpoint_callback.best_model_path)
    assert trainer.checkpoint_callback.best_model_score == alone[1].best_model_score
    assert best.is_relative_to(project / "trial") and best.exists()


def test_a_longer_horizon_does_not_undo_an_early_stop_at_the_old_one(project, plain, new_callback):
    def others():
        return [plain.L.callbacks.EarlyStopping("val/loss", patience=2, min_delta=100)]

    expected, _ = straight(plain, lambda: plain.Net(0.05), *others(), max_epochs=8)
    search = PausingSearch(project)
    for horizon in (len(expected), 8):
        search.run(fitting(plain, new_callback, lambda: plain.Net(0.05), others, max_epochs=8), horizon)
        assert search.values == expected


def test_a_search_pauses_exactly_and_its_winner_loads(project, plain):
    result = search_function(project, PLAIN + TRAIN, RATES, 6, search=PROMOTE)
    assert was_resumed(result) and result._state.pausing == "checkpoint"
    assert not [warning for warning in result.warnings if "edge" not in warning]
    for trial in result.trials:
        expected, _ = straight(plain, lambda trial=trial: plain.Net(trial.params["lr"]), max_epochs=6)
        assert values(trial) == expected[: trial.epochs]
        assert None not in values(trial, "train/loss")
    best = result.best
    module = plain.Net.load_from_checkpoint(f"{best.checkpoint}/model.ckpt").eval()
    assert module.hparams.lr == best.params["lr"] and module.loss(plain.X + 1).item() == best.best_value
    with pytest.raises(lb.InputError, match="load_from_checkpoint"):
        best.load_model()


def test_a_script_pauses_exactly(project, plain):
    script = PLAIN + TRAIN + "\nimport latebloom as lb\n\ntrain(lb.current_trial())\n"
    result = search_script(project, script, RATES, 4, search={**PROMOTE, "timeout": 60}, flags="")
    assert was_resumed(result) and result._state.pausing == "checkpoint"
    for trial in result.trials:
        expected, _ = straight(plain, lambda trial=trial: plain.Net(trial.params["lr"]), max_epochs=4)
        assert values(trial) == expected[: trial.epochs]


def test_the_older_package_pauses_exactly(project, new_callback):
    older = defined_by(PLAIN.replace("lightning.pytorch", "pytorch_lightning"))
    expected, _ = straight(older, lambda: older.Net(0.05), max_epochs=3)
    search = PausingSearch(project)
    search.run(fitting(older, new_callback, lambda: older.Net(0.05), max_epochs=3), 3)
    assert search.values == expected and search.starts == 3


def test_a_longer_horizon_gives_the_longer_schedule(project):
    for epochs in (3, 6):
        result = search_function(project, PLAIN + TRAIN, ONE_RATE, epochs, task_args={"schedule": "cosine"})
    # An epoch's scheduler has stepped by the time of its validation.
    assert values(result.best, "lr")[3:] == pytest.approx([0.05 * (1 + np.cos(np.pi * n / 6)) for n in (4, 5, 6)])


def test_the_longer_schedule_outlasts_another_pause_in_the_same_epoch(project, plain, new_callback):
    search = PausingSearch(project)
    for horizon in (5, 8):
        options = {**BY_STEPS, "max_steps": horizon, "val_check_interval": 1}
        trainer = search.run(fitting(plain, new_callback, lambda: plain.Net(0.05), **options), horizon)
    _, module = straight(plain, lambda: plain.Net(0.05), **options)
    assert len(search.values) == 8 and trainer.callback_metrics["lr"] == module.trainer.callback_metrics["lr"]


@pytest.mark.parametrize("options", [{"max_epochs": 5, "min_epochs": 5}, BY_STEPS], ids=["epochs", "steps"])
def test_a_longer_trainer_is_stopped_at_the_horizon_and_goes_on_if_that_is_raised(project, plain, options):
    expected, _ = straight(plain, lambda: plain.Net(0.1), **options)
    options = {"max_epochs": None, **options}
    for epochs in (2, 4):
        result = search_function(project, PLAIN + TRAIN, ONE_RATE, epochs, task_args=options)
        assert values(result.best) == expected[:epochs]
        assert any("is stopped before its schedule ends" in warning for warning in result.warnings)


@pytest.mark.parametrize("horizons", [[5], [3, 5]], ids=str)
def test_a_shorter_trainer_ends_early(project, plain, horizons):
    for epochs in horizons:
        result = search_function(project, PLAIN + TRAIN, ONE_RATE, epochs, task_args={"max_epochs": 3})
    assert values(result.best) == straight(plain, lambda: plain.Net(0.1), max_epochs=3)[0]
    assert result.best.reason == "finished" and any("Set loop.epochs to 3" in each for each in result.warnings)


def test_without_resume_from_a_trial_starts_again(project, plain):
    result = search_function(project, PLAIN + TRAIN, RATES, 4, search=PROMOTE, task_args={"passes_on": False})
    assert result._state.pausing == "restart"
    assert any("Pass ckpt_path=callback.resume_from" in warning for warning in result.warnings)
    for trial in result.trials:
        expected, _ = straight(plain, lambda trial=trial: plain.Net(trial.params["lr"]), max_epochs=4)
        assert values(trial) == expected[: trial.epochs]


AROUND = """
from latebloom.integrations.lightning import LatebloomCallback


def train(trial):
    callback = LatebloomCallback()
    trainer = trainer_with(callback, max_epochs=2)
    module = Net(0.1, extra=trial.params)
    with torch.random.fork_rng():
        trainer.validate(module)
    trainer.fit(module, ckpt_path=callback.resume_from)
    if trial.horizon > 1:
        trainer.validate(module, DataLoader(X * 0, 16))
"""


@pytest.mark.parametrize("epochs", [2, 4, None])
def test_validations_around_the_fit_are_no_epochs(project, plain, epochs):
    expected, _ = straight(plain, lambda: plain.Net(0.1), max_epochs=2)
    result = search_function(project, PLAIN + AROUND, epochs=epochs)
    assert values(result.best) == (expected if epochs else expected[-1:])


def test_hyperparameters_of_any_class_do_not_keep_a_trial_from_resuming(project, plain, new_callback):
    search = PausingSearch(project)
    search.run(fitting(plain, new_callback, lambda: plain.Net(0.05, extra=Path("data")), max_epochs=2), 2)
    assert search.values == straight(plain, lambda: plain.Net(0.05), max_epochs=2)[0] and not search.warnings


def test_other_state_that_torch_would_not_load_draws_a_warning(project, plain, new_callback):
    class Remembering(plain.Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["folder"] = Path("data")

    search = PausingSearch(project)
    search.run(fitting(plain, new_callback, lambda: Remembering(0.05), max_epochs=1), 1)
    assert "weights_only=False" in search.warnings["weights_only"]


def test_what_cannot_be_saved_draws_a_warning(project, plain, new_callback):
    for options, topic in [
        ({"plugins": [plain.L.plugins.AsyncCheckpointIO()]}, "cannot_save"),
        ({"reload_dataloaders_every_n_epochs": 1}, "inexact/reload_dataloaders_every_n_epochs"),
        ({"val_check_interval": {"hours": 1}}, "inexact/a time as val_check_interval"),
    ]:
        search = PausingSearch(project)
        search.run(fitting(plain, new_callback, lambda: plain.Net(0.05), max_epochs=1, **options), 1)
        assert list(search.warnings) == [topic] and search.can_save == (topic != "cannot_save")


def test_a_pruned_network_is_not_resumed_without_its_masks(project, plain, new_callback):
    def others():
        return [plain.L.callbacks.ModelPruning("l1_unstructured", amount=0.2)]

    search = PausingSearch(project)
    search.run(fitting(plain, new_callback, lambda: plain.Net(0.05), others, max_epochs=3), 3)
    assert search.values == straight(plain, lambda: plain.Net(0.05), *others(), max_epochs=3)[0]
    assert "ModelPruning" in search.warnings["cannot_save"]


def test_the_epoch_that_weight_averaging_adds_has_a_remedy_that_works(project, plain, new_callback):
    def others():
        return [plain.L.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)]

    def build():
        return plain.Net(0.05, "cosine")

    cut = PausingSearch(project)
    cut.run(fitting(plain, new_callback, build, others, max_epochs=5), 5)
    assert "max_epochs to trial.horizon - 1" in cut.warnings["horizon"]
    search = PausingSearch(project)
    search.run(fitting(plain, new_callback, build, others, max_epochs=4), 5)
    assert search.values == straight(plain, build, *others(), max_epochs=4)[0]


def test_a_module_that_another_trial_has_trained_is_refused(project, plain, new_callback):
    shared = plain.Net(0.05)
    train = fitting(plain, new_callback, lambda: shared, max_epochs=1)
    PausingSearch(project).run(train, 1)
    with pytest.raises(lb.InputError, match="an earlier trial has trained"):
        PausingSearch(project).run(train, 1)


@pytest.mark.parametrize("folder", ["checkpoints", "check", "at0000"])
def test_check_leaves_the_users_own_checkpoints_alone(project, capsys, folder):
    saving = f"trainer_with(callback, L.callbacks.ModelCheckpoint({folder!r}), "
    (project / "loop.py").write_text(PLAIN + TRAIN.replace("trainer_with(callback, ", saving))
    (project / "sweep.yaml").write_text("task: loop.py:train\nparams: {lr: 0.1}\nloop: {epochs: 2}")
    check("sweep.yaml")
    assert "All trials would write to" in capsys.readouterr().out and not (project / folder).exists()


TWICE = """
once = train


def train(trial):
    once(trial, max_epochs=1)
    once(trial)
"""


def test_a_second_fit_is_refused(project):
    with suppress(SearchError, lb.InputError):
        search_function(project, PLAIN + TRAIN + TWICE, ONE_RATE, 4)
    assert "a second fit" in only_trial(project).detail


@pytest.mark.parametrize("options", [{"devices": 2}, {"strategy": "ddp_spawn"}, {"strategy": "ddp_fork"}], ids=str)
def test_a_trainer_may_not_launch_processes(project, plain, new_callback, options):
    with pytest.raises(lb.InputError, match=r"resources\.workers"):
        PausingSearch(project).run(lambda: plain.trainer_with(new_callback(), **options), 1)


def test_a_metric_that_is_not_logged_is_named(project):
    with pytest.raises((SearchError, lb.InputError)):
        search_function(project, PLAIN + TRAIN, ONE_RATE, 2, metric="val_loss")
    assert "val/loss" in only_trial(project).detail


def test_outside_a_search_it_does_nothing(project, plain, new_callback):
    callback = pickle.loads(pickle.dumps(new_callback()))
    assert callback.resume_from is None
    with_it, _ = straight(plain, lambda: plain.Net(0.05), callback, max_epochs=2)
    assert with_it == straight(plain, lambda: plain.Net(0.05), max_epochs=2)[0]
    assert not list(project.iterdir()) and "max_epochs" in inspect.signature(plain.L.Trainer).parameters


def test_the_starter_passes_its_check(project, capsys):
    init(kind="lightning")
    check("sweep.yaml")
    output = capsys.readouterr().out
    assert "left its next result the same" in output and "Warning:" not in output
    assert {path.name for path in project.iterdir()} - {"__pycache__"} == {"train.py", "sweep.yaml"}

"""The callback for Transformers' Trainer, against a plain Trainer that runs straight through."""

import gc
import math
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import (
    AutoModelForSequenceClassification,
    BertConfig,
    BertForSequenceClassification,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
)

from latebloom.errors import InputError, SearchError
from latebloom.integrations.transformers import LatebloomCallback
from latebloom.schedulers.base import Job, NewTrial, Scheduler
from latebloom.search import judge
from support.file_searches import search_with_sources, working_in
from support.own_code import log_of, own_sweep, search_script, values

pytestmark = pytest.mark.slow

TOKENS = torch.randint(1, 12, (18, 4), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": int(row[0] > 5)} for row in TOKENS]
TRAIN, VAL = ROWS[:10], ROWS[10:]  # three batches an epoch
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
STEPS = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 8}  # pauses within an epoch, and at its end
BEST = {"metric_for_best_model": "loss", "load_best_model_at_end": True}
HORIZON = 4
RATES = {"learning_rate": {"grid": [0.03, 0.01]}}


def masking(rows):
    """A collator that draws from all three global streams."""
    batch = default_data_collator(rows)
    share = (random.random() + np.random.random()) / 4
    batch["input_ids"] = batch["input_ids"] * (torch.rand(batch["input_ids"].shape) > share)
    return batch


class SeededMasking:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, rows):
        batch = default_data_collator(rows)
        return batch | {"input_ids": batch["input_ids"] * (torch.rand(4, generator=self.generator) > 0.3)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (random.choice(TRAIN) for _ in range(self.rows))


class Drawing(TrainerCallback):
    def on_epoch_begin(self, *args, **kwargs):
        torch.rand(1)

    on_epoch_end = on_step_begin = on_evaluate = on_epoch_begin


class PlainLoader(Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(TRAIN, 4, shuffle=True, collate_fn=masking)


class OwnSchedule(Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, num_training_steps)


def bert():
    return BertForSequenceClassification(BertConfig(vocab_size=12, max_position_embeddings=4, **SIZES))


def renaming_bert():
    """As from a published checkpoint with the old names for LayerNorm, which `save_pretrained` gives back."""
    model = bert()
    old = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): weight
        for name, weight in model.state_dict().items()
    }
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        save_file(old, f"{folder}/model.safetensors")
        return BertForSequenceClassification.from_pretrained(folder)


def build(folder, horizon=HORIZON, callbacks=(), parts=dict, kind=Trainer, model=bert, **arguments):
    """`parts` makes further keywords for the Trainer."""
    transformers.set_seed(0)
    usual = {
        "output_dir": str(folder),
        "num_train_epochs": horizon,
        "learning_rate": 0.03,
        "per_device_train_batch_size": 4,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "logging_steps": 3,
        "seed": 0,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    keywords = {"train_dataset": TRAIN, "eval_dataset": VAL, "data_collator": masking, "callbacks": []} | parts()
    keywords["callbacks"] += callbacks
    return kind(model(), TrainingArguments(**usual | arguments), **keywords)


def straight(folder, **settings):
    trainer = build(folder / "straight", **settings)
    trainer.train()
    return trainer


def logged(trainer, metric="eval_loss"):
    return [row[metric] for row in trainer.state.log_history if metric in row]


def same_weights(one, other):
    return all(torch.equal(weight, other.state_dict()[name]) for name, weight in one.state_dict().items())


class TakingTurns(Scheduler):
    """Pauses each trial after every evaluation, and gives its worker to the other."""

    def __init__(self, epochs):
        super().__init__(epochs)
        self.paused = []

    def review(self, trial, epoch):
        self.paused.append(Job(trial, epoch + 1))

    def choose(self, budget):
        if budget.trials:
            return NewTrial(until=1)
        return self.paused.pop(0) if self.paused else None


SETTINGS = {}  # for `tune`
CALLS = []  # of `tune`: each one's trial, its Trainer, and what that resumed from


def tune(trial):
    settings = {"horizon": trial.horizon} | SETTINGS | dict(trial.params)
    passes_on = settings.pop("passes_on", True)
    afterwards = settings.pop("afterwards", lambda trainer: None)
    callback = LatebloomCallback()
    trainer = build(trial.folder, callbacks=[callback], **settings)
    resume_from = callback.resume_from if passes_on else None
    CALLS.append((trial.name, trainer, resume_from))
    trainer.train(resume_from_checkpoint=resume_from)
    afterwards(trainer)


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Each `train` collects garbage, which with all these imports would take most of the time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(judge, "make_scheduler", lambda name, epochs, *_: TakingTurns(epochs))
    SETTINGS.clear()
    CALLS.clear()
    with working_in(tmp_path, monkeypatch):
        yield tmp_path


def search(folder, epochs=HORIZON, params=None, metric="eval_loss", **settings):
    SETTINGS.update(settings)
    return search_with_sources(
        folder,
        own_sweep(tune, params or {"learning_rate": 0.03}, epochs, {"trials": 1} if not params else {}, metric=metric),
    )


def last_trainer(trial):
    return [trainer for name, trainer, _ in CALLS if name == trial.name][-1]


def resumes():
    return sum(path is not None for _, _, path in CALLS)


def warned(result, words=""):
    return [warning for warning in result.warnings if words in warning and "edge" not in warning]


def search_and_compare(folder, metric="eval_loss", params=RATES, epochs=HORIZON, passes_on=True, **settings):
    result = search(folder, epochs, params, metric, passes_on=passes_on, **settings)
    for trial in result.trials:
        plain = straight(folder / trial.name, **settings | trial.params)
        assert values(trial, metric) == logged(plain, metric)[:epochs]
        if len(logged(plain, metric)) <= epochs:
            assert same_weights(last_trainer(trial).model, plain.model)
            assert logged(last_trainer(trial), "loss") == logged(plain, "loss")
    return result


EXACT = {
    "epochs with warm-up": {"warmup_steps": 5, "lr_scheduler_type": "cosine"},
    "steps": STEPS,
    "steps with accumulation": STEPS
    | {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2, "max_steps": 7},
    "plateau": STEPS
    | {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5},
        "metric_for_best_model": "loss",
    },
    "best checkpoints": BEST | {"save_strategy": "best", "save_total_limit": 1, "save_only_model": True},
    "rotated checkpoints": STEPS | BEST | {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1},
    "callbacks that draw": STEPS | {"parts": lambda: {"callbacks": [Drawing()]}},
    "global shuffling": STEPS | {"accelerator_config": {"use_seedable_sampler": False}},
    "a loader of its own": STEPS | {"kind": PlainLoader},
    "an endless stream": STEPS | {"parts": lambda: {"train_dataset": Stream(1000)}},
    "schedule-free": STEPS | {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"},
    "loader workers": STEPS | {"dataloader_num_workers": 1},
    "renamed weights": {"model": renaming_bert},
}


@pytest.mark.parametrize("case", EXACT)
def test_a_paused_curve_equals_that_of_a_plain_trainer(project, case):
    result = search_and_compare(project, **EXACT[case])
    assert resumes() == 2 * (HORIZON - 1) and not warned(result)


def test_several_datasets_make_one_evaluation(project):
    def parts():
        return {"eval_dataset": {"a": VAL[:4], "b": VAL[4:]}}

    result = search_and_compare(project, "eval_a_loss", parts=parts, **STEPS)
    plain = straight(project, parts=parts, **STEPS | result.best.params)
    assert resumes() and values(result.best, "eval_b_loss") == logged(plain, "eval_b_loss")


@pytest.mark.parametrize("restores", [False, True])
def test_early_stopping_keeps_its_patience_and_its_best_model(project, restores):
    def parts():
        return {"callbacks": [EarlyStoppingCallback(2, early_stopping_threshold=10)]}

    settings = BEST | {"save_strategy": "epoch", "restore_callback_states_from_checkpoint": restores}
    result = search_and_compare(project, parts=parts, **settings)
    assert [(trial.epochs, trial.reason) for trial in result.trials] == [(3, "finished")] * 2
    assert resumes() == 4


def test_scores_before_and_after_training_are_not_in_the_curve(project):
    def parts():
        return {"callbacks": [EarlyStoppingCallback(2, early_stopping_threshold=10)]}

    def afterwards(trainer):
        trainer.evaluate(TRAIN)
        trainer.predict(TRAIN)

    settings = {"eval_on_start": True, "metric_for_best_model": "loss"}
    for name, own, length in (("stopped", parts, 3), ("whole", dict, 4)):
        (project / name).mkdir()
        result = search(project / name, params=RATES, afterwards=afterwards, parts=own, **settings)
        plain = straight(project, parts=own, **settings | result.best.params)
        assert values(result.best, "eval_loss") == logged(plain)[1:] and result.best.epochs == length
        assert warned(result) == warned(result, "ends after 3 values")


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("resume_from was not passed on", {"passes_on": False}),
        ("ignore_data_skip", STEPS | {"ignore_data_skip": True}),
        ("persistent_workers", STEPS | {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}),
        ("SeededMasking", {"parts": lambda: {"data_collator": SeededMasking()}}),
        ("length is not known", STEPS | {"parts": lambda: {"train_dataset": Stream(12)}}),
    ],
)
def test_a_trial_that_cannot_resume_exactly_trains_again(project, monkeypatch, cause, settings):
    # torch waits this long for each persistent worker of a loader that the garbage collector frees.
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    result = search_and_compare(project, **settings)
    gc.collect()
    assert warned(result, cause) and len(CALLS) > 2


@pytest.mark.parametrize(
    ("settings", "share"),
    [({}, lambda done: 1 - done), ({"kind": OwnSchedule}, lambda done: (1 + math.cos(math.pi * done)) / 2)],
)
def test_a_longer_horizon_gives_the_longer_schedule(project, settings, share):
    search(project, 2, logging_steps=1, **settings)
    longer = search(project, 4).best
    assert longer.epochs == 4 and resumes() == 1
    rates = logged(last_trainer(longer), "learning_rate")
    assert rates[6:] == pytest.approx([0.03 * share(step / 12) for step in range(6, 12)])


def test_a_longer_horizon_keeps_the_optimizer_and_the_data(project):
    settings = STEPS | {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 5}
    search(project, 2, **settings | {"max_steps": 4})
    longer = search(project, 4, **settings).best
    assert resumes() == 1 and values(longer, "eval_loss") == logged(straight(project, **settings))


def test_a_trainer_that_never_evaluates_is_refused(project):
    with pytest.raises((InputError, SearchError), match="never evaluates"):
        search(project, eval_strategy="no")


def test_a_wrong_metric_is_refused_with_the_right_names(project):
    with pytest.raises((InputError, SearchError), match="eval_loss"):
        search(project, metric="val/loss")


def test_a_second_training_is_refused(project):
    with pytest.raises((InputError, SearchError), match="second time"):
        search(project, afterwards=lambda trainer: trainer.train())


def test_without_a_horizon_the_last_score_counts(project):
    result = search(project, None, horizon=2)
    assert values(result.best, "eval_loss") == logged(straight(project, horizon=2))[-1:]


@pytest.mark.parametrize(
    ("length", "reason", "words"), [(5, "max_epochs", "before its schedule ends"), (2, "finished", "ends early")]
)
def test_a_trainer_of_another_length_keeps_its_own_schedule(project, length, reason, words):
    result = search_and_compare(project, horizon=length)
    assert {(trial.epochs, trial.reason) for trial in result.trials} == {(min(length, HORIZON), reason)}
    assert warned(result, words)


def test_trials_that_share_an_output_dir_each_get_their_own(project):
    result = search_and_compare(project, output_dir="shared", save_strategy="epoch", **BEST)
    assert warned(result, "All trials would write to shared")
    for trial in result.trials:
        assert (project / "runs/s/trials" / trial.name / "files/shared/checkpoint-12").is_dir()


def test_trials_in_one_worker_leave_each_other_alone(project):
    params = {"bf16": {"grid": [True, False]}, "gradient_accumulation_steps": {"grid": [2, 1]}}
    result = search_and_compare(project, params=params, **STEPS)
    assert len({tuple(values(trial, "eval_loss")) for trial in result.trials}) == 4


def test_the_winner_loads_with_from_pretrained(project):
    best = search(project, params=RATES, parts=lambda: {"data_collator": default_data_collator}).best
    model = AutoModelForSequenceClassification.from_pretrained(best.checkpoint)
    assert model(**default_data_collator(VAL)).loss.item() == pytest.approx(best.best_value)
    with pytest.raises(InputError, match="from_pretrained"):
        best.load_model()


def test_outside_a_search_it_does_nothing(project):
    callback = LatebloomCallback()
    trainer = build("out", 2, [callback], save_strategy="epoch")
    trainer.train(resume_from_checkpoint=callback.resume_from)
    assert logged(trainer) == logged(straight(project, horizon=2))
    assert sorted(path.name for path in Path("out").iterdir()) == ["checkpoint-3", "checkpoint-6"]


SCRIPT = """
import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from latebloom.integrations.transformers import LatebloomCallback

torch.manual_seed(0)
rows = [{"input_ids": row, "labels": int(row[0] > 5)} for row in torch.randint(12, (20, 4))]
model = BertForSequenceClassification(
    BertConfig(vocab_size=12, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
)
args = TrainingArguments(
    learning_rate=float(sys.argv[1]), num_train_epochs=3, eval_strategy="epoch", seed=0
)
callback = LatebloomCallback()
trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows, callbacks=[callback])
print("resumes:", callback.resume_from is not None)
trainer.train(resume_from_checkpoint=callback.resume_from)
"""


def test_a_script_resumes_in_a_new_process(project, monkeypatch):
    result = search_script(project, SCRIPT, {"lr": {"grid": [0.03, 0.01]}}, 3, ["{params.lr}"], metric="eval_loss")
    assert "resumes: True" in log_of(project) and not (project / "trainer_output/checkpoint-9").exists()
    monkeypatch.setattr("sys.argv", ["script.py", str(result.best.params["lr"])])
    plain = {}
    exec(SCRIPT.replace("callbacks=[callback]", ""), plain)
    assert values(result.best, "eval_loss") == logged(plain["trainer"])

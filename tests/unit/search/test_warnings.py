"""A search that searches nothing, or faces the wrong way, says so in `check`, while it runs, and in its verdict."""

import copy
import pickle

import pytest
import torch
from torch import nn

import latebloom as lb
from latebloom.config.direction import known_mode
from latebloom.config.params import Plain, parameters, watch_reads
from latebloom.search import maintenance
from latebloom.search.advice import opening_notes
from latebloom.search.dry_run import dry_run
from support.searches import search_locally, sweep_of
from support.tasks import Line


def warnings_of(dir, sweep):
    search_locally(dir, sweep)
    return " ".join(lb.load("s", dir).warnings)


@pytest.mark.parametrize(
    "name",
    [
        "accuracy",
        "val_acc",
        "f1",
        "macro_f1",
        "meanacc",
        "f0.5",
        "auc",
        "auroc",
        "roc_auc",
        "dice",
        "iou",
        "mIoU",
        "mAP",
        "map50",
        "r2",
        "psnr",
        "ssim",
        "ndcg@10",
        "mrr",
        "mcc",
        "spearman",
        "rougeL",
        "rouge1",
        "reward",
        "top1",
        "top_5",
        "exact_match",
        "hits@10",
        "BinaryAUROC",
        "top_1-acc",
        "log_likelihood",
        "cosine_similarity",
    ],
)
def test_a_well_known_score_is_maximised_and_the_search_says_so(name):
    sweep = sweep_of(metric=f"val/{name}")
    assert sweep.mode == "max" and f"val/{name} is maximised" in opening_notes(sweep)[0]
    assert sweep_of(metric=f"val/{name}", mode="min").mode == "min"


@pytest.mark.parametrize("name", ["loss", "dice_loss", "top1_error", "mape", "rmse", "perplexity", "word_error_rate"])
def test_a_loss_or_error_is_minimised_whatever_else_its_name_holds(name):
    assert known_mode(f"val/{name}") == "min"


@pytest.mark.parametrize(
    "name",
    [
        "score",
        "neg_mse",
        "one_minus_dice",
        "accuracy_gap",
        "heatmap",
        "time_to_reward",
        "acceleration",
        "1-acc",
        "-loss",
        "error_free_rate",
        "inaccuracy",
        "f1_deficit",
    ],
)
def test_an_unclear_name_implies_no_direction(name):
    assert known_mode(f"val/{name}") is None


class Scored(Line):
    def derived_metrics(self, means):
        return {"quality": -means["loss"], "cost": means["loss"]}


@pytest.mark.parametrize(
    ("metric", "mode", "advice"),
    [("quality", "min", "mode: max"), ("loss", "max", "mode: min"), ("quality", "max", None), ("cost", "min", None)],
)
@pytest.mark.slow
def test_a_metric_that_gets_worse_as_the_model_learns_is_warned_of(tmp_path, metric, mode, advice):
    said = warnings_of(tmp_path, sweep_of(task=Scored, epochs=4, metric=f"val/{metric}", mode=mode))
    assert advice in said if advice else "mode:" not in said


@pytest.mark.parametrize(("trials", "is_random"), [(10, True), (14, False)])
def test_tpe_with_too_few_trials_says_that_it_is_random_search(tmp_path, trials, is_random):
    sweep = sweep_of(task=Line, epochs=1, search={"trials": trials, "sampler": "tpe"})
    assert ("random search" in str(opening_notes(sweep))) == is_random
    assert ("random search" in warnings_of(tmp_path, sweep)) == is_random


class Typed(Line):
    class Params(lb.Params):
        width: int = 4
        learning_rate: float = 0.1
        seed: int = 0

    def model(self, hp):
        return nn.Sequential(nn.Linear(4, hp.width), nn.Linear(hp.width, 1))


@pytest.mark.parametrize("task", [Line, Typed])
@pytest.mark.parametrize(("name", "remedy"), [("learning_rate", "params.lr"), ("seed", "loop.seed")])
@pytest.mark.slow
def test_a_parameter_that_nothing_reads_is_named(tmp_path, monkeypatch, capsys, task, name, remedy):
    monkeypatch.setattr(maintenance, "_FINDINGS_SECONDS", 0)
    monkeypatch.setattr(maintenance._Periodic, "run_if_due", lambda self: self.action())
    sweep = sweep_of({name: {"choice": [1, 2, 3]}}, task=task, epochs=1, search={"trials": 2})
    (in_check,) = dry_run(sweep).warnings
    for said in (in_check, warnings_of(tmp_path, sweep), capsys.readouterr().err):
        assert said.count("is searched, but") == 1
        assert f"params.{name} is searched, but the task has not read it" in said and remedy in said


class Idle(Line):
    def model(self, hp):
        self.unused = hp.idle
        return super().model(hp)


def test_a_parameter_that_is_read_but_has_no_effect_is_named(tmp_path):
    params = {"lr": {"grid": [0.01, 0.02]}, "idle": {"grid": [1, 2]}}
    sweep = sweep_of(params, task=Idle, epochs=2, search={"scheduler": "none"})
    for said in (" ".join(dry_run(sweep).warnings), warnings_of(tmp_path, sweep)):
        assert "params.idle has no effect" in said and said.count("no effect") == 1


class Late(Line):
    """Its searched values act only after the first epoch, or only for one optimizer."""

    def optimizer(self, model, hp):
        momentum = hp.opt["momentum"]
        return (
            torch.optim.SGD(model.parameters(), hp.lr, momentum)
            if hp.opt.kind == "sgd"
            else super().optimizer(model, hp)
        )

    def scheduler(self, optimizer, hp, steps):
        return torch.optim.lr_scheduler.StepLR(optimizer, 4, hp.gamma)


def test_parameters_that_act_late_or_only_sometimes_raise_no_warning(tmp_path):
    opt = {"kind": {"grid": ["adam", "sgd"]}, "momentum": {"grid": [0.0, 0.5]}}
    params = {"lr": 0.01, "opt": opt, "gamma": {"grid": [0.1, 0.5]}}
    sweep = sweep_of(params, task=Late, epochs=3, search={"scheduler": "none", "trials": None})
    assert dry_run(sweep).warnings == [] and warnings_of(tmp_path, sweep) == ""


@pytest.mark.parametrize(
    "read",
    [
        lambda hp: hp.width,
        lambda hp: getattr(hp, "width", None),
        lambda hp: dict(hp),
        lambda hp: vars(hp),
        lambda hp: copy.deepcopy(hp),
        lambda hp: hp["width"] if isinstance(hp, dict) else hp.model_dump(),
        lambda hp: hp.get("width") if isinstance(hp, dict) else hp.model_dump_json(),
        lambda hp: {**hp} if isinstance(hp, dict) else hp.model_copy(),
        lambda hp: list(hp.items()) if isinstance(hp, dict) else list(hp),
    ],
)
@pytest.mark.parametrize("declared", [None, Typed.Params])
def test_every_way_of_reading_a_parameter_counts_and_the_hooks_then_go(declared, read):
    before = dict(vars(declared or Plain))
    watcher = watch_reads(declared, ["params.width"])
    hp = parameters(declared, {"width": 3})
    assert hp.lr and watcher.unread() == ["params.width"]
    read(hp)
    assert watcher.read() == ["params.width"]
    assert dict(vars(declared or Plain)).keys() == before.keys()
    assert pickle.loads(pickle.dumps(hp)) == hp


@pytest.mark.slow
@pytest.mark.parametrize("declared", [None, Typed.Params])
def test_a_watched_parameter_can_be_read_in_compiled_code(declared):
    watcher = watch_reads(declared, ["params.width", "params.seed"])
    hp = parameters(declared, {"width": 3, "seed": 1})
    compiled = torch.compile(lambda x: x * hp.width, backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)).item() == 3
    assert watcher.unread() == ["params.seed"]
    watcher.close()

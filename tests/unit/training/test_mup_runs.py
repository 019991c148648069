"""`loop.mup` with the rest: resuming, searching, checking, and the models that are handed out."""

from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from latebloom.trainables.language_model.task import LanguageModel

import latebloom as lb
from latebloom.results.loading import score
from latebloom.search.dry_run import dry_run
from latebloom.storage.state import read_state
from latebloom.storage.store import Store
from support.mup_tasks import BASE, GemmaTokens, HookedTokens, TiedTokens, tokens
from support.searches import curve, search_locally, sweep_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:No layer can take")]

PARAMS = {"width": 32, "lr": 0.01, "weight_decay": 0.1, "batch_size": 8}


def fit(task, params=PARAMS, **loop):
    return lb.fit(task, params, **{"mup": BASE, "epochs": 3, "callbacks": [], **loop})


def loss_of(model):
    output = model(tokens())
    return TiedTokens().losses(output, [tokens(), tokens().flip(1)])["loss"].total.item() / tokens().numel()


@pytest.mark.parametrize("task", [TiedTokens(), HookedTokens()])
def test_a_resume_matches_an_uninterrupted_run(task, tmp_path):
    loop = {"clip_norm": 0.1, "average": {"kind": "ema", "decay": 0.5}, "test": True}
    whole = fit(task, **loop)
    fit(task, epochs=1, dir=tmp_path, **loop)
    resumed = fit(task, dir=tmp_path, **loop)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    resumed.model.load_state_dict(resumed.best_weights)
    assert loss_of(resumed.model) == pytest.approx(whole.test["test/loss"])
    with pytest.raises(lb.InputError, match="width was 8 and is now 16"):
        fit(task, dir=tmp_path, **loop, mup={"width": 16})


@pytest.mark.parametrize("loop", [{"compile": True}, {"precision": "bf16"}, {"precision": "fp16"}])
def test_compiling_and_half_precision_train_alike(loop):
    with patch("torch.compile", partial(torch.compile, backend="eager")):
        assert fit(TiedTokens(), **loop).best_value == pytest.approx(fit(TiedTokens()).best_value, rel=0.01)


@pytest.mark.parametrize("task", [TiedTokens, HookedTokens])
def test_the_winner_predicts_the_same_however_it_is_loaded(task, tmp_path):
    params = {"width": {"choice": [24, 32]}}
    loop = {"mup": {"width": {"choice": [8, 16]}}}
    run = search_locally(tmp_path, sweep_of(params, 4, task, loop=loop, search={"trials": 3, "scheduler": "promote"}))
    assert run.error is None
    winner = lb.load("s", tmp_path).best
    alone = lb.fit(task(), winner.params, callbacks=[], **winner.loop)
    assert alone.best_value == winner.best_value
    state = read_state(Store(tmp_path), "s")
    assert len(curve(state.trials[winner.name])) > 1
    assert score(state, state.trials[winner.name], "best", "val", [])["val/loss"] == pytest.approx(winner.best_value)
    (exported,) = tmp_path.rglob("model.pth")
    for model in (winner.load_model(), torch.load(exported, weights_only=False)):
        assert loss_of(model) == pytest.approx(winner.best_value)
        assert not any(part._forward_pre_hooks for part in model.modules())

    new = task().model(type("hp", (), winner.params))
    weights = torch.load(Path(winner.checkpoint) / "model.pt")
    if task is TiedTokens:
        new.load_state_dict(weights)
        assert loss_of(new) == pytest.approx(winner.best_value)
        return
    for unfit in (weights, winner.load_model().state_dict(), alone.best_weights):
        with pytest.raises(RuntimeError, match="use_load_model"):
            new.load_state_dict(unfit)


def test_a_transformers_model_that_needed_a_hook_opens_with_from_pretrained(tmp_path):
    import transformers

    search_locally(tmp_path, sweep_of({"width": 32}, 1, GemmaTokens, loop={"mup": BASE}, search={"trials": 1}))
    result = lb.load("s", tmp_path)
    opened = transformers.AutoModelForCausalLM.from_pretrained(result.pretrained)
    assert loss_of(opened) == pytest.approx(result.best.best_value)


@pytest.mark.parametrize("ratio", [0.25, 1.0])
def test_the_shipped_tied_lstm_loads_into_its_own_class(ratio, tmp_path):
    (tmp_path / "text").write_text("to be or not to be " * 60)
    task = LanguageModel(str(tmp_path / "text"))
    params = {"hidden": 32, "tied": True, "embedding_ratio": ratio, "window": 8, "batch_size": 4}
    result = fit(task, params, epochs=1, steps_per_epoch=2, full_train=False, mup={"hidden": 8})
    new = task.model(task.hp).eval()
    new.load_state_dict(result.best_weights)
    assert torch.equal(new(tokens() % 5), result.model(tokens() % 5))


def test_check_meets_the_errors_and_the_notes():
    def check(task, mup):
        sweep = sweep_of({"width": 8}, 1, task, loop={"mup": mup})
        return dry_run(sweep)

    with pytest.raises(lb.InputError, match='Did you mean "width"'):
        check(TiedTokens, {"wdth": 8})
    assert not check(TiedTokens, BASE).warnings
    (warning,) = check(HookedTokens, BASE).warnings
    assert "untied" in warning

import copy
import csv
import math
import random
import unicodedata

import pytest
import torch
from latebloom.trainables.language_model import LanguageModel, dynamic, prediction
from latebloom.trainables.language_model.lstm import Lstm, Shape
from torch.nn import functional as F

import latebloom as lb

SMALL = {"hidden": 12, "window": 16, "batch_size": 4, "lr": 0.03}
DROPOUT = {"layers": 2, "input_dropout": 0.2, "layer_dropout": 0.2, "output_dropout": 0.2}


def prose(lines, words=("the", "cat", "sat", "on", "a", "café", "mat"), seed=0):
    choose = random.Random(seed).choices
    return "".join(" ".join(choose(words, k=4)) + "\n" for _ in range(lines))


@pytest.fixture
def write(tmp_path):
    def write(content, name="corpus.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def fit(task, params=None, **loop):
    defaults = {"epochs": 1, "steps_per_epoch": 5, "callbacks": [], "full_train": False, "device": "cpu"}
    return lb.fit(task, SMALL | (params or {}), **defaults | loop)


def scored_tokens(task, split):
    samples = task.data(split, task.Params(window=7))
    return [task.vocabulary.tokens[n] for i in range(len(samples)) for n in samples[i][1].tolist() if n >= 0]


def whole_text(task, model, text):
    """The logits and targets of one forward call over all of `text`."""
    ids = torch.tensor([task.vocabulary.tokens.index(token) for token in "\n" + text])
    return model(ids[None, :-1])[0].detach(), ids[1:]


def tiny_model():
    torch.manual_seed(0)
    return Lstm(Shape(5, 6, 2, 1, False), 0.3, 0.2, 0.1).eval()


def test_the_text_is_cut_in_order_and_every_token_is_a_target_once(write):
    text = prose(30)[:399] + "\n"
    task = LanguageModel(write(text))
    splits = ["".join(scored_tokens(task, split)) for split in ("train", "val", "test")]
    assert splits == [text[:360], text[360:380], text[380:]]


def test_carried_state_scores_like_one_pass_over_the_text(write):
    val = prose(9, seed=1)
    task = LanguageModel(write(prose(50)), write(val, "val.txt"))
    result = fit(task, DROPOUT, eval_batch_size=1)
    loss = F.cross_entropy(*whole_text(task, result.model, val)).item()
    reported = [result.metrics[f"val/{name}"] for name in ("loss", "perplexity", "bits_per_token")]
    assert reported == pytest.approx([loss, math.exp(loss), loss / math.log(2)], rel=1e-5)


def test_episodes_score_only_what_follows_the_separator(write):
    task = LanguageModel(write("ab=ba\nb=b\n\naab=baa\n"), write("a=a\nbba=abb\n", "v"), episodic=True, separator="=")
    result = fit(task)
    losses = [F.cross_entropy(*whole_text(task, result.model, x), reduction="none") for x in ("a=a\n", "bba=abb\n")]
    assert result.metrics["val/loss"] == pytest.approx(torch.cat([losses[0][2:], losses[1][4:]]).mean().item())


def test_rare_and_unseen_words_become_unknown(write):
    task = LanguageModel(write(prose(30) + "rare\n"), write("the dog sat\nrare cat\non a\n", "v"), unit="word")
    assert scored_tokens(task, "val") == ["the", "<unk>", "sat", "\n", "<unk>", "cat", "\n", "on", "a", "\n"]
    metrics = fit(task).metrics
    assert metrics["val/unknown"] == pytest.approx(0.2) and math.isfinite(metrics["val/loss"])


@pytest.mark.parametrize(("layers", "ratio", "tied"), [(1, 1, True), (2, 0.3, True), (3, 2, False)])
def test_a_budget_buys_the_largest_model_that_fits(write, layers, ratio, tied):
    task, shape = LanguageModel(write(prose(30))), {"layers": layers, "embedding_ratio": ratio, "tied": tied}
    hidden = task.derived_params(task.Params(budget=5000, **shape))["hidden"]
    models = [task.model(task.Params(hidden=size, **shape)) for size in (hidden, hidden + 1)]
    fits, too_big = (sum(weight.numel() for weight in model.parameters()) for model in models)
    assert fits <= 5000 < too_big


@pytest.mark.parametrize(
    ("power", "mean"),
    [
        pytest.param(1, lambda p: p.mean(0), id="arithmetic"),
        pytest.param(0, lambda p: p.prod(0) ** (1 / 3), id="geometric"),
        pytest.param(0.4, lambda p: (p**0.4).mean(0) ** 2.5, id="power"),
        pytest.param(-1, lambda p: 1 / (1 / p).mean(0), id="harmonic"),
    ],
)
def test_each_monte_carlo_mean_matches_a_direct_computation(power, mean):
    model, windows = tiny_model(), torch.randint(5, (2, 3, 4))
    weakened = Lstm(Shape(5, 6, 2, 1, False), 0.15, 0.1, 0.05).train()
    weakened.load_state_dict(model.state_dict())
    torch.manual_seed(1)
    ours = list(prediction.in_order(prediction.monte_carlo(model, 3, power, 0.5), [[w, w] for w in windows]))
    torch.manual_seed(1)
    states = [None] * 3
    for window, (log_p, _) in zip(windows, ours, strict=True):
        logits, states = zip(*(weakened.advance(window, state) for state in states), strict=True)
        direct = mean(torch.stack(logits).double().softmax(-1))
        torch.testing.assert_close(log_p.exp(), (direct / direct.sum(-1, keepdim=True)).float())


def test_the_named_means_are_powers_and_no_dropout_is_deterministic(write):
    task = LanguageModel(write(prose(50)))

    def loss(**method):
        return fit(task, DROPOUT | {"samples": 3} | method).metrics["val/loss"]

    arithmetic, geometric = loss(evaluation="arithmetic"), loss(evaluation="geometric")
    assert arithmetic == loss(evaluation="power", power=1) != geometric == loss(evaluation="power", power=0)
    assert loss(evaluation="arithmetic", dropout_multiplier=0) == pytest.approx(loss())


def test_the_fitted_temperature_is_the_best_on_the_first_tokens(write):
    val = prose(9, ("cat", "tam", "the"))
    task = LanguageModel(write(prose(50)), write(val, "v"))
    result = fit(task, {"temperature": "fit", "temperature_tokens": 40}, steps_per_epoch=30, eval_batch_size=1)
    logits, targets = whole_text(task, result.model, val)
    best = min(torch.arange(0.5, 8, 0.005).tolist(), key=lambda t: F.cross_entropy(logits[:40] / t, targets[:40]))
    assert result.metrics["val/temperature"] == pytest.approx(best, abs=0.01)
    assert result.metrics["val/loss"] == pytest.approx(F.cross_entropy(logits / best, targets).item(), abs=2e-3)
    fixed = fit(task, {"temperature": 2}, steps_per_epoch=30, eval_batch_size=1)
    assert fixed.metrics["val/loss"] == pytest.approx(F.cross_entropy(logits / 2, targets).item())


def test_dynamic_evaluation_follows_its_formula_and_restores_the_weights():
    model, batches = tiny_model(), [list(pair) for pair in torch.randint(5, (4, 2, 1, 6))]
    direct, initial = copy.deepcopy(model), [weight.detach().clone() for weight in model.parameters()]

    def gradients(batch):
        logits = direct(batch[0])
        return logits, torch.autograd.grad(F.cross_entropy(logits[0], batch[1][0]), list(direct.parameters()))

    rms = [torch.stack(each).square().mean(0).sqrt() for each in zip(*(gradients(b)[1] for b in batches), strict=True)]
    typical, predictor = torch.cat([r.flatten() for r in rms]).mean(), prediction.deterministic(model)
    predictor = prediction.stateless(predictor)
    ours = list(
        dynamic.adapting(model, predictor, batches, dynamic.gradient_rms(model, predictor, batches), 0.05, 0.5, 1e-3)
    )
    for batch, (logits, _) in zip(batches, ours, strict=True):
        expected, grads = gradients(batch)
        torch.testing.assert_close(logits, expected)
        for w, w0, g, r in zip(direct.parameters(), initial, grads, rms, strict=True):
            w.data += -0.05 * g / (r + 1e-3) + (0.5 * r / typical).clamp(max=1) * (w0 - w.data)
    assert all(torch.equal(w, w0) and w.grad is None for w, w0 in zip(model.parameters(), initial, strict=True))


def test_dynamic_evaluation_lowers_the_loss_on_shifted_text_and_changes_no_training(write):
    task = LanguageModel(write(prose(50)), write(prose(30, ("moth", "hen", "stone")), "v"))
    loop = {"epochs": 2, "steps_per_epoch": 15, "eval_batch_size": 1}
    static = fit(task, DROPOUT, **loop)
    adapted = fit(task, DROPOUT | {"evaluation": "dynamic", "dynamic_lr": 0.005, "dynamic_batches": 5}, **loop)
    assert adapted.metrics["val/loss"] < static.metrics["val/loss"] - 0.2
    torch.testing.assert_close(adapted.model.state_dict(), static.model.state_dict(), rtol=0, atol=0)


def test_the_token_file_has_each_tokens_log_probability_in_order(write, tmp_path):
    words = ("a,b", '"', "the")
    task = LanguageModel(write(prose(50, words)), write(val := prose(5, words, 1), "v"))
    result = fit(task, {"token_file": str(tmp_path / "out" / "{split}.csv")})
    with open(tmp_path / "out" / "val.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    losses = F.cross_entropy(*whole_text(task, result.model, val), reduction="none")
    assert "".join(row["token"] for row in rows) == val
    assert [-float(row["log_probability"]) for row in rows] == pytest.approx(losses.tolist(), abs=1e-5)
    assert result.metrics["val/loss"] == pytest.approx(losses.mean().item())


def test_resume_matches_an_uninterrupted_run(write, tmp_path):
    task, params = LanguageModel(write(prose(50))), DROPOUT | {"tied": True, "evaluation": "power", "samples": 2}
    whole = fit(task, params, epochs=3)
    fit(task, params, dir=tmp_path / "run")
    resumed = fit(task, params, epochs=3, dir=tmp_path / "run")
    assert resumed.metrics["val/loss"] == whole.metrics["val/loss"]


def test_the_default_corpus_needs_no_file():
    task = LanguageModel()
    assert fit(task, max_batches={"val": 2}).metrics["val/loss"] < math.log(len(task.vocabulary))


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        pytest.param(lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), {}, id="CRLF and a mark"),
        pytest.param(lambda text: text.replace("\n", "\r"), {}, id="CR"),
        pytest.param(lambda text: text.encode("utf-16"), {}, id="UTF-16"),
        pytest.param(lambda text: ("\ufeff" + text).encode("utf-16-be"), {}, id="UTF-16 BE"),
        pytest.param(lambda text: ("\ufeff" + text).encode("utf-32-le"), {}, id="UTF-32 LE"),
        pytest.param(lambda text: ("\ufeff" + text).encode("utf-32-be"), {}, id="UTF-32 BE"),
        pytest.param(lambda text: text.encode("utf-8-sig"), {"encoding": "cp1252"}, id="a mark beats the setting"),
        pytest.param(lambda text: text.encode("cp1252"), {"encoding": "cp1252"}, id="cp1252"),
        pytest.param(lambda text: unicodedata.normalize("NFD", text), {}, id="decomposed accents"),
        pytest.param(lambda text: text[:-1], {}, id="no last newline"),
        pytest.param(lambda text: text + "\n\n", {}, id="blank lines at the end"),
    ],
)
def test_the_way_a_file_was_saved_makes_no_difference(write, saved, options):
    clean, other = LanguageModel(write(prose(30))), LanguageModel(write(saved(prose(30)), "other"), **options)
    assert all(scored_tokens(other, split) == scored_tokens(clean, split) for split in ("train", "val", "test"))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, {}, "corpus.txt does not exist"),
        ("", {}, "corpus.txt is empty"),
        ("\ufeff \r\n", {}, "is empty"),
        ("".encode("utf-16"), {"encoding": "cp1252"}, "is empty"),
        ("one\r\ncafé au lait".encode("cp1252"), {}, "corpus.txt:2: byte 0xe9 is not valid utf-8"),
        (b"\xef\xbb\xbfone\ncaf\xe9 noir", {"encoding": "cp1252"}, "corpus.txt:2: byte 0xe9 is not valid utf-8"),
        (("plain text" * 50).encode("utf-16-le"), {}, "NUL bytes"),
        ("hello world", {}, "corpus.txt is too short"),
        ("one line", {"episodic": True}, "too short: its train split has 0 lines"),
        ("a=b\nab\n", {"episodic": True, "separator": "="}, "corpus.txt:2: the separator '=' is missing"),
        ("a=b", {"separator": "="}, "episodic: true"),
        ("text", {"unit": "char"}, "character or word"),
        ("text", {"split": [0.9, 0.2]}, "task_args.split"),
        ("text", {"encoding": "klingon"}, "no text encoding"),
    ],
)
def test_a_bad_corpus_is_refused_with_its_cause(write, tmp_path, content, options, message):
    with pytest.raises(lb.InputError, match=message):
        LanguageModel(tmp_path / "corpus.txt" if content is None else write(content), **options)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"budget": 10}, "too small"),
        ({"temperature": "auto"}, 'temperature: needs a number above 0 or "fit"'),
        ({"output_dropout": 0.5, "dropout_multiplier": 2}, "below 2"),
    ],
)
def test_impossible_parameters_are_named(write, params, message):
    with pytest.raises(lb.InputError, match=message):
        fit(LanguageModel(write(prose(30))), params)

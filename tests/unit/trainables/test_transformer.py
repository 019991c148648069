import math
import random

import pytest
import torch
from latebloom.trainables.language_model import LanguageModel
from latebloom.trainables.transformer import Transformer
from latebloom.trainables.transformer.decoder import Attention, Decoder, rotary_angles
from pydantic import ValidationError
from torch.nn import functional as F

import latebloom as lb
from support.ranks import on_sharded_ranks
from support.sharded_tasks import train

SMALL = {"width": 16, "layers": 1, "window": 8, "batch_size": 4}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "squares.txt").write_text("".join(f"{n}={n * n}\n" for n in range(80)))
    return tmp_path / "squares.txt"


def fit(task, params=None, **loop):
    defaults = {"epochs": 1, "steps_per_epoch": 3, "callbacks": [], "full_train": False, "device": "cpu"}
    return lb.fit(task, SMALL | (params or {}), **defaults | loop)


@pytest.mark.parametrize("width", [16, 24, 48])
@pytest.mark.parametrize("tied", [False, True])
def test_a_token_changes_every_later_prediction_and_no_earlier_one(width, tied):
    torch.manual_seed(0)
    model = Decoder(7, width, layers=2, head_size=16, tied=tied, dropout=0)
    tokens = torch.randint(7, (1, 9))
    for position in range(9):
        other = tokens.clone()
        other[0, position] = (other[0, position] + 1) % 7
        changed = (model(other) != model(tokens)).any(2)[0]
        assert changed.tolist() == [index >= position for index in range(9)]


def test_attention_is_the_written_formula_with_positions_as_complex_turns():
    torch.manual_seed(0)
    attention = Attention(width=8, head_size=4)
    x = torch.randn(5, 8)
    turns = torch.exp(1j * torch.arange(5)[:, None] * torch.tensor([1, 0.01]))
    heads = []
    for head in (slice(0, 4), slice(4, 8)):
        query, key, value = (layer(x)[:, head] for layer in (attention.query, attention.key, attention.value))
        query, key = (torch.complex(each[:, :2], each[:, 2:]) * turns for each in (query, key))
        scores = (query @ key.conj().T).real / 2 + torch.full((5, 5), -math.inf).triu(1)
        heads.append(scores.softmax(1) @ value)
    angles = rotary_angles(5, 4, x.device)
    torch.testing.assert_close(attention(x[None], angles.cos(), angles.sin())[0], attention.out(torch.cat(heads, 1)))


def test_tying_saves_the_readout_and_starts_near_a_uniform_guess():
    torch.manual_seed(0)
    separate, tied = (Decoder(50, 256, 1, 16, tied, 0) for tied in (False, True))
    sizes = [sum(parameter.numel() for parameter in model.parameters()) for model in (separate, tied)]
    assert sizes[0] - sizes[1] == 50 * 256
    inputs, targets = torch.randint(50, (2, 1, 64))
    assert F.cross_entropy(tied(inputs)[0], targets[0]).item() == pytest.approx(math.log(50), abs=0.2)


def test_decay_shrinks_the_matrices_and_leaves_the_norms(text):
    task = Transformer(text)
    hp = task.Params(**SMALL, lr=0.1, weight_decay=1)
    model = task.model(hp)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    task.optimizer(model, hp).step()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter, before[name] * (1 if "norm" in name else 0.9))


def test_an_odd_head_size_is_refused():
    with pytest.raises(ValidationError, match="multiple of 2"):
        Transformer.Params(head_size=5)


def test_it_scores_the_same_tokens_as_the_lstm(text):
    ours, lstms = (task.data("val", task.Params(window=7)) for task in (Transformer(text), LanguageModel(text)))
    assert [ours[i][1].tolist() for i in range(len(ours))] == [lstms[i][1].tolist() for i in range(len(lstms))]


@pytest.mark.slow
def test_padded_episodes_score_like_each_line_alone(text, tmp_path):
    lines = ["3=9\n", "70=4900\n", "12=144\n"]
    (tmp_path / "val.txt").write_text("".join(lines))
    task = Transformer(text, tmp_path / "val.txt", episodic=True, separator="=")
    result = fit(task, {"dropout": 0.3})
    losses = []
    for line in lines:
        ids = torch.tensor([task.vocabulary.tokens.index(token) for token in "\n" + line])
        each = F.cross_entropy(result.model.eval()(ids[None, :-1])[0], ids[1:], reduction="none")
        losses += each[line.index("=") + 1 :].tolist()
    assert result.metrics["val/loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


@pytest.mark.slow
def test_it_learns_to_copy_a_token_from_two_places_back(tmp_path):
    letters = random.Random(0).choices("abcdef", k=400)
    (tmp_path / "copies.txt").write_text("".join(f"{letter}={letter}\n" for letter in letters))
    task = Transformer(tmp_path / "copies.txt", episodic=True, separator="=")
    assert fit(task, {"lr": 0.02, "batch_size": 16}, steps_per_epoch=60).metrics["val/loss"] < 0.05


@pytest.mark.slow
def test_checkpointed_blocks_train_the_same(text):
    task = Transformer(text)
    params = {"layers": 2, "dropout": 0.1}
    plain, checkpointed = (fit(task, params, activation_checkpointing=each) for each in (False, True))
    assert task.model_blocks(plain.model) == list(plain.model.blocks)
    assert checkpointed.metrics["val/loss"] == pytest.approx(plain.metrics["val/loss"], rel=1e-6)


@pytest.mark.slow
def test_the_model_compiles_as_one_graph():
    model = Decoder(7, 32, layers=1, head_size=16, tied=True, dropout=0)
    tokens = torch.arange(7)[None]
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(tokens), model(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_under_mup_a_rate_that_suits_a_narrow_model_does_not_blow_up_a_wide_one(text, tied):
    params = {"width": 256, "tied": tied, "lr": 0.03}
    standard, scaled = (fit(Transformer(text), params, mup=mup).metrics["val/loss"] for mup in (None, {"width": 16}))
    narrow = fit(Transformer(text), params | {"width": 16}).metrics["val/loss"]
    assert scaled < 1.1 * narrow and standard > 1.5 * narrow


@pytest.fixture
def two_shards(tmp_path):
    yield from on_sharded_ranks(2, tmp_path)


@pytest.mark.slow
def test_two_shards_train_like_one_worker_under_mup(text, two_shards):
    params = SMALL | {"width": 32, "tied": True}
    loop = {"epochs": 1, "steps_per_epoch": 2, "full_train": False, "mup": {"width": 16}}
    alone = train(Transformer(text), params, **loop)
    for outcome in two_shards(train, Transformer(text), params, **loop):
        torch.testing.assert_close(outcome.gradients, alone.gradients, rtol=0, atol=1e-5)
        assert outcome.metrics[1]["val/loss"] == pytest.approx(alone.metrics[1]["val/loss"], rel=1e-4)

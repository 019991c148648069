"""The warning about parts of a model that stay in eval mode."""

import warnings

import pytest
from torch import nn
from torch.nn import functional as F

from support.loop_tasks import Blobs, fit
from support.searches import search_locally, sweep_of


class Functional(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


class Holder(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.part = part
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(x)


class Holding(Blobs):
    def __init__(self, part=None):
        super().__init__(train=8, val=4)
        self.part = part

    def model(self, hp):
        return Holder(self.part or nn.Dropout().eval())


def frozen(part):
    return part.requires_grad_(False).eval()


@pytest.mark.parametrize(
    ("part", "holds"),
    [
        (nn.Sequential(nn.Linear(2, 2), nn.Dropout()).eval(), "dropout and trainable weights"),
        (nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.0)).eval(), "trainable weights"),
        (frozen(nn.Sequential(nn.Linear(2, 2), nn.AlphaDropout())), "dropout"),
        (frozen(nn.MultiheadAttention(2, 1, dropout=0.1)), "dropout"),
        (frozen(nn.LSTM(2, 2, 2, dropout=0.1)), "dropout"),
        (Functional().eval(), "dropout"),
    ],
)
def test_a_part_in_eval_mode_with_dropout_or_trainable_weights_is_named_once(part, holds):
    named = rf'Holding.model left "part" \({type(part).__name__}, with {holds}\) in eval mode.* call .train\(\)'
    with pytest.warns(UserWarning, match=named) as said:
        fit(Holding(part), epochs=2)
    assert len(said) == 1


@pytest.mark.parametrize(
    "part",
    [
        nn.BatchNorm2d(2).eval(),
        frozen(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.0))),
        frozen(nn.TransformerEncoderLayer(2, 1, 2, dropout=0.0)),
        frozen(nn.LSTM(2, 2, 2)),
        nn.Sequential(nn.Linear(2, 2), nn.Dropout()),
    ],
)
def test_a_frozen_batchnorm_and_other_parts_that_lose_nothing_cause_no_warning(part):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        fit(Holding(part), epochs=1)
    assert said == []


def test_a_search_records_the_warning(tmp_path, capsys):
    search_locally(tmp_path, sweep_of(task=Holding, epochs=1, search={"trials": 2}, tracking={"model": False}))
    said = capsys.readouterr()
    assert 'left "part" (Dropout, with dropout) in eval mode' in said.out + said.err

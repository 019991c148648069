"""What the coordinate check measures, against the same worked out by hand."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from latebloom.config.loop_settings import LoopSettings
from latebloom.scaling.coord_attention import LogitWatcher
from latebloom.scaling.coord_probe import Probe
from latebloom.scaling.coord_verdict import ALIGNED, MODEL_OUTPUT, Reading
from latebloom.training.learner import Learner
from latebloom.training.parallel import DistributedContext
from support.coord_tasks import Mlp

INPUTS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def rms(tensor):
    return pytest.approx(tensor.square().mean().sqrt().item(), rel=1e-4)


def probe_of(model):
    class Given(Mlp):
        def model(self, hp):
            return model

    return Probe(Learner(Given(), {}, LoopSettings(epochs=1), DistributedContext()), [INPUTS], False)


def disturb(model):
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)


def test_the_measures_are_those_of_the_layer_without_dropout():
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.Linear(6, 3))
    before = copy.deepcopy(model).eval()
    probe = probe_of(model)
    disturb(model)
    readings = probe.read(1)
    assert model[2].training
    model.eval()
    assert readings[Reading("0", "size", 1)] == rms(model[0](INPUTS))
    assert readings[Reading("3", "change", 1)] == rms(model(INPUTS) - before(INPUTS))
    assert readings[Reading("3", "update", 1, "weight")] == rms(
        model[:3](INPUTS) @ (model[3].weight - before[3].weight).T
    )


def test_a_reading_leaves_no_trace():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))
    probe = probe_of(model)
    disturb(model)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    probe.read(1)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.never = nn.Linear(4, 4)

    def forward(self, x):
        x = self.twice(F.dropout(self.twice(x), 0.5))
        return {"ids": x.argmax(), "masked": x.masked_fill(INPUTS > 0, -math.inf), "pair": (None, x), "loss": x.sum()}


def test_outputs_of_any_form_are_measured_and_noise_is_no_change():
    readings = probe_of(Odd()).read(1)
    assert {reading.layer for reading in readings} == {"twice", MODEL_OUTPUT, f"{MODEL_OUTPUT}[pair][1]"}
    assert all(0 < value < 10 if reading.kind == "size" else value == 0 for reading, value in readings.items())


def watched(call):
    seen = []
    with torch.no_grad(), LogitWatcher(lambda kind, logits, aligned: seen.append((logits, aligned))):
        result = call()
    (only,) = seen
    return result, *only


@pytest.mark.parametrize("key_size", [8, 4])
def test_the_logits_of_multihead_attention_give_its_weights(key_size):
    layer = nn.MultiheadAttention(8, 2, kdim=key_size, vdim=key_size, batch_first=True)
    disturb(layer)
    query, key = torch.randn(3, 5, 8), torch.randn(3, 6, key_size)
    (_, weights), logits, _ = watched(lambda: layer(query, key, key, average_attn_weights=False))
    torch.testing.assert_close(logits.softmax(-1), weights)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q: F.scaled_dot_product_attention(q, q[:, :1], q[:, :1], scale=0.25, enable_gqa=True),
        lambda q: (q @ q.mT / 4 + torch.zeros(3)).softmax(-1),
        lambda q: F.softmax(0.25 * torch.einsum("...id,...jd->...ij", q, q).float(), -1),
        lambda q: (torch.stack([(q * key).sum(-1) for key in q[0]]) / 4).softmax(-1),
        lambda q: torch.softmax(torch.bmm(q[0] / 4, q[0].mT), -1),
    ],
)
def test_the_aligned_size_is_that_of_equal_queries_and_keys(attend):
    _, logits, aligned = watched(lambda: attend(torch.full((1, 2, 3, 8), 3.0)))
    assert aligned == rms(logits) == 18


def test_attention_whose_logits_are_not_seen_is_named():
    class LinearAttention(nn.Linear):
        pass

    probe = probe_of(nn.Sequential(LinearAttention(4, 4), nn.Linear(4, 4)))
    assert "No attention logits were seen in 0," in probe.blind_spots()["unseen_logits"]
    assert all(reading.part != ALIGNED for reading in probe.read(1))

"""Versioned state dicts, sparse gradients, and a stop whose detail is no text."""

import numpy as np
import pytest
import torch
from torch import nn

import latebloom as lb
from latebloom.training.weights import load_weights, weights_of
from support.loop_tasks import Blobs, drive, fit, same
from support.meddling import Lookup
from support.searches import search_locally

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")


class Versioned(nn.Linear):
    """Its first version stored the weight negated."""

    _version = 2

    def _load_from_state_dict(self, state_dict, prefix, local_metadata, *rest):
        if local_metadata.get("version", 1) < 2:
            state_dict[f"{prefix}weight"] = -state_dict[f"{prefix}weight"]
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


class Quantised(Blobs):
    def model(self, hp):
        frozen = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 6)))
        return nn.Sequential(frozen, Versioned(6, 3))


@pytest.mark.filterwarnings("error:A callback has changed", "error:After a pause")
def test_a_model_with_an_int8_layer_resumes():
    task, saved = Quantised(), None
    for until in (1, 2, 3):
        outcome = drive(task, epochs=3, until=until, saved=saved)
        saved = outcome.saved
    assert outcome.metrics[3] == drive(task, epochs=3).metrics[3]


def test_model_pt_loads_into_an_int8_model_with_torch_alone(tmp_path):
    task = Quantised()
    result = fit(task, epochs=2, dir=tmp_path, test=True)
    model = task.model(None)
    model.load_state_dict(torch.load(tmp_path / "epoch_2" / "model.pt", weights_only=True))
    x, _ = task.splits["val"].tensors
    same(model(x), result.model(x))


def test_weights_stored_without_versions_are_taken_for_the_models_own():
    trained, model = Quantised().model(None), Quantised().model(None)
    load_weights(model, dict(trained.state_dict()))
    same(model(torch.eye(4)), trained(torch.eye(4)))


@pytest.mark.slow
def test_a_stored_version_reaches_its_module_also_under_compile():
    trained, model = nn.Sequential(Versioned(2, 2)), torch.compile(nn.Sequential(Versioned(2, 2)))
    trained[0]._version = 1
    load_weights(model, weights_of(torch.compile(trained)))
    same(next(model.parameters()), -trained[0].weight)


@pytest.mark.slow
def test_an_int8_winner_is_tested_and_loads(tmp_path):
    sweep = lb.Sweep(name="s", task=Quantised, params={"lr": {"grid": [0.01, 0.05]}}, loop={"epochs": 4})
    assert search_locally(tmp_path, sweep).error is None
    best = lb.load("s", dir=tmp_path).best
    x, y = Quantised().splits["val"].tensors
    assert nn.functional.cross_entropy(best.load_model()(x), y).item() == pytest.approx(best.best_value, rel=1e-5)


@pytest.mark.parametrize("options", [{"clip_norm": 0.1}, {"clip_norm": 100}, {"clip_norm": 0.1, "micro_batch_size": 3}])
def test_sparse_gradients_are_clipped_as_dense_ones_are(options):
    sparse = drive(Lookup(sparse=True), epochs=2, **options)
    torch.testing.assert_close(sparse.weights, drive(Lookup(sparse=False), epochs=2, **options).weights)
    saved = drive(Lookup(sparse=True), epochs=2, halt=2, **options).saved
    same(drive(Lookup(sparse=True), epochs=2, saved=saved, **options).weights, sparse.weights)


class StopsWithANumber(lb.Callback):
    def on_evaluation(self, evaluation):
        raise lb.Stop("x", np.float32(0.3))


class Stopped(Blobs):
    def callbacks(self, hp):
        return [StopsWithANumber()]


@pytest.mark.parametrize(("detail", "text"), [(np.float32(0.3), "0.3"), (0.0, "0.0"), (np.arange(2), "[0 1]")])
def test_a_stops_detail_becomes_text(detail, text):
    assert lb.Stop("x", detail).ending.detail == text


@pytest.mark.slow
def test_a_stop_with_a_numpy_detail_leaves_a_record_that_opens(tmp_path):
    sweep = lb.Sweep(name="s", task=Stopped, params={"lr": {"grid": [0.01, 0.05]}}, loop={"epochs": 4})
    assert search_locally(tmp_path, sweep).error is None
    assert {(trial.reason, trial.detail) for trial in lb.load("s", dir=tmp_path).trials} == {("x", "0.3")}

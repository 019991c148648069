"""What commit 2573fcb stored still opens, and what it offered is still there."""

import json
import pickle
import subprocess
import sys
from importlib import import_module

import pytest
import torch

import latebloom as lb
from latebloom import _legacy
from latebloom.config.sweep_file import read_sweep
from latebloom.training import rng
from support.public_surface import public_surface
from support.released import (
    EXPECTED,
    JUST_THE_STORED,
    SAMPLES,
    assert_sweep_goes_on,
    assert_sweep_is,
    needs_the_samples_python,
    unpack,
)
from support.searches import search_locally

OLD_HOMES = {
    "analysis.scaling_law": ["fit_scaling_law", "ScalingLaw"],
    "checked": ["_no_boolean", "Checked"],
    "conduct.result": ["load"],
    "conduct.search": ["search"],
    "loop.batches": ["Streams"],
    "loop.callbacks": ["Callback", "Stop"],
    "loop.csv_log": ["CsvLog"],
    "loop.evaluation": ["Evaluator"],
    "loop.means": ["Mean", "mean"],
    "loop.metrics": ["accuracy"],
    "loop.moments": ["Evaluation", "Step"],
    "loop.params": ["Params", "Plain"],
    "loop.progress": ["Progress"],
    "loop.settings": ["Goal"],
    "loop.statistics": ["Statistics"],
    "loop.task": ["Task"],
    "sweep.schema": ["Sweep", "Resources"],
    "tracking.location": ["Tracker"],
    "trial.fit": ["fit", "FitResult"],
    "trial.reference": ["TaskRef"],
}


def changes(released, now):
    """Empty if each released parameter keeps its place, its kind and any default, and each new one is optional."""
    now = [entry[:2] if entry[:2] in released else entry for entry in now]  # A required one may become optional.
    in_order = [entry for entry in released if entry[1].startswith("POSITIONAL")]
    found = [f"{entry[0]} has changed or gone" for entry in released if entry not in now]
    found += [f"{entry[0]} is new and required" for entry in now if entry not in released and len(entry) == 2]
    if now[: len(in_order)] != in_order:
        found.append("the positional parameters have moved")
    return found


@pytest.mark.slow
def test_the_public_names_signatures_flags_and_keys_stay():
    released, now = json.loads((SAMPLES / "public_surface.json").read_text()), public_surface()
    assert released.keys() - now.keys() == set()
    assert {name: found for name in released if (found := changes(released[name], now[name]))} == {}


def test_the_comparison_of_signatures_notices_each_kind_of_break():
    first, second = ["a", "POSITIONAL_OR_KEYWORD"], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert not changes([first, second], [first, second, ["c", "KEYWORD_ONLY", "None"]])
    assert not changes([first], [[*first, "None"]]) and changes([second], [second[:2]])
    for now in ([first], [second, first], [first, [*second[:2], "2"]], [first, second, ["c", "KEYWORD_ONLY"]]):
        assert changes([first, second], now)


@pytest.mark.parametrize("first", ["import latebloom.search.planner", "lb.search", "lb.load"])
def test_lb_search_is_the_function_whatever_is_imported_first(first):
    program = f"import latebloom as lb; {first}; import latebloom.search.run; print(lb.search.__module__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "latebloom.api\n"


@pytest.mark.parametrize(("module", "name"), [(module, name) for module in OLD_HOMES for name in OLD_HOMES[module]])
def test_a_pickle_finds_each_name_at_its_released_path(module, name):
    found = pickle.loads(f"clatebloom.{module}\n{name}\n.".encode())
    assert found.__name__ == name and found is getattr(import_module(found.__module__), name)
    assert name not in lb.__all__ or found is getattr(lb, name)
    assert found.__module__ not in _legacy.MOVED_MODULES


def test_the_seeds_of_the_random_streams_stay():
    assert [rng.derive(0, "evaluation", 1, 0), rng.derive(0, "rank", 1), rng.derive(0, 1, 2)] == [
        2549850205,
        512045903,
        2254201745,
    ]


def test_an_interrupted_sweep_opens_whole():
    with unpack():
        assert_sweep_is(EXPECTED["interrupted"])
        result = lb.load("sweep")
        assert (result.name, result.baselines) == ("sweep", {}) and result.path.endswith("runs/sweep")
        assert result.verdict == "t0003 leads with val/loss 0.14773 at epoch 4, on one seed."
        assert isinstance(result.warnings, list)
        best = result.best
        assert (best.epochs, best.best_epoch, best.loop["epochs"], best.detail) == (4, 4, 4, "trained all 4 epochs.")
        assert best.checkpoint == f"{result.path}/trials/t0003/epoch_4"
        x, y = released_task().data("val", None).tensors
        loss = torch.nn.functional.mse_loss(best.load_model()(x)[:, 0], y)
        assert loss.item() == pytest.approx(best.best_value, rel=1e-5)


def released_task():
    sys.path.append(".")
    return import_module("released_task").Untyped()


def test_an_interrupted_sweep_resumes_to_the_numbers_that_the_release_gave():
    with unpack() as folder:
        sweep = read_sweep("sweep.yaml", [f"task={folder}/released_task.py:Untyped", *JUST_THE_STORED])
        assert search_locally(folder / "runs", sweep).error is None
        assert_sweep_goes_on()


@needs_the_samples_python
@pytest.mark.parametrize("kind", ["typed", "untyped"])
def test_an_exported_winner_that_keeps_hp_predicts_as_it_did(kind):
    with unpack():
        model = torch.load(f"runs/{kind}-train/model/data/model.pth", weights_only=False)
    torch.testing.assert_close(model(torch.tensor(EXPECTED["input"])), torch.tensor(EXPECTED[kind]))
    assert (model.hp.gain, model.hp.batch_size) == (2.0, 8) and isinstance(model.hp, lb.Params) == (kind == "typed")

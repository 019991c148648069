"""`latebloom scale coords`, on models that are under muP by hand, and on those that `loop.mup` puts under it."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from latebloom.cli.main import app
from latebloom.config.sweep import Sweep
from latebloom.errors import InputError
from latebloom.scaling import coord_widths
from latebloom.scaling.coord_training import Runs
from latebloom.scaling.coords import check_coordinates
from support.coord_tasks import Nested

pytestmark = pytest.mark.slow
WIDTHS = [32, 64, 128]


def keys(task, loop=None, **params):
    loop = {"epochs": 2, "mup": {"width": 16}, **(loop or {})}
    return {"name": "s", "task": f"support.coord_tasks:{task}", "metric": "val/loss", "params": params, "loop": loop}


def by_hand(task, loop=None, **params):
    return check_coordinates(Sweep(**keys(task, loop, **params)), standard=True, widths=WIDTHS, seeds=2).verdict


@pytest.fixture
def coords(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(sweep, *arguments):
        Path("s.yaml").write_text(yaml.safe_dump(sweep))
        return CliRunner().invoke(app, ["scale", "coords", "s.yaml", *arguments], catch_exceptions=False)

    return run


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("task", "params"),
    [
        ("Mlp", {"lr": 0.1, "zero": True}),
        ("Mlp", {"lr": 1e-4, "optimizer": "sgd"}),
        ("NormedMlp", {"lr": 0.1, "weight_decay": 0.1}),
        ("Cnn", {"lr": 0.1, "optimizer": "sgd"}),
        ("Lstm", {"lr": 1e-4}),
        ("Gpt", {"kind": "softmax", "zero": True}),
        ("Gpt", {"kind": "tied functional"}),
        ("Encoder", {}),
        ("FactorAfter", {}),
    ],
)
def test_correct_mup_passes(task, params):
    assert by_hand(task, **params).passed


@pytest.mark.parametrize(
    ("task", "params", "layer", "fault"),
    [
        ("NormedMlp", {"fault": "standard", "lr": 0.1}, "8", "grows"),
        ("Cnn", {"fault": "standard", "optimizer": "sgd"}, "7", "grows"),
        ("Mlp", {"fault": "readout", "zero": True}, "4", "grows"),
        ("Mlp", {"fault": "fast"}, "2", "grows"),
        ("Mlp", {"fault": "slow"}, "2", "vanishes"),
        ("Lstm", {"fault": "slow"}, "lstm", "vanishes"),
        ("Gpt", {"fault": "attention", "optimizer": "sgd"}, "attention.1 (attention logits)", "grows"),
        ("Gpt", {"fault": "attention", "kind": "softmax"}, "attention.1 (softmax input)", "grows"),
        ("Encoder", {"fault": "attention"}, "1.layers.0.self_attn (attention logits)", "grows"),
        ("Gpt", {"fault": "readout", "kind": "tied"}, "head", "grows"),
        ("Gpt", {"fault": "readout", "kind": "tied functional"}, "(model output)", "grows"),
    ],
)
def test_a_planted_fault_is_found_where_it_is(task, params, layer, fault):
    assert {each.name: each.fault for each in by_hand(task, **params).layers}[layer] == fault


def test_warm_up_and_half_precision_leave_the_measures_as_they_are():
    loop = {"schedule": [{"kind": "linear", "steps": 1000}], "precision": "bf16"}
    assert by_hand("WarmedUp", loop) == by_hand("Mlp")


@pytest.mark.parametrize("params", [{}, {"kind": "tied", "optimizer": "sgd"}])
def test_loop_mup_passes_where_the_same_model_without_it_fails(params):
    sweep = Sweep(**keys("Gpt" if params else "Encoder", fault="standard", **params))
    with_mup, without = (check_coordinates(sweep, standard, WIDTHS, seeds=2) for standard in (False, True))
    assert len(without.verdict.failed) > 3
    if params:  # Its heads grow, which loop.mup leaves to the task.
        assert [layer.name for layer in with_mup.verdict.failed] == ["attention.1 (attention logits)"]
        assert any("attention scale" in warning for warning in with_mup.warnings)
    else:
        assert with_mup.verdict.passed


def test_widths_in_a_default_list_grow_together():
    runs = Runs(Nested(), {"params": {}, "loop": {"epochs": 1}}, {"channels.0": 16, "channels.1": 32}, steps=1)
    assert runs.learner(48).model[1].weight.shape == (96, 48)


def test_a_ladder_on_several_workers_is_checked_at_the_default_widths(coords):
    ladder = {"steps": [{"width": 16}, {"width": 32}], "target": {"width": 64}}
    sweep = keys("Mlp", fault="standard", lr={"loguniform": [1e-3, 1]}) | {"resources": {"workers": 2}}
    result = coords(sweep | {"ladder": ladder}, "--json")
    found = strict_json(result.stdout)
    assert (result.exit_code, found["passed"], found["widths"]) == (0, True, [16, 32, 64, 128, 256])
    assert [layer["name"] for layer in found["layers"]] == ["0", "1", "2", "3", "4", "(model output)"]
    assert len(found["layers"][2]["sizes"]["update"]) == 5
    assert Path(found["plot"]).read_bytes().startswith(b"\x89PNG")


def test_the_table_marks_failures_and_ends_with_where_to_start(coords):
    result = coords(keys("Mlp"), "--widths", "32,64,128", "--seeds", "1", "--plot", "$a_$.svg")
    lines = result.stdout.splitlines()
    assert result.exit_code == 1
    assert any(line.split()[:2] == ["FAIL", "2"] and line.endswith("vanishes") for line in lines)
    assert lines[-2] == "Plot: $a_$.svg"
    assert "Start with 2" in lines[-1]
    assert "loop.mup does it again" in lines[-1]


def test_divergence_at_one_width_is_a_fail_in_valid_json(coords):
    result = coords(keys("Exploding"), "--standard", "--json", "--widths", "32,64,128")
    layer = strict_json(result.stdout)["layers"][0]
    assert (result.exit_code, layer["fault"], layer["sizes"]["change"][-1]) == (1, "diverges", None)


def test_a_model_that_does_not_move_does_not_pass(coords):
    result = coords(keys("Mlp", lr=0), "--standard", "--widths", "32,64,128")
    assert result.exit_code == 1
    assert "nothing was checked" in result.stdout.splitlines()[-1]


def test_default_widths_that_would_not_fit_are_left_out_and_named(monkeypatch):
    monkeypatch.setattr(coord_widths.psutil, "virtual_memory", lambda: SimpleNamespace(available=1e6))
    result = check_coordinates(Sweep(**keys("Mlp")), standard=True, seeds=1)
    assert result.verdict.widths == [16, 32, 64, 128]
    assert "Widths from 256 up are left out" in result.warnings[0]


@pytest.mark.parametrize(
    ("sweep", "arguments", "message"),
    [
        (keys("Mlp", {"mup": None}), [], "has no loop.mup.*mup: {width: 32}"),
        (keys("own_loop") | {"loop": {}}, [], "needs an lb.Task.*a function"),
        ({"command": ["python", "x.py"], "metric": "loss"}, [], "needs an lb.Task.*a command"),
        (keys("Mlp"), ["--widths", "32,64,99999999"], "at width 99,999,999 .* GB"),
        (keys("Mlp"), ["--widths", "32"], "2 to 12 widths"),
        (keys("Mlp"), ["--widths", "32,-1"], "whole numbers"),
        (keys("Mlp"), ["--steps", "0"], "--steps must be"),
        (keys("Mlp"), ["--plot", "a.txt"], "format of the plot"),
        (keys("Mlp", {"mup": {"batch_size": 8}}), ["--standard"], "no weight of the model changes"),
    ],
)
def test_bad_input_is_refused_with_the_cause(coords, sweep, arguments, message):
    with pytest.raises(InputError, match=message):
        coords(sweep, *arguments)

"""A mode that came from the metric's name follows the metric, and one that was given stays."""

import pytest

import latebloom as lb
from latebloom.config.sweep_file import one_configuration, read_sweep


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(
    ("keys", "overrides", "mode", "is_said"),
    [
        ({"metric": "val/auroc"}, [], "max", True),
        ({"metric": "val/auroc"}, ["search.trials=2"], "max", True),
        ({"metric": "val/auroc"}, ["metric=val/loss"], "min", False),
        ({"metric": "val/auroc"}, ["metric=val/mine"], "min", True),
        ({"metric": "val/auroc"}, ["mode=min"], "min", False),
        ({"metric": "val/loss"}, ["metric=val/dice"], "max", True),
        ({"metric": "val/auroc", "mode": "min"}, ["search.trials=2"], "min", False),
        ({"metric": "val/mine", "mode": "max"}, ["metric=val/other"], "max", False),
    ],
)
def test_overrides_train_and_the_record_keep_the_direction(tmp_path, from_file, keys, overrides, mode, is_said):
    keys = {"name": "s", "task": "t.py:T", "loop": {"epochs": 1}, **keys}
    (tmp_path / "s.yaml").write_text(str(keys))
    sweep = read_sweep(tmp_path / "s.yaml" if from_file else lb.Sweep(**keys), overrides)
    for derived in (sweep, one_configuration(sweep)):
        assert derived.mode == lb.Sweep(**derived.recorded()).mode == mode
        assert bool(derived.inferred_direction) is is_said

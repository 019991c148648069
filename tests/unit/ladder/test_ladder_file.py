import pytest

import latebloom as lb
from latebloom.config.ladder_sweeps import check_ladder, stage_sweep, step_changes, target_changes
from latebloom.config.loop_settings import LoopSettings
from latebloom.config.sweep_file import one_configuration, read_sweep

FILE = """\
task: task.py:Wide
params:
  lr: {loguniform: [1e-4, 1e-1]}
  model: {depth: 2}
loop: {epochs: 2}
search: {trials: 8, budget: {time: 1h}, confirm: {}}
tracking: {register_as: big}
ladder:
  steps:
    - {width: 32, loop.steps_per_epoch: 100}
    - {width: 64, loop: {steps_per_epoch: 200}, model: {heads: 4}, search.trials: 4, resources: {cpus: 2}}
  target: {width: 512, loop.steps_per_epoch: 1600, resources.cpus: 4}
"""


@pytest.fixture
def read(tmp_path):
    def read(*overrides, text=FILE):
        (tmp_path / "l.yaml").write_text(text)
        sweep = read_sweep(tmp_path / "l.yaml", overrides)
        if sweep.ladder:
            check_ladder(sweep)
        return sweep

    return read


def steps_of(sweep):
    return [stage_sweep(sweep, entry, "s", step_changes(sweep, entry)) for entry in sweep.ladder.step_entries]


def test_a_step_changes_only_what_it_names_whether_dotted_or_nested(read):
    first, second = steps_of(read())
    assert first.params["model"] == {"depth": 2}
    assert second.params["model"] == {"depth": 2, "heads": 4}
    assert [step.loop for step in (first, second)] == [{"epochs": 2, "steps_per_epoch": count} for count in (100, 200)]
    assert [(step.search.trials, step.resources.cpus) for step in (first, second)] == [(8, 1), (4, 2)]


def test_the_steps_share_the_budget_and_the_target_is_one_run_that_takes_the_registered_name(read):
    sweep = read("search.average_over={loop.seed: [0, 1], fold: [0, 1, 2]}")
    assert [(step.search.budget.time, step.tracking.register_as) for step in steps_of(sweep)] == [(1800, None)] * 2
    entry = sweep.ladder.target_entry
    target = stage_sweep(sweep, entry, "t", target_changes(sweep, entry, {"params.lr": 3e-5}))
    assert target.params == {"lr": 3e-5, "model": {"depth": 2}, "width": 512}
    assert (target.search.trials, target.search.budget.time, target.search.confirm) == (1, None, None)
    assert target.members == [{"params.fold": fold} for fold in range(3)]
    assert (target.tracking.register_as, target.tracking.experiment, target.resources.cpus) == ("big", "l", 4)


def test_an_override_of_how_to_run_holds_for_every_step_unless_a_later_one_names_a_step(read):
    assert [step.search.trials for step in steps_of(read("search.trials=2"))] == [2, 2]
    assert [step.search.trials for step in steps_of(read("search.trials=2", "ladder.steps.1.search.trials=3"))] == [
        2,
        3,
    ]
    sweep = read("resources.cpus=1")
    assert all("resources.cpus" not in entry.values for entry in sweep.ladder.entries)


def test_one_configuration_of_a_ladder_has_the_first_size_unless_another_is_given(tmp_path):
    (tmp_path / "l.yaml").write_text(FILE)
    alone = one_configuration(read_sweep(tmp_path / "l.yaml"))
    assert (alone.ladder, alone.params["width"], alone.loop["steps_per_epoch"]) == (None, 32, 100)
    assert one_configuration(read_sweep(tmp_path / "l.yaml", ["params.width=48"])).params["width"] == 48


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("steps_per_epoch: 200", "steps_per_epoch: 0", r"l.yaml:11: loop.steps_per_epoch: .*\(in ladder.steps.1\)"),
        ("steps_per_epoch: 100", "steps_per_epoch: 0", r"l.yaml:10: .*steps_per_epoch"),
        ("search.trials: 4", "search.trails: 4", r'l.yaml:11: search.trails: .*"trials"'),
        ("width: 64", "widht: 64", r'l.yaml:11: .*widht: is set nowhere else. Did you mean "width"'),
        ("search.trials: 4", "metric: val/x", "l.yaml:11: .*same for the whole ladder"),
        ("search.trials: 4", "params.width: 3", "l.yaml:11: .*sets params.width a second time"),
        ("search.trials: 4", "search.average_over: {fold: [1, 2]}", "l.yaml:11: .*incomparable"),
        ("resources.cpus: 4", "search.trials: 4", "l.yaml:12: .*trained once"),
        ("resources.cpus: 4", "lr: {grid: [1, 2]}", "l.yaml:12: .*trained once"),
        ("resources.cpus: 4", "resources.gpus: 2", r"l.yaml:12: resources.gpus"),
        ("  target:", "  goal:", r"l.yaml:12: ladder.goal: unknown key"),
        ("{loguniform: [1e-4, 1e-1]}", "0.1", "searches nothing"),
        ("tracking:", "objectives: {val/loss: min, parameters: min}\ntracking:", "l.yaml:7: objectives: a ladder"),
    ],
)
def test_a_mistake_is_refused_at_its_line_before_anything_runs(read, old, new, said):
    with pytest.raises(lb.InputError, match=said):
        read(text=FILE.replace(old, new))


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("params.width=8", "would have no effect"),
        ("ladder.steps=[]", "is empty"),
        (f"ladder.steps=[{', '.join(['{width: 1}'] * 51)}]", "limit is 50"),
        ("ladder.steps=[{width: 8, lr: 0.1, wd: {uniform: [0, 1]}}]", "needs a value of lr"),
        ("ladder=[1]", "needs keys under it"),
    ],
)
def test_a_bad_override_is_refused(read, override, said):
    with pytest.raises(lb.InputError, match=said):
        read(override)


def test_a_nested_width_can_be_named_for_mup(read):
    sweep = read("loop.mup={model.depth: 2, width: 32}")
    assert LoopSettings(**sweep.configuration(sweep.space.middle())["loop"]).mup == {"model.depth": 2, "width": 32}

import logging
import math
import statistics

import pytest

from latebloom.config.best import Best
from latebloom.config.space import Choice, Dimension, Range, Space
from latebloom.samplers.base import TrialHistory
from latebloom.samplers.grid import grid_cells
from latebloom.samplers.registry import SAMPLERS, make_sampler
from latebloom.samplers.tpe import Tpe

SPACE = Space(
    (
        Dimension("lr", Range(1e-5, 1, log=True)),
        Dimension("layers", Range(1, 4, integer=True)),
        Dimension("width", Range(16, 256, log=True, integer=True, step=16)),
        Dimension("dropout", Range(0, 0.5, step=0.1)),
        Dimension("shape", Choice(([1, 2], {"a": 1}, None))),
        Dimension("optimizer", Choice(("sgd", "adam"))),
        Dimension("momentum", Range(0, 1), when={"optimizer": ["sgd"]}),
    )
)


def loss(point):
    return abs(math.log10(point["lr"]) + 3) + (point["optimizer"] == "adam")


def search(sampler, count, fixed=None):
    """Most trials stop early; some have no result yet, some give NaN and some fail."""
    history = []
    for index in range(count):
        point = sampler.sample(index, fixed or {}, history)
        values = {3: [], 5: [math.nan], 7: [loss(point), loss(point) - 0.1]}.get(index % 11, [loss(point)])
        history.append(TrialHistory(point, range(1, len(values) + 1), values, failed=index % 13 == 12))
    return history


@pytest.mark.parametrize("name", SAMPLERS)
def test_points_lie_in_the_space_and_obey_its_conditions(name):
    for point in (trial.point for trial in search(make_sampler(name, SPACE, 0), 30)):
        assert ("momentum" in point) == (point["optimizer"] == "sgd")
        assert all(d.distribution.holds(point[d.key]) for d in SPACE.dimensions if d.active(point))
        assert point["width"] % 16 == 0
        assert point["dropout"] in (0, 0.1, 0.2, 0.3, 0.4, 0.5)


@pytest.mark.parametrize("name", SAMPLERS)
def test_fixed_values_are_kept_even_outside_the_space(name):
    fixed = {"optimizer": "sgd", "lr": 5.0, "shape": "other"}
    for trial in search(make_sampler(name, SPACE, 0), 16, fixed):
        assert trial.point.items() >= fixed.items()
        assert "momentum" in trial.point


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_new_sampler_carries_on_where_the_old_one_stopped(name):
    history = search(make_sampler(name, SPACE, 7), 20)
    assert make_sampler(name, SPACE, 7).sample(19, {}, history[:19]) == history[19].point
    assert make_sampler(name, SPACE, 8).sample(19, {}, history[:19]) != history[19].point


@pytest.mark.parametrize("name", SAMPLERS)
def test_an_empty_space_gives_empty_points(name):
    assert make_sampler(name, Space(()), 0).sample(20, {}, [TrialHistory({}, [1], [1.0])] * 20) == {}


def test_sobol_fills_every_stratum_once():
    sampler = make_sampler("sobol", Space((Dimension("x", Range(0, 1)),)), 3)
    assert sorted(int(sampler.sample(index, {}, [])["x"] * 32) for index in range(32)) == list(range(32))


def test_a_grid_has_each_combination_once_and_no_cells_for_what_is_switched_off():
    dimensions = [
        Dimension("optimizer", Choice(("sgd", "adam"))),
        Dimension("momentum", Range(0, 1, step=0.5), when={"optimizer": ["sgd"]}),
    ]
    cells = list(grid_cells(dimensions))
    assert cells == [*({"optimizer": "sgd", "momentum": value} for value in (0, 0.5, 1)), {"optimizer": "adam"}]


def test_a_historys_best_is_its_lowest_finite_value_after_epoch_0():
    epochs, values = [0, 1, 2, 3, 4, 5], [0.0, math.nan, 2.0, -math.inf, 1.0, 1.0]
    grown = TrialHistory({})
    for epoch, value in zip(epochs, values, strict=True):
        grown.add(epoch, value)
    assert grown.best == TrialHistory({}, epochs, values).best == Best(1.0, at=4)


def test_tpe_learns_from_trials_that_never_finish():
    learnt, blind = (search(make_sampler(name, SPACE, 0), 60)[30:] for name in ("tpe", "random"))
    assert statistics.median(loss(t.point) for t in learnt) < statistics.median(loss(t.point) for t in blind) / 2


def test_tpe_follows_a_paused_trial_that_later_blooms():
    sampler = Tpe(Space((Dimension("x", Range(0, 1)),)), 0)
    early = [TrialHistory({"x": n / 39}, [1], [n / 39]) for n in range(40)]
    later = [*early[:34], *(TrialHistory(trial.point, [1, 8], [*trial.values, -1.0]) for trial in early[34:])]
    assert sampler.sample(40, {}, early)["x"] < 0.3
    assert sampler.sample(40, {}, later)["x"] > 0.7


def test_tpe_shows_optuna_a_bounded_number_of_trials_and_is_quiet(monkeypatch, caplog, recwarn):
    import optuna

    studies, create = [], optuna.create_study
    monkeypatch.setattr(optuna, "create_study", lambda **options: studies.append(create(**options)) or studies[-1])
    monkeypatch.setattr(logging.getLogger("optuna"), "propagate", True)
    Tpe(SPACE, 0).sample(2000, {}, search(make_sampler("random", SPACE, 0), 2000))
    assert len(studies[0].trials) < 300
    assert not caplog.records
    assert not recwarn.list

import math
import statistics

import numpy as np
import pytest

from latebloom.config.best import Best
from latebloom.config.space import Choice, Dimension, Range, Space
from latebloom.samplers.base import TrialHistory
from latebloom.samplers.earlier import rank_trials
from latebloom.samplers.grid import grid_cells
from latebloom.samplers.merit import ranks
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


def cube(count):
    return Space(tuple(Dimension(f"x{number}", Range(0, 1)) for number in range(count)))


def run(sampler, count, score):
    """`score` takes a point's values, and returns the keywords of its history, with its one value as `value`."""
    history = []
    for index in range(count):
        point = sampler.sample(index, {}, history)
        found = score(*point.values())
        history.append(TrialHistory(point, [1], [found.pop("value")], **found))
    return history


def test_tpe_finds_the_best_value_of_a_key_that_only_one_option_has():
    def score(kind, rate):
        return {"value": abs(rate - 0.8) if kind == "b" else 0.3 + abs(rate - 0.2)}

    rates = (Dimension(f"rate_{kind}", Range(0, 1), when={"kind": [kind]}) for kind in "abc")
    space = Space((Dimension("kind", Choice(tuple("abc"))), *rates))
    later = [trial for seed in range(3) for trial in run(Tpe(space, seed), 60, score)[30:]]
    assert statistics.fmean(trial.best.value < 0.15 for trial in later) > 0.3  # For random points it is 0.1.


def test_tpe_learns_from_trials_outside_a_narrowed_space():
    space = Space((Dimension("x", Range(1, 10, log=True)), Dimension("kind", Choice(("a", "b")))))
    odd = [{"x": 0, "kind": "a"}, {"x": "auto", "kind": None}, {"x": math.inf}, {}]
    history = [TrialHistory({"x": 1.2**n, "kind": "gone"}, [1], [abs(n - 14)]) for n in range(-10, 30)]
    history += [TrialHistory(point, [1], [20.0]) for point in odd]
    drawn = [Tpe(space, 0).sample(index, {}, history) for index in range(1, 40, 3)]
    assert all(6 < point["x"] <= 10 for point in drawn)
    assert {point["kind"] for point in drawn} == {"a", "b"}


def test_tpe_copes_with_many_dimensions_and_with_nothing_but_failures():
    space = cube(1500)
    alike = [TrialHistory(dict.fromkeys((each.key for each in space.dimensions), 0.9), [1], [n]) for n in range(30)]
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        assert statistics.fmean(Tpe(space, 0).sample(1, {}, alike).values()) > 0.55
    failures = [TrialHistory({"x0": n / 20}, failed=True) for n in range(20)]
    assert Tpe(cube(1), 0).sample(1, {}, failures) == make_sampler("random", cube(1), 0).sample(1, {}, [])


def test_feasible_trials_rank_first_then_the_least_violation_then_failures():
    trials = [
        TrialHistory({}, [1], [0.0], failed=True),
        TrialHistory({}, [1], [0.0], violation=2.0),
        TrialHistory({}, [1], [math.inf], violation=0.5),
        TrialHistory({}, [1], [9.0]),
        TrialHistory({}, [1], [3.0]),
        TrialHistory({}, [1], [math.nan]),
    ]
    assert (ranks(trials) * 6).tolist() == [6, 3, 2, 1, 0, 6]


@pytest.mark.parametrize("objectives", [2, 3])
def test_a_trial_never_ranks_behind_one_that_it_dominates(objectives):
    rows = np.random.default_rng(0).integers(0, 12, (200, objectives)).astype(float)
    found = ranks([TrialHistory({}, [1], [row[0]], others=tuple(row[1:])) for row in rows])
    dominates = (rows[:, None] <= rows).all(axis=2) & (rows[:, None] < rows).any(axis=2)
    assert (found[:, None] < found)[dominates].all()
    front = {tuple(row) for row in rows[~dominates.any(axis=0)]}
    assert {tuple(row) for row in rows[np.argsort(found)[: len(front)]]} == front


def test_on_a_front_the_ends_rank_first_and_the_crowded_last():
    places = [0.0, 0.1, 0.11, 0.12, 0.6, 1.0]
    order = np.argsort(ranks([TrialHistory({}, [1], [x], others=(1 - x,)) for x in places])).tolist()
    assert (set(order[:2]), order[2], order[-1]) == ({0, 5}, 4, 2)


def test_tpe_finds_more_of_a_known_front_than_random_points():
    def score(along, *off):
        gap = sum(abs(value - 0.7) for value in off)  # The front is where this is 0.
        return {"value": along + gap, "others": (1 - along + gap,)}

    def tenths_found(name, seed):
        history = run(make_sampler(name, cube(4), seed), 120, score)
        return len({int(t.point["x0"] * 10) for t in history if t.best.value + t.others[0] < 1 + 2 * 0.2})

    guided, blind = (statistics.fmean(tenths_found(name, seed) for seed in range(3)) for name in ("tpe", "random"))
    assert guided >= 6 and guided > 3 * blind


def test_tpe_finds_more_feasible_points_than_random_points_and_better_ones():
    def score(*values):  # A ball of 2% of the space is feasible, and the objective pulls away from it.
        return {"value": sum(values), "violation": max(math.dist(values, [0.7] * 4) - 0.25, 0)}

    def feasible(name):
        history = [trial for seed in range(3) for trial in run(make_sampler(name, cube(4), seed), 80, score)]
        return [trial.best.value for trial in history if trial.violation == 0]

    guided, blind = feasible("tpe"), feasible("random")
    assert len(guided) > 5 * len(blind) and min(guided) < min(blind)


def taught(centre, seed):
    """A sampler that knows a random search whose best lies at `centre` in every dimension, on another scale."""
    earlier = run(make_sampler("random", cube(3), 100 + seed), 60, lambda *x: {"value": math.dist(x, [centre] * 3)})
    sampler = Tpe(cube(3), seed)
    earlier.sort(key=lambda trial: trial.best.value)
    sampler.learn_from([rank_trials([(trial.point, 1000 * trial.best.value) for trial in earlier])])
    return sampler


def test_an_earlier_sweep_guides_tpe_from_the_start_and_a_misleading_one_fades():
    def misses(make, count, last):
        histories = [run(make(seed), count, lambda *x: {"value": math.dist(x, [0.8] * 3)}) for seed in range(4)]
        return statistics.median(trial.best.value for history in histories for trial in history[-last:])

    def cold(seed):
        return Tpe(cube(3), seed)

    assert misses(lambda seed: taught(0.8, seed), 10, 10) < 0.6 * misses(cold, 10, 10)
    assert misses(lambda seed: taught(0.2, seed), 70, 20) < 1.5 * misses(cold, 70, 20) < 0.35

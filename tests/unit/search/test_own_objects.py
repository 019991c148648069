"""A user's Ray Tune scheduler or Optuna sampler decides in a sweep as it does at home."""

import itertools
import random
from types import SimpleNamespace

import optuna
import pytest
from optuna import samplers
from ray.tune import schedulers
from ray.tune.search import BasicVariantGenerator

import latebloom as lb
from latebloom.config.sweep_file import read_sweep
from latebloom.samplers.base import TrialHistory
from latebloom.samplers.optuna_sampler import OptunaSampler
from latebloom.search.points import PointSource, check_own_sampler
from support.searches import curve, search_locally, sweep_of
from support.tasks import Line

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")]
PARAMS = {"lr": {"loguniform": [1e-4, 1]}, "depth": {"int": [1, 9], "step": 2}, "kind": {"choice": ["a", "b"]}}


def sweep_with(params=PARAMS, mode="min", **search):
    return lb.Sweep(name="s", task="t.py:T", mode=mode, params=params, loop={"epochs": 1}, search=search)


def score(lr, depth=1, kind="a"):
    return -((lr - 0.01) ** 2) - depth - (kind == "a")


def draw(sweep, history=()):
    """One run of a search in which a higher score is better."""
    source, history = PointSource(sweep), list(history)
    for trial in history:
        source.register(trial.point, "sampler")
    while source.left and (sampled := source.next(history)):
        history.append(TrialHistory(source.register(*sampled), [1], [-score(*sampled[0].values())]))
    assert source.failure is None
    return history


@pytest.mark.parametrize(
    "make",
    [
        lambda: samplers.RandomSampler(seed=1),
        lambda: samplers.TPESampler(seed=1, n_startup_trials=4),
        lambda: samplers.QMCSampler(seed=1, scramble=True),
        lambda: samplers.NSGAIISampler(seed=1, population_size=4, mutation_prob=1),
    ],
    ids=["random", "tpe", "qmc", "nsga"],
)
def test_an_optuna_sampler_draws_as_in_its_own_study_across_a_resume(make):
    def objective(trial):
        lr, depth = trial.suggest_float("lr", 1e-4, 1, log=True), trial.suggest_int("depth", 1, 9, step=2)
        return score(lr, depth, trial.suggest_categorical("kind", ["a", "b"]))

    study = optuna.create_study(sampler=make(), direction="maximize")
    study.optimize(objective, n_trials=14)
    sampler = make()  # One object serves both runs.
    history = draw(sweep_with(mode="max", sampler=sampler, trials=9))
    history = draw(sweep_with(mode="max", sampler=sampler, trials=14), history)
    assert [list(trial.point.values()) for trial in history] == [list(each.params.values()) for each in study.trials]


def test_optunas_grid_gives_each_cell_once_and_ends_the_search():
    grid = {"lr": [0.1, 0.01, 0.001], "depth": [1, 5], "kind": ["a"]}
    sampler = samplers.GridSampler(grid)
    first, *history = draw(sweep_with(sampler=sampler, trials=4, first=[{"depth": 9}]))
    _, *history = draw(sweep_with(sampler=sampler, trials=30), [first, *history])
    assert sorted(tuple(trial.point.values()) for trial in history) == sorted(itertools.product(*grid.values()))


def test_a_sampler_that_cannot_search_the_space_is_refused():
    with pytest.raises(lb.InputError, match=r"not found in the given grid.*asked for lr, depth, kind"):
        check_own_sampler(sweep_with(sampler=samplers.GridSampler({"rate": [0.1]})))
    with pytest.raises(lb.InputError, match="Write choice in place of grid"):
        check_own_sampler(sweep_with(PARAMS | {"lr": {"grid": [1]}}, sampler=samplers.GridSampler({"depth": [1]})))


def test_every_kind_of_dimension_gives_one_of_its_own_values():
    params = {
        "a": {"choice": [[1, 2], {"b": 1}, None]},
        "b": {"choice": [1, True]},
        "c": {"logint": [8, 64], "step": 8},
        "d": {"normal": [0, 1], "when": {"b": True}},
        "e": {"uniform": [0, 1], "step": 0.3},
    }
    sweep = sweep_with(params, sampler=samplers.TPESampler(seed=0, n_startup_trials=20), trials=24)
    source, history = PointSource(sweep), []
    while source.left:
        history.append(TrialHistory(source.register(*source.next(history)), [1], [len(history) % 5]))
    drawn = {key: {repr(trial.point.get(f"params.{key}")) for trial in history} for key in params}
    assert (drawn["a"], drawn["b"]) == ({"[1, 2]", "{'b': 1}", "None"}, {"1", "True"})
    assert drawn["c"] <= set(map(repr, range(8, 65, 8))) and drawn["e"] == {"0.0", "0.3", "0.6", "0.9"}
    assert all(("params.d" in trial.point) == (trial.point["params.b"] is True) for trial in history)


def test_a_sampler_sees_objectives_violations_and_a_paused_trial_that_improves():
    studies = []

    class Watching(samplers.TPESampler):
        def before_trial(self, study, trial):
            studies.append(study)

    sweep = sweep_with({"x": {"uniform": [0, 1]}}, sampler=Watching(seed=0))
    sampler = OptunaSampler(sweep.search.sampler, sweep.space, ["max", "min"], has_constraints=True)
    paused = TrialHistory({"params.x": 0.5}, [1], [-0.6], others=(100,), violation=2.0)
    history = [paused, TrialHistory({"params.x": 7.0}, [1], [-0.7], others=(50,))]
    next(sampler.proposals({}, history))
    assert [trial.number for trial in studies[-1].best_trials] == [1]
    paused.add(2, -0.9)
    paused.violation = 0.0
    next(sampler.proposals({}, history))
    best = [(trial.params, trial.values) for trial in studies[-1].best_trials]
    assert best == [({"x": 0.5}, [0.9, 100]), ({}, [0.7, 50])]


@pytest.mark.parametrize(
    ("search", "said"),
    [
        ({"scheduler": schedulers.PopulationBasedTraining(hyperparam_mutations={"lr": [1]})}, "changes.*lb.trainable"),
        ({"scheduler": schedulers.HyperBandScheduler()}, "pauses.*lb.trainable"),
        ({"scheduler": schedulers.HyperBandForBOHB()}, "pauses.*lb.trainable"),
        ({"scheduler": schedulers.ResourceChangingScheduler()}, "resources.*lb.trainable"),
        ({"scheduler": schedulers.MedianStoppingRule(hard_stop=False)}, "pauses.*lb.trainable"),
        ({"scheduler": schedulers.ASHAScheduler(time_attr="tokens")}, "no time_attr 'tokens'.*lb.trainable"),
        ({"scheduler": schedulers.ASHAScheduler(metric="loss")}, "metric='loss'.*lb.trainable"),
        ({"scheduler": schedulers.ASHAScheduler(mode="max")}, "mode='max'"),
        ({"scheduler": schedulers.ASHAScheduler(), "grace": 2}, "search.grace: does not reach"),
        ({"scheduler": schedulers.ASHAScheduler}, "got the class"),
        ({"scheduler": optuna.pruners.MedianPruner()}, "needs a name or a Ray Tune scheduler"),
        ({"sampler": BasicVariantGenerator()}, "Tune searcher.*lb.trainable"),
    ],
)
def test_what_cannot_work_in_a_sweep_is_refused(search, said):
    with pytest.raises(lb.InputError, match=said):
        sweep_with(**search)


def test_overrides_keep_the_object_and_the_record_its_name():
    scheduler = schedulers.FIFOScheduler()
    sweep = read_sweep(sweep_with(scheduler=scheduler), ["search.trials=3"])
    assert sweep.search.scheduler.given is scheduler
    assert sweep.recorded()["search"]["scheduler"] == "ray.FIFOScheduler"


class Named(SimpleNamespace):
    __hash__ = object.__hash__
    __eq__ = object.__eq__


def epochs_under(scheduler, curves):
    """How far the scheduler lets each trial train, one after the other, when it is called as Tune calls it."""
    reached = []
    for number, values in enumerate(curves):
        trial, controller = Named(trial_id=number), SimpleNamespace(get_live_trials=set)
        scheduler.on_trial_add(controller, trial)
        for epoch, value in values:
            result = {"training_iteration": epoch, "epoch": epoch, "val/loss": value}
            if epoch == len(values) or scheduler.on_trial_result(controller, trial, result) == "STOP":
                break
        scheduler.on_trial_complete(controller, trial, result)
        reached.append(epoch)
    return reached


def test_a_tune_scheduler_stops_the_trials_that_it_would_in_tune_across_a_resume(tmp_path):
    rates = random.Random(0).sample([0.001 * 1.6**power for power in range(9)], 9)

    def search(dir, scheduler, trials):
        keys = {"search": {"scheduler": scheduler, "trials": trials}, "tracking": {"model": False}}
        return search_locally(tmp_path / dir, sweep_of({"lr": {"grid": rates}}, 5, Line, **keys)).state

    curves = [curve(trial) for trial in search("whole", "none", 9).searched_trials]
    for kind, keys in (
        (schedulers.ASHAScheduler, {"reduction_factor": 2}),
        (schedulers.MedianStoppingRule, {"time_attr": "epoch", "grace_period": 2, "min_samples_required": 2}),
    ):
        expected, scheduler = epochs_under(kind(metric="val/loss", mode="min", **keys), curves), kind(**keys)
        search(kind.__name__, scheduler, 4)
        assert [trial.epochs for trial in search(kind.__name__, scheduler, 9).searched_trials] == expected
        assert len(set(expected)) > 1 and scheduler.metric is None


class Pausing(schedulers.FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        assert trial.config["lr"] > 0 and result["train/loss"] > 0 and result["time_total_s"] > 0
        return self.PAUSE if (trial.trial_id, result["epoch"]) == ("t0002", 2) else self.CONTINUE


class Breaking(samplers.RandomSampler):
    def before_trial(self, study, trial):
        assert trial.number < 2, "the user's own mistake"


@pytest.mark.parametrize(
    ("own", "said", "epochs"),
    [({"scheduler": Pausing()}, "answered PAUSE for t0002", [3, 2]), ({"sampler": Breaking()}, "own mistake", [3, 3])],
)
def test_a_fault_of_the_users_object_ends_the_search_and_loses_nothing(tmp_path, own, said, epochs):
    search = {"trials": 3, "scheduler": "none"}
    run = search_locally(tmp_path, sweep_of(epochs=3, task=Line, search=search | own))
    assert said in str(run.error) and run.state.status == "failed"
    assert [trial.kept_epochs for trial in run.state.trials.values()] == epochs
    state = search_locally(tmp_path, sweep_of(epochs=3, task=Line, search=search)).state
    assert (state.status, state.epochs_trained) == ("finished", 9)

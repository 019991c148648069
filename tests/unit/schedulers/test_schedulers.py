"""The contract that every scheduler keeps, checked by a driver that shares no code with the real ones."""

import math
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latebloom.config.space import Space
from latebloom.errors import InputError
from latebloom.samplers.registry import make_sampler
from latebloom.schedulers.base import Job, NewTrial, Prune, RemainingBudget
from latebloom.schedulers.registry import SCHEDULERS, make_scheduler


class Driver:
    """Finishes jobs in a random order, with sparse evaluations, and may lose trials or restart the scheduler."""

    def __init__(self, make, horizon, trials, workers=1, seed=0, trouble=0.0, epochs=None):
        self.make = make
        self.horizon = horizon
        self.trials = trials
        self.workers = workers
        self.left = epochs
        self.trouble = trouble
        self.random = random.Random(seed)
        self.scheduler = make(horizon)
        self.record = []
        self.epoch = {}
        self.running = {}
        self.paused = set()
        self.pruned = {}
        self.stops = []

    def tell(self, call, *arguments):
        self.record.append((call, arguments))
        getattr(self.scheduler, call)(*arguments)

    def resume(self, horizon=None):
        finished = {trial for trial, epoch in self.epoch.items() if epoch == self.horizon} if horizon else set()
        self.horizon = horizon or self.horizon
        self.scheduler = self.make(self.horizon)
        self.record = [entry for entry in self.record if entry[0] != "end" or entry[1][0] not in finished]
        for call, arguments in self.record:
            getattr(self.scheduler, call)(*arguments)
        waiting, self.paused = sorted(self.paused | finished), set()
        for trial in waiting:
            self.review(trial)

    def start(self, trial, job):
        assert self.epoch[trial] < job.until <= self.horizon
        self.running[trial] = job.until
        if self.left is not None:
            self.left -= job.until - self.epoch[trial]

    def review(self, trial):
        decision = self.scheduler.review(trial, self.epoch[trial])
        if decision is None:
            self.paused.add(trial)
        elif isinstance(decision, Prune):
            self.pruned[trial] = decision.why
            self.tell("end", trial)
        else:
            assert decision.trial == trial
            self.start(trial, decision)

    def fill(self):
        while len(self.running) < self.workers and (self.left is None or self.left > 0):
            new = None if self.trials is None else self.trials - len(self.epoch)
            job = self.scheduler.choose(RemainingBudget(new, self.left, self.workers))
            if job is None:
                return
            if isinstance(job, NewTrial):
                assert new != 0
                self.epoch[trial := f"t{len(self.epoch)}"] = 0
            else:
                self.paused.remove(trial := job.trial)
            self.start(trial, job)

    def value(self, trial, epoch):
        if self.random.random() < self.trouble:
            return self.random.choice([math.nan, math.inf, -math.inf, 0.0, -1e308, 1e308])
        return random.Random(trial).random() + 1 / (epoch + 1)

    def run(self):
        self.fill()
        while self.running:
            trial = self.random.choice(sorted(self.running))
            until = self.running.pop(trial)
            if self.random.random() < self.trouble:
                self.tell("fail", trial)
                self.tell("end", trial)
            else:
                due = {until, *(2**n for n in range(20) if self.epoch[trial] < 2**n < until)}
                for epoch in sorted(due | ({0} if not self.epoch[trial] and self.trouble else set())):
                    self.tell("observe", trial, epoch, self.value(trial, epoch), self.value(trial, epoch))
                self.epoch[trial] = until
                self.stops.append(until)
                if until == self.horizon:
                    self.tell("end", trial)
                else:
                    self.review(trial)
            if self.random.random() < self.trouble:
                self.resume()
            self.fill()
        return self

    @property
    def best(self):
        return min(self.epoch, key=lambda trial: random.Random(trial).random())


def named(name, **options):
    return lambda horizon: make_scheduler(name, horizon, **options)


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@pytest.mark.parametrize("name", SCHEDULERS)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    horizon=st.sampled_from([1, 2, 3, 16, 50, 1000, 100_000]),
    trials=st.integers(1, 25),
    workers=st.integers(1, 6),
    grace=st.none() | st.integers(1, 60),
    factor=st.sampled_from([None, 1.5, 3, 10]),
    budget=st.none() | st.floats(0.1, 30),
    trouble=st.sampled_from([0, 0.03, 0.3]),
    seed=st.integers(0, 1000),
)
def test_any_search_gives_legal_jobs_and_ends(name, horizon, trials, workers, grace, factor, budget, trouble, seed):
    make = named(name, grace=grace, factor=factor)
    driver = Driver(make, horizon, trials, workers, seed, trouble, budget and budget * horizon).run()
    assert all(stop >= min(grace or 1, horizon) for stop in driver.stops)
    assert budget or len(driver.epoch) == trials
    for trial in driver.paused:
        assert "epoch" in driver.scheduler.why_paused(trial)
    assert driver.scheduler.findings() != ""


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("horizon", [1, 16, 100_000])
def test_the_best_of_curves_that_never_cross_is_trained_to_the_horizon(name, workers, horizon):
    driver = Driver(named(name), horizon, 20, workers).run()
    assert driver.epoch[driver.best] == horizon
    assert max(Counter(arguments[0] for _, arguments in driver.record).values()) < 100
    if name != "none" and horizon > 1:
        assert sum(driver.epoch.values()) < 0.7 * 20 * horizon


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_search_resumed_after_every_job_matches_an_uninterrupted_one(name):
    class Forgetful(Driver):
        def fill(self):
            self.resume()
            super().fill()

    straight, resumed = (kind(named(name), 32, 30).run() for kind in (Driver, Forgetful))
    assert resumed.record == straight.record
    assert resumed.pruned == straight.pruned


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(("short", "long"), [(12, 20), (16, 64), (4, 1000), (1, 3)])
def test_a_raised_horizon_takes_the_leader_further(name, short, long):
    driver = Driver(named(name), short, 12).run()
    driver.resume(long)
    assert driver.run().epoch[driver.best] == long


@pytest.mark.slow
def test_asha_stops_the_trials_that_rays_scheduler_stops_when_it_sees_every_epoch():
    from types import SimpleNamespace

    from ray.tune.schedulers import ASHAScheduler

    driver = Driver(named("asha"), 50, 60).run()
    peer, stopped = ASHAScheduler("epoch", "value", "min", max_t=50, grace_period=1, reduction_factor=4), {}
    for name in driver.epoch:
        peer.on_trial_add(None, trial := SimpleNamespace(trial_id=name))
        results = ({"epoch": epoch, "value": driver.value(name, epoch)} for epoch in range(1, 51))
        stopped[name] = next(r["epoch"] for r in results if peer.on_trial_result(None, trial, r) == "STOP")
    assert driver.epoch == stopped
    assert all(" it ranked " in why for why in driver.pruned.values())


@pytest.mark.parametrize("name", ["asha", "median"])
@pytest.mark.parametrize("broken", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_is_pruned_and_spoils_no_rung(name, broken):
    scheduler, decisions = make_scheduler(name, 16), []
    for trial, value in enumerate([broken, 3.0, 2.0, 1.0, 9.0, 0.5]):
        scheduler.observe(str(trial), 1, value, None)
        decisions.append(type(scheduler.review(str(trial), 1)))
    assert decisions == [Prune, Job, Job, Job, Prune, Job]


def test_a_misspelt_name_or_an_impossible_setting_is_explained():
    with pytest.raises(InputError, match='Did you mean "promote"'):
        make_scheduler("promot", 8)
    with pytest.raises(InputError, match='Did you mean "sobol"'):
        make_sampler("sobel", Space(()), 0)
    with pytest.raises(InputError, match="factor must be"):
        make_scheduler("promote", 8, factor=1)
    with pytest.raises(InputError, match="grace must be"):
        make_scheduler("promote", 8, grace=0)

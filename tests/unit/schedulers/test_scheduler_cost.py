"""What a scheduler is asked over and over costs about the same however many trials there are."""

import itertools
import random
import tracemalloc

import pytest

from latebloom.schedulers.base import RemainingBudget
from latebloom.schedulers.promote import Promote
from latebloom.schedulers.registry import make_scheduler
from latebloom.schedulers.rung import Order, Rung
from support.effort import lines_run


def searched(trials):
    """A horizon of 2, with trust low and nothing more to give out. Returns the scheduler and each trial's values."""
    draw = random.Random(0)
    scheduler = Promote(2)
    values = {str(n): [draw.randrange(trials // 4)] for n in range(trials)}
    for trial, (value,) in values.items():
        scheduler.observe(trial, 1, value, draw.random())
        scheduler.review(trial, 1)
    while job := scheduler.choose(RemainingBudget(0, None, 1)):
        values[job.trial].append(draw.randrange(trials // 4))
        scheduler.observe(job.trial, 2, values[job.trial][1], draw.random())
        scheduler.end(job.trial)
    return scheduler, values


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_an_idle_poll_does_not_read_every_trial():
    def poll(trials):
        scheduler, _ = searched(trials)
        return lines_run(lambda: scheduler.choose(RemainingBudget(0, None, 4)))

    assert poll(2000) < 1.5 * poll(100)


def test_findings_count_the_pairs_that_a_look_at_each_would():
    scheduler, values = searched(80)
    finished = [curve for curve in values.values() if len(curve) == 2]
    pairs = [(a, b) for a, b in itertools.permutations(finished, 2) if a[0] < b[0]]
    assert f"in {sum(a[1] > b[1] for a, b in pairs)} of {len(pairs)} pairs" in scheduler.findings()


def test_findings_take_memory_by_the_trial_and_not_by_the_pair():
    scheduler, _ = searched(2000)
    assert peak_bytes(scheduler.findings) < 2000 * 300


def test_asking_for_every_place_gives_the_same_places_without_a_loop_over_trials():
    draw = random.Random(0)
    rung = Rung(2)
    for number in range(600):
        rung.add(number, *(draw.randrange(1, 30) for _ in range(3)))
    counted = []
    for number in range(600):
        counted.append(rung.ahead_of(number, Order(0.3)))
        rung.ahead_of(number, Order(0.9))  # a change of trust, so that each is counted afresh
    assert [rung.ahead_of(number, Order(0.3)) for number in range(600)] == counted
    assert lines_run(lambda: rung.ahead_of(0, Order(0.3))) < 25
    rung.add(600, 0.001, 30, 0.001)
    assert rung.ahead_of(counted.index(599), Order(0.3)) == 600


@pytest.mark.parametrize("name", ["asha", "median"])
def test_a_decision_to_prune_does_not_read_every_trial(name):
    def decision(trials):
        scheduler = make_scheduler(name, 16)
        for trial in range(trials):
            scheduler.observe(str(trial), 1, 1 / (trial + 1), None)
        return lines_run(lambda: scheduler.observe("last", 1, 9.0, None))

    assert decision(1000) < 1.2 * decision(50)

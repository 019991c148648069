"""A live search tells its scheduler what each epoch took."""

from dataclasses import replace

import pytest

from latebloom.schedulers.promote import Promote
from latebloom.storage.events import Evaluated
from support.searches import search_locally, sweep_of

pytestmark = pytest.mark.slow


def timed_by(seconds_of):
    def intercept(run, messages):
        return [
            replace(each, seconds=seconds_of(int(each.trial[1:]))) if isinstance(each, Evaluated) else each
            for each in messages
        ]

    return intercept


def test_a_resumed_search_shows_the_scheduler_the_same_seconds(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(Promote, "spend", lambda _, *call: calls.append(call))
    run = search_locally(tmp_path, sweep_of(epochs=4), intercept=timed_by(float))
    trials = run.journal.state.trials
    expected = sorted((name, 1, float(name[1:])) for name, trial in trials.items() for _ in range(trial.epochs))
    assert sorted(calls) == expected
    calls.clear()
    search_locally(tmp_path, sweep_of(epochs=4))
    assert sorted(calls) == expected


def test_a_budget_of_worker_hours_goes_to_the_trials_with_cheap_epochs(tmp_path):
    search = {"trials": 1000, "budget": {"worker_hours": 1}}
    sweep = sweep_of({"lr": {"loguniform": [1e-2, 2e-2]}}, epochs=8, search=search)
    run = search_locally(tmp_path, sweep, intercept=timed_by(lambda number: 10.0 if number % 2 else 200.0))
    went_on = [int(name[1:]) % 2 for name, trial in run.journal.state.trials.items() if trial.epochs > 1]
    assert len(went_on) >= 3 and sum(went_on) > len(went_on) / 2

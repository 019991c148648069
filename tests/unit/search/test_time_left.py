"""What a running search says of its progress, on a clock that only training moves."""

import re
import time

import pytest

import latebloom as lb
from latebloom.results.formatting import count_trials
from latebloom.results.report.page import render
from latebloom.search import maintenance
from latebloom.search.run import SearchRun
from latebloom.storage.progress import read_progress
from support.searches import DriverKilled, kill_driver, search_locally

EPOCH_SECONDS = 10.0


class Clock:
    now = 1e9


def timed(trial):
    import torch

    for epoch in trial.epochs(model=torch.nn.Linear(1, 1)):
        Clock.now += EPOCH_SECONDS
        trial.report({"val/loss": trial.params["x"] + 1 / epoch})


def sweep_with(epochs=16, **search):
    return lb.Sweep(name="s", task=timed, params={"x": {"uniform": [0, 1]}}, loop={"epochs": epochs}, search=search)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: Clock.now)
    monkeypatch.setattr(maintenance, "_PROGRESS_SECONDS", 0.0)
    monkeypatch.setattr(
        maintenance._Periodic, "run_if_due", lambda self: self.action.__name__ == "_tell_progress" and self.action()
    )


@pytest.mark.parametrize(
    ("search", "tolerance"),
    [
        ({"trials": 8, "scheduler": "none"}, 0.02),
        ({"trials": 4, "scheduler": "none", "confirm": {"top": 2, "seeds": 2}}, 0.02),
        ({"trials": 4, "scheduler": "none", "average_over": {"loop.seed": [1, 2]}}, 0.02),
        ({"budget": {"time": 1600}, "scheduler": "none"}, 0.02),
        ({"trials": 30}, 0.35),  # These curves all keep gaining, so more trials go on than it expects.
        ({"trials": 60, "scheduler": "asha"}, 0.35),
    ],
    ids=["whole trials", "reruns", "means", "a budget", "promote", "asha"],
)
def test_after_the_first_third_the_time_left_is_near_what_it_turns_out_to_be(tmp_path, search, tolerance):
    guesses = []

    def watch(run, messages):
        if (progress := read_progress(run.state)) and progress.seconds_left is not None:
            guesses.append((progress.time, progress.time + progress.seconds_left))
        return messages

    begun = Clock.now
    search_locally(tmp_path, sweep_with(**search), intercept=watch)
    whole = Clock.now - begun
    misses = [abs(end - Clock.now) / whole for when, end in guesses if when > begun + whole / 3]
    assert len(misses) > 3 and max(misses) <= tolerance
    assert not (tmp_path / "s/.progress").exists()


def test_guessing_changes_no_decision(tmp_path, monkeypatch):
    def course(folder):
        trials = search_locally(folder, sweep_with(trials=14), workers=2).state.trials.values()
        return [(trial.params, trial.epochs, len(trial.log)) for trial in trials]

    asked_all_the_time = course(tmp_path / "asked")
    monkeypatch.setattr(maintenance.Maintenance, "_tell_progress", maintenance.Maintenance._show_warnings)
    assert course(tmp_path / "never") == asked_all_the_time


def test_no_more_trials_are_said_to_run_than_there_are_workers(tmp_path):
    counts = []

    def watch(run, messages):
        counts.append(int((re.search(r"(\d+) running", count_trials(run.state)) or [0, 0])[1]))
        return messages

    search_locally(tmp_path, sweep_with(trials=10), workers=2, intercept=watch)
    assert max(counts) == 2


def test_the_page_and_the_terminal_show_it_and_a_killed_runs_guess_is_not_shown_again(tmp_path):
    seen = {}

    def look(run, messages):
        if len(run.state.trials) == 3 and run.state.trials["t0003"].epochs == 0:
            seen.update(page=render(run.state), line=" ".join(run.display._summary(0, 1)))
            run.journal.flush()
            kill_driver(run)
        return messages

    sweep = sweep_with(trials=8, scheduler="none", budget={"time": "2h"})
    search_locally(tmp_path, sweep, intercept=look)
    left = re.search(r"About (\d+) min left\.", seen["line"])
    assert 13 <= int(left[1]) <= 16 and left[0] in seen["page"]  # six trials of 160 s, of which one may have run
    assert "3 of 8" in seen["page"] and "of a budget of 2.0 h" in seen["page"]
    assert re.search(r'id="training".*<td>t0003</td><td>0 of 16</td>', seen["page"], re.DOTALL)

    def check_first(run):
        assert (tmp_path / "s/.progress").exists() and read_progress(run.state) is None
        raise DriverKilled

    Clock.now += 100
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SearchRun, "execute", lambda run, _: check_first(run))
        search_locally(tmp_path, sweep)

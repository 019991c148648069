"""`train --trial` and `--pdb`."""

import io
import sys
from contextlib import closing

import pytest

import latebloom as lb
from latebloom.cli.debugging import for_debugger, read_repeat
from latebloom.errors import InputError
from latebloom.search.repeating import compare_curves
from latebloom.search.retraining import job_ends
from latebloom.search.run import RunOptions, SearchRun
from latebloom.search.signals import Signals
from latebloom.storage.store import Store
from latebloom.worker.debugger import debugging
from latebloom.worker.task_loading import locate_code
from support.searches import InlineBackend, curve, search_locally, sweep_of

pytestmark = pytest.mark.slow


def train(dir, sweep, stops=()):
    options = RunOptions(dir=dir, quiet=True, single=True, afresh=True, stops=stops)
    reference = locate_code(sweep)
    with SearchRun(sweep, reference, {}, options, Signals()) as run:
        with closing(InlineBackend(reference, sweep.resources, 1, lambda messages: messages)) as backend:
            run.execute(backend)
        run.finish()
    (trial,) = run.state.trials.values()
    return trial


def test_a_repeat_has_the_curve_of_a_paused_trial_or_a_rerun_and_leaves_the_sweep_alone(tmp_path):
    search = {"trials": 4, "seed": 5, "grace": 3, "confirm": {"top": 1, "seeds": 2}}
    sweep = sweep_of({"dropout": 0.2, "sizes": [1, 2]}, epochs=7, loop={"eval_every": 5}, search=search)
    state = search_locally(tmp_path, sweep).state
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "s").rglob("*")}
    winner = state.trials[state.reruns[0].rerun_of]
    assert {3, 6} <= dict(curve(winner)).keys()
    for original in (winner, state.reruns[1]):
        repeat = read_repeat("s", ["search.trials=4"], Store(tmp_path), original.name)
        again = train(tmp_path, repeat.sweep, job_ends(repeat.original))
        assert curve(again) == curve(original)
        assert "equals" in compare_curves("val/loss", original, again)
    changed = read_repeat("s", ["params.dropout=0.5"], Store(tmp_path), original.name)
    assert "first differs" in compare_curves("val/loss", original, train(tmp_path, changed.sweep))
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "s").rglob("*")}
    with pytest.raises(InputError, match='no trial "t0009"'):
        read_repeat("s", [], Store(tmp_path), "t0009")


def divides(trial):
    rate = trial.params["lr"]
    breakpoint()
    return rate / 0


@pytest.mark.parametrize(
    ("keys", "typed", "said"),
    [
        ({"params": {"fault": "raise", "fault_at": 2}}, "p f'at {epoch}'\nq\n", ["'at 2'"]),
        ({"task": divides}, "p rate < 1\nc\np ('after', rate > 0)\nq\n", ["True\n", "('after', True)"]),
    ],
    ids=["task", "function"],
)
def test_the_debugger_opens_in_the_users_frame(tmp_path, monkeypatch, capsys, keys, typed, said):
    sweep = for_debugger(sweep_of(epochs=2, search={"trials": 1}, resources={"workers": 2}, **keys), None)
    terminal = io.StringIO()
    monkeypatch.setattr(sys, "__stdout__", terminal)
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    with debugging(post_mortem=True):
        assert train(tmp_path, sweep).reason == "error"
    assert all(text in terminal.getvalue() for text in said)
    assert "--pdb trains on one worker" in capsys.readouterr().err


def test_a_failed_trial_prints_the_command_and_a_command_is_refused_the_debugger(tmp_path, capsys):
    search_locally(tmp_path, sweep_of({"fault": "raise", "fault_at": 1}, search={"trials": 1}))
    assert f"latebloom train s --trial t0001 --dir {tmp_path} --pdb\n" in capsys.readouterr().err
    with pytest.raises(InputError, match="python -m pdb"):
        for_debugger(lb.Sweep(name="s", command=["python", "train.py"]), None)

import os

import pytest

import latebloom as lb
from latebloom.config.sweep_file import read_sweep
from latebloom.results.selection import select_winner
from latebloom.storage.events import Environment
from support.commands import LATEBLOOM, run
from support.file_searches import search_with_sources


@pytest.mark.slow
def test_the_command_in_the_edge_warning_widens_the_search(tmp_path):
    (tmp_path / "widened.py").write_text("def train(trial):\n    return abs(trial.params['x'] - trial.params['aim'])\n")
    (tmp_path / "it's.yaml").write_text("name: s\ntask: widened.py:train\nparams: {x: {grid: [1, 2, 3]}, aim: 0}\n")
    overrides = ["params.aim=4", "search.trials=3", "search.concurrency=1"]
    state = search_with_sources(tmp_path, read_sweep(tmp_path / "it's.yaml", overrides))._state
    state.environment = Environment(arguments=["it's.yaml", *overrides])
    command = select_winner(state).warnings[-1].splitlines()[-1]

    path = {"PATH": f"{os.path.dirname(LATEBLOOM)}{os.pathsep}{os.environ['PATH']}"}
    status, output = run("-c", command, cwd=tmp_path, program=["sh"], env=path)
    assert status == 0 and "params.x was {grid: [1, 2, 3]} and is now {grid: [1, 2, 3, 4]}" in output
    result = lb.load("s", tmp_path / "runs")
    assert [(trial.name, trial.best_value) for trial in result.trials] == [(f"t000{4 - n}", n) for n in range(4)]

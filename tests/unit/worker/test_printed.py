"""What a trial prints goes to its own log, and carries its name on the terminal."""

import random

from latebloom.search.display import Display
from latebloom.search.trial_output import TrialOutput
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from latebloom.storage.trial_logs import MOST_PRINTED_BYTES
from latebloom.worker.printed import LineSplitter
from latebloom.worker.protocol import Printed
from support.file_searches import plane_sweep, search_with_sources, write_task
from support.own_code import log_of, search_function


def printed_in(project, trial):
    return log_of(project, trial).partition("--- It printed: ---\n")[2]


def test_a_tasks_prints_go_to_the_log_of_their_trial_and_outlast_a_resume(project, capsys):
    write_task(
        project,
        """
        import sys

        class Talks(Plane):
            def model(self, hp):
                print("rate", hp.lr)
                print("[bold]no markup", file=sys.stderr, end="")
                return super().model(hp)
        """,
    )
    for epochs in (1, 2):
        search_with_sources(project, plane_sweep("task.py:Talks", [0.01, 0.02], epochs, tracking={"model": False}))
    assert printed_in(project, "t0001").startswith("rate 0.01\n[bold]no markup\n" * 2)
    assert "0.01" not in printed_in(project, "t0002") and "epoch 2: val/loss" in log_of(project, "t0002")
    assert "rate" not in capsys.readouterr().out


def test_a_functions_prints_do_too(project):
    search_function(project, "def train(trial):\n    print(trial.params.x)\n    return 1", {"x": {"grid": [5, 6]}})
    assert [printed_in(project, trial) for trial in ("t0001", "t0002")] == ["5\n", "6\n"]


def test_the_terminal_names_the_trial_and_neither_it_nor_the_log_grows_without_limit(tmp_path, capsys):
    state = SweepState(Store(tmp_path))
    output = TrialOutput(state, Display(state))
    output.add(Printed(trial="t0002", rank=1, lines=["hello"]))
    for number in range(8):
        output.add(Printed(trial="t0001", rank=0, lines=[f"{number} {'x' * 999}"] * 1000))
        output.write()
    shown = capsys.readouterr().err
    assert shown.startswith("[t0002] rank 1: hello\n[t0001] 0 xx") and len(shown) < 110_000
    log = (tmp_path / "trials/t0001/log.txt").read_text()
    assert len(log) < MOST_PRINTED_BYTES + 100 and log.count("left out") == 1
    assert {line[0] for line in log.splitlines()} == {"-", "0", "[", "7"}


def test_lines_are_the_same_however_the_text_is_cut():
    text = "one\r\n 10%\r 50%\r100%\n\x1b[31mred\x1b[0m\n\nlast"
    for seed in range(50):
        cuts = sorted(random.Random(seed).sample(range(len(text)), 6))
        splitter = LineSplitter()
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        lines = [line for piece in pieces for line in splitter.feed(piece)] + splitter.finish()
        assert lines == ["one", "100%", "red", "", "last"]

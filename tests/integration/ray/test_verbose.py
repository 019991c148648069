import logging

import pytest

from support.commands import run, write_sweep
from support.searches import search_locally, sweep_of


@pytest.mark.slow
def test_verbose_shows_our_log_from_every_process_and_that_of_tune_and_train(tmp_path):
    write_sweep(tmp_path, "lr: 0.01", epochs=1, more="resources: {workers: 2}")
    status, output = run("run", "sweep.yaml", "--verbose", cwd=tmp_path)
    assert status == 0 and "Traceback" not in output
    for line in (
        "latebloom.search.controller: To worker",
        "latebloom.worker.worker: Rank 1 built Troubled on cpu.",
        "latebloom.tracking.mlflow_sync: Found 0 runs of s",
        "INFO tune.py",
        "Started training worker group of size 2",
    ):
        assert line in output


def test_a_program_gets_the_log_through_logging_and_nothing_is_printed_unasked(tmp_path, caplog, capsys):
    with caplog.at_level(logging.INFO, "latebloom"):
        search_locally(tmp_path, sweep_of(epochs=1, search={"trials": 1}))
    assert "Starting worker local-1." in caplog.messages
    assert capsys.readouterr() == ("", "")

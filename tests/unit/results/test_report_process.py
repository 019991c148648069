import psutil
import pytest

from latebloom.results.report.page import render
from latebloom.results.report.process import ReportProcess
from latebloom.storage.store import Store
from support.searches import search_locally, sweep_of

pytestmark = pytest.mark.slow


def test_it_writes_the_report_of_the_record_as_it_is_when_asked(tmp_path):
    with ReportProcess(Store(tmp_path) / "s", importance=True) as process:
        state = search_locally(tmp_path, sweep_of({"dropout": {"uniform": [0, 0.5]}}, 2, search={"trials": 8})).state
        process.begin()
        assert process.wait() is None
    assert (tmp_path / "s/report.html").read_text() == render(state) and 'id="importance"' in render(state)


def test_a_report_that_is_not_written_is_said_to_be_out_of_date(tmp_path):
    before = set(psutil.Process().children())
    with ReportProcess(Store(tmp_path), importance=False) as process:
        (child,) = set(psutil.Process().children()) - before
        child.kill()
        process.begin()
        assert process.wait() == f"{tmp_path}/report.html is not up to date. `latebloom report` writes it."

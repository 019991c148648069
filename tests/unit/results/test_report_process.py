import signal
import sys
import time

import psutil
import pytest

from latebloom.results.report.live import has_live_report
from latebloom.results.report.page import render, write_report
from latebloom.results.report.process import ReportProcess
from latebloom.storage.events import SweepClosed, SweepOpened
from latebloom.storage.journal import Journal
from latebloom.storage.store import Store
from support.commands import Command, wait_for
from support.reports import add, bowl, invented
from support.tracking import evaluated, invent

pytestmark = pytest.mark.slow


def test_it_follows_the_record_and_ends_with_the_report_of_the_whole(tmp_path):
    folder = invent(tmp_path).folder
    file = tmp_path / "s/report.html"
    with ReportProcess(folder) as process:
        wait_for(lambda: has_live_report(folder))
        assert "t0001 leads with val/loss 1 " in file.read_text()
        journal = Journal(folder)
        journal.append(evaluated(2, {"val/loss": 0.25}))
        wait_for(lambda: "t0001 leads with val/loss 0.25 " in file.read_text())
        journal.append(SweepClosed(status="finished", detail="", findings=None, paused={}))
        journal.close()
        process.finish()
        assert process.wait() is None
    assert file.read_text() == render(journal.state) and not has_live_report(folder)


def test_a_killed_driver_leaves_a_report_that_says_so(tmp_path):
    folder = invent(tmp_path).folder
    driver = """
import time
from latebloom.results.report.process import ReportProcess
from latebloom.storage.lease import Lease
from latebloom.storage.store import Store
with Lease(Store("s")), ReportProcess(Store("s")):
    time.sleep(200)
"""
    with Command("-c", driver, cwd=tmp_path, program=[sys.executable]) as command:
        wait_for(lambda: has_live_report(folder))
        time.sleep(0.6)  # for the command's watcher to have seen the child
        command.process.send_signal(signal.SIGKILL)
        command.finish()
    assert "Interrupted. 1 trial: 1 interrupted." in (tmp_path / "s/report.html").read_text()


def test_a_report_that_is_not_written_is_said_to_be_out_of_date(tmp_path):
    before = set(psutil.Process().children())
    with ReportProcess(Store(tmp_path)) as process:
        (child,) = set(psutil.Process().children()) - before
        child.kill()
        process.finish()
        assert process.wait() == f"{tmp_path}/report.html is not up to date. `latebloom report` writes it."


def test_the_file_reloads_keeps_what_was_opened_warns_when_overdue_and_stops_at_the_end(tmp_path, page):
    state = invented(tmp_path, 12, 1, bowl)
    add(state, SweepOpened, id="x", sweep=state.sweep, task={}, environment={})  # It is extended.
    write_report(state, rewritten_within=10)
    page.clock.install()
    page.goto((tmp_path / "report.html").as_uri())
    assert page.inner_text("#status").startswith("Running.") and " s ago" in page.inner_text("#live")
    assert page.locator("#stale").is_hidden() and page.locator("#copy").is_hidden()
    page.click("#more-trials summary")
    with page.expect_event("load"):
        page.clock.fast_forward("10:00")
    assert page.locator("#more-trials table").is_visible() and page.locator("#stale").is_visible()

    add(state, SweepClosed, status="finished", detail="", findings=None, paused={})
    write_report(state)
    page.locator("#status", has_text="Finished.").wait_for()
    assert page.locator("script, #live, meta[http-equiv=refresh]").count() == 0

"""One browser that cannot leave loopback, and one finished sweep full of hostile text."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlparse

import pytest

PROJECT = Path(__file__).with_name("odd_project")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def links_in(output):
    """Of `latebloom ui`, by what they show."""
    return dict(re.findall(r"^  (\w+): +(http\S+)$", output, re.MULTILINE))


def ranked_rows(page, pattern=r"^t\d{4}"):
    """The names in MLflow's table, from the top."""
    links = page.locator(".ag-row a").filter(has_text=re.compile(pattern))
    links.first.wait_for()
    return [link.inner_text() for link in sorted(links.all(), key=lambda link: link.bounding_box()["y"])]


def mlflow_column(page, column):
    """Its cells, from the top. Those beyond the right edge are not drawn."""
    cells = page.locator(f".ag-row [col-id='{column}']")
    cells.first.wait_for()
    return [cell.inner_text().strip() for cell in sorted(cells.all(), key=lambda cell: cell.bounding_box()["y"])]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def page(browser):
    """`page.blocked` lists what it tried to fetch from elsewhere."""
    with browser.new_context(viewport={"width": 1500, "height": 1000}) as context:
        page = context.new_page()
        page.blocked = []

        def block(route):
            page.blocked.append(route.request.url)
            route.abort()

        context.route(lambda url: url.startswith("http") and urlparse(url).hostname != "127.0.0.1", block)
        page.set_default_timeout(90_000)
        yield page


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """Ten trials with pauses, a failure, a baseline and two confirmed finalists. MLflow has not heard of it."""
    # Every test run loads this file, and most need none of these.
    import latebloom as lb
    from latebloom.results.report.page import write_report
    from latebloom.storage.events import SweepClosed, SweepOpened
    from latebloom.storage.journal import Journal
    from support.searches import search_locally

    dir = tmp_path_factory.mktemp("hostile")
    shutil.copytree(PROJECT, dir / "project")
    text = '<img src=x onerror="window.hacked=1"> **b** [l](x) </svg></title>'
    sweep = lb.Sweep(
        name="<i>größe & \"co\" 'x'",
        task=f"{dir}/project/odd_tasks.py:Hostile",
        metric=f"val/{text}",
        params={"lr": {"choice": [0.001, 0.003, 0.01, 0.03, 0.1, 0.5]}, "<u>word": {"choice": [text, "plain"]}},
        loop={"epochs": 9},
        search={"trials": 10, "first": [{"lr": 0.1}, {"lr": 0.5}], "confirm": {"top": 2, "seeds": 2}},
        tracking={"model": False},
    )
    state = search_locally(dir, sweep).state
    journal = Journal(state.folder)
    environment = replace(state.environment, arguments=["sweep.yaml", f"params.note={text}"])
    journal.append(SweepOpened(id=state.id, sweep=state.sweep, task=state.task, environment=environment))
    journal.append(SweepClosed(status="finished", detail="", findings=None, paused={}))
    journal.close()
    assert write_report(journal.state) is None
    return SimpleNamespace(dir=dir, name=sweep.name, text=text, state=journal.state, result=lb.load(sweep.name, dir))

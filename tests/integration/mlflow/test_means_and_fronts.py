"""Averaged trials and a front, as MLflow and the report show them."""

import pytest
from bs4 import BeautifulSoup
from torch import nn

import latebloom as lb
from latebloom.results.report.page import render
from support.searches import search_locally, sweep_of
from support.tasks import Line
from support.tracking import synced

pytestmark = pytest.mark.slow


class Wide(Line):
    def model(self, hp):
        return nn.Sequential(nn.Linear(4, hp.width), nn.ReLU(), nn.Linear(hp.width, 1))


def test_a_mean_and_its_members_each_have_a_run_and_the_front_is_marked(tmp_path):
    sweep = sweep_of(
        {"lr": {"grid": [1e-5, 0.1]}, "width": {"grid": [2, 16]}},
        epochs=4,
        task=Wide,
        objectives={"val/loss": "min", "parameters": "min"},
        search={"average_over": {"loop.seed": [1, 2]}},
        tracking={"model": False},
    )
    search_locally(tmp_path, sweep, workers=2)
    result = lb.load("s", tmp_path)
    sync = synced(tmp_path)
    runs = {run.info.run_name: run.data for run in sync.client.search_runs([sync.experiment_id])}

    assert not sync.warnings
    assert len(runs) == 1 + 4 * 3
    for trial in result.trials:
        mean = runs[trial.name]
        assert (mean.tags["role"], mean.tags["front"]) == ("trial", str(trial in result.front).lower())
        assert mean.metrics["best/val/loss"] == trial.best_value
        assert mean.metrics["best/parameters"] == 6 * trial.params["width"] + 1
        members = [runs[member.name] for member in trial.members]
        assert [(data.tags["member_of"], data.params["loop.seed"]) for data in members] == [
            (trial.name, "1"),
            (trial.name, "2"),
        ]
        assert mean.metrics["val/loss"] == pytest.approx(sum(data.metrics["val/loss"] for data in members) / 2)
    assert [name for name, data in runs.items() if data.tags["winner"] == "true"] == [result.best.name]

    section = BeautifulSoup(render(result._state), "html.parser").find(id="front")
    assert [row.td.text for row in section.select("tr")[1:]] == [trial.name for trial in result.front]
    assert len(result.front) == 2
    assert section.svg

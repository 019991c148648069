"""The commands, given a ladder's name. tests/integration/ray/test_ladder.py has `run`, `stop` and MLflow."""

import json
from urllib.parse import unquote

import pytest
from bs4 import BeautifulSoup

import latebloom as lb
from latebloom.cli.check import check
from latebloom.cli.housekeeping import delete, list_sweeps
from latebloom.cli.results import evaluate, status
from latebloom.cli.slurm_job import _advanced, _progress
from latebloom.cli.steering import add
from latebloom.cli.ui import report
from latebloom.config.sweep_file import read_sweep
from latebloom.storage.store import Store
from support.file_searches import working_in
from support.ladders import bowl_ladder, climb, wide_ladder
from support.searches import search_locally, sweep_of

pytestmark = pytest.mark.slow


def printed_json(capsys, command, *arguments, **options):
    capsys.readouterr()
    command(*arguments, **options, as_json=True)
    return json.loads(capsys.readouterr().out)


def test_status_list_and_eval_tell_of_the_target(tmp_path, capsys):
    result = climb(tmp_path, wide_ladder())
    dir = str(tmp_path)
    data = printed_json(capsys, status, "l", dir)
    assert (data["status"], data["best"]["params"]["width"]) == ("finished", 32)
    assert [step["best_value"] for step in data["steps"]] == [step.best.best_value for step in result.steps]
    assert [trial["sweep"] for trial in data["trials"]] == [
        "l-target",
        *sorted(4 * [s.name for s in result.steps])[::-1],
    ]
    listed = {sweep["name"]: sweep for sweep in printed_json(capsys, list_sweeps, dir)["sweeps"]}
    assert (listed["l"]["trials"], listed["l"]["best_value"]) == (13, result.best.best_value)
    scored = printed_json(capsys, evaluate, "l", dir=dir)
    assert scored["metrics"]["val/loss"] == pytest.approx(result.best.best_value)
    with pytest.raises(lb.InputError, match=r"l is a ladder\. Name one of its sweeps: l-step1, "):
        add("l", ["lr=0.1"], dir)


def test_delete_takes_all_its_sweeps_and_no_other(tmp_path):
    climb(tmp_path, bowl_ladder(widths=(16, 32), target=64))
    before = _progress(Store(tmp_path / "l"))
    climb(tmp_path, bowl_ladder(widths=(16, 32), target=128))
    assert _advanced(before, _progress(Store(tmp_path / "l")))  # or Slurm's job would not be requeued
    search_locally(tmp_path, read_sweep(sweep_of(epochs=1, search={"trials": 1}), ["name=l-step7"]))
    delete("l", str(tmp_path), yes=True, keep_mlflow=True)
    assert [folder.name for folder in tmp_path.iterdir()] == ["l-step7"]


def test_the_report_has_the_outcome_and_its_links_lead_to_each_sweeps(tmp_path):
    name = "<b>a $x$ #1"
    result = climb(tmp_path, bowl_ladder(name=name))
    report(name, str(tmp_path))
    page = BeautifulSoup((tmp_path / name / "report.html").read_text(), "html.parser")
    assert (page.h1.text, page.find(id="verdict").text, page.h1.b) == (name, result.verdict, None)
    drawn = {title.text for title in page.select("#forecast title")}
    assert f"target: {result.best.best_value:.4g}" in drawn and f"forecast: {result.forecast.value:.4g}" in drawn
    assert {f"step {n}: {step.best.best_value:.4g}" for n, step in enumerate(result.steps, 1)} <= drawn
    assert page.find("img")["id"] == "transfer" and page.find(id="live") is None
    assert [(tmp_path / name / unquote(link["href"])).is_file() for link in page.find_all("a")] == [True] * 4


def test_an_edit_between_two_steps_reaches_neither_and_is_noticed_on_the_next_run(tmp_path, monkeypatch, capsys):
    code = "def train(trial):\n    return (trial.params['lr'] - 0.5) ** 2 + 1 / trial.params['width']\n"
    (tmp_path / "own.py").write_text(code)
    (tmp_path / "l.yaml").write_text(
        "task: own.py:train\nparams: {lr: {grid: [0.25, 0.5, 0.75]}}\n"
        "ladder: {steps: [{width: 2}, {width: 4}], target: {width: 8}}\n"
    )

    def edit(run, messages):
        (tmp_path / "own.py").write_text(code.replace("1 /", "100 /"))
        return messages

    with working_in(tmp_path, monkeypatch):
        check("l.yaml")
        said = capsys.readouterr().out
        assert "l-step2: width=4 (size 4; 3 trials; 46% of the compute)" in said
        assert "l-step1 is valid" in said
    with working_in(tmp_path, monkeypatch):
        result = climb(tmp_path / "runs", read_sweep("l.yaml"), intercept=edit)
        assert [sweep.best.best_value for sweep in [*result.steps, result.target]] == [0.5, 0.25, 0.125]
        with pytest.raises(lb.InputError, match=r"own\.py changed"):
            climb(tmp_path / "runs", read_sweep("l.yaml"))

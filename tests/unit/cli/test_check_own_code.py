"""`check` on functions and commands, and the starters of each kind."""

import pytest

import latebloom as lb
from latebloom.cli.check import check
from latebloom.cli.starter import init
from latebloom.errors import SearchError
from support.file_searches import working_in


@pytest.fixture
def project(tmp_path, monkeypatch):
    with working_in(tmp_path, monkeypatch):
        yield tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "said"), [("loop", "left its next result the same"), ("script", "Pausing: by restart")]
)
def test_a_starter_passes_and_says_how_it_is_paused(project, capsys, kind, said):
    init(kind=kind)
    check("sweep.yaml")
    output = capsys.readouterr().out
    assert said in output and "Warning" not in output
    assert {path.name for path in project.iterdir()} - {"__pycache__"} == {"train.py", "sweep.yaml"}


def test_an_unknown_kind_is_refused(project):
    with pytest.raises(lb.InputError, match='Did you mean "lightning"'):
        init(kind="lightening")


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("print('a last word'); exit(3)", "status 3(.|\n)*a last word"),
        ("import time; print('a last word'); time.sleep(100)", "hung(.|\n)*a last word"),
        ("print('a last word')", "No line of its output matched(.|\n)*a last word"),
    ],
)
@pytest.mark.slow
def test_it_finds_a_script_that_gives_no_result(project, code, said):
    (project / "script.py").write_text(code)
    (project / "sweep.yaml").write_text("command: [python, script.py]\nmetrics: {loss: 'loss (.+)'}")
    with pytest.raises(SearchError, match=said):
        check("sweep.yaml", ["search.timeout=1"])


@pytest.mark.parametrize(
    ("start", "said"), [("0", "A pause changes the trial"), ("time.time()", "Two runs of one trial gave")]
)
def test_it_finds_state_that_a_pause_loses(project, capsys, start, said):
    (project / "loop.py").write_text(
        f"import time\ndef train(trial):\n    steps = {start}\n    for _ in trial.epochs(kept={{}}):\n"
        "        steps += 1\n        trial.report(steps)"
    )
    (project / "sweep.yaml").write_text("task: loop.py:train\nloop: {epochs: 4}")
    check("sweep.yaml")
    assert said in capsys.readouterr().out


def test_a_task_in_lower_case_still_needs_its_epochs(project):
    (project / "mine.py").write_text("from support.tasks import Line as line")
    (project / "sweep.yaml").write_text("task: mine.py:line")
    with pytest.raises(lb.InputError, match=r"loop\.epochs"):
        check("sweep.yaml")

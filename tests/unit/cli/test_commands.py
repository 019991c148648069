import json
import sys

import pytest

from support.checks import assert_whole
from support.commands import run, write_sweep
from support.searches import search_locally, sweep_of

WATCHED = """
import sys
from latebloom.cli.main import main
try:
    main()
finally:
    print("loaded:", sorted({"torch", "ray", "mlflow", "matplotlib"} & sys.modules.keys()))
"""


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--help"], 0, "replay"),
        (["status", "s", "--dir", "."], 0, "paused: "),
        (["status", "t", "--dir", "."], 2, 'no sweep "t"'),
        (["run", "bad.yaml"], 2, 'bad.yaml:2: loop.epoch: unknown key. Did you mean "epochs"?'),
        (["run", "groking"], 2, 'Did you mean "grokking"?'),
    ],
)
@pytest.mark.slow
def test_quick_commands_load_neither_torch_nor_ray(tmp_path, arguments, status, said):
    search_locally(tmp_path, sweep_of(search={"trials": 10}))
    (tmp_path / "bad.yaml").write_text("task: grokking\nloop: {epoch: 3}\n")
    got, output = run(*arguments, cwd=tmp_path, program=(sys.executable, "-c", WATCHED))
    assert (got, said in output, "loaded: []" in output, "Traceback" in output) == (status, True, True, False)


def test_status_as_json_ranks_the_trials(tmp_path):
    state = search_locally(tmp_path, sweep_of()).state
    data = json.loads(run("status", "s", "--dir", ".", "--json", cwd=tmp_path)[1])
    assert [trial["best_value"] for trial in data["trials"]] == sorted(t.best_value for t in state.trials.values())
    assert data["best"]["trial"] == data["trials"][0]["trial"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "said"),
    [
        ("import nowhere_to_be_found", "sweep.yaml:2: task: task.py does not import: ModuleNotFoundError"),
        ("def Troubled(notes):\n    open('ran', 'w')", "sweep.yaml:2: task: Troubled takes no trial before notes"),
        ("class Troubled: ...", "sweep.yaml:2: task: Troubled is not a subclass of lb.Task"),
        (
            "from latebloom.trainables.grokking import Grokking\nclass Troubled(Grokking):\n"
            "    def __init__(self, notes): ...",
            'sweep.yaml:4: params.dropuot: unknown key. Did you mean "dropout"?',
        ),
    ],
    ids=["import", "no trial", "not a task", "misspelt parameter"],
)
def test_a_bad_task_is_refused_before_anything_starts(tmp_path, task, said):
    write_sweep(tmp_path, "dropuot: 0.1")
    (tmp_path / "task.py").write_text(task)
    status, output = run("run", "sweep.yaml", cwd=tmp_path)
    assert (status, said in output, "Traceback" in output) == (2, True, False)
    assert not (tmp_path / "runs").exists() and not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_init_check_train_and_eval_agree(tmp_path):
    folder = tmp_path / "my wörk"
    assert run("init", folder, cwd=tmp_path)[0] == 0
    assert run("init", folder, cwd=tmp_path)[0] == 2
    status, output = run("check", "sweep.yaml", cwd=folder)
    assert status == 0 and "2,100 train, 450 val, 450 test" in output and "1,056 steps" in output
    assert run("train", "sweep.yaml", "loop.epochs=3", "params.lr=0.01", cwd=folder)[0] == 0
    (row,) = assert_whole(folder / "runs", "starter-train")
    assert row["params/lr"] == 0.01 and (folder / "runs/starter-train/trials/t0001/log.csv").exists()
    assert "train pass of 33 steps, data_exhausted" in (folder / "runs/starter-train/trials/t0001/log.txt").read_text()
    (folder / "task.py").unlink()  # The record keeps the task's source.
    scored = json.loads(run("eval", "starter-train", "loop.eval_batch_size=7", "--json", cwd=folder)[1])
    assert scored["metrics"]["val/loss"] == pytest.approx(row["best_value"], rel=1e-5)

"""A command as the task: its arguments, its output, its process tree, and what goes wrong."""

import json
import random
import sys
import textwrap

import psutil
import pytest

import latebloom as lb
from latebloom.config.command import read_command
from latebloom.errors import SearchError
from latebloom.search.dry_run import validated
from latebloom.storage.trial_logs import MOST_PRINTED_BYTES
from latebloom.worker.own_code.metric_patterns import MetricPattern, NoNumber
from latebloom.worker.own_code.script_files import first_imports, script_sources
from support.commands import wait_for
from support.file_searches import search_with_sources
from support.own_code import log_of, only_trial, own_sweep, search_script, values, was_resumed
from support.wandb_files import imported

LOSS = {"val/loss": r"loss (\S+)"}
ODD = ["a b", "it's", '"; touch owned; "', "$(touch owned)", "`x`", "*", "-n", "", "é\n\\", "{seed}", "a=b"]


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_value_stays_one_argument(project):
    code = """
    import json, sys
    open(sys.argv[1] + "/arguments.json", "w").write(json.dumps(sys.argv[2:]))
    print("loss 1")
    """
    params = {"text": {"grid": ODD}, "net.depth": 2}
    keys = {"arguments": ["{folder}", "{name}"], "flags": "--{key} {value}", "metrics": LOSS}
    for trial in search_script(project, code, params, **keys).trials:
        arguments = json.loads((project / "runs/s/trials" / trial.name / "files/arguments.json").read_text())
        assert arguments == [trial.name, "--text", trial.params["text"], "--net.depth", "2"]
    assert not (project / "owned").exists()


def test_a_script_in_another_language_is_pruned_while_it_runs(project):
    (project / "run.sh").write_text('for n in 1 2 3 4 5 6; do echo "loss $1"; sleep $2; done; touch "ended $1"')
    params = {"case": {"grid": [{"loss": 1, "wait": 0}, {"loss": 2, "wait": 100}]}}
    sweep = own_sweep(["sh", "run.sh"], params, 6, {"scheduler": "asha"}, flags="{value}", metrics=LOSS)
    result = search_with_sources(project, sweep)
    assert [(trial.reason, values(trial)) for trial in result.trials] == [("max_epochs", [1] * 6), ("pruned", [2])]
    assert [path.name for path in project.glob("ended*")] == ["ended 1"]
    assert result.best._trial.command_line == "sh run.sh 1 0"


@pytest.mark.parametrize("order", [("train", "val", "acc"), ("val", "acc", "train"), ("acc", "train", "val")])
@pytest.mark.slow
def test_values_on_separate_lines_stay_with_their_epoch(project, order):
    code = f"""
    import time
    for epoch in range(1, 5):
        for name in {order}:
            print(f"\\x1b[1m{{name}}\\x1b[0m 0\\r{{name}} {{epoch}}")
            time.sleep(0.03)
    """
    metrics = {name: rf"{name} (\d+)" for name in order}
    best = search_script(project, code, epochs=4, metrics=metrics, metric="val").best
    assert [values(best, name) for name in order] == [[1, 2, 3, 4]] * 3


def test_without_epochs_the_last_value_counts(project):
    best = search_script(project, "print('loss 1\\nloss 3')\nprint('loss 2', end='')", metrics=LOSS).best
    assert (values(best), best.reason) == ([2], "max_epochs")
    with pytest.raises(lb.InputError, match="without it the last"):
        search_with_sources(project, own_sweep(["python", "script.py"], epochs=3, metrics=LOSS))


def test_a_script_that_gives_more_or_fewer_values_than_epochs(project):
    code = "import sys\nfor n in range(int(sys.argv[1])): print('loss', 9 - n)"
    result = search_script(project, code, {"count": {"grid": [2, 50]}}, 3, flags="{value}", metrics=LOSS)
    assert [(trial.reason, values(trial)) for trial in result.trials] == [
        ("max_epochs", [9, 8, 7]),
        ("finished", [9, 8]),
    ]
    assert any("more than 3 times" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("code", "said", "logged"),
    [
        ("print('loss 1'); print('a last word'); exit(3)", "exited with status 3: a last word", "a last word"),
        ("print('loss 1\\nloss 1'); 1 / 0", "ZeroDivisionError", 'script.py", line 1'),
        ("import os; os.kill(os.getpid(), 9)", "signal 9", "It printed nothing"),
        ("print('cost 1')", r"No line of its output matched 'loss (\S+)'", "cost 1"),
        ("print('loss 0,5')", 'caught "0,5", which is no number', "loss 0,5"),
        ("import time; print('waiting'); time.sleep(100)", "hung: it reported nothing in 1 s", "waiting"),
        ("input()", "EOFError", "EOFError"),
    ],
)
@pytest.mark.slow
def test_a_script_that_fails_ends_its_trial_with_the_reason_and_its_last_lines(project, code, said, logged):
    with pytest.raises(SearchError):
        search_script(project, code, epochs=2, metrics=LOSS, search={"timeout": 1})
    assert only_trial(project).reason == "error" and said in only_trial(project).detail
    assert logged in log_of(project).partition("It printed: ---")[0]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["python", "scrip.py"], 'Did you mean "script.py"'),
        (["python script.py"], "no shell splits it"),
        (["script.py"], "Put its interpreter before it"),
        (["no-such-program"], "must be on the PATH"),
    ],
)
def test_a_command_that_cannot_start_is_refused(project, command, said):
    (project / "script.py").write_text("")
    with pytest.raises(lb.InputError, match=said):
        search_with_sources(project, own_sweep(command))


FAMILY = """
import os, signal, subprocess, sys, time
deaf = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(); time.sleep(100)"
child = subprocess.Popen([sys.executable, "-c", deaf], start_new_session=True, stdout=subprocess.PIPE)
child.stdout.readline()
orphan = subprocess.run("setsid sleep 100 >/dev/null 2>&1 & echo $!", shell=True, stdout=subprocess.PIPE).stdout
open("pids", "w").write(f"{os.getpid()} {child.pid} {orphan.decode()}")
print("loss 1")
time.sleep(float(sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0, 100], ids=["it ends", "it is stopped"])
def test_nothing_of_a_command_outlives_its_trial(project, seconds):
    search_script(project, FAMILY, epochs=2, arguments=[seconds], metrics=LOSS, loop={"stop": {"target": seconds}})
    pids = (project / "pids").read_text().split()
    assert len(pids) == 3 and all(map(is_gone, pids))


@pytest.mark.slow
def test_nothing_of_a_command_outlives_a_killed_driver(project):
    (project / "script.py").write_text(FAMILY)
    (project / "sweep.yaml").write_text("command: [python, script.py, 100]\nmetrics: {loss: 'loss (.+)'}")
    driver = psutil.Popen([sys.executable, "-m", "latebloom", "check", "sweep.yaml"])
    pids = wait_for(lambda: (project / "pids").exists() and (project / "pids").read_text().split(), 100)
    pids += [child.pid for child in driver.children(recursive=True)]
    driver.kill()
    assert driver.wait(30) == -9
    assert wait_for(lambda: all(map(is_gone, pids)), 30)


@pytest.mark.slow
@pytest.mark.parametrize("line", ["'x' * 100 + '\\n'", "'x' * 10_000"], ids=["lines", "one line"])
def test_a_flood_of_output_is_bounded_and_hides_no_metric(project, line):
    code = f"""
    import sys
    print("first words")
    for n in range(30):
        sys.stdout.write(({line}) * (10**6 // len({line})))
    print("\\nloss 1\\nlast words")
    """
    assert search_script(project, code, metrics=LOSS).best.best_value == 1
    log = log_of(project)
    assert len(log) < MOST_PRINTED_BYTES + 1000 and "first words" in log and log.endswith("last words\n")


def test_a_script_is_seeded_and_its_own_processes_are_not_seeded_alike(project):
    code = """
    import random, subprocess, sys
    draw = [sys.executable, "-c", "import random; print(random.random())"]
    assert subprocess.check_output(draw) != subprocess.check_output(draw)
    print("loss", random.random())
    """
    (project / "script.py").write_text(textwrap.dedent(code))
    for name, command in {"forked": ["python", "script.py"], "started": ["env", "python", "script.py"]}.items():
        sweep = own_sweep(command, metrics=LOSS, loop={"seed": 7}, name=name)
        assert search_with_sources(project, sweep).best.best_value == random.Random(7).random()


def test_a_forked_script_runs_as_python_would_run_it(project):
    (project / "code").mkdir()
    (project / "code/beside.py").write_text("VALUE = 4")
    (project / "code/main.py").write_text(
        "import atexit, os, sys, threading, time\nimport beside\n"
        "assert __name__ == '__main__' and sys.argv[1:] == ['-x'] and os.path.isfile('code/main.py')\n"
        "left_open = open('left_open', 'w')\nleft_open.write('flushed')\n"
        "atexit.register(print, 'loss', beside.VALUE)\n"
        "threading.Thread(target=lambda: (time.sleep(0.1), print('loss 5'))).start()"
    )
    sweep = own_sweep(["python", "code/main.py", "-x"], epochs=2, metrics=LOSS)
    assert values(search_with_sources(project, sweep).best) == [5, 4]
    assert (project / "left_open").read_text() == "flushed"
    (project / "code/beside.py").write_text("VALUE = 3")
    with pytest.raises(lb.InputError, match=r"code/beside\.py changed"):
        search_with_sources(project, sweep)


def test_an_edit_during_the_search_draws_a_warning(project):
    code = "open(__file__, 'a').write('\\nx = 1')\nprint('loss 1')"
    result = search_script(project, code, {"x": {"grid": [1, 2]}}, metrics=LOSS)
    assert any("script.py changed while the search ran" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("code", "imports"),
    [
        ("import os, torch\nfrom numpy import pi\nprint()\nimport scipy", ["import torch", "from numpy import pi"]),
        ("import os\nos.environ['HF_HOME'] = 'x'\nimport transformers", []),
        ("import numpy\nimport comet_ml\nimport torch", ["import numpy"]),
        ("import mine\nimport torch", ["import yaml"]),
    ],
)
def test_only_the_imports_that_nothing_can_have_changed_are_done_ahead(project, code, imports):
    (project / "script.py").write_text(code)
    (project / "mine.py").write_text("import yaml\nload_dotenv()")
    assert first_imports(read_command(["python", "script.py"], "", {}, {}), project) == imports


OWN_TRIAL = """
import latebloom as lb
import torch

trial = lb.current_trial(epochs=8, lr=0.1, width=3)
model = torch.nn.Sequential(torch.nn.Linear(trial.params.width, 1), torch.nn.Dropout(0.2))
optimizer = torch.optim.Adam(model.parameters(), trial.params.lr)
for epoch in trial.epochs(model=model, optimizer=optimizer):
    optimizer.zero_grad()
    loss = model(torch.randn(8, trial.params.width)).square().mean()
    loss.backward()
    optimizer.step()
    print("epoch", epoch)
    trial.report({"val/loss": loss})
"""


@pytest.mark.slow
def test_a_script_with_the_trials_epochs_is_paused_bit_for_bit(project):
    keys = {"params": {"lr": {"grid": [0.3, 0.001, 0.1, 0.01]}}, "epochs": 8, "metrics": {"number": r"epoch (\d+)"}}
    keys["metric"] = "val/loss"
    paused = search_script(project, OWN_TRIAL, search={"scheduler": "promote"}, **keys)
    whole = {trial.name: trial for trial in search_script(project, OWN_TRIAL, name="whole", **keys).trials}
    assert was_resumed(paused) and paused._state.pausing == "checkpoint"
    for trial in paused.trials:
        assert values(trial) == values(whole[trial.name])[: trial.epochs]
        assert values(trial, "number") == list(range(1, trial.epochs + 1))
        assert log_of(project, trial.name).count("\nepoch ") == trial.epochs
    with pytest.raises(lb.InputError, match="only the script can build its model"):
        paused.best.load_model()


@pytest.mark.slow
def test_wandb_gives_the_values_and_takes_the_metrics(project):
    code = """
    import wandb

    wandb.login()
    run = wandb.init(project="mine", mode="online", config={"lr": 9, "net": {"width": 9, "depth": 3}, "size": 5})
    wandb.config.lr = 8
    wandb.config.update({"lr": 7})
    assert run.disabled and wandb.config.net == {"width": 2, "depth": 3} and wandb.config["a.b"] == 1
    for epoch in range(3):
        wandb.log({"batch": {"loss": epoch}, "words": "text"})
        run.log({"val/loss": wandb.config.lr * run.config.size - epoch})
    wandb.finish()
    """
    result = search_script(project, code, {"lr": {"grid": [1, 2]}, "net": {"width": 2}, "a.b": 1}, 3, flags="")
    assert [values(trial) for trial in result.trials] == [[5, 4, 3], [10, 9, 8]]
    assert values(result.best, "batch.loss") == [0, 1, 2]
    code = "import wandb\nwandb.init().summary['val/loss'] = 6"
    assert search_script(project, code, name="summary").best.best_value == 6


@pytest.mark.slow
def test_an_imported_wandb_sweep_runs_its_script_unchanged(project):
    early_terminate = {"type": "hyperband", "min_iter": 2}
    metric = {"name": "score", "goal": "maximize"}
    parameters = {"x": {"values": [1, 3, 2]}, "net": {"parameters": {"width": {"value": 10}}}}
    sweep, _ = imported(project, method="grid", metric=metric, parameters=parameters, early_terminate=early_terminate)
    (project / "train.py").write_text(
        "import wandb\n"
        "config = wandb.init().config\n"
        "for step in (2, 1, 0):\n"
        "    wandb.log({'score': config.x * config.net['width'] + step})\n"
    )
    assert [trial.best_value for trial in search_with_sources(project, sweep).trials] == [30, 20, 10]


@pytest.mark.slow
def test_mlflow_calls_give_the_metrics_and_go_to_the_trial(project):
    code = """
    import mlflow

    mlflow.set_experiment("mine")
    with mlflow.start_run():
        mlflow.log_param("kind", "linear")
        for epoch in range(3):
            mlflow.log_metric("val/loss", 3 - epoch, step=100 * epoch)
            mlflow.log_metric("val/accuracy", epoch)
        mlflow.log_text("words", "notes.txt")
    """
    best = search_script(project, code, epochs=3).best
    assert (values(best), values(best, "val/accuracy")) == ([3, 2, 1], [0, 1, 2])
    assert {name for logged in best._trial.logged for name in [*logged.params, *logged.artifacts]} == {
        *("kind", "notes.txt")
    }
    assert (project / "runs/s/trials/t0001/artifacts/notes.txt").read_text() == "words"
    assert not [*project.rglob("mlflow.db"), *project.rglob("mlruns")]


@pytest.mark.slow
def test_a_hydra_app_gets_each_value_with_its_type(project):
    (project / "own").mkdir()
    (project / "own/config.yaml").write_text("net: {sizes: [1], name: x}\nrate: 0")
    code = """
    import json, hydra, logging
    from omegaconf import OmegaConf

    @hydra.main(config_path="own", config_name="config", version_base=None)
    def main(config):
        open("seen.jsonl", "a").write(json.dumps(OmegaConf.to_container(config)) + "\\n")
        logging.getLogger(__name__).info("loss %s", config.rate)

    main()
    """
    names = ["plain", "a,b [c]", "it's", "true", "1", "x=y\\"]
    params = {"net": {"sizes": [2, 3], "name": {"grid": names}}, "rate": 1e-5}
    result = search_script(project, code, params, flags="{key}={value}", metrics=LOSS)
    seen = [json.loads(line) for line in (project / "seen.jsonl").read_text().splitlines()]
    assert seen == [{"net": {"sizes": [2, 3], "name": name}, "rate": 1e-5} for name in names]
    assert result.best.best_value == 1e-5 and "own/config.yaml" in result._state.task.sources
    assert (project / "runs/s/trials/t0002/files/script.log").exists() and not (project / "outputs").exists()


def test_the_files_that_a_command_uses_are_its_sources(project):
    files = {
        "run.sh": "# not notes.py\npython train.py --config='given.yaml'",
        "train.py": "exec(open('more.py').read())\nopen('read.yaml')\nopen('out.yaml', 'w')  # 'notes.yaml'",
        **dict.fromkeys(["more.py", "given.yaml", "read.yaml", "out.yaml", "notes.py", "notes.yaml"], ""),
    }
    for name, text in files.items():
        (project / name).write_text(text)
    assert set(script_sources(read_command(["sh", "run.sh"], "", {}, {}), project)) == set(list(files)[:5])


@pytest.mark.parametrize(
    ("pattern", "line", "value"),
    [
        (r"loss ([\d.]+)", "loss 1.2e-01", 0.12),
        (r"loss ([\d.]+),", "loss 3e-05, lr 1", 3e-5),
        (r"loss (\d+)", "loss 0.35", 0.35),
        (r"(?:val|dev) loss ([\d.]+) \(all\)", "val loss -0.5 (all)", -0.5),
        (r"(?:val loss ([\d.]+)) \(all\)", "train loss -0.5 (all)", None),
        (r"\((?P<loss>[\d.]+)\)", "(inf)", float("inf")),
        (r"loss ([\d.]+)", "loss info", None),
        (r"loss (\S+)", "loss 3.2810, lr 1", 3.281),
        (r"acc (\S+)", "acc 9.5%.", 9.5),
    ],
)
def test_a_pattern_reads_the_whole_number_that_it_points_at(pattern, line, value):
    assert MetricPattern(pattern).read(line) == value


@pytest.mark.parametrize("text", ["1,234.5", "0,35", "5ms", "tensor(0.5)", "..."])
def test_what_may_be_another_number_is_not_guessed(text):
    with pytest.raises(NoNumber):
        MetricPattern(r"loss (\S+)").read(f"loss {text}")


@pytest.mark.parametrize(
    ("declared", "remedy"),
    [("type=bool", {"false": "--{key}="}), ("action='store_true'", {"true": "--{key}", "false": ""})],
)
def test_a_flag_that_argparse_would_misread_is_refused_with_a_remedy_that_works(project, declared, remedy):
    code = f"""
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--norm", {declared})
    print("loss", int(parser.parse_args().norm))
    """
    (project / "script.py").write_text(textwrap.dedent(code))
    params = {"norm": {"grid": [True, False]}}
    with pytest.raises(lb.InputError, match="--norm") as refusal:
        validated(own_sweep(["python", "script.py"], params, metrics=LOSS))
    assert json.dumps(remedy).replace('"true"', "true").replace('"false"', "false") in str(refusal.value)
    validated(own_sweep(["python", "script.py"], params, metrics=LOSS, flags=remedy))
    trials = search_script(project, code, params, metrics=LOSS, flags=remedy).trials
    assert [(trial.params["norm"], trial.best_value) for trial in trials] == [(False, 0), (True, 1)]


@pytest.mark.slow
def test_a_metric_in_a_progress_bar_is_named_as_the_cause(project):
    code = "for n in range(4): print(f'\\rloss {n}', end='')"
    result = search_script(project, code, {"x": {"grid": [1, 2]}}, 4, metrics=LOSS)
    assert any("after 1 value of val/loss, and loop.epochs is 4" in warning for warning in result.warnings)
    with pytest.raises(SearchError):
        search_script(project, f"{code}\nimport time; time.sleep(60)", name="t", metrics=LOSS, search={"timeout": 1})
    (trial,) = lb.load("t", project / "runs").trials
    assert "a line that has not ended" in trial.detail

"""Makes this folder's samples. Run it with the Python of an environment that has commit 2573fcb installed.

Each sample is stopped partway and archived. The same release then finishes it, which gives the expected numbers.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import mlflow
import torch
from ray import cloudpickle

import latebloom as lb

HERE = Path(__file__).absolute().parent
FROZEN_AT = Path("/tmp/latebloom-sample-frozenv1")
LATEBLOOM = [sys.executable, "-m", "latebloom"]
INPUT = [[1.0, 2.0, 3.0], [-0.5, 0.0, 0.25]]


def interrupt(command, stall_at):
    process = subprocess.Popen(command, env={**os.environ, "STALL_AT": stall_at})
    deadline = time.monotonic() + 300
    while not Path("stalled").exists():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.1)
    time.sleep(3)
    process.send_signal(signal.SIGINT)
    process.wait(300)
    Path("stalled").unlink()


def without_machine(entry):
    if entry.name.endswith((".lease", "__pycache__")):
        return None
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry


def summary(name):
    result = lb.load(name)
    trials = {}
    for trial in result.trials:
        curve = [[row["epoch"], row["val/loss"], row["val/noise"]] for row in trial.history]
        trials[trial.name] = {"params": trial.params, "state": trial.state, "reason": trial.reason, "curve": curve}
    finalists = {finalist.trial: finalist.values for finalist in result.finalists}
    return {"trials": trials, "finalists": finalists, "test": result.best.test}


def tuner_curves():
    client = mlflow.MlflowClient(f"sqlite:///{FROZEN_AT}/tuned/mlflow.db")
    curves = {}
    for run in client.search_runs([client.get_experiment_by_name("own").experiment_id], "tags.role = 'trial'"):
        history = client.get_metric_history(run.info.run_id, "val/loss")
        curves[run.data.params["lr"]] = sorted({(entry.step, entry.value) for entry in history})
    return curves


def freeze_trainable():
    """Tune pickles the class that `lb.trainable` makes, with the objects in it."""
    trainable = lb.trainable("released_task.py:Untyped", epochs=4, metric="val/loss")
    (HERE / "trainable.pkl").write_bytes(cloudpickle.dumps(trainable))


def main():
    shutil.copytree(HERE / "project", FROZEN_AT)
    os.chdir(FROZEN_AT)
    interrupt([*LATEBLOOM, "run", "sweep.yaml"], "t0013/1")
    for kind in ("Typed", "Untyped"):
        overrides = [f"task=released_task.py:{kind}", f"name={kind.lower()}", "params.gain=2.0", "loop.epochs=2"]
        subprocess.run([*LATEBLOOM, "train", "sweep.yaml", *overrides], check=True, timeout=300)
    freeze_trainable()
    interrupt([sys.executable, "tuner.py"], "0.02/4")
    for state in Path("tuned/own").glob("basic-variant-state-*"):  # It names Python's own folder, in a pickle.
        prefix = sys.base_prefix.encode()
        state.write_bytes(state.read_bytes().replace(prefix, b"/python".ljust(len(prefix), b"_")))
    with tarfile.open(HERE / "stored.tar.xz", "w:xz") as archive:
        for name in ("runs", "tuned"):
            archive.add(name, filter=without_machine)

    expected = {"interrupted": summary("sweep"), "input": INPUT}
    for name in ("typed", "untyped"):
        expected[name] = mlflow.pytorch.load_model(f"runs/{name}-train/model")(torch.tensor(INPUT)).tolist()
    subprocess.run([*LATEBLOOM, "run", "sweep.yaml"], check=True, timeout=300)
    subprocess.run([sys.executable, "tuner.py"], check=True, timeout=300)
    expected |= {"resumed": summary("sweep"), "tuner": tuner_curves()}
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n")

    sys.path.append(str(HERE.parents[1] / "support"))
    from public_surface import public_surface

    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in public_surface().items()]
    (HERE / "public_surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    shutil.rmtree(FROZEN_AT)


if __name__ == "__main__":
    main()

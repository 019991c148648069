"""Times `latebloom sync` of many trials into a new MLflow database, against another latebloom, interleaved.

python benchmarks/sync.py --against PYTHON [--trials 1000] [--repeats 3]
"""

import argparse
import json
import os
import random
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from overhead import EPOCHS, HERE, show, timed

NAME = "many"
SPACE = {"lr": {"loguniform": [1e-4, 1e-1]}, "weight_decay": {"loguniform": [1e-4, 1]}}
ONCE = ("opened", "baselines")
AT_THE_END = ("packaged", "tested", "closed")

Event = dict[str, Any]


def train_one(folder: Path, epochs: int, python: str) -> Path:
    """Returns the sweep's folder. The other latebloom writes it, so that both can read it."""
    sweep = {
        "name": NAME,
        "task": f"{HERE}/workload.py:Classify",
        "task_args": {"samples": 80},
        "params": {**SPACE, "batch_size": 16},
        "loop": {"epochs": epochs},
        "search": {"trials": 1},
    }
    (folder / "sweep.yaml").write_text(json.dumps(sweep))
    timed([python, "-m", "latebloom", "train", "sweep.yaml"], 1, folder)
    return folder / "runs" / f"{NAME}-train"


def multiply(original: Path, target: Path, trials: int) -> None:
    """A sweep of that many copies of the one trial, each with its own settings and scores. The first is the best."""
    lines = [line for file in sorted(original.glob("record/*.jsonl")) for line in file.read_text().splitlines()[1:]]
    events = [json.loads(line) for line in lines]
    opening = [event for event in events if event["kind"] in ONCE]
    sweep = opening[0]["sweep"]
    sweep["name"] = NAME
    sweep["params"] |= SPACE
    sweep["search"]["trials"] = trials
    course = [event for event in events if event["kind"] not in (*ONCE, *AT_THE_END)]
    files = [list(copy_of_trial(course, number)) for number in range(1, trials + 1)]
    files[0] = [opening[0], *files[0], *opening[1:]]
    files.append([{**event, "time": event["time"] + trials} for event in events if event["kind"] in AT_THE_END])

    (target / "record").mkdir(parents=True)
    for number, held in enumerate(files, 1):
        text = "".join(f"{json.dumps(line)}\n" for line in [{"format": 1, "events": len(held)}, *held])
        (target / "record" / f"{number:08d}.jsonl").write_text(text)
    shutil.copytree(original / "model", target / "model")
    for number in range(1, trials + 1):
        shutil.copytree(original / "trials/t0001", target / f"trials/t{number:04d}", copy_function=os.link)


def copy_of_trial(course: list[Event], number: int) -> Iterator[Event]:
    draws = random.Random(number)
    values = {"lr": 10 ** draws.uniform(-4, -1), "weight_decay": 10 ** draws.uniform(-4, 0)}
    factor = 1 if number == 1 else 1.01 + values["lr"] + draws.random() / 10
    for original in course:
        event = {**original, "trial": f"t{number:04d}", "time": original["time"] + number}
        if "params" in event:
            event["params"] = event["params"] | values
        if "point" in event:
            event["point"] = {f"params.{key}": value for key, value in values.items()}
        if "metrics" in event:
            scores = event["metrics"].items()
            event["metrics"] = {name: value * factor if "loss" in name else value for name, value in scores}
        yield event


def time_sync(original: Path, trials: int, python: str) -> tuple[float, list[int]]:
    """The seconds of the whole command, and how many runs, metrics and checkpoints it left in MLflow."""
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        folder = Path(scratch)
        multiply(original, folder / "runs" / NAME, trials)
        seconds = timed([python, "-m", "latebloom", "sync", NAME], trials, folder).seconds
        with closing(sqlite3.connect(folder / "runs/mlflow.db")) as database:
            rows = [database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in ("runs", "metrics")]
        return seconds, [*rows, len(list(folder.glob("runs/mlartifacts/*/*/artifacts/checkpoints/*/model.pt")))]


def sync(repeats: int, python: str, trials: int = 1000) -> None:
    for epochs in (1, EPOCHS):
        with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
            original = train_one(Path(scratch), epochs, python)
            contenders = {
                name: partial(time_sync, original, trials, each)
                for name, each in (("this", sys.executable), ("other", python))
            }
            ratios = []
            for repeat in range(repeats):
                seconds = {}
                counts = {}
                for name in reversed(contenders) if repeat % 2 else contenders:
                    seconds[name], counts[name] = contenders[name]()
                    print(f"  {name}: {trials} trials in {seconds[name]:.1f} s", flush=True)
                if counts["this"] != counts["other"]:
                    sys.exit(f"The two left different numbers of runs, metrics and checkpoints: {counts}.")
                ratios.append(seconds["other"] / seconds["this"])
        show(f"sync of {trials:,} {epochs}-epoch trials, times faster than the other", ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="PYTHON", required=True, help="one that imports the other latebloom")
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    sync(arguments.repeats, arguments.against, arguments.trials)


if __name__ == "__main__":
    main()

"""Whole searches over the same work as a task and as a function, and the wait between the trials of a script.

python benchmarks/own_code.py [--rounds 3]
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

HERE = Path(__file__).parent
SPACE = {"lr": {"loguniform": [1e-4, 1e-2]}, "weight_decay": 0.01, "batch_size": 16}
SCRIPT = """
import os, time

import torch

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.AdamW(model.parameters())
for epoch in range(4):
    optimizer.zero_grad()
    loss = model(torch.randn(16, 8)).square().mean()
    loss.backward()
    optimizer.step()
    if epoch == 0:
        begun = time.time()
    print("loss", loss.item())
with open(os.environ["BENCHMARK_LOG"], "a") as file:
    file.write(f"0 {begun} {time.time()}\\n")
"""


def search(keys: dict[str, object]) -> tuple[float, list[tuple[float, float]]]:
    """The seconds of the whole command, and the start and end of each stretch of training."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sweep.yaml").write_text(yaml.safe_dump(keys))
        Path(folder, "script.py").write_text(SCRIPT)
        log = Path(folder, "epochs.txt")
        begun = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "latebloom", "run", "sweep.yaml"],
            cwd=folder,
            env={**os.environ, "BENCHMARK_LOG": str(log)},
            check=True,
            capture_output=True,
            timeout=1800,
        )
        seconds = time.monotonic() - begun
        rows = [line.split() for line in log.read_text().splitlines()]
    return seconds, sorted((float(start), float(end)) for _, start, end in rows)


def function_over_task(scheduler: str, trials: int, is_reversed: bool) -> dict[str, float]:
    whole = {}
    per_epoch = {}
    for name in sorted(("Classify", "train"), reverse=is_reversed):
        whole[name], epochs = search(
            {
                "task": f"{HERE / 'workload.py'}:{name}",
                "params": SPACE,
                "loop": {"epochs": 32},
                "search": {"trials": trials, "scheduler": scheduler},
                "tracking": {"model": False},
            }
        )
        per_epoch[name] = (epochs[-1][1] - epochs[0][0]) / len(epochs)
    return {
        f"{scheduler}: function over task, whole command": whole["train"] / whole["Classify"],
        f"{scheduler}: function over task, per epoch after start-up": per_epoch["train"] / per_epoch["Classify"],
    }


def wait_between_trials(name: str, command: list[str]) -> dict[str, float]:
    """From one trial's last step to the end of the next one's first."""
    keys = {"command": command, "metrics": {"loss": r"loss (\S+)"}, "params": SPACE, "loop": {"epochs": 4}}
    _, trials = search({**keys, "search": {"trials": 8, "scheduler": "none", "concurrency": 1}})
    waits = [later[0] - earlier[1] for earlier, later in itertools.pairwise(trials)]
    return {f"seconds between trials, {name}": statistics.median(waits)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = []
    for number in range(parser.parse_args().rounds):
        figures = function_over_task("none", 16, number % 2 == 1) | function_over_task("promote", 64, number % 2 == 1)
        figures |= wait_between_trials("forked", ["python", "script.py"])
        figures |= wait_between_trials("new interpreter", ["env", "python", "script.py"])
        print(figures, flush=True)
        rounds.append(figures)
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()

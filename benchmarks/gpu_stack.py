"""64 grokking trials on one GPU: as one stack, one after another, and in four processes that share it.

    python benchmarks/gpu_stack.py [--epochs 3] [--device cpu] [--tiny]

Each way runs on latebloom's own worker, without Ray, MLflow or checkpoints, and is timed after a warm-up.
On a GPU the exit status is 1 if the stack is not 10 and 3 times as fast as the others.
"""

import argparse
import multiprocessing
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from latebloom.config.loop_settings import Goal
from latebloom.storage.events import Evaluated, WarningRaised
from latebloom.training.parallel import DistributedContext
from latebloom.worker.protocol import Advance, Close, Failed, ForLanes, Open
from latebloom.worker.task_loading import locate_task
from latebloom.worker.worker import Worker

TARGETS = {"one after another": 10, "in four processes": 3}
PARAMS = {"modulus": 31, "train_fraction": 0.6, "layers": 1, "width": 48, "operator_token": False}
TINY = {"modulus": 7, "width": 8}


def trials(arguments: argparse.Namespace) -> list[Open]:
    draws = np.random.default_rng(0)
    loop = {"epochs": arguments.epochs, "steps_per_epoch": 4 if arguments.tiny else 40, "eval_batch_size": 1024}
    opens = []
    for number in range(8 if arguments.tiny else 64):
        searched = {"lr": 4e-3 * 5 ** draws.random(), "weight_decay": 0.2 * 10 ** draws.random()}
        params = PARAMS | searched | (TINY if arguments.tiny else {})
        opens.append(Open(trial=f"t{number}", params=params, loop=loop, goal=Goal(metric="val/loss")))
    return opens


def train(worker: Worker, opens: list[Open], is_stacked: bool) -> None:
    commands = [(lane, each) for lane, one in enumerate(opens) for each in (one, Advance(one.loop["epochs"]), Close())]
    if not is_stacked:
        for _, command in commands:
            worker.handle(command)
        return
    worker.handle(ForLanes(tuple(commands)))
    while worker.lanes().has_work:
        worker.handle(ForLanes(()))


def seconds_for(opens: list[Open], device: str, is_stacked: bool, barrier: Any = None) -> float:
    messages: list[Any] = []
    reference = locate_task("latebloom.trainables.grokking:Grokking", {}, Path.cwd())
    with closing(Worker(reference, DistributedContext(device), messages.append, threading.Event(), False)) as worker:
        worker.prepare(1)
        train(worker, opens[:2], is_stacked)
        if barrier:
            barrier.wait(120)
        messages.clear()
        begun = time.perf_counter()
        train(worker, opens, is_stacked)
        seconds = time.perf_counter() - begun
    for message in messages:
        if isinstance(message, WarningRaised | Failed):
            print(message)
    if sum(isinstance(each, Evaluated) and each.epoch == opens[0].loop["epochs"] for each in messages) != len(opens):
        raise RuntimeError("not every trial reached its last epoch")
    return seconds


def in_processes(opens: list[Open], device: str, count: int) -> float:
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, spawn.Pool(count) as pool:
        barrier = manager.Barrier(count)
        return max(pool.starmap(seconds_for, [(opens[n::count], device, False, barrier) for n in range(count)], 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a few trials of a tiny model, and one process for four")
    arguments = parser.parse_args()
    opens = trials(arguments)
    stacked = seconds_for(opens, arguments.device, is_stacked=True)
    others = {
        "one after another": seconds_for(opens, arguments.device, is_stacked=False),
        "in four processes": in_processes(opens, arguments.device, 1 if arguments.tiny else 4),
    }
    print(f"{len(opens)} grokking trials as one stack: {stacked:.2f} s")
    for name, seconds in others.items():
        print(f"  {name}: {seconds:.2f} s, or {seconds / stacked:.1f} times as long (target {TARGETS[name]})")
    sys.exit(arguments.device != "cpu" and any(others[name] < TARGETS[name] * stacked for name in others))


if __name__ == "__main__":
    main()

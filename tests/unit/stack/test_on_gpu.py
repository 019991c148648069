"""A worker's stack on the accelerator, with nothing else of a search."""

import threading
from contextlib import closing
from pathlib import Path

import pytest

import latebloom as lb
from latebloom.config.loop_settings import Goal
from latebloom.storage.events import Evaluated
from latebloom.training.parallel import DistributedContext
from latebloom.worker.protocol import Advance, ForLanes, Open
from latebloom.worker.task_loading import locate_task
from latebloom.worker.worker import Worker
from support import stack_tasks as tasks

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


@pytest.mark.parametrize("task", [tasks.Blobs, tasks.Normed, tasks.Sgd])
def test_a_stack_on_the_device_gives_what_each_trial_would_alone(accelerator, task):
    trials = {
        f"t{seed}": (
            {"lr": 0.01 * (seed + 1), "weight_decay": 0.1 * seed, "momentum": 0.3 * seed, "batch_size": 8},
            {"epochs": 2, "seed": seed, "clip_norm": 0.5},
        )
        for seed in range(3)
    }
    opens = [Open(trial=name, params=one[0], loop=one[1], goal=Goal(metric="val/loss")) for name, one in trials.items()]
    messages = []
    reference = locate_task(task, {}, Path.cwd())
    with closing(Worker(reference, DistributedContext(accelerator), messages.append, threading.Event())) as worker:
        worker.prepare(1)
        worker.handle(ForLanes(tuple((lane, each) for lane, one in enumerate(opens) for each in (one, Advance(2)))))
        while worker.lanes().has_work:
            worker.handle(ForLanes(()))
        assert worker.lanes().stacker.member_steps == 3 * 18
    for name, (params, loop) in trials.items():
        rows = lb.fit(task(), params, callbacks=[lb.Statistics()], device=accelerator, **loop).history
        found = [each.metrics["val/loss"] for each in messages if isinstance(each, Evaluated) and each.trial == name]
        assert found == pytest.approx([row["val/loss"] for row in rows], abs=1e-4)

"""For `latebloom check`: times a few steps of sampled trials, alone and in stacks of several sizes."""

import threading
import time
from contextlib import closing
from dataclasses import dataclass

from latebloom.config.sweep import Sweep
from latebloom.samplers.base import TrialHistory
from latebloom.search.dry_run import DryRun
from latebloom.search.points import PointSource
from latebloom.storage.events import Evaluated, WarningRaised
from latebloom.training.parallel import DistributedContext
from latebloom.worker.protocol import Advance, Close, Command, ForLanes, Message, Open
from latebloom.worker.task_loading import TaskRef
from latebloom.worker.worker import Worker

_SIZES = (8, 32, 128)
_FEWEST_TRIALS = 4
_EPOCHS = 3  # The first has the steps that a member takes alone.
_MOST_STEPS = 24  # in each
_SECONDS = 10.0  # that the next size may be expected to take
_WORTHWHILE = 1.2
_NEARLY = 0.9  # of the best gain. A smaller stack gives the scheduler its results sooner.


@dataclass(frozen=True)
class StackGains:
    by_size: dict[int, float]  # how many times faster a training step is
    reasons: list[str]  # why trials trained alone

    @property
    def recommended(self) -> int | None:
        best = max(self.by_size.values(), default=0.0)
        return (
            min(size for size, gain in self.by_size.items() if gain >= _NEARLY * best) if best >= _WORTHWHILE else None
        )


def stack_advice(sweep: Sweep, reference: TaskRef, tried: DryRun) -> list[str]:
    is_set = sweep.search.stack > 1
    if sweep.resources.workers > 1 or not tried.metrics:
        return []
    gains = measure_gains(sweep, reference, tried)
    if gains is None:
        return (
            ["The gain of search.stack was not measured, as there are too few trials, or too slow."] if is_set else []
        )
    figures = ", ".join(f"{gain:.1f}x at {size}" for size, gain in gains.by_size.items())
    measured = f"Training steps in stacks, against one trial at a time: {figures}."
    lines = [f"Warning: {reason}" for reason in gains.reasons] if is_set else []
    if gains.recommended:
        return [f"{measured} Recommended: search.stack={gains.recommended}.", *lines]
    if is_set:
        return [*([measured] if figures else []), *lines, "Stacks gain nothing here. Remove search.stack."]
    why = " ".join(gains.reasons[:1]) or measured
    return [f"search.stack, which trains many trials as one model, would gain nothing, so leave it unset. {why}"]


def measure_gains(sweep: Sweep, reference: TaskRef, tried: DryRun) -> StackGains | None:
    opens = _sampled_trials(sweep, max(*_SIZES, sweep.search.stack), tried)
    steps = _EPOCHS * min(max(tried.steps // sweep.epochs, 1), _MOST_STEPS)
    seconds_each = steps * tried.step_seconds
    if len(opens) < _FEWEST_TRIALS or _FEWEST_TRIALS * seconds_each > _SECONDS:
        return None
    messages: list[Message] = []
    context = DistributedContext(tried.device)
    by_size: dict[int, float] = {}
    with closing(Worker(reference, context, messages.append, threading.Event(), in_search=False)) as worker:
        worker.prepare(sweep.resources.cpus)
        for command in opens[:_FEWEST_TRIALS]:
            for each in (command, Advance(_EPOCHS), Close()):
                worker.handle(each)
        alone = _step_seconds(messages)
        for size in sorted({min(size, len(opens)) for size in (*_SIZES, sweep.search.stack)} - {1}):
            if not alone or (by_size and size * seconds_each > _SECONDS):
                break
            begun = time.monotonic()
            before = len(messages)
            if not _train_stacked(worker, opens[:size], messages):
                continue
            stacked = _step_seconds(messages[before:])
            if both := alone.keys() & stacked.keys():
                by_size[size] = sum(alone[name] for name in both) / sum(stacked[name] for name in both)
            seconds_each = (time.monotonic() - begun) / size
        lone = list(worker.lanes().stacker.lone.values()) if alone else []
    said = [each.text for each in messages if isinstance(each, WarningRaised) and each.topic.startswith("stack/")]
    return StackGains(by_size, said or [f"Trials train alone, because {why}." for why in lone[:1]])


def _sampled_trials(sweep: Sweep, most: int, tried: DryRun) -> list[Open]:
    """Those that the search would begin with, cut short."""
    points = PointSource(sweep)
    history: list[TrialHistory] = []
    short = {
        "epochs": max(sweep.epochs, _EPOCHS),
        "steps_per_epoch": min(max(tried.steps // sweep.epochs, 1), _MOST_STEPS),
        "max_batches": {"val": 1, "full_train": 1},
        "max_steps": None,
        "stop": None,
        "eval_at_start": False,
        "eval_every": 1,
        "eval_growth": 1,
    }
    opens: list[Open] = []
    while len(opens) < most and points.left and (sampled := points.next(history)):
        history.append(TrialHistory(points.register(*sampled)))
        for number, member in enumerate(sweep.members or [{}], 1):
            given = sweep.configuration(sampled[0] | member)
            name = f"t{len(history):04d}" + (f"-m{number}" if member else "")
            opens.append(Open(trial=name, params=given["params"], loop=given["loop"] | short, goal=sweep.goal))
    return opens[:most]


def _train_stacked(worker: Worker, opens: list[Open], messages: list[Message]) -> bool:
    """Returns whether any step was taken in a stack."""
    lanes = worker.lanes()
    steps_before = lanes.stacker.stack_steps
    commands: list[tuple[int, Command]] = [
        (lane, each) for lane, command in enumerate(opens) for each in (command, Advance(_EPOCHS), Close())
    ]
    worker.handle(ForLanes(tuple(commands)))
    while lanes.has_work:
        worker.handle(ForLanes(()))
    return lanes.stacker.stack_steps > steps_before


def _step_seconds(messages: list[Message]) -> dict[str, float]:
    """By trial, in its fastest epoch."""
    fastest: dict[str, float] = {}
    for message in messages:
        if isinstance(message, Evaluated) and message.epoch > 1 and "steps_per_second" in message.metrics:
            seconds = 1 / message.metrics["steps_per_second"]
            fastest[message.trial] = min(seconds, fastest.get(message.trial, seconds))
    return fastest

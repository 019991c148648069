"""How fast one configuration trains under a TorchTrainer, with a given number of workers."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import ray

from latebloom.backends.ray.group import WorkerGroup
from latebloom.backends.ray.preflight import count_slots, workers_that_fit
from latebloom.config.loop_settings import Goal
from latebloom.config.sweep import Resources, Sweep
from latebloom.errors import InputError, SearchError
from latebloom.worker.protocol import Advance, Close, Command, Message, Open, WorkerHandle
from latebloom.worker.task_loading import TaskRef

_START_SECONDS = 900.0
_WINDOWS = 5  # that the time is cut into; their median is the figure
_LEAST_WINDOWS = 3
_PROBE_STEPS = 3
_TIMED_LOOP = {
    **dict.fromkeys(("max_steps", "max_seconds", "stop", "lr_drop", "activations")),
    "epochs": 1000,
    "eval_at_start": False,
    "eval_every": 1,
    "eval_growth": 1,
    "full_train": False,
    "max_batches": {"val": 1},
}


class OutOfMemory(SearchError):
    """More workers may still fit, as each takes a smaller share of the batch."""


@dataclass(frozen=True)
class Throughput:
    samples_per_second: float
    slowest: float  # window
    fastest: float
    steps_per_second: float
    startup_seconds: float


def capacity(resources: Resources) -> tuple[int, int]:
    """The workers that the cluster holds now, and once it is fully scaled up."""
    alive = [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]
    return workers_that_fit(alive, resources), count_slots(resources.model_copy(update={"workers": 1}))


def measure(sweep: Sweep, reference: TaskRef, workers: int, seconds: float) -> Throughput:
    """Times the middle configuration, and frees its workers again. Ray must be connected."""
    begun = time.monotonic()
    group = WorkerGroup(reference, sweep.resources.model_copy(update={"workers": workers}))
    try:
        late = "did not start. Other work may hold the cluster's resources; see `ray status`"
        _ask(group, "ready", [], _START_SECONDS, late)
        startup = time.monotonic() - begun
        windows = time_windows(group, sweep.configuration(sweep.space.middle()), seconds, sweep.search.timeout)
    finally:
        group.close()
    samples, steps = zip(*windows, strict=True)
    return Throughput(statistics.median(samples), min(samples), max(samples), statistics.median(steps), startup)


def time_windows(
    runner: WorkerHandle, configuration: dict[str, Any], seconds: float, patience: float
) -> list[tuple[float, float]]:
    """Samples and steps per second of training, in each of several stretches that together take about `seconds`."""

    def ask(kind: str, order: Command) -> dict[str, Message]:
        return _ask(runner, kind, [order], patience, "gave no answer. If training is that slow, raise search.timeout")

    def windows(steps: int, least: int, seconds: float) -> list[tuple[float, float]]:
        loop = {**configuration["loop"], **_TIMED_LOOP, "steps_per_epoch": steps}
        runner.send(Open("throughput", configuration["params"], loop, Goal()))
        rates: list[tuple[float, float]] = []
        before, spent = None, 0.0
        while len(rates) < least or spent < seconds:
            heard = ask("waiting", Advance(None))
            now, ending = heard.get("evaluated"), heard["waiting"]["ending"]
            if before and now and now["step"] > before["step"]:  # The first stretch pays for warming up.
                rate = now["metrics"]["steps_per_second"]
                rates.append((rate * (now["samples"] - before["samples"]) / (now["step"] - before["step"]), rate))
                spent += now["seconds"]
            if ending and not rates:
                raise SearchError(
                    f"the middle configuration ended before it could be timed ({ending['reason']}): "
                    f"{ending['detail']} Choose another with overrides, such as a lower params.lr."
                )
            if ending:
                break
            before = now
        ask("closed", Close())
        return rates

    rough = max(rate for _, rate in windows(_PROBE_STEPS, 2, 0))
    return windows(max(round(rough * seconds / _WINDOWS), 1), _LEAST_WINDOWS, seconds)


def _ask(runner: WorkerHandle, kind: str, orders: list[Command], seconds: float, late: str) -> dict[str, Message]:
    for order in orders:
        runner.send(order)
    heard: dict[str, Message] = {}
    deadline = time.monotonic() + seconds
    while kind not in heard:
        if time.monotonic() > deadline:
            raise SearchError(f"after {seconds:g} s the workers {late}.")
        for report in runner.receive(1):
            heard[report["kind"]] = report
            if report["kind"] == "broken":
                raise SearchError(f"the group of workers broke: {report['detail']}")
            if report["kind"] == "failed":
                if report["bad_input"] or report["out_of_memory"]:
                    raise (InputError if report["bad_input"] else OutOfMemory)(report["detail"])
                raise SearchError(f"the task failed.\n{report['traceback'] or report['detail']}")
    return heard

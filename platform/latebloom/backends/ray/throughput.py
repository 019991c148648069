"""How fast one configuration trains under a TorchTrainer, with a given number of workers."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

from latebloom.backends.ray.group import WorkerGroup
from latebloom.backends.ray.preflight import cluster_capacity, live_nodes, ranks_that_fit
from latebloom.backends.ray.worker_spec import WorkerSpec
from latebloom.config.loop_settings import Goal
from latebloom.config.sweep import Resources, Sweep
from latebloom.errors import InputError, SearchError
from latebloom.storage.events import Evaluated
from latebloom.worker.protocol import Advance, Close, Closed, Open, Ready, Waiting, WorkerDied, WorkerHandle
from latebloom.worker.replies import Reply, WorkerError, wait_for_reply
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


def room_for_ranks(resources: Resources) -> tuple[int, int]:
    """The ranks that the cluster holds now, and once it is fully scaled up."""
    return ranks_that_fit(live_nodes(), resources), cluster_capacity(resources.model_copy(update={"workers": 1}))


def measure(sweep: Sweep, reference: TaskRef, workers: int, seconds: float) -> Throughput:
    """Times the middle configuration, and frees its workers again. Ray must be connected."""
    begun = time.monotonic()
    group = WorkerGroup(WorkerSpec(reference, sweep.resources.model_copy(update={"workers": workers})))
    try:
        late = "did not start. Other work may hold the cluster's resources; see `ray status`"
        _wait_for(group, Ready, _START_SECONDS, late)
        startup = time.monotonic() - begun
        windows = time_windows(group, sweep.configuration(sweep.space.middle()), seconds, sweep.search.timeout)
    finally:
        group.close()
    samples, steps = zip(*windows, strict=True)
    return Throughput(statistics.median(samples), min(samples), max(samples), statistics.median(steps), startup)


def time_windows(
    worker: WorkerHandle, configuration: dict[str, Any], seconds: float, patience: float
) -> list[tuple[float, float]]:
    """Samples and steps per second of training, in each of several stretches that together take about `seconds`."""
    late = "gave no answer. If training is that slow, raise search.timeout"

    def windows(steps: int, fewest: int, seconds: float) -> list[tuple[float, float]]:
        loop = {**configuration["loop"], **_TIMED_LOOP, "steps_per_epoch": steps}
        worker.send(Open(trial="throughput", params=configuration["params"], loop=loop, goal=Goal()))
        rates: list[tuple[float, float]] = []
        before = None
        spent = 0.0
        while len(rates) < fewest or spent < seconds:
            worker.send(Advance(None))
            waiting, now = _wait_for(worker, Waiting, patience, late)
            if before and now and now.step > before.step:  # The first stretch pays for warming up.
                steps_per_second = now.metrics["steps_per_second"]
                samples_per_step = (now.samples - before.samples) / (now.step - before.step)
                rates.append((steps_per_second * samples_per_step, steps_per_second))
                spent += now.seconds
            if waiting.ending and not rates:
                raise SearchError(
                    f"the middle configuration ended before it could be timed ({waiting.ending.reason}): "
                    f"{waiting.ending.detail} Choose another with overrides, such as a lower params.lr."
                )
            if waiting.ending:
                break
            before = now
        worker.send(Close())
        _wait_for(worker, Closed, patience, late)
        return rates

    rough_rate = max(steps_per_second for _, steps_per_second in windows(_PROBE_STEPS, 2, 0))
    return windows(max(round(rough_rate * seconds / _WINDOWS), 1), _LEAST_WINDOWS, seconds)


def _wait_for(worker: WorkerHandle, kind: type[Reply], seconds: float, late: str) -> tuple[Reply, Evaluated | None]:
    try:
        return wait_for_reply(worker, kind, seconds)
    except TimeoutError:
        raise SearchError(f"after {seconds:g} s the workers {late}.") from None
    except WorkerError as error:
        message = error.message
    if isinstance(message, WorkerDied):
        raise SearchError(f"the group of workers broke: {message.detail}")
    if message.bad_input:
        raise InputError(message.detail)
    if message.out_of_memory:
        raise OutOfMemory(message.detail)
    raise SearchError(f"the task failed.\n{message.traceback or message.detail}")

"""Saying what a sweep's trials train on, and refusing a check that asks for a GPU in vain."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from latebloom.config.sweep import Resources
from latebloom.errors import SettingError
from latebloom.results.formatting import count_of
from latebloom.search.display import Display
from latebloom.worker.gpu import gpu_problem, hidden_gpus


class Gpus(NamedTuple):
    """Those of the machine or the cluster."""

    number: int = 0
    models: tuple[str, ...] = ()


def announce_devices(display: Display, resources: Resources, gpus: Gpus) -> None:
    display.note_once(f"Each trial trains on {_devices_of_a_trial(resources, gpus)}.")
    if gpus.number and not resources.gpus:
        display.warn("idle_gpus", idle_gpus_warning(gpus.number))


def _devices_of_a_trial(resources: Resources, gpus: Gpus) -> str:
    if not resources.gpus:
        cpus = resources.workers * resources.cpus
        return f"{cpus:g} CPU" if cpus <= 1 else f"{cpus:g} CPUs"
    amount = count_of(resources.workers, "GPU") if resources.gpus == 1 else f"{resources.gpus:g} of a GPU"
    return f"{amount} ({' or '.join(gpus.models)})" if gpus.models else amount


def idle_gpus_warning(count: int) -> str:
    return (
        f"resources.gpus is 0, so trials train on CPUs and cannot see the {count_of(count, 'GPU')} here. "
        "Add resources.gpus=1, or a fraction such as 0.25 for trials to share a GPU."
    )


@contextmanager
def devices_for_check(resources: Resources) -> Iterator[list[str]]:
    """Inside, this process sees the devices that a worker would. Yields warnings."""
    if resources.gpus:
        yield _missing_gpus(resources)
    else:
        with hidden_gpus() as count:
            yield [idle_gpus_warning(count)] if count else []


def _missing_gpus(resources: Resources) -> list[str]:
    import torch

    problem = gpu_problem()
    if os.environ.get("RAY_ADDRESS", "") not in ("", "local"):  # A cluster's head need have no GPU.
        if problem is None:
            return []
        return ["it was tried on the CPU, as this machine has no usable GPU. The cluster's GPUs were not checked."]
    if problem:
        raise SettingError(
            "resources.gpus",
            f"this machine has no GPU that can be used: {problem} If the sweep is meant for another machine or a "
            "cluster, check it on the CPU: add resources.gpus=0.",
        )
    if resources.workers > (count := torch.cuda.device_count()):
        return [
            f"a trial needs {resources.workers} GPUs and this machine has {count}, so it can run only on a cluster."
        ]
    return []

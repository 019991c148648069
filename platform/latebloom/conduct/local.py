"""Runs a conductor's orders on one worker in this process, without Ray."""

import os

from ..errors import InputError, SearchError
from ..sweep.schema import Resources
from ..trial.reference import TaskRef
from ..trial.runner import ThreadRunner
from .conductor import Conductor


def run_here(conductor: Conductor, reference: TaskRef, resources: Resources) -> None:
    if resources.gpus:
        import torch

        if not torch.cuda.is_available():
            raise InputError("resources.gpus asks for a GPU, and torch sees none. Add resources.gpus=0.")
    runner = ThreadRunner(reference, min(max(int(resources.cpus), 1), os.cpu_count() or 1), bool(resources.gpus))
    conductor.join("here")
    try:
        while not conductor.done:
            orders = conductor.exchange("here", runner.receive(0.01 if conductor.is_waiting("here") else 0.25))
            if orders is None or conductor.tick():
                raise SearchError("the worker hung or died, and cannot be replaced inside this process.")
            for order in orders:
                runner.send(order)
    finally:
        runner.close()

"""Runs a conductor's orders on one worker in this process, without Ray."""

import os

from latebloom.config.sweep import Resources
from latebloom.errors import InputError, SearchError
from latebloom.search.controller import SearchController
from latebloom.worker.task_loading import TaskRef
from latebloom.worker.thread_worker import ThreadWorker


def run_here(controller: SearchController, reference: TaskRef, resources: Resources) -> None:
    if resources.gpus:
        import torch

        if not torch.cuda.is_available():
            raise InputError("resources.gpus asks for a GPU, and torch sees none. Add resources.gpus=0.")
    runner = ThreadWorker(reference, min(max(int(resources.cpus), 1), os.cpu_count() or 1), bool(resources.gpus))
    controller.join("here")
    try:
        while not controller.done:
            orders = controller.exchange("here", runner.receive(0.01 if controller.is_waiting("here") else 0.25))
            if orders is None or controller.tick():
                raise SearchError("the worker hung or died, and cannot be replaced inside this process.")
            for order in orders:
                runner.send(order)
    finally:
        runner.close()

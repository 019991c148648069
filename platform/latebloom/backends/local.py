"""Workers in this process, without Ray."""

import itertools
import os

from latebloom.config.sweep import Resources
from latebloom.errors import InputError, SearchError
from latebloom.search.controller import SearchController
from latebloom.worker.protocol import WorkerHandle
from latebloom.worker.task_loading import TaskRef
from latebloom.worker.thread_worker import ThreadWorker

_WAITING_SECONDS = 0.01
_BUSY_SECONDS = 0.25
_ENDING_SECONDS = 3.0  # for a dismissed worker to finish its step and save


class LocalBackend:
    """One worker on a thread, as threads share torch's random streams. A subclass can start other kinds, and more."""

    def __init__(self, reference: TaskRef, resources: Resources) -> None:
        self._reference = reference
        self._resources = resources
        self._workers: dict[str, WorkerHandle] = {}

    def connect(self) -> None:
        pass

    def preflight(self) -> int:
        if self._resources.gpus:
            import torch

            if not torch.cuda.is_available():
                raise InputError("resources.gpus asks for a GPU, and torch sees none. Add resources.gpus=0.")
        return 1

    def run(self, controller: SearchController) -> None:
        names = (f"local-{number}" for number in itertools.count(1))
        while not controller.done:
            if controller.wants_worker():
                name = next(names)
                controller.on_worker_added(name)
                self._workers[name] = self.start_worker()
            for name in list(self._workers):
                self._exchange(controller, name)
            for name in controller.poll():
                self.discard_worker(self._workers.pop(name))

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        self._workers = {}

    def start_worker(self) -> WorkerHandle:
        cpus = min(self._resources.cpus, os.cpu_count() or 1)
        return ThreadWorker(self._reference, cpus, use_gpu=bool(self._resources.gpus))

    def discard_worker(self, worker: WorkerHandle) -> None:
        """The controller has given it up, and will ask for another if it has work."""
        worker.close()
        if isinstance(worker, ThreadWorker) and not worker.has_ended(_ENDING_SECONDS):
            raise SearchError(
                "the worker hangs, and cannot be replaced inside this process. If the task is only slow, raise "
                "search.timeout."
            )

    def _exchange(self, controller: SearchController, name: str) -> None:
        worker = self._workers[name]
        messages = worker.receive(_WAITING_SECONDS if controller.is_waiting(name) else _BUSY_SECONDS)
        commands = controller.on_messages(name, messages)
        if commands is None:
            self.discard_worker(self._workers.pop(name))
            return
        for command in commands:
            worker.send(command)

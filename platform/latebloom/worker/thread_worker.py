"""A single worker on a thread, so that its process can answer, and be interrupted, while it trains."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing

from latebloom.errors import InputError
from latebloom.worker.gpu import require_gpu
from latebloom.worker.library_imports import collector_paused
from latebloom.worker.protocol import Command, Failed, Message, WorkerDied
from latebloom.worker.queues import CommandQueue, MessageQueue
from latebloom.worker.task_loading import TaskRef

logger = logging.getLogger(__name__)


class ThreadWorker:
    def __init__(
        self,
        reference: TaskRef,
        cpus: float,
        use_gpu: bool,
        storage_problem: Callable[[], str | None] | None = None,
        in_search: bool = True,
        is_distributed: bool = False,
    ) -> None:
        self._is_distributed = is_distributed
        self._in_search = in_search
        self._commands = CommandQueue()
        self._messages = MessageQueue()
        self._thread = threading.Thread(
            target=self._work, args=(reference, cpus, use_gpu, storage_problem), daemon=True
        )
        self._thread.start()

    def _work(
        self, reference: TaskRef, cpus: float, use_gpu: bool, storage_problem: Callable[[], str | None] | None
    ) -> None:
        try:
            with collector_paused():
                from latebloom.training.parallel import DistributedContext
                from latebloom.worker.worker import Worker

            if use_gpu:
                require_gpu(run_kernel=not reference.command)  # A command takes a context of its own.
            context = DistributedContext("cuda" if use_gpu else "cpu", self._is_distributed)
            worker = Worker(reference, context, self._messages.put, self._commands.interrupted, self._in_search)
            with closing(worker):
                worker.prepare(cpus, storage_problem)
                self._commands.serve(worker.handle)
        except InputError as error:  # Another worker would fare no better.
            self._messages.put(Failed(trial=None, detail=str(error), bad_input=True, fatal=True))
        except BaseException as error:
            logger.debug("The worker's thread died.", exc_info=True)
            self._messages.put(WorkerDied(f"the worker's thread died: {error!r}"))

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def receive(self, seconds: float) -> list[Message]:
        return self._messages.take(seconds)

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join(2)

    def has_ended(self, seconds: float) -> bool:
        """After `close`: whether its thread is gone, or goes within that time."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

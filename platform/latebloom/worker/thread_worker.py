"""A single worker on a thread, so that its process can answer, and be interrupted, while it trains."""

import queue
import threading
from collections.abc import Callable

from latebloom.worker.protocol import PROMPT, Command, Interrupt, Message
from latebloom.worker.task_loading import TaskRef


class Outbox:
    def __init__(self) -> None:
        self._reports: list[Message] = []
        self._lock, self._prompt = threading.Lock(), threading.Event()

    def put(self, *reports: Message) -> None:
        with self._lock:
            self._reports += reports
            if any(report["kind"] in PROMPT for report in reports):
                self._prompt.set()

    def take(self, seconds: float) -> list[Message]:
        self._prompt.wait(seconds)
        with self._lock:
            reports, self._reports = self._reports, []
            self._prompt.clear()
        return reports


class Inbox:
    def __init__(self) -> None:
        self.interrupted = threading.Event()
        self._orders: queue.SimpleQueue[Command | None] = queue.SimpleQueue()

    def put(self, order: Command | None) -> None:
        """None dismisses the worker."""
        if order is None or isinstance(order, Interrupt):
            self.interrupted.set()
        self._orders.put(order)

    def serve(self, obey: Callable[[Command], None]) -> None:
        while (order := self._orders.get()) is not None:
            if isinstance(order, Interrupt):  # All that it was meant to overtake is done.
                self.interrupted.clear()
            else:
                obey(order)


class ThreadWorker:
    def __init__(
        self, reference: TaskRef, threads: int, use_gpu: bool, storage_problem: Callable[[], str | None] | None = None
    ) -> None:
        self._inbox, self._outbox, self._storage_problem = Inbox(), Outbox(), storage_problem
        self._thread = threading.Thread(target=self._work, args=(reference, threads, use_gpu), daemon=True)
        self._thread.start()

    def _work(self, reference: TaskRef, threads: int, use_gpu: bool) -> None:
        try:
            from latebloom.training.parallel import DistributedContext
            from latebloom.worker.worker import Worker

            worker = Worker(
                reference, DistributedContext("cuda" if use_gpu else "cpu"), self._outbox.put, self._inbox.interrupted
            )
            worker.prepare(threads, self._storage_problem)
            self._inbox.serve(worker.obey)
        except BaseException as error:
            self._outbox.put({"kind": "broken", "detail": f"the worker's thread died: {error!r}"})

    def send(self, order: Command) -> None:
        self._inbox.put(order)

    def receive(self, seconds: float) -> list[Message]:
        return self._outbox.take(seconds)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join(2)

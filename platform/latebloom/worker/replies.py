"""Waiting for a worker's answer, for callers that drive one worker without a search controller."""

import math
import time
from typing import TypeVar

from latebloom.storage.events import Evaluated
from latebloom.worker.protocol import Failed, WorkerDied, WorkerHandle

Reply = TypeVar("Reply")


class WorkerError(Exception):
    def __init__(self, message: Failed | WorkerDied) -> None:
        super().__init__(message.detail)
        self.message = message


def wait_for_reply(
    worker: WorkerHandle, kind: type[Reply], seconds: float = math.inf
) -> tuple[Reply, Evaluated | None]:
    """The next message of this kind, and the last evaluation on the way. Raises WorkerError or TimeoutError."""
    deadline = time.monotonic() + seconds
    reply: Reply | None = None
    evaluation: Evaluated | None = None
    while reply is None:
        if time.monotonic() > deadline:
            raise TimeoutError
        for message in worker.receive(1):
            if isinstance(message, Failed | WorkerDied):
                raise WorkerError(message)
            if isinstance(message, Evaluated):
                evaluation = message
            elif isinstance(message, kind):
                reply = message
    return reply, evaluation

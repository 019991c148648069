"""Commands on their way to a worker's thread, and messages on their way from it."""

import queue
import threading
from collections.abc import Callable

from latebloom.worker.protocol import Command, Interrupt, Message, UrgentMessage


class CommandQueue:
    def __init__(self) -> None:
        self.interrupted = threading.Event()
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()

    def put(self, command: Command | None) -> None:
        """None dismisses the worker."""
        if command is None or isinstance(command, Interrupt):
            self.interrupted.set()
        self._commands.put(command)

    def serve(self, handle: Callable[[Command], None]) -> None:
        while (command := self._commands.get()) is not None:
            if isinstance(command, Interrupt):  # All that it was meant to overtake is done.
                self.interrupted.clear()
            else:
                handle(command)


class MessageQueue:
    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._lock = threading.Lock()
        self._urgent = threading.Event()

    def put(self, message: Message) -> None:
        with self._lock:
            self._messages.append(message)
            if isinstance(message, UrgentMessage):
                self._urgent.set()

    def take(self, seconds: float) -> list[Message]:
        self._urgent.wait(seconds)
        with self._lock:
            messages, self._messages = self._messages, []
            self._urgent.clear()
        return messages

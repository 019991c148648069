"""Takes in the messages of one rank's run, and knows where that stands."""

import time
from collections.abc import Callable
from typing import Any

from latebloom.errors import InputError
from latebloom.worker.own_code.collector import Collector
from latebloom.worker.own_code.link import (
    GO,
    LEAVE,
    SAVE,
    Began,
    EpochEnded,
    Files,
    Logged,
    LoopLeft,
    Peeked,
    Reported,
    Resume,
    Saved,
    Warned,
)
from latebloom.worker.own_code.run import Ended, Run
from latebloom.worker.session import WorkerServices

_LINGERING_SECONDS = 0.005


class Listener:
    def __init__(
        self,
        run: Run,
        collector: Collector,
        services: WorkerServices,
        horizon: int,
        first_recorded: int,
        begin: Callable[[Began], Resume],
        peek: Callable[[], Resume],
    ) -> None:
        self.run = run
        self.collector = collector
        self.held_at: int | None = None  # the epoch at whose end the code waits
        self.ended: Ended | None = None
        self.files: Files | None = None  # the answer to `ask_to_save`
        self.last_heard = time.monotonic()
        self._services = services
        self._horizon = horizon
        self._first_recorded = first_recorded
        self._begin = begin
        self._peek = peek

    def listen(self, seconds: float) -> None:
        if self.ended:
            return
        for message in self.run.receive(min(seconds, _LINGERING_SECONDS) if self.collector.is_lingering else seconds):
            self._handle(message)
        self.collector.settle()

    def ask_to_save(self) -> None:
        self.files = None
        self.run.answer(SAVE)

    def release(self) -> None:
        if self.held_at is not None:
            self.held_at = None
            self.files = None
            self.last_heard = time.monotonic()
            self.run.answer(GO)

    def stop(self) -> bool:
        """Returns whether the code has ended."""
        is_held = self.held_at is not None
        if is_held:
            self.held_at = None
            self.run.answer(LEAVE)
        return self.run.stop(is_leaving=is_held or self.ended is not None)

    def _handle(self, message: Any) -> None:
        collector = self.collector
        match message:
            case Reported():
                collector.add(message.metrics, message.source)
            case EpochEnded():
                self._end_epoch(message.epoch)
            case Saved():
                self.files = message.files
            case Peeked():
                self.run.answer(self._peek())
            case Began():
                self._begin_loop(message)
            case LoopLeft():
                collector.leave_loop(message.epoch, message.files)
            case Warned():
                self._services.warn(message.topic, message.text)
            case Logged():
                getattr(self._services.log, message.method)(*message.arguments)
            case Ended():
                self._end(message)
        if not isinstance(message, Warned | Logged):
            self.last_heard = time.monotonic()

    def _begin_loop(self, began: Began) -> None:
        if self.collector.has_loop:
            raise InputError("the code began a second loop over epochs, or a second fit. Give a trial just one.")
        resume = self._begin(began)
        self.collector.begin_loop(resume.epoch, has_curve=0 < self._first_recorded <= resume.epoch)
        self.run.answer(resume)

    def _end_epoch(self, number: int | None) -> None:
        if not self.collector.end_epoch(number):
            self.run.answer(GO)
            return
        self.held_at = self.collector.count
        if self.collector.has_loop and self.held_at >= self._horizon:
            self.collector.end_loop()

    def _end(self, ended: Ended) -> None:
        self.ended = ended
        self.held_at = None
        self.collector.finish(ended.returned or {}, self._horizon)

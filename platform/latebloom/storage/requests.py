"""Requests to a running sweep, and its answers, as files in its folder.

A request names the holder of the lease that it is for. So no later run takes it, and none is carried out twice.
"""

import json
import logging
import queue
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from pydantic import TypeAdapter

from latebloom.errors import InputError, SearchError
from latebloom.storage.lease import holder
from latebloom.storage.outages import without_waiting
from latebloom.storage.store import Store

logger = logging.getLogger(__name__)

FOLDER = "requests"
_FORMAT = 1
_REQUEST = ".request"
_ANSWER = ".answer"
_LOOK_SECONDS = 0.2
_REMOTE_LOOK_SECONDS = 2.0  # Each look at an object store is paid for.
_ANSWER_SECONDS = 300


@dataclass(frozen=True)
class Request:
    action: str  # "add" or "stop"
    trial: str | None = None  # the one to stop, or else the whole sweep
    values: list[str] = field(default_factory=list)  # of the one to add, each as key=value


@dataclass(frozen=True)
class Answer:
    text: str
    is_refusal: bool = False


def look_seconds(folder: Store) -> float:
    return _LOOK_SECONDS if folder.path else _REMOTE_LOOK_SECONDS


def send(folder: Store, run: str, request: Request) -> str:
    """`run` is the lease's holder. Returns the request's name."""
    name = f"{time.time_ns():020}-{uuid.uuid4().hex}"
    content = json.dumps({"format": _FORMAT, "run": run, **asdict(request)})
    try:
        folder.write(f"{FOLDER}/{name}{_REQUEST}", content.encode())
    except OSError as error:
        problem = error.strerror or error
        raise InputError(f"cannot write in {folder}: {problem}. Steering a sweep needs that right.") from None
    return name


def wait_for_answer(folder: Store, run: str, name: str) -> Answer | None:
    """None if that run is over and has left none."""
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        is_over = holder(folder) != run  # First, as its last act may be to answer.
        if name + _ANSWER in folder.names(FOLDER):  # NFS would remember a failed read.
            with suppress(FileNotFoundError):
                answer = TypeAdapter(Answer).validate_json(folder.read(f"{FOLDER}/{name}{_ANSWER}"))
                _tidy_away(folder, name + _ANSWER)
                return answer
        if is_over:
            _tidy_away(folder, name + _REQUEST)
            return None
        time.sleep(look_seconds(folder) / 2)
    raise SearchError(
        f"the sweep in {folder} has not answered in {_ANSWER_SECONDS} s, and may be waiting for its cluster or its "
        "storage. The request stands until this run of it ends."
    )


def _tidy_away(folder: Store, file: str) -> None:
    with suppress(OSError), without_waiting():  # It does no harm where it is.
        folder.remove(f"{FOLDER}/{file}")


class Inbox:
    """The driver's end. A thread looks at the folder, so that slow storage never holds up the search."""

    def __init__(self, folder: Store, run: str) -> None:
        self._folder = folder / FOLDER
        self._run = run
        self._seen: set[str] = set()
        self._arrived: queue.SimpleQueue[tuple[str, Request]] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[tuple[str, Answer]] = queue.SimpleQueue()
        self._looking = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_looking, daemon=True, name="requests").start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.exchange()

    def take(self) -> list[tuple[str, Request]]:
        """Each request once, with its name."""
        return [self._arrived.get() for _ in range(self._arrived.qsize())]

    def answer(self, name: str, answer: Answer) -> None:
        """From any thread."""
        self._answers.put((name, answer))

    def exchange(self) -> None:
        """Write the answers so far, and read new requests. What storage fails to do is done the next time."""
        with self._looking, suppress(OSError), without_waiting():
            self._write_answers()
            for file in self._folder.names():
                if file.endswith(_REQUEST) and file not in self._seen:
                    self._read(file)
                    self._seen.add(file)

    def _keep_looking(self) -> None:
        while not self._closed.wait(look_seconds(self._folder)):
            self.exchange()

    def _write_answers(self) -> None:
        for _ in range(self._answers.qsize()):
            name, answer = self._answers.get()
            try:
                self._folder.write(name + _ANSWER, json.dumps(asdict(answer)).encode())
            except OSError:
                self.answer(name, answer)
                raise
            self._folder.remove(name + _REQUEST)

    def _read(self, file: str) -> None:
        name = file.removesuffix(_REQUEST)
        try:
            stored: Any = json.loads(self._folder.read(file))
            if stored["run"] != self._run:
                self._discard(file, stored["run"])
            elif stored["format"] != _FORMAT:
                self.answer(name, Answer("the sweep runs another version of latebloom. Use the same.", is_refusal=True))
            else:
                self._arrived.put((name, TypeAdapter(Request).validate_python(stored)))
        except (ValueError, KeyError, TypeError, PermissionError) as error:
            logger.info("The request %s cannot be read.", file, exc_info=True)
            self.answer(name, Answer(f"the sweep cannot read the request: {error!r:.200}.", is_refusal=True))

    def _discard(self, file: str, run: str) -> None:
        if run != holder(self._folder.parent):  # Otherwise this driver has been overtaken, and it is the other's.
            self._folder.remove(file)

"""Waits out storage that fails for a while, and tells that from storage that will not mend."""

import errno
import logging
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from latebloom.errors import SearchError

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

PATIENCE_SECONDS = 360.0
TICK_SECONDS = 0.25  # between calls to the watchers
_LONGEST_PAUSE = 5.0
_BRIEF_SECONDS = 2.0  # An outage shorter than this goes unmentioned, and is waited out even after Ctrl-C.
_NOTICE_SECONDS = 60.0

_PASSING_ERRNOS = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.ECONNABORTED,
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENOTCONN,
    errno.EPIPE,
    errno.ESHUTDOWN,
    errno.ESTALE,
    errno.ETIMEDOUT,
}
# pyarrow gives an object store's errors as text alone: first S3's words, then Google's.
_PASSING_TEXT = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SERVICE_UNAVAILABLE|SLOW_DOWN|THROTTLING|INTERNAL_FAILURE|REQUEST_TIMEOUT)"
    r"|HTTP status (408|429|50[0234])|When resolving region for bucket"
    r"|Status\((UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|INTERNAL)"
)
_NO_SERVER_TEXT = re.compile(r"curlCode: (1|3|5|6|7|28|35|60|77)\b|Could(n't| not) (resolve|connect)")

_may_wait = ContextVar("may_wait", default=True)
_watchers: list[Callable[[], object]] = []
_answered: set[str] = set()  # the servers that have answered this process
_last_notice = -math.inf


class StorageFailed(OSError, SearchError):
    """It stops the search, and is never held against a trial."""


@contextmanager
def on_storage_wait(watcher: Callable[[], object]) -> Iterator[None]:
    """Has `watcher` called several times a second while any thread waits for storage. A true answer ends the wait.

    Enter it only once the storage is known to exist: within it, a server that has never answered is waited for too.
    """
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def tell_watchers() -> bool:
    """Returns whether one of them wants the wait to end."""
    answers = [watcher() for watcher in list(_watchers)]
    return any(answers)


@contextmanager
def without_waiting() -> Iterator[None]:
    """For what is repeated anyway, or may be left undone: in this thread, the first error is raised."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


def is_passing(error: OSError) -> bool:
    return error.errno in _PASSING_ERRNOS or (error.errno is None and bool(_PASSING_TEXT.search(str(error))))


def patiently(attempt: Callable[[], Value], location: str) -> Value:
    """Repeat `attempt` from its start until storage works. Raises an error that waiting cannot mend as it is."""
    server = "/".join(location.split("/")[:3]) if "://" in location else ""
    failing_since = None
    while True:
        try:
            with without_waiting():
                value = attempt()
        except OSError as error:
            if isinstance(error, FileNotFoundError):
                _answered.add(server)
            if not _may_wait.get() or not is_passing(error) or _is_wrong_address(error, server):
                raise
            if failing_since is None:
                failing_since = time.monotonic()
            _pause(error, location, failing_since)
        else:
            _answered.add(server)
            return value


def _is_wrong_address(error: OSError, server: str) -> bool:
    return server not in _answered and not _watchers and bool(_NO_SERVER_TEXT.search(str(error)))


def _pause(error: OSError, location: str, failing_since: float) -> None:
    """Returns when it is time for another attempt, or raises StorageFailed."""
    problem = str(error.strerror or error).rstrip(".")
    waited = time.monotonic() - failing_since
    logger.debug("%s has been failing for %.1f s: %s", location, waited, problem)
    failure = StorageFailed(f"{problem}, and still so after {waited:.0f} s")
    if waited >= PATIENCE_SECONDS:
        raise failure from None
    if waited >= _BRIEF_SECONDS:
        _announce(location, problem, PATIENCE_SECONDS - waited)
    for _ in range(1 + int(min(waited / 2, _LONGEST_PAUSE) / TICK_SECONDS)):
        if tell_watchers() and waited >= _BRIEF_SECONDS:
            raise failure from None
        time.sleep(TICK_SECONDS)


def _announce(location: str, problem: str, seconds_left: float) -> None:
    global _last_notice
    now = time.monotonic()
    if not 0 <= now - _last_notice < _NOTICE_SECONDS:
        _last_notice = now
        logger.warning("Waiting up to %.0f s more for %s, which is failing: %s.", seconds_left, location, problem)

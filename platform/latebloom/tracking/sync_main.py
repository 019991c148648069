"""The program behind a SyncProcess: it reads the record as it grows and syncs MLflow, until told to finish."""

import gc
import json
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from latebloom.logs import enable_verbose
from latebloom.results.report.live import has_live_report
from latebloom.storage.lease import is_held
from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import SweepState, fold
from latebloom.storage.store import Store
from latebloom.tracking.location import Tracker
from latebloom.tracking.sync_lock import SyncLock
from latebloom.tracking.sync_process import FINISH_LIVE, LOCAL, SYNC_NOW
from latebloom.tracking.sync_watch import SyncWatch

logger = logging.getLogger("latebloom.tracking.sync_main")

_PACE_SECONDS = 3.0
_ORPHAN_SECONDS = 20  # to close the runs of a driver that was killed
_DRIVER_GONE = ""
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # Nearly all that are made stay: modules, and then the state.


def _listen(lines: queue.SimpleQueue[str]) -> None:
    for line in open(0, closefd=False):  # noqa: SIM115
        lines.put(line.strip())
    signal.alarm(_ORPHAN_SECONDS)
    lines.put(_DRIVER_GONE)


def _await_last_report(folder: Store) -> bool:
    """Whether a killed driver's report process has replaced the page that says that the search is running."""
    deadline = time.monotonic() + _ORPHAN_SECONDS / 4
    while has_live_report(folder):
        if time.monotonic() > deadline or is_held(folder):
            return False
        time.sleep(0.2)
    return True


def _keep_syncing(lines: queue.SimpleQueue[str], tell: Callable[..., None]) -> dict[str, Any] | None:
    """Returns the answer for the driver; None if it never named a sweep."""
    from latebloom.tracking.mlflow_sync import MlflowSync

    first = lines.get()
    if first == _DRIVER_GONE:
        return None
    location, uri, artifacts = json.loads(first)
    reader = RecordReader(Store(location))
    tracker = Tracker(uri, artifacts)
    state = SweepState(reader.folder)
    watch = SyncWatch(tracker, warn=lambda text: tell(say=f"Warning: {text}"), note=lambda text: tell(say=text))

    def progress() -> None:
        watch.heard()
        tell()

    def keep_watch() -> None:
        while True:
            time.sleep(1)
            if sync.is_uploading:  # One upload may take many minutes, and has its own time-outs.
                tell()
            watch.check(sync.is_uploading)

    sync = MlflowSync(tracker, progress=progress)
    threading.Thread(target=keep_watch, daemon=True).start()
    finish: str | None = None  # the line that asked for the last pass
    problem = None
    pause = 0.0
    with SyncLock(reader.folder, tracker) as lock:
        while True:
            with suppress(queue.Empty):
                line = lines.get(timeout=pause)
                while line == SYNC_NOW:  # A later line may already ask for the last pass.
                    line = lines.get_nowait()
                if finish is None:
                    finish = line
            if not lock.try_acquire():  # The sweep's own process is at work, or that of a killed driver is finishing.
                if finish == FINISH_LIVE:
                    break
                pause = 0.2
                continue
            begun = time.monotonic()
            problem = None
            try:
                fold(reader, state)
                if finish == _DRIVER_GONE and state.status == "running":
                    state.mark_driver_dead()
                watch.begin()
                sync.update(state, live=finish in (None, FINISH_LIVE))
            except Exception as error:
                logger.info("MLflow at %s could not be updated.", tracker.shown, exc_info=True)
                problem = tracker.explain(error)
            while sync.notes:
                tell(say=tracker.censored(sync.notes.pop(0)))
            # What the last passes find goes into the answer.
            watch.end(problem, sync.uploads.problem, report=finish is None and state.status in ("new", "running"))
            if finish is not None:
                break
            # Fewer, larger batches when it is busy, which leaves more of the machine to training.
            pause = min(max(_PACE_SECONDS, 4 * (time.monotonic() - begun)), 30)
        if finish == _DRIVER_GONE and not problem and _await_last_report(reader.folder):
            with suppress(Exception):  # Nobody is left to tell.
                sync.update(state, live=False)
        if finish == FINISH_LIVE:
            sync.is_uploading = True
            sync.uploads.finish()
    return {
        "problem": problem,
        "warnings": [tracker.censored(warning) for warning in sync.warnings],
        "model": sync.model,
        "left_alone": bool(sync.placement.left_alone),
    }


def _import_without_data_libraries() -> None:
    """MLflow would spend a quarter of its import on them. It tracks runs without, as mlflow-skinny has neither."""
    hidden = [name for name in ("pandas", "scipy") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail at once.
    try:
        import latebloom.tracking.mlflow_sync  # noqa: F401
    finally:
        for name in hidden:
            del sys.modules[name]


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # `ray job stop` signals us too, with runs still to close.
        signal.signal(number, signal.SIG_IGN)
    if "--verbose" in sys.argv:
        enable_verbose()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    messages = os.dup(1)
    os.dup2(2, 1)  # Whatever MLflow prints must not be taken for a message.
    writing = threading.Lock()
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(lines,), daemon=True).start()

    def tell(**message: Any) -> None:
        with writing, suppress(OSError), open(messages, "w", closefd=False) as pipe:
            print(json.dumps(message), file=pipe)

    if LOCAL in sys.argv:  # Elsewhere a plugin or a registry may need them.
        _import_without_data_libraries()
    if answer := _keep_syncing(lines, tell):
        tell(answer=answer)


if __name__ == "__main__":
    try:
        main()
    except BaseException:  # An ordinary exit would wait for the threads that read and upload.
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)

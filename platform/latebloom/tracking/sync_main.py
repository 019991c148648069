"""The process behind a Follower: it reads new segments of the record and mirrors them, until told to finish."""

import json
import os
import queue
import signal
import threading
import time
from contextlib import suppress

from latebloom.storage.record_files import Reader
from latebloom.storage.state import SweepState, fold
from latebloom.storage.store import Store
from latebloom.tracking.location import Tracker
from latebloom.tracking.sync_lock import SyncLock

_PACE_SECONDS = 3.0
_ORPHAN_SECONDS = 20  # to close the runs of a driver that was killed


def _listen(commands: "queue.SimpleQueue[str]") -> None:
    for line in open(0, closefd=False):  # noqa: SIM115
        commands.put(line.strip())
    signal.alarm(_ORPHAN_SECONDS)
    commands.put("")


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # `ray job stop` signals us too, with runs still to close.
        signal.signal(number, signal.SIG_IGN)
    answers = os.dup(1)
    os.dup2(2, 1)  # Whatever MLflow prints must not be taken for an answer.
    os.set_blocking(answers, False)
    commands: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(commands,), daemon=True).start()
    from latebloom.tracking.mlflow_sync import MlflowSync

    def progress() -> None:
        with suppress(OSError):
            os.write(answers, b".")

    if not (first := commands.get()):
        return
    location, uri, artifacts = json.loads(first)
    reader, tracker = Reader(Store(location)), Tracker(uri, artifacts)
    sync, lock = MlflowSync(tracker, progress=progress), SyncLock(reader.folder, tracker)
    state, command, pause, problem = SweepState(reader.folder), None, 0.0, None
    while True:
        with suppress(queue.Empty):
            told = commands.get(timeout=pause)
            command = told if command is None else command
        if not lock.take():  # The sweep's own follower is at work, or that of a killed driver is closing its runs.
            if command == "live":
                break
            pause = 0.2
            continue
        begun, problem = time.monotonic(), None
        try:
            fold(reader, state)
            sync.update(state, live=command in (None, "live"))
        except Exception as error:
            problem = " ".join(str(error).split())[:300] or type(error).__name__
        if command is not None:
            break
        # Fewer, larger batches when it is busy, which leaves more of the machine to training.
        pause = min(max(_PACE_SECONDS, 4 * (time.monotonic() - begun)), 30)
    os.set_blocking(answers, True)
    answer = {"problem": problem, "warnings": sync.warnings, "model": sync.model}
    with suppress(OSError):
        os.write(answers, json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    main()
    os._exit(0)

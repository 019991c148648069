"""`latebloom run --slurm`: a sweep as a batch job, which saves when it is warned and then requeues itself."""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from latebloom.api import run_sweep
from latebloom.backends.ray.slurm_cluster import NodesMissing, head, other_nodes
from latebloom.backends.slurm import WARNING, SlurmJob, node_name
from latebloom.config.sweep import Sweep
from latebloom.errors import Interrupted, SearchError
from latebloom.results.result import Result
from latebloom.search.run import RunOptions
from latebloom.search.signals import Signals
from latebloom.storage.ladder import read_ladder
from latebloom.storage.lease import is_held
from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import fold
from latebloom.storage.store import Store
from latebloom.tracking.location import locate_tracker

_LEASE_SECONDS = 300  # NFS keeps a dead host's lock for about 90 s.
_USUAL_SECONDS = 300  # from the warning to the end, where Slurm names no end
_WAITS = (0.6, 0.2)  # shares of that time: for trials to save, and then for MLflow and the report
_NETWORK_FILESYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "fuse.")

Progress = dict[str, tuple[int, int, bool]]  # by trial: its epochs, its last saved step, and whether it has ended


class _Warning:
    """The first stops the sweep as SIGTERM does. Others are ignored, or they would cut its saving short."""

    def __init__(self, job: SlurmJob) -> None:
        self.given = False
        self._job = job
        self._closed = threading.Event()

    def listen(self) -> None:
        """One that has been held back arrives now."""
        signal.signal(WARNING, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [WARNING])

    def on_step_ended(self) -> None:
        """If the whole job is ending, Slurm's SIGTERM has ended Ray. A second one stops the wait for its workers."""
        with suppress(SearchError):
            os.kill(os.getpid(), WARNING if self._job.status().running else signal.SIGTERM)

    def close(self) -> None:
        self._closed.set()
        signal.signal(WARNING, signal.SIG_IGN)

    def _handle(self, *_: object) -> None:
        if not self.given:
            self.given = True
            threading.Thread(target=self._hurry, daemon=True, name="hurry").start()
            signal.raise_signal(signal.SIGTERM)

    def _hurry(self) -> None:
        """Each further SIGTERM ends a wait, so that there is time left to requeue."""
        seconds = None
        with suppress(SearchError):
            seconds = self._job.seconds_left()
        for share in _WAITS:
            if self._closed.wait(share * (seconds or _USUAL_SECONDS)):
                return
            os.kill(os.getpid(), signal.SIGTERM)


def run_in_job(sweep: Sweep, options: RunOptions, job: SlurmJob) -> Result:
    root = Store(options.dir)
    folder = root / sweep.name
    _say(f"Slurm job {job.id} on {node_name()}, run {job.restarts + 1}.")
    _warn_of_shared_database(locate_tracker(root, options.tracking_uri).database)
    if job.restarts:  # The flag was given for the edits that were there when the job was submitted.
        options = replace(options, accept_edits=False)
    before = _progress(folder)
    with Signals() as signals, closing(_Warning(job)) as warning:
        try:
            warning.listen()
            if job.restarts:
                _wait_for_lease(folder)
            return _run_on_ray(sweep, options, job, signals, warning)
        except NodesMissing:
            if not (status := job.status()).running or not status.preempted:
                raise
            _requeue(job)
            raise Interrupted(signal.SIGTERM) from None
        except Interrupted:
            if not warning.given or not (status := job.status()).running:  # Slurm would requeue even a cancelled job.
                _say("Interrupted. Unless Slurm requeues the job, submit it again to resume.")
            elif status.preempted or _advanced(before, _progress(folder)):
                _requeue(job)
            else:
                raise SearchError(
                    f"job {job.id} is not requeued, because this run finished no epoch and saved no step that is new. "
                    "Submit it again with a longer --time: the part of it after the warning is only for saving."
                ) from None
            raise


def _run_on_ray(sweep: Sweep, options: RunOptions, job: SlurmJob, signals: Signals, warning: _Warning) -> Result:
    with ExitStack() as stack:
        try:
            try:
                stack.enter_context(head(job))
            except SystemExit:  # Ray answers SIGTERM so while it starts.
                raise Interrupted(signal.SIGTERM) from None
            signals.take_back()
            stack.enter_context(other_nodes(job, warning.on_step_ended))
            return run_sweep(sweep, replace(options, in_batch_job=True, is_warned=lambda: warning.given))
        finally:
            signals.defer_to(lambda: None)  # The outcome is settled, and what is left to do is brief.


def _requeue(job: SlurmJob) -> None:
    _say(f"Requeuing job {job.id}.")
    job.requeue()


def _progress(folder: Store) -> Progress:
    ladder = read_ladder(folder)
    progress = {}
    for sweep in [folder.parent / stage.sweep for stage in ladder.stages] if ladder else [folder]:
        for name, trial in fold(RecordReader(sweep)).trials.items():
            step = max((saved.step for saved in trial.checkpoints.values()), default=0)
            progress[f"{sweep}/{name}"] = (trial.epochs, step, trial.status.is_finished)
    return progress


def _advanced(before: Progress, after: Progress) -> bool:
    return any(
        now > then for name in after for now, then in zip(after[name], before.get(name, (0, 0, False)), strict=True)
    )


def _wait_for_lease(folder: Store) -> None:
    """After a node has failed, the job may be back before its last run's lock has gone."""
    deadline = time.monotonic() + _LEASE_SECONDS
    if is_held(folder):
        _say(f"Waiting for the last run's lock on {folder} to go.")
    while is_held(folder) and time.monotonic() < deadline:
        time.sleep(1)


def _warn_of_shared_database(database: Path | None) -> None:
    if database is None:
        return
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if database.resolve().is_relative_to(mount.mountpoint)
    ]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if mount and mount.fstype.startswith(_NETWORK_FILESYSTEMS):
        _say(
            f"Warning: {database} is on a network filesystem ({mount.fstype}), where SQLite is safe only while one "
            "machine uses it. Give each job a --dir of its own and run `latebloom ui` once the job is over, or give "
            "--tracking-uri a server."
        )


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)

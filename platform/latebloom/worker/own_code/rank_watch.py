"""Where the user's code stands on each rank, and whether it has failed. All ranks see the same, and so decide alike."""

import math
import time
from dataclasses import dataclass, replace

from latebloom.errors import UnreportedMetric
from latebloom.training.parallel import DistributedContext
from latebloom.worker.failures import describe_failure
from latebloom.worker.own_code.collector import Epoch
from latebloom.worker.own_code.listener import Listener
from latebloom.worker.protocol import Failed, Open
from latebloom.worker.session import WorkerServices

_TICK_SECONDS = 0.2
_GROUP_TICK_SECONDS = 0.02  # Rank 0's news wait for the other ranks' ticks.
_FINISHING_SECONDS = 10.0  # after an interruption, for the epoch under way
_TICKS_FOR_PEERS = 200


@dataclass(frozen=True)
class Standing:
    """Of one rank."""

    epoch: Epoch | None  # its next one that is not yet dealt with, without files
    held_at: int | None
    has_ended: bool
    has_saved: bool
    can_save: bool
    failed: Failed | None
    is_interrupted: bool
    is_overdue: bool  # for an interruption that has waited long enough
    is_save_due: bool


class RankWatch:
    def __init__(
        self, command: Open, services: WorkerServices, context: DistributedContext, checkpoint_seconds: float
    ) -> None:
        self.can_save = False
        self.saved_at = time.monotonic()
        self._checkpoint_seconds = checkpoint_seconds
        self._command = command
        self._metric = str(command.goal.metric)
        self._services = services
        self._context = context
        self._interrupted_at = math.inf
        self._ticks_since_loss = 0

    def tick(self, listener: Listener, has_news: bool) -> list[Standing]:
        """Call it on every rank. Waits a little for news, unless there are some."""
        is_alone = self._context.size == 1
        failed = None
        try:
            if listener.ended and not has_news and not is_alone:
                time.sleep(_GROUP_TICK_SECONDS)
            elif not has_news:
                listener.listen(_TICK_SECONDS if is_alone else _GROUP_TICK_SECONDS)
        except Exception as error:
            failed = describe_failure(self._command.trial, error)
        self._services.beat()
        return self._context.gather(self._standing(listener, failed))

    def agreed_failure(self, standings: list[Standing]) -> Failed | None:
        """A rank's own error comes before those that it causes in its peers, though it may be heard of later."""
        failures = [standing.failed for standing in standings if standing.failed]
        failed = min(failures, key=lambda failed: failed.lost_peer, default=None)
        if failed and failed.lost_peer and len(failures) < len(standings):
            self._ticks_since_loss += 1
            if self._ticks_since_loss < _TICKS_FOR_PEERS:
                return None
        return failed

    def unreported(self, listener: Listener) -> Failed:
        """For code that has ended without a result."""
        if names := listener.collector.names:
            problem = UnreportedMetric.among(self._metric, "the code", names)
            return replace(self.failure(f"{problem} {listener.run.missed()}", listener), bad_input=True)
        return self.failure(f"it ended without giving {self._metric}. {listener.run.missed()}", listener)

    def failure(self, detail: str, listener: Listener) -> Failed:
        whereabouts = listener.run.whereabouts()
        traceback = f"{detail}\n{whereabouts}" if whereabouts else None
        return Failed(trial=self._command.trial, detail=detail, traceback=traceback, is_own=True)

    def _standing(self, listener: Listener, failed: Failed | None) -> Standing:
        now = time.monotonic()
        if self._services.stop.is_set():
            self._interrupted_at = min(self._interrupted_at, now)
        else:
            self._interrupted_at = math.inf
        if listener.ended:
            failed = failed or listener.ended.failed
        epochs = listener.collector.epochs
        if self._context.rank == 0 and now - listener.last_heard > self._command.timeout:
            failed = failed or self._hang(listener)
        return Standing(
            epoch=replace(epochs[0], files={}) if epochs else None,
            held_at=listener.held_at,
            has_ended=listener.ended is not None,
            has_saved=listener.files is not None,
            can_save=self.can_save,
            failed=failed,
            is_interrupted=self._interrupted_at < math.inf,
            is_overdue=now >= self._interrupted_at + (_FINISHING_SECONDS if self.can_save else 0),
            is_save_due=now >= self.saved_at + self._checkpoint_seconds,
        )

    def _hang(self, listener: Listener) -> Failed:
        hint = "" if self._metric in listener.collector.names else f" {listener.run.missed()}"
        problem = f"hung: it reported nothing in {self._command.timeout:g} s. If that is normal, raise search.timeout."
        return self.failure(problem + hint, listener)

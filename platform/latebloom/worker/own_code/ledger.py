"""Judges the evaluations of a user's own loop: which are new, which is the best, and whether a rule ends the trial."""

import math
import time

from latebloom.config.best import Best
from latebloom.config.loop_settings import LoopSettings
from latebloom.storage.events import Evaluated
from latebloom.training.events import Ending
from latebloom.training.rules import Rules
from latebloom.worker.protocol import Open


class Ledger:
    """All that it needs of the trial's past is in the record, so code that cannot save obeys the same rules."""

    def __init__(self, command: Open, settings: LoopSettings) -> None:
        self.recorded = dict(command.curve)
        self.last_recorded = max(self.recorded, default=0)
        self._command = command
        self._settings = settings
        self._metric = str(command.goal.metric)
        self._sign = command.goal.sign
        self._rules = Rules(settings, self._sign)
        for value in self.recorded.values():
            self._rules.observe(value)
        self._best = Best()
        self._excluded = set(command.excluded_epochs)
        self._seconds = command.seconds_trained
        self._uncounted_seconds = 0.0
        self._clock = time.monotonic()
        self._repeated = 0

    def start_from(self, epoch: int) -> None:
        self._best = Best()
        self._repeated = self.last_recorded - epoch
        for at, value in self.recorded.items():
            if at <= epoch and at not in self._excluded:
                self._best.update(self._sign * value, at)

    def start_clock(self) -> None:
        self._clock = time.monotonic()

    def stop_clock(self) -> None:
        self._uncounted_seconds += time.monotonic() - self._clock
        self.start_clock()

    def is_best(self, epoch: int, value: float) -> bool:
        return epoch not in self._excluded and self._best.update(self._sign * value, epoch)

    def evaluation(self, epoch: int, metrics: dict[str, float]) -> Evaluated | None:
        """None for an epoch that the record has already. The next new one then carries its cost."""
        if epoch <= self.last_recorded:
            return None
        self.stop_clock()
        evaluated = Evaluated(
            trial=self._command.trial,
            epoch=epoch,
            step=epoch,
            samples=0,
            seconds=self._uncounted_seconds,
            metrics=metrics,
            repeated=max(self._repeated, 0),
        )
        self._rules.observe(metrics[self._metric])
        self._seconds += self._uncounted_seconds
        self._uncounted_seconds = 0.0
        self._repeated = 0
        self.recorded[epoch] = metrics[self._metric]
        if not self._command.goal.counts(metrics):
            self._excluded.add(epoch)
        self.last_recorded = epoch
        return evaluated

    def ending(self, epoch: int) -> Ending | None:
        """Why the trial ends after this epoch, if it does."""
        horizon = self._settings.epochs
        detail = f"trained all {horizon} epochs." if "epochs" in self._command.loop else "ran to its end."
        at_horizon = Ending("max_epochs", detail) if epoch >= horizon else None
        if epoch != self.last_recorded or not epoch:
            return at_horizon
        if not math.isfinite(self.recorded[epoch]):
            return Ending("diverged", f"{self._metric} was {self.recorded[epoch]} at epoch {epoch}.")
        evaluations_left = math.ceil((horizon - epoch) * len(self.recorded) / epoch)
        if ending := self._rules.ending(self._metric, at_horizon, evaluations_left):
            return ending
        limit = self._settings.max_seconds
        if limit is not None and self._seconds >= limit:
            return Ending("max_seconds", f"ran for {self._seconds:.1f} s; {limit:g} s were allowed.")
        return None

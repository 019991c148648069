"""A trial of a function or a command: it lets the code run from epoch to epoch, and pauses or ends it between two."""

import math
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace

from latebloom.config.loop_settings import check_own_loop
from latebloom.storage.events import ModelBuilt, Pausing, PausingFound
from latebloom.storage.store import Store
from latebloom.training.checkpoint_writer import Snapshot
from latebloom.training.evaluation_schedule import is_power_of_two
from latebloom.training.events import Ending
from latebloom.worker.code_history import VERSION
from latebloom.worker.failures import TrialFailed
from latebloom.worker.own_code.collector import Collector, Epoch, Habits
from latebloom.worker.own_code.ledger import Ledger
from latebloom.worker.own_code.link import Began, Resume, Setup
from latebloom.worker.own_code.listener import Listener
from latebloom.worker.own_code.own_checkpoints import OwnCheckpoints
from latebloom.worker.own_code.own_files import OwnFiles
from latebloom.worker.own_code.rank_watch import RankWatch, Standing
from latebloom.worker.own_code.run import Run
from latebloom.worker.protocol import Closed, Failed, Open, Waiting
from latebloom.worker.session import WorkerServices
from latebloom.worker.sources import version_of
from latebloom.worker.task_loading import TaskRef

_LAST_WORDS = 100  # epochs that are recorded beyond the job's, of code that is known to have failed


class OwnProgram(ABC):
    """A function or a command, on one rank."""

    def __init__(self, reference: TaskRef, services: WorkerServices) -> None:
        self.reference = reference
        self.services = services
        self.context = services.context.apart()  # The user's code has the default process group to itself.
        self.habits = Habits()
        self.patterns: set[str] = set()

    def open(self, command: Open) -> "OwnSession":
        return OwnSession(self, command)

    @abstractmethod
    def launch(self, setup: Setup, command: Open) -> Run:
        """Call it on every rank."""

    @abstractmethod
    def close(self) -> None: ...


class OwnSession:
    def __init__(self, program: OwnProgram, command: Open) -> None:
        self.name = command.trial
        self._program = program
        self._services = program.services
        self._context = program.context
        self._command = command
        self._settings = check_own_loop({"epochs": 1, **command.loop})
        self._metric = str(command.goal.metric)
        self._ledger = Ledger(command, self._settings)
        loop = {**command.loop, "epochs": self._settings.epochs}
        facts = {"trial": self.name, "params": command.params, "loop": loop}
        facts[VERSION] = version_of(program.reference.sources or {})
        self._checkpoints = OwnCheckpoints(self._services, self._context, command, facts)
        self._files = OwnFiles(Store(str(command.folder)), self._context.rank)
        self._listener: Listener | None = None  # once the code is launched
        self._watch = RankWatch(command, self._services, self._context, self._settings.checkpoint_seconds)
        self._epoch = 0  # the last that was dealt with
        self._snapshot: Snapshot | None = None  # the latest
        self._held_for_saving = False  # All ranks wait at the end of `_epoch`.
        self._ending: Ending | None = None  # of a trial at its horizon, whose code may still have things to do
        self._has_told_pausing = False
        self._parameters = command.parameters

    def start(self) -> None:
        self._checkpoints.restore()
        self._epoch = self._checkpoints.epoch
        self._ledger.start_from(0)

    def advance(self, until: int | None) -> Waiting | Closed:
        until = until or self._settings.epochs
        if self._listener is None and self._ledger.last_recorded:
            if ending := self._context.gather(self._ledger.ending(self._epoch))[0]:
                return self.close(ending)
            if min(self._epoch, self._ledger.last_recorded) >= until:
                return Waiting(trial=self.name, epoch=self._epoch, ending=None)
        self._ledger.start_clock()
        listener = self._listener = self._listener or self._launch()
        listener.last_heard = time.monotonic()
        self._release()
        while True:
            standings = self._tick(listener)
            first = standings[0]
            failed = self._watch.agreed_failure(standings)
            if first.epoch and (failed or self._is_ready(first.epoch, standings)):
                if failed and first.epoch.number > until + _LAST_WORDS:
                    raise TrialFailed(failed)
                answer = self._deal_with(first.epoch, standings, math.inf if failed else until)
                if answer and not failed:
                    return answer
            elif failed:
                raise TrialFailed(failed)
            elif all(standing.has_ended for standing in standings):
                return self.close(self._ending or self._early_ending())
            elif any(standing.is_overdue for standing in standings):
                return self.close(self._ending)
            elif first.has_ended:
                listener.release()  # No epoch of rank 0's will come that the others could wait for.

    def close(self, ending: Ending | None) -> Closed:
        if self._held_for_saving and self._checkpoints.epoch != self._epoch and not _has_diverged(ending):
            self._checkpoints.keep(self._snapshot_now(), is_best=False, is_last=True)
        has_stopped = all(self._context.gather(self._stop()))
        self._checkpoints.flush()
        self._files.close()
        self._report_logged()
        if not has_stopped:
            self._services.warn(
                "left_running",
                f"{self._program.reference.qualname} did not end when its trial was stopped, so its worker was "
                "replaced, which is slow. Call trial.report on every rank, and catch no BaseException around it.",
            )
        return Closed(trial=self.name, ending=ending, left_running=not has_stopped)

    def abandon(self, failed: Failed) -> Failed:
        has_stopped = self._stop()
        with suppress(Exception):
            self._checkpoints.flush()
        with suppress(Exception):
            self._files.close()
        self._report_logged()
        return replace(failed, left_running=not has_stopped)

    def _launch(self) -> Listener:
        command = self._command
        program = self._program
        horizon = self._settings.epochs
        self._files.open(is_resumed=self._epoch > 0)
        setup = Setup(
            name=self.name,
            params=command.params,
            seed=self._settings.seed,
            horizon=horizon,
            metric=self._metric,
            device=str(self._context.device),
            folder=str(self._files.path),
            storage=str(command.folder),
            rank=self._context.rank,
            ranks=self._context.size,
            has_one_result="epochs" not in command.loop,
        )
        self._epoch = 0  # until the code asks for its checkpoint
        collector = Collector(self._metric, setup.has_one_result, program.patterns, program.habits, self._services.log)
        first_recorded = min(self._ledger.recorded, default=0)
        run = program.launch(setup, command)
        return Listener(run, collector, self._services, horizon, first_recorded, self._begin, self._checkpoints.peek)

    def _begin(self, began: Began) -> Resume:
        self._watch.can_save = began.can_save
        resume = self._checkpoints.take_resume() if began.can_save else Resume()
        if resume.epoch:
            self._ledger.start_from(resume.epoch)
            self._epoch = resume.epoch
        elif began.parameters is not None:
            self._services.report(ModelBuilt(trial=self.name, parameters=began.parameters, params=self._command.params))
            self._parameters = began.parameters
            self._command.goal.check_size(began.parameters)
        return resume

    def _stop(self) -> bool:
        listener, self._listener = self._listener, None
        self._held_for_saving = False
        return listener is None or listener.stop()

    def _release(self) -> None:
        """Let the code go on, unless it is ahead of rank 0's."""
        listener = self._listener
        self._held_for_saving = False
        if listener and listener.held_at is not None and listener.held_at <= self._epoch:
            listener.release()

    def _tick(self, listener: Listener) -> list[Standing]:
        if self._context.rank:
            listener.collector.epochs.clear()
        self._release()
        return self._watch.tick(listener, has_news=bool(listener.collector.epochs))

    def _is_ready(self, epoch: Epoch, standings: list[Standing]) -> bool:
        """A loop that is saved needs every rank at the end of the epoch."""
        if not (epoch.is_held and standings[0].can_save):
            return True
        return all(standing.held_at is not None or standing.has_ended for standing in standings)

    # What an epoch brings about.

    def _deal_with(self, epoch: Epoch, standings: list[Standing], until: float) -> Waiting | Closed | None:
        """`until` is infinite once the code has failed, whose last epochs are only recorded."""
        listener = self._listener
        assert listener is not None
        if self._context.rank == 0:
            epoch = listener.collector.epochs.popleft()
        has_failed = until == math.inf
        if self._ending:
            self._epoch = epoch.number
            return None if has_failed else self._beyond_horizon(epoch)
        self._epoch = epoch.number
        is_best = bool(epoch.metrics) and self._record(epoch, standings[0].can_save)
        if has_failed:
            return None
        ending = self._context.gather(self._ledger.ending(epoch.number))[0]
        self._held_for_saving = all(each.can_save and each.held_at == epoch.number for each in standings)
        if not _has_diverged(ending):
            is_due = ending is not None or is_power_of_two(epoch.number) or standings[0].is_save_due
            self._save(epoch, is_best, is_due)
        if ending and (ending.reason == "max_epochs" or epoch.is_final or epoch.number >= self._settings.epochs):
            # What follows the loop is left to run, and may yet fail. A result that the function returns may follow.
            self._ending = ending if self._ledger.last_recorded else None
        elif epoch.is_final:
            return None
        elif ending or any(standing.is_interrupted for standing in standings):
            return self.close(ending)
        elif epoch.metrics and epoch.number >= until:
            self._ledger.stop_clock()
            self._report_logged()
            return Waiting(trial=self.name, epoch=epoch.number, ending=None)
        return None

    def _record(self, epoch: Epoch, can_save: bool) -> bool:
        """Returns whether it is the best so far."""
        metrics = self._command.goal.with_size(epoch.metrics, self._parameters)
        value = metrics[self._metric]
        if not self._has_told_pausing:
            self._has_told_pausing = True
            self._services.report(PausingFound(pausing=self._pausing(epoch, can_save)))
        if evaluated := self._ledger.evaluation(epoch.number, metrics):
            self._report_logged()
            self._services.report(evaluated)
        else:
            self._services.log.take(self.name)  # The record has the same from the first time.
            self._compare_with_record(epoch.number, value)
        return self._ledger.is_best(epoch.number, value)

    def _pausing(self, epoch: Epoch, can_save: bool) -> Pausing:
        if "epochs" not in self._command.loop or (epoch.is_final and epoch.number >= self._settings.epochs > 1):
            return "none"
        return "checkpoint" if can_save else "restart"

    def _compare_with_record(self, epoch: int, value: float) -> None:
        recorded = self._ledger.recorded.get(epoch, value)
        if math.isclose(value, recorded, rel_tol=1e-3):
            return
        if self._command.has_raised_horizon:
            remedy = "loop.epochs was raised in between. If that changes its schedule, start another sweep."
        else:
            remedy = "Seed all that is random with trial.seed, or with {seed} in a command."
        self._services.warn(
            "unrepeatable",
            f"{self.name} was trained again, and gave {self._metric} {value:.5g} at epoch {epoch}, where it first "
            f"gave {recorded:.5g}. Such a curve joins two runs. {remedy}",
        )

    def _save(self, epoch: Epoch, is_best: bool, is_due: bool) -> None:
        if self._held_for_saving and (is_best or is_due):
            self._checkpoints.keep(self._snapshot_now(), is_best, is_last=is_due)
        elif epoch.files:
            self._checkpoints.keep(self._checkpoints.snapshot(epoch.number, epoch.files, False), is_best, is_last=True)
        if is_due:
            self._watch.saved_at = time.monotonic()

    def _snapshot_now(self) -> Snapshot:
        listener = self._listener
        assert listener is not None
        if self._snapshot is None or self._snapshot.epoch != self._epoch:
            listener.ask_to_save()
            listener.last_heard = time.monotonic()
            while True:
                standings = self._watch.tick(listener, has_news=listener.files is not None)
                if all(standing.has_saved for standing in standings):
                    break
                if failed := self._watch.agreed_failure(standings):
                    raise TrialFailed(failed)
                if any(standing.has_ended for standing in standings):
                    raise TrialFailed(self._watch.failure("it ended while it was being saved.", listener))
            self._snapshot = self._checkpoints.snapshot(self._epoch, listener.files or {})
        return self._snapshot

    def _beyond_horizon(self, epoch: Epoch) -> Closed | None:
        if not epoch.metrics:
            return None
        self._services.warn(
            "beyond_horizon",
            f"The code gives {self._metric} more than {self._settings.epochs} times, and is stopped there, as each "
            "value counts as an epoch. If it is not meant to be, set loop.epochs to the number of its values.",
        )
        return self.close(self._ending)

    def _early_ending(self) -> Ending:
        listener = self._listener
        assert listener is not None
        if not self._ledger.last_recorded:
            raise TrialFailed(self._context.gather(self._watch.unreported(listener))[0])
        horizon = self._settings.epochs
        return Ending("finished", f"the code ended by itself after {self._epoch} of {horizon} epochs.")

    def _report_logged(self) -> None:
        if logged := self._services.log.take(self.name):
            self._services.report(logged)


def _has_diverged(ending: Ending | None) -> bool:
    return ending is not None and ending.reason == "diverged"

"""Turns workers' reports into the record, and the planner's work into orders. It knows nothing of Ray."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from latebloom.config.sweep import Sweep
from latebloom.errors import InputError, SearchError
from latebloom.search.display import Display
from latebloom.search.failures import first_all_fail_alike
from latebloom.search.planner import Planner, Work
from latebloom.search.retention import superseded
from latebloom.storage.journal import Journal
from latebloom.storage.state import MODEL, TrialState
from latebloom.training.events import Ending
from latebloom.worker.protocol import Advance, Close, Command, Interrupt, Message, Open, Test

_IDLE_SECONDS = 30.0  # then a slot is let go, so that an autoscaler can have its machine back
_SAVE_SECONDS = 30.0  # for workers to save after an interruption
_FAILED_STARTS = 5


@dataclass
class _Slot:
    """A warm worker, or group of workers."""

    ready: bool = False
    work: Work | None = None
    sent: bool = False  # false while the work's trial is still being saved by another slot
    closing: dict[str, Ending | None] = field(default_factory=dict)
    interrupted: bool = False
    heard: float = field(default_factory=time.monotonic)
    idle_since: float | None = None


class SearchController:
    """An executor calls `join`, `exchange`, `lose` and `tick` from one thread until `done`."""

    def __init__(
        self, sweep: Sweep, journal: Journal, planner: Planner, display: Display, chores: Callable[[], None]
    ) -> None:
        self.capacity = 1  # slots that the cluster can hold
        self.csv_log = False
        self.error: Exception | None = None
        self._sweep, self._journal, self._state, self._planner = sweep, journal, journal.state, planner
        self._display, self._chores = display, chores
        self._slots: dict[str, _Slot] = {}
        self._deadline: float | None = None  # set once the search is stopping
        self._starved = self._finished = False
        self._baselines_with: str | None = None
        self._failed_starts = 0

    @property
    def done(self) -> bool:
        if self._deadline is None:
            return self._finished
        return self._settled() or time.monotonic() >= self._deadline

    def stop(self, error: Exception | None = None) -> None:
        """Have the workers save and leave off. Safe in a signal handler; a second call stops waiting for them."""
        self.error = self.error or error
        if self._deadline is None or error is None:
            self._deadline = time.monotonic() + (_SAVE_SECONDS if self._deadline is None else 0)

    def _settled(self) -> bool:
        return not any((slot.work and slot.sent) or slot.closing for slot in self._slots.values())

    def wants_slot(self) -> bool:
        if self._finished or self._deadline is not None or (self._starved and self._slots):
            return False
        return len(self._slots) < min(self.capacity, self._planner.unfinished_count())

    def join(self, name: str) -> None:
        self._slots[name] = _Slot()

    def is_waiting(self, name: str) -> bool:
        """Whether the slot has nothing to do until it is told something."""
        slot = self._slots[name]
        return slot.ready and not slot.sent

    def exchange(self, name: str, reports: list[Message]) -> list[Command] | None:
        """Take a slot's reports and give its next orders; None lets it go."""
        slot = self._slots.get(name)
        if slot is None:
            return None
        now, orders, held = time.monotonic(), [], None
        slot.heard = now if reports or not slot.sent else slot.heard
        for report in reports:
            if report["kind"] == "broken":
                self.lose(name, report["detail"])
                return None
            if report["kind"] == "waiting":
                held = report
            else:
                self._take(slot, report)
            if report.get("spoilt"):
                self.lose(name, "an earlier trial left its GPU unusable.")
                return None
        if held is not None:
            orders += self._review(slot, held["trial"], held["epoch"])
        if slot.sent and not slot.interrupted and (self._deadline is not None or self._planner.overrun()):
            slot.interrupted = True
            orders.append(Interrupt())
        if self._deadline is None and slot.ready and not slot.sent:
            orders += self._assign(slot, None)
        slot.idle_since = None if slot.work or slot.closing or not slot.ready else slot.idle_since or now
        if slot.idle_since and now - slot.idle_since > _IDLE_SECONDS and not self._finished:
            del self._slots[name]
            return None
        return orders

    def _take(self, slot: _Slot, report: Message) -> None:
        kind, trial = report["kind"], report.get("trial", "")
        if kind == "ready":
            slot.ready, self._failed_starts = True, 0
        elif kind == "evaluated":
            if self._state.is_new(report):
                self._planner.observe(self._journal.add(**report))
        elif kind == "saved":
            self._journal.add(**report)
            self._journal.remove_checkpoints(trial, superseded(self._state.trials[trial], report))
        elif kind == "damaged":
            self._display.say(
                f"{trial}: the checkpoint {report['names'][0]} is damaged; going on from an earlier state."
            )
            self._journal.remove_checkpoints(trial, report["names"])
        elif kind in ("built", "baselines", "tested"):
            self._journal.add(**report)
            if kind == "tested":
                self._planner.end(trial)
                self._release(slot, trial)
        elif kind == "packaged":
            self._journal.add(**report)
            if report["problem"]:
                self._display.say(f"Warning: the winner is not exported to MLflow: {report['problem']}")
        elif kind == "closed":
            self._closed(slot, trial, report)
        elif kind == "failed":
            self._failed(slot, report)

    def _release(self, slot: _Slot, trial: str) -> bool:
        """Returns whether the slot was still working on it, rather than closing it as told."""
        if trial in slot.closing:
            del slot.closing[trial]
            return False
        slot.work, slot.sent, slot.interrupted = None, False, False
        return True

    def _closed(self, slot: _Slot, trial: str, report: Message) -> None:
        unasked = self._release(slot, trial)
        if report["ending"]:
            self._end(trial, **report["ending"], passes=report["passes"])
        elif not unasked:
            self._journal.add("paused", trial=trial, detail=self._planner.why_paused(trial))
        elif self._deadline is not None:
            self._interrupted(self._state.trials[trial], passes=report["passes"])
        else:
            self._planner.set_aside(trial)
            self._journal.add("paused", trial=trial, detail="the budget is spent.", passes=report["passes"])

    def _end(self, trial: str, **facts: object) -> None:
        self._journal.add("ended", trial=trial, **facts)
        self._planner.end(trial)
        self._display.ended(self._state.trials[trial])
        for slot in self._slots.values():  # It may have been chosen again while it was being saved.
            if slot.work and slot.work.trial == trial and not slot.sent:
                slot.work = None
        if self._baselines_with == trial:
            self._baselines_with = None

    def _interrupted(self, trial: TrialState, **facts: object) -> None:
        detail = f"the search was stopped after epoch {trial.epochs}; the same command continues it."
        self._journal.add("ended", trial=trial.name, reason="interrupted", detail=detail, **facts)

    def _failed(self, slot: _Slot, report: Message) -> None:
        trial, detail = report["trial"], report["detail"]
        testing = slot.work is not None and slot.work.trial == trial and slot.work.until is None
        if trial is not None:
            self._release(slot, trial)
        if report["fatal"]:
            if report["bad_input"]:
                self.stop(InputError(detail))
            elif trial is None:
                self.stop(SearchError(f"the task could not be built.\n{report['traceback'] or detail}"))
            else:
                self.stop(SearchError(f"{detail}. Make room or mend the storage; the same command then resumes."))
        elif testing:
            self._planner.end(trial)
            self._display.say(
                f"Warning: the winner could not be scored on the test split.\n{report['traceback'] or detail}"
            )
        else:
            self._end(
                trial, reason="error", detail=detail, traceback=report["traceback"], bad_input=report["bad_input"]
            )
            if error := first_all_fail_alike(self._state):
                self.stop(error)

    def _review(self, slot: _Slot, trial: str, epoch: int) -> list[Command]:
        if self._deadline is not None:
            return [Close()]
        verdict = self._planner.review(trial, epoch)
        if isinstance(verdict, Work):
            return self._continue(slot, verdict)
        slot.work, slot.sent, slot.interrupted = None, False, False
        slot.closing[trial] = verdict
        orders = self._assign(slot, trial)
        return [Close(verdict), *orders] if trial in slot.closing else orders

    def _continue(self, slot: _Slot, work: Work) -> list[Command]:
        slot.work, slot.sent, slot.interrupted = work, True, False
        self._journal.add("started", trial=work.trial, until=work.until)
        return [Advance(work.until)]

    def _assign(self, slot: _Slot, still_open: str | None) -> list[Command]:
        if slot.work is None:
            settled = self._settled() and not any(other.work for other in self._slots.values())
            self._planner.workers = max(sum(other.ready for other in self._slots.values()), 1)
            slot.work = self._planner.next(settled)
            self._starved = slot.work is None
            self._finished = settled and slot.work is None
        work = slot.work
        if work and work.trial == still_open:  # Chosen again at once, it need not be saved and loaded.
            del slot.closing[work.trial]
            return self._continue(slot, work)
        if work is None or any(work.trial in other.closing for other in self._slots.values()):
            return []
        trial = self._state.trials[work.trial]
        given = self._sweep.configuration(trial.point)
        params, loop = given["params"], {**given["loop"], "seed": trial.loop["seed"]}
        if work.until is None:
            slot.sent = True
            best = str(self._state.checkpoint_path(trial, trial.best_checkpoint))
            model = str(self._state.folder / MODEL) if self._sweep.tracking.model else None
            return [Test(trial.name, params, loop, best, model)]
        baselines = self._state.baselines is None and self._baselines_with in (None, trial.name)
        self._baselines_with = trial.name if baselines else self._baselines_with
        folder, resume = str(self._state.trial_folder(trial.name)), tuple(trial.resumable_from())
        opening = Open(trial.name, params, loop, self._sweep.goal, folder, resume, None, baselines, self.csv_log)
        return [opening, *self._continue(slot, work)]

    def lose(self, name: str, why: str, hung: bool = False) -> None:
        """The slot is gone. Its trial goes on from its last checkpoint, unless it hung or is out of retries."""
        slot = self._slots.pop(name, None)
        if slot is None:
            return
        self._starved = False
        for closing, ending in slot.closing.items():
            self._closed(_Slot(closing={closing: ending}), closing, {"ending": ending and vars(ending), "passes": []})
        self._failed_starts += not slot.ready
        if self._failed_starts >= _FAILED_STARTS + self.capacity - 1:
            self.stop(
                SearchError(f"{self._failed_starts} workers in a row died before they were ready. The last: {why}")
            )
        if slot.work is None or self._deadline is not None:
            return
        trial, retries = self._state.trials[slot.work.trial], self._sweep.search.retries
        if not slot.sent:
            self._planner.put_back(slot.work)
        elif not hung and trial.losses < retries:
            self._journal.add("lost", trial=trial.name, detail=why)
            self._display.say(f"{trial.name} lost its worker and goes on from its last checkpoint: {why}")
            self._planner.put_back(slot.work)
        elif slot.work.until is None:
            self._planner.end(trial.name)
            self._display.say(f"Warning: the winner could not be scored on the test split: {why}")
        else:
            self._end(trial.name, reason="error", detail=why if hung else f"lost its worker {retries + 1} times: {why}")
            if error := first_all_fail_alike(self._state):
                self.stop(error)

    def tick(self) -> list[str]:
        """Call this often. Returns the slots that hang, which the executor must kill."""
        if self._journal.failure and not self.error:
            self.stop(
                SearchError(f"{self._journal.failure}. Make room or mend the storage; the same command then resumes.")
            )
        now, limit = time.monotonic(), self._sweep.search.timeout
        hung = [name for name, slot in self._slots.items() if (slot.sent or slot.closing) and now - slot.heard > limit]
        for name in hung:
            self.lose(
                name, f"hung: no batch finished in {limit:g} s. If that is normal, raise search.timeout.", hung=True
            )
        self._chores()
        self._display.refresh(sum(slot.ready for slot in self._slots.values()))
        return hung

    def wind_up(self) -> None:
        """Give the trials that no worker closed their ending."""
        for trial in self._state.trials.values():
            if trial.state == "running":
                self._interrupted(trial)

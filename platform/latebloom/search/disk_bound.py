"""Holds a running search to `keep.gigabytes`."""

import math
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import product

from latebloom.config.sweep import Keep
from latebloom.results.front import front
from latebloom.results.ranking import ranked
from latebloom.search.display import Display
from latebloom.search.frozen_cleanup import FrozenCleanup
from latebloom.search.planner import Planner
from latebloom.search.retention import finalist_count, possible_winners, remove_own_files, spare, superseded
from latebloom.storage.events import CheckpointSaved, FilesMeasured
from latebloom.storage.journal import Journal
from latebloom.storage.outages import without_waiting
from latebloom.storage.state import OWN_FILES
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState

_LOW_WATER = 0.95  # of the bound. Going below it spreads the cost of ordering many trials over many checkpoints.
_UNLIKELY = 0.5  # the fraction of its rivals that are ahead of a paused trial
_SMALL_FOLDER_BYTES = 10**6  # A `trial.folder` of logs is neither counted nor removed.


class DiskBound:
    def __init__(self, journal: Journal, planner: Planner, keep: Keep, display: Display) -> None:
        self._journal = journal
        self._state = journal.state
        self._planner = planner
        self._display = display
        self._limit = (keep.gigabytes or math.inf) * 1e9
        self._has_told = False
        self._frozen = FrozenCleanup(journal.state)
        # The journal's thread fills these two, once the record on storage has stopped naming the files.
        self._frozen_to_delete: deque[str] = deque()
        self._folders_to_delete: deque[TrialState] = deque()

    def on_saved(self, saved: CheckpointSaved) -> None:
        is_whole = self._frozen.claim(saved)
        self._journal.append(saved)
        unwanted = superseded(self._state.trials[saved.trial], saved) if is_whole else [saved.name]
        self._journal.remove_checkpoints(saved.trial, unwanted)

    def measure_files(self, name: str) -> None:
        """Of a function or a command that has been closed. Also without a bound, as a later run may set one."""
        if not self._state.pausing:
            return
        with suppress(OSError), without_waiting():
            size = self._state.trial_folder(name).size(OWN_FILES)
            size = size if size >= _SMALL_FOLDER_BYTES else 0
            trial = self._state.trials[name]
            if size != trial.file_bytes or trial.has_lost_files:
                self._journal.append(FilesMeasured(trial=name, bytes=size))

    def enforce(self, busy: set[str]) -> None:
        """`busy` are the trials that workers have in hand. It costs next to nothing while there is room."""
        use = self._state.disk_use
        if use.bytes > self._limit:
            self._make_room(busy)
        if use.unnamed:
            self._journal.after_storing(partial(self._frozen_to_delete.extend, tuple(use.unnamed)))
            use.unnamed.clear()
        if count := len(self._frozen_to_delete):
            self._frozen.retire([self._frozen_to_delete.popleft() for _ in range(count)], busy)
        self._frozen.purge(busy)
        while self._folders_to_delete:
            trial = self._folders_to_delete.popleft()
            if trial.has_lost_files and trial.name not in busy:
                with suppress(OSError), without_waiting():  # The next run removes what is left.
                    remove_own_files(self._state, trial)

    def _make_room(self, busy: set[str]) -> None:
        use = self._state.disk_use
        order = self._cheapest_first(busy)
        for is_whole, trial in product((False, True), order):  # first every trial's older checkpoints
            if use.bytes <= _LOW_WATER * self._limit:
                break
            if is_whole:
                self._empty(trial)
            else:
                self._journal.remove_checkpoints(trial.name, spare(trial))
        if order:
            self._journal.hurry()
            self._tell_once()
        if use.bytes > self._limit:
            self._display.warn(
                "keep",
                f"the winner, the finalists and the running trials alone take {use.bytes / 1e9:.3g} GB, and "
                f"keep.gigabytes is {self._limit / 1e9:.3g}. They are kept, and every other checkpoint is removed, so "
                "a paused trial that goes on trains again from its start. Raise keep.gigabytes to avoid that.",
            )

    def _tell_once(self) -> None:
        if not self._has_told:
            self._has_told = True
            self._display.note(
                f"Checkpoints have reached keep.gigabytes ({self._limit / 1e9:.3g}), so those least likely to be "
                "needed are removed. A trial that loses its last one trains again from its start if it goes on."
            )

    def _empty(self, trial: TrialState) -> None:
        """Its best goes with its last, so that a trial never goes on without finding its best again."""
        self._journal.remove_checkpoints(trial.name, list(trial.checkpoints))
        if trial.file_bytes:
            self._journal.append(FilesMeasured(trial=trial.name, bytes=0, removed=True))
            self._journal.after_storing(partial(self._folders_to_delete.append, trial))
        self._planner.note_checkpoints(trial.name)

    def _cheapest_first(self, busy: set[str]) -> list[TrialState]:
        """The runs that hold bytes and are not exempt, by what it costs to lose them."""
        state = self._state
        holders = state.disk_use.by_trial
        ranking = ranked(state, list({(trial := state.whole(name)).name: trial for name in holders}.values()))
        usable = [trial for trial in ranking if trial.usable and not trial.rerun_of]
        count = finalist_count(state)
        # Those that were running when the search was stopped or killed are the first to go on.
        running = [trial for trial in ranking if trial.status.is_active or trial.status is TrialStatus.INTERRUPTED]
        exempt = busy.union(trial.name for trial in [*possible_winners(state, usable), *running, *front(state)])
        # A leader that is still training may fail, which would leave the win to the best that has finished.
        understudies = [trial.name for trial in usable if trial.status.is_finished][:count]

        def worth(trial: TrialState) -> tuple[int, float]:
            if trial.status.is_failed or (trial.rerun_of and trial.status.is_finished):
                return 0, 0.0
            if trial.name in understudies:
                return 4, 0.0
            if trial.status.is_finished:
                return 2, 0.0
            behind = self._planner.rivals_ahead(trial.name)
            return 1 if behind > _UNLIKELY else 3, -behind

        order = sorted((trial for trial in reversed(ranking) if trial.name not in exempt), key=worth)
        return [run for trial in order for run in trial.runs if run.name in holders and run.name not in busy]

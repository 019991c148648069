"""Random histories of one sweep: the real controller and record, over simulated workers and a simulated clock."""

import json
import math
import random
import time
from collections import Counter, deque
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

import latebloom as lb
from latebloom.backends.local import LocalBackend
from latebloom.errors import SearchError
from latebloom.results.ranking import finalists
from latebloom.search import controller, maintenance
from latebloom.search.run import RunOptions, SearchRun
from latebloom.search.signals import Signals
from latebloom.storage import journal
from latebloom.storage.events import CheckpointSaved, Evaluated, PausingFound, WinnerTested
from latebloom.training.events import Ending
from latebloom.worker import protocol
from latebloom.worker.task_loading import TaskRef
from support.checks import curves
from support.searches import DriverKilled, kill_driver

MOST_DELIVERIES = 50_000  # in one run; past it the search is taken never to end
FINAL_REASONS = ("max_epochs", "error", "diverged")
GIGABYTE = 10**9
TIMEOUT = 50  # simulated seconds, of which an epoch takes one


def chance_of(*what):
    return random.Random(repr(what)).random()


def true_value(params, seed, epoch):
    """A curve that depends on the configuration, the seed and the epoch alone."""
    values = sorted(params.items())
    return chance_of(values) + 1 / (epoch + chance_of(values, "pace")) + 0.2 * chance_of(values, seed, epoch)


class Clock:
    def __init__(self):
        self.now = 2e9

    def __call__(self):
        return self.now


class SimulatedWorker:
    """Speaks the worker's protocol, an epoch at a time, and keeps checkpoints as folders."""

    def __init__(self, history):
        self.history = history
        self.commands, self.messages = deque(), [protocol.Ready()]
        self.trial = None
        self.interrupted = self.hangs = self.poisoned = False

    def send(self, command):
        self.interrupted |= isinstance(command, protocol.Interrupt)
        self.commands.append(command)

    def receive(self, seconds):
        history = self.history
        history.count_delivery()
        history.check_bound()
        self.hangs |= history.happens("hang") and bool(self.commands)
        if self.hangs:
            history.clock.now += 1
            return []
        for _ in range(history.random.randint(1, 4)):
            if self.commands and self.work_on(self.commands[0]):
                self.commands.popleft()
        messages, self.messages = self.messages, []
        if history.happens("lost_worker"):
            messages = [*messages[: history.random.randint(0, len(messages))], protocol.WorkerDied("killed")]
        history.disturb_driver()
        return messages

    def close(self):
        pass

    def work_on(self, command):
        """Returns whether the command is done."""
        if isinstance(command, protocol.Interrupt):
            self.interrupted = False
        elif isinstance(command, protocol.Open):
            self.open(command)
        elif isinstance(command, protocol.RunTest):
            name = Path(command.checkpoint).name
            assert Path(command.checkpoint).is_dir(), "the winner's checkpoint is gone"
            self.messages.append(WinnerTested(trial=command.trial, checkpoint=name, metrics={}))
        elif self.trial is None:
            pass
        elif isinstance(command, protocol.Close):
            self.close_trial(command.ending)
        else:
            return self.advance(command.until)
        return True

    def open(self, command):
        self.trial, self.epoch, self.best, self.saved = command, 0, None, None
        sound = [name for name in command.resume if Path(command.folder, name).is_dir()]
        assert sound == list(command.resume), "the record names a checkpoint that is gone"
        if sound:
            self.epoch, self.best = json.loads(Path(command.folder, sound[0], "state").read_text())
            self.saved = self.epoch

    def advance(self, until):
        trial, horizon = self.trial, self.trial.loop["epochs"]
        if self.epoch >= horizon:
            self.close_trial(Ending("max_epochs", "trained all epochs."))
        elif self.epoch >= until:
            self.messages.append(protocol.Waiting(trial=trial.trial, epoch=self.epoch, ending=None))
        elif self.interrupted:
            self.close_trial(None)
        else:
            self.train_epoch()
        return self.trial is None or isinstance((self.messages or [None])[-1], protocol.Waiting)

    def train_epoch(self):
        trial, history = self.trial, self.history
        history.clock.now += 1
        history.epochs_trained += "-s" not in trial.trial
        fate = history.fate(trial.params, self.epoch + 1)
        if fate == "diverged":
            self.trial = None
            self.messages.append(protocol.Closed(trial=trial.trial, ending=Ending("diverged", "NaN.")))
        elif fate == "error" or self.poisoned or history.happens("error"):
            self.trial = None
            failed = protocol.Failed(trial=trial.trial, detail="Error: it broke", out_of_memory=self.poisoned)
            self.messages.append(failed)
        else:
            self.epoch += 1
            self.poisoned = history.happens("leak")
            self.evaluate()

    def value_at(self, epoch):
        return true_value(self.trial.params, self.trial.loop["seed"], epoch)

    def evaluate(self):
        epoch, value = self.epoch, self.value_at(self.epoch)
        metrics = {"val/loss": value * self.history.sign}
        evaluated = Evaluated(
            trial=self.trial.trial, epoch=epoch, step=epoch, samples=epoch, seconds=1, metrics=metrics
        )
        if not self.history.can_save:
            self.evaluate_unsaved(evaluated)
            return
        self.messages.append(evaluated)
        is_best = self.best is None or value < self.value_at(self.best)
        if is_best:
            self.best = epoch
        if is_best or epoch.bit_count() == 1:
            self.save()

    def evaluate_unsaved(self, evaluated):
        """As a script that only reports: its first new epoch carries the cost of those that it has trained again."""
        recorded = len(self.trial.curve)
        self.messages.append(PausingFound(pausing="restart"))
        if evaluated.epoch == recorded + 1:
            self.messages.append(replace(evaluated, seconds=recorded + 1, repeated=recorded))
        elif evaluated.epoch > recorded:
            self.messages.append(evaluated)

    def save(self):
        if self.saved == self.epoch or not self.epoch or not self.history.can_save:
            return
        self.saved = epoch = self.epoch
        name, best = (f"{'epoch' if at.bit_count() == 1 else 'step'}_{at}" for at in (epoch, self.best))
        folder = Path(self.trial.folder, name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "state").write_text(json.dumps([epoch, self.best]))
        facts = {"name": name, "epoch": epoch, "step": epoch, "bytes": GIGABYTE, "best": best, "last": name}
        self.messages.append(CheckpointSaved(trial=self.trial.trial, frozen=self.save_frozen(), **facts))

    def save_frozen(self):
        """As a real worker, it leaves alone a file that it finds there."""
        if not self.history.frozen_by:
            return None
        file = self.history.dir / "s/frozen" / f"{self.trial.params[self.history.frozen_by]}.pt"
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            file.write_text("weights")
        return {file.name: GIGABYTE}

    def close_trial(self, ending):
        self.save()
        self.messages.append(protocol.Closed(trial=self.trial.trial, ending=ending))
        self.trial = None


class SimulatedBackend(LocalBackend):
    def __init__(self, history, resources):
        super().__init__(None, resources)
        self.history = history

    def preflight(self):
        return self.history.workers

    def start_worker(self):
        return SimulatedWorker(self.history)

    def discard_worker(self, worker):
        pass


class History:
    """Runs one sweep several times, with mishaps, and changes its limits in between. Each run is checked."""

    def __init__(self, seed, dir):
        self.seed, self.dir, self.random, self.clock = seed, Path(dir), random.Random(seed), Clock()
        pick = self.random.choice
        self.sign = pick([1, -1])
        self.can_save = chance_of(seed, "saves") < 0.75
        self.grid = {"a": list(range(pick([2, 3, 4]))), "b": ["x", "y", "z"][: pick([1, 2, 3])]}
        self.space = pick(["grid", "choices", "ranges", "grid and range"])
        self.frozen_by = [None, "a", "lr" if "range" in self.space else "b"][int(3 * chance_of(seed, "frozen"))]
        self.epochs = pick([1, 3, 4, 9])
        self.search = {
            "scheduler": pick(["promote", "promote", "asha", "median", "none"]),
            "sampler": pick(["random", "random", "sobol", "tpe"]),
            "trials": pick([3, 6, 14, None]),
            "retries": pick([0, 1, 3]),
            "timeout": TIMEOUT,
            "first": [],
        }
        self.budget = pick([None, None, "worker_hours", "time"])
        self.seconds = pick([5, 20, 60])
        self.failing = pick([0, 0, 0.2, 0.7, 1])
        self.epochs_trained = self.most_trials = 0
        self.change_limits()

    def change_limits(self):
        pick, search = self.random.choice, self.search
        self.workers = pick([1, 2, 4])
        self.keep = pick([{}, {"trials": 1}, {"gigabytes": 5}, {"gigabytes": 12}, {"gigabytes": 1}])
        self.epochs += pick([0, 0, 0, 2])
        self.seconds += pick([0, 0, 15])
        self.grid = dict(self.random.sample(list(self.grid.items()), 2))
        search["confirm"] = pick([None, {"top": 2, "seeds": 2}, {"top": 3, "seeds": 3}])
        if search["trials"]:
            search["trials"] += pick([0, 0, 4, -1 if search["trials"] > 1 else 0])
        if self.random.random() < 0.2:
            search["first"] = [*search["first"], {key: pick(values) for key, values in self.grid.items()}]
        if self.random.random() < 0.1:
            search["scheduler"] = pick(["promote", "asha", "median", "none"])

    def sweep(self):
        kind = "grid" if self.space.startswith("grid") else "choice"
        params = {key: {kind: values} for key, values in self.grid.items()}
        if "range" in self.space:
            params["lr"] = {"loguniform": [1e-4, 1]}
        budgets = {None: {}, "time": {"time": self.seconds}, "worker_hours": {"worker_hours": self.seconds / 3600}}
        return lb.Sweep(
            name="s",
            task="task.py:Simulated",
            mode="min" if self.sign > 0 else "max",
            params=params,
            loop={"epochs": self.epochs},
            search={**self.search, "budget": budgets[self.budget]},
            keep=self.keep,
            tracking={"model": False},
        )

    def fate(self, params, epoch):
        values = sorted(params.items())
        if chance_of(self.seed, values) >= self.failing or epoch != 1 + int(chance_of(values, "when") ** 3 * 5):
            return None
        return "error" if chance_of(values, "how") < 0.5 else "diverged"

    def happens(self, mishap):
        return self.random.random() < self.rates.get(mishap, 0)

    def count_delivery(self):
        self.deliveries += 1
        assert self.deliveries < MOST_DELIVERIES, "the search does not end"

    def check_bound(self):
        """By the record. Over the bound, only the best few and those that a worker has, or had, may hold anything."""
        state = self.run.state
        holders = [trial for trial in state.trials.values() if trial.checkpoints]
        saved = [each for trial in holders for each in trial.checkpoints.values()]
        frozen = {name for each in saved for name in each.frozen or ()}
        assert all((self.dir / "s/frozen" / name).exists() for name in frozen), "a checkpoint's frozen weights are gone"
        assert state.disk_use.bytes == (len(saved) + len(frozen)) * GIGABYTE
        if len(saved) + len(frozen) > self.keep.get("gigabytes", 50):
            busy = self.run.controller.pool.busy_trials()
            resting = [trial for trial in holders if trial.status.value not in ("running", "interrupted")]
            top = (self.search["confirm"] or {"top": 1})["top"]
            overtaken = {rerun.rerun_of for rerun in state.reruns} - {trial.name for trial in finalists(state)}
            top += bool(overtaken)  # One that was a finalist may yet win.
            assert len([trial for trial in resting if trial.name not in busy]) <= top, "the bound does not hold"

    def disturb_driver(self):
        if self.random.random() < 0.1:
            self.run.journal.flush()
        if self.happens("stop"):
            self.run.controller.stop(SearchError("stopped"))
        if self.happens("torn_write"):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(journal, "write_record_file", self.write_torn)
                self.run.journal.flush()
        if self.happens("kill"):
            kill_driver(self.run)

    def write_torn(self, folder, number, events):
        text = "\n".join([json.dumps({"format": 2, "events": len(events)}), *events, ""])
        (folder.path / f"record/{number:08d}.jsonl").write_text(text[: self.random.randrange(len(text))])
        kill_driver(self.run)

    @contextmanager
    def simulated(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "time", self.clock)
            patch.setattr(controller, "time", SimpleNamespace(monotonic=self.clock))
            patch.setattr(maintenance, "time", SimpleNamespace(monotonic=self.clock))
            patch.setattr(journal.Journal, "_flush_periodically", lambda self: None)  # Its thread would not be seeded.
            yield

    def play(self):
        with self.simulated():
            for _ in range(self.random.randint(1, 4)):
                mishaps = ["lost_worker", "error", "leak", "hang", "stop", "kill", "torn_write"]
                self.run_once({mishap: self.random.choice([0, 0, 0.01, 0.05]) for mishap in mishaps})
                self.change_limits()
            self.check_finished(self.run_once({}))

    def run_once(self, rates):
        self.rates, self.deliveries, self.epochs_trained = rates, 0, 0
        self.clock.now += 1000
        sweep = self.sweep()
        options = RunOptions(dir=self.dir, quiet=True, accept_edits=self.random.random() < 0.3)
        reference = TaskRef(module="task", qualname="Simulated", root=str(self.dir), home=str(self.dir))
        error = None
        with SearchRun(sweep, reference, {}, options, Signals()) as self.run, suppress(DriverKilled):
            state = self.run.state
            self.spent_before = state.worker_seconds if self.budget == "worker_hours" else state.search_seconds
            with closing(SimulatedBackend(self, sweep.resources)) as backend:
                self.run.execute(backend)
            error = self.run.finish()
        if error and not isinstance(error, SearchError):
            raise error
        self.most_trials = max(self.most_trials, self.search["trials"] or math.inf)
        self.check_record()
        return error

    def check_record(self):
        """What holds after any run, even one that was killed."""
        result = lb.load("s", self.dir)
        lines = [
            line for path in sorted(self.dir.glob("s/record/*.jsonl")) for line in path.read_text().split("\n")[:-1]
        ]
        events = [json.loads(line) for line in lines]
        begun = max(place for place, event in enumerate(events) if event.get("id") == result._state.id and place)
        first = min(place for place, event in enumerate(events[: begun + 1]) if event.get("id") == result._state.id)
        counts = Counter(
            (event["trial"], event["epoch"]) for event in events[first:] if event.get("kind") == "evaluated"
        )
        assert max(counts.values(), default=1) == 1, "an evaluation is recorded twice"
        for trial in result._state.trials.values():
            expected = [self.sign * true_value(trial.params, trial.loop["seed"], n + 1) for n in range(trial.epochs)]
            assert [evaluation.metrics["val/loss"] for evaluation in trial.evaluations] == expected
        configurations = [repr(sorted(trial.params.items())) for trial in result.trials]
        assert len(set(configurations)) == len(configurations), "a configuration was tried twice"
        assert len(result.trials) <= self.most_trials
        if any(self.can_win(trial) for trial in result.trials):
            assert self.can_win(result.best), "a failed trial wins"

    def can_win(self, trial):
        """By the trial's own log too, so that no change of status can hide a failure."""
        if trial.best_value is None or trial.reason in ("error", "diverged"):
            return False
        endings = [event for event in trial._trial.log if getattr(event, "reason", None) in FINAL_REASONS]
        if not endings or endings[-1].reason == "max_epochs":
            return True
        return endings[-1].reason == "error" and trial._trial.evaluations[-1].time > endings[-1].time  # A retry got on.

    def check_finished(self, error):
        """After a last run without mishaps."""
        result = lb.load("s", self.dir)
        state, trials = result._state, result.trials
        assert not [trial for trial in state.trials.values() if trial.status.is_active]
        recorded = {name: trial.epochs for name, trial in state.trials.items() if trial.epochs}
        assert {name: len(curve) for name, curve in curves(self.dir, "s").items()} == recorded
        if self.budget:
            # Jobs under way may run to 110%, and each worker then finishes the few epochs of one delivery.
            allowed = max(1.1 * self.seconds - self.spent_before, 0) + 8 * self.workers
            repeats = sum(trial.epochs for trial in trials) if self.spent_before else 0  # since their checkpoints
            assert self.epochs_trained <= allowed + min(repeats, 4 * self.workers * 4), "the budget does not hold"
        self.check_disk(state)
        usable = [trial for trial in trials if self.can_win(trial)]
        assert (error is None) == bool(usable), error
        if usable:
            self.check_winner(result, usable)
        if not self.budget and "so the search stopped" not in str(error):
            self.check_coverage(trials)

    def check_disk(self, state):
        saved = [each for trial in state.trials.values() for each in trial.checkpoints.values()]
        assert set(self.dir.glob("s/trials/*/*/")) == {self.dir / "s/trials" / each.trial / each.name for each in saved}
        assert {file.name for file in self.dir.glob("s/frozen/*")} == {n for each in saved for n in each.frozen or ()}
        self.check_bound()

    def check_winner(self, result, usable):
        usable.sort(key=lambda trial: self.sign * trial.best_value)
        confirm = self.search["confirm"]
        best_few = usable[: confirm["top"] if confirm else 1]
        listed = [finalist.trial for finalist in result.finalists]
        if confirm:
            ever_rerun = {rerun.rerun_of for rerun in result._state.reruns}
            assert {trial.name for trial in best_few} <= set(listed) <= ever_rerun
        assert result.best.name == (listed[0] if confirm else usable[0].name) and bool(listed) == bool(confirm)
        for trial in [*best_few, result.best] if self.can_save else ():
            assert not trial._trial.has_lost_weights, "a finalist's model was removed, and not made again"
            if trial._trial.retrained_best and trial._trial.status.is_finished:
                assert json.loads(Path(trial.checkpoint, "state").read_text())[0] == trial.best_epoch
        for finalist in result.finalists:
            (trial,) = (trial for trial in usable if trial.name == finalist.trial)
            doomed = any(self.fate(trial.params, epoch + 1) for epoch in range(self.epochs))
            assert doomed or None not in finalist.values, "a rerun's passing error was not retried"

    def check_coverage(self, trials):
        cells = {tuple(sorted(zip(self.grid, cell, strict=True))) for cell in product(*self.grid.values())}
        tried = [tuple(sorted((key, trial.params[key]) for key in self.grid)) for trial in trials]
        asked = self.search["trials"] or (len(cells) if self.space.startswith("grid") else 16)
        assert len(trials) >= (asked if "range" in self.space else min(asked, len(cells)))
        if self.space.startswith("grid") and len(trials) >= len(cells) + len(self.search["first"]) * (
            "range" in self.space
        ):
            assert set(tried) == cells, "a grid cell was skipped"

"""Whole searches in this process: the real run, on the local backend, with workers that take turns."""

import threading
from contextlib import closing, suppress
from pathlib import Path

import latebloom as lb
from latebloom.backends.local import LocalBackend
from latebloom.errors import SearchError
from latebloom.search.run import RunOptions, SearchRun
from latebloom.search.signals import Signals
from latebloom.training.parallel import DistributedContext
from latebloom.worker.protocol import Interrupt
from latebloom.worker.task_loading import locate_code
from latebloom.worker.worker import Worker
from support.tasks import Troubled


def sweep_of(params=None, epochs=8, task=Troubled, **keys):
    search = {"trials": 6, **keys.pop("search", {})}
    params = {"lr": {"loguniform": [1e-3, 1e-1]}, **(params or {})}
    loop = {"epochs": epochs, **keys.pop("loop", {})}
    return lb.Sweep(name="s", task=task, params=params, loop=loop, search=search, **keys)


class InlineWorker:
    """Carries out its commands when it is asked for messages, so that a search takes the same course every time."""

    def __init__(self, reference, intercept):
        self._intercept = intercept
        self._commands, self._messages = [], []
        self._worker = Worker(reference, DistributedContext(), self._messages.append, threading.Event())
        self._worker.prepare(1)

    def send(self, command):
        if not isinstance(command, Interrupt):  # Whatever it could overtake runs to its end in one call.
            self._commands.append(command)

    def receive(self, seconds):
        while self._commands:
            self._worker.handle(self._commands.pop(0))
        messages = self._messages[:]
        del self._messages[: len(messages)]  # A checkpoint's thread may have added one since.
        return self._intercept(messages)

    def close(self):
        self._worker.close()


class InlineBackend(LocalBackend):
    """Its workers share torch's random stream, so use dropout with one worker only."""

    def __init__(self, reference, resources, capacity, intercept):
        super().__init__(reference, resources)
        self._capacity, self._intercept = capacity, intercept

    def preflight(self):
        return self._capacity

    def start_worker(self):
        return InlineWorker(self._reference, self._intercept)

    def discard_worker(self, worker):
        worker.close()


class DriverKilled(BaseException):
    pass


def kill_driver(run):
    """For `intercept`: the run ends here, and what has not reached storage never will."""
    run.journal.failure = "killed"
    raise DriverKilled


def search_locally(dir, sweep, workers=1, intercept=None, sources=None, accept_edits=False):
    """Returns the run, with the `error` that a real one would raise.

    `intercept(run, messages)` sees each delivery from a worker, and returns the messages that arrive in its place.
    """
    sweep._folder = Path(dir)
    reference = locate_code(sweep)
    options = RunOptions(dir=dir, accept_edits=accept_edits, quiet=True)
    # Signals that are never entered leave pytest's handlers alone.
    with SearchRun(sweep, reference, sources or {}, options, Signals()) as run, suppress(DriverKilled):

        def deliver(messages):
            return intercept(run, messages) if intercept else messages

        with closing(InlineBackend(reference, sweep.resources, workers, deliver)) as backend:
            run.execute(backend)
        run.error = run.finish()
        if run.error and not isinstance(run.error, lb.InputError | SearchError):
            raise run.error
    return run


def curve(trial):
    return [(evaluation.epoch, evaluation.metrics["val/loss"]) for evaluation in trial.evaluations]

"""A whole search in this process: the real conductor, record and workers, taking turns instead of running on Ray."""

import threading

import latebloom as lb
from latebloom.search.controller import SearchController
from latebloom.search.display import Display
from latebloom.search.planner import Planner
from latebloom.search.resume import open_record, refuse_incomparable
from latebloom.search.retention import remove_strays
from latebloom.storage.journal import Journal
from latebloom.storage.store import Store
from latebloom.storage.tables import write_tables
from latebloom.training.parallel import DistributedContext
from latebloom.worker.protocol import Interrupt
from latebloom.worker.task_loading import locate_task
from latebloom.worker.worker import Worker
from support.tasks import Troubled


def sweep_of(params=None, epochs=8, task=Troubled, **keys):
    search = {"trials": 6, **keys.pop("search", {})}
    params = {"lr": {"loguniform": [1e-3, 1e-1]}, **(params or {})}
    loop = {"epochs": epochs, **keys.pop("loop", {})}
    return lb.Sweep(name="s", task=task, params=params, loop=loop, search=search, **keys)


class Slot:
    def __init__(self, reference):
        self.reports, self.orders = [], []
        self.worker = Worker(reference, DistributedContext(), self.reports.append, threading.Event())
        self.worker.prepare(1)

    def work(self):
        orders, self.orders = self.orders, []
        for order in orders:
            if not isinstance(order, Interrupt):
                self.worker.obey(order)
        reports = self.reports[:]
        del self.reports[: len(reports)]
        return reports


def stage(dir, sweep, slots=1, each_turn=None, sources=None, accept_edits=False):
    """Returns the conductor and the state. `each_turn(conductor, name)` returning true kills the driver there.

    Workers share torch's random stream here, so use dropout with one slot only.
    """
    reference, journal = locate_task(sweep.task, sweep.task_args, dir), Journal(Store(dir) / sweep.name)
    try:
        refuse_incomparable(journal.state, sweep)
        retry = open_record(journal, sweep, reference, sources or {}, [], accept_edits)
        remove_strays(journal.state)
        planner = Planner(sweep, journal, retry)
        controller = SearchController(sweep, journal, planner, Display(journal.state, quiet=True), lambda: None)
        controller.capacity, live = slots, {}
        for turn in range(20_000):
            if controller.done:
                break
            if controller.wants_slot():
                controller.join(str(turn))
                live[str(turn)] = Slot(reference)
            for name, slot in list(live.items()):
                reports = slot.work()
                if each_turn and each_turn(controller, name):
                    journal.failure = "killed"  # What has not reached storage never will.
                    return controller, journal.state
                slot.orders = controller.exchange(name, reports)
                if slot.orders is None:
                    del live[name]
        assert controller.done
        controller.wind_up()
        failed = controller.error or not any(trial.usable for trial in journal.state.trials.values())
        journal.add("closed", status="failed" if failed else "finished", detail="", findings=None, paused={})
        write_tables(journal.state)
        return controller, journal.state
    finally:
        journal.close()


def curve(trial):
    return [(evaluation["epoch"], evaluation["metrics"]["val/loss"]) for evaluation in trial.evaluations]

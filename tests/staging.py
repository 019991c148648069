"""A whole search in this process: the real conductor, record and workers, taking turns instead of running on Ray."""

import threading

import latebloom as lb
from latebloom.conduct.conductor import Conductor
from latebloom.conduct.display import Display
from latebloom.conduct.opening import open_record, refuse_incomparable
from latebloom.conduct.planner import Planner
from latebloom.conduct.retention import remove_strays
from latebloom.loop.ranks import Ranks
from latebloom.record.store import Store
from latebloom.record.tables import write_tables
from latebloom.record.writer import Writer
from latebloom.trial.orders import Interrupt
from latebloom.trial.reference import refer
from latebloom.trial.worker import Worker
from tasks import Troubled


def sweep_of(params=None, epochs=8, task=Troubled, **keys):
    search = {"trials": 6, **keys.pop("search", {})}
    params = {"lr": {"loguniform": [1e-3, 1e-1]}, **(params or {})}
    loop = {"epochs": epochs, **keys.pop("loop", {})}
    return lb.Sweep(name="s", task=task, params=params, loop=loop, search=search, **keys)


class Slot:
    def __init__(self, reference):
        self.reports, self.orders = [], []
        self.worker = Worker(reference, Ranks(), self.reports.append, threading.Event())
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
    reference, writer = refer(sweep.task, sweep.task_args, dir), Writer(Store(dir) / sweep.name)
    try:
        refuse_incomparable(writer.state, sweep)
        retry = open_record(writer, sweep, reference, sources or {}, [], accept_edits)
        remove_strays(writer.state)
        planner = Planner(sweep, writer, retry)
        conductor = Conductor(sweep, writer, planner, Display(writer.state, quiet=True), lambda: None)
        conductor.capacity, live = slots, {}
        for turn in range(20_000):
            if conductor.done:
                break
            if conductor.wants_slot():
                conductor.join(str(turn))
                live[str(turn)] = Slot(reference)
            for name, slot in list(live.items()):
                reports = slot.work()
                if each_turn and each_turn(conductor, name):
                    writer.failure = "killed"  # What has not reached storage never will.
                    return conductor, writer.state
                slot.orders = conductor.exchange(name, reports)
                if slot.orders is None:
                    del live[name]
        assert conductor.done
        conductor.wind_up()
        failed = conductor.error or not any(trial.usable for trial in writer.state.trials.values())
        writer.add("closed", status="failed" if failed else "finished", detail="", findings=None, paused={})
        write_tables(writer.state)
        return conductor, writer.state
    finally:
        writer.close()


def curve(trial):
    return [(evaluation["epoch"], evaluation["metrics"]["val/loss"]) for evaluation in trial.evaluations]

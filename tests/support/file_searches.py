"""Searches in this process that record the task's code as `lb.search` does, on the worker thread that `train` uses."""

import sys
import textwrap
from contextlib import closing, contextmanager
from dataclasses import replace

import latebloom as lb
from latebloom.backends.local import LocalBackend
from latebloom.results.result import Result
from latebloom.search.run import RunOptions, SearchRun
from latebloom.search.signals import Signals
from latebloom.worker.recorded_code import users_modules
from latebloom.worker.task_loading import locate_code
from latebloom.worker.task_validation import Demands, validate_task

PLANE = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

import latebloom as lb


class Plane(lb.Task):
    def data(self, split, hp):
        x = torch.randn(16, 3, generator=torch.Generator().manual_seed(len(split)))
        return TensorDataset(x, x.sum(1, keepdim=True))

    def model(self, hp):
        return nn.Linear(3, 1)

    def losses(self, output, batch):
        return {"loss": lb.mean((output - batch[1]).square())}

"""


def write_task(folder, text):
    """task.py, with `Plane` for the text to derive from."""
    (folder / "task.py").write_text(PLANE + textwrap.dedent(text))


def plane_sweep(task, rates=(0.01,), epochs=2, params=None, search=None, **keys):
    return lb.Sweep(
        name="s",
        task=task,
        params={"lr": {"grid": list(rates)}, **(params or {})},
        loop={"epochs": epochs},
        search={"scheduler": "none", **(search or {})},
        **keys,
    )


def search_with_sources(folder, sweep, accept_edits=False, before_workers=lambda: None):
    """The `Result`, with its results in `folder`/runs."""
    sweep._folder = folder
    reference = locate_code(sweep)
    sources = validate_task(reference, [], Demands.of(sweep))
    reference = replace(reference, sources=sources)
    options = RunOptions(dir=folder / "runs", accept_edits=accept_edits, quiet=True)
    with SearchRun(sweep, reference, sources, options, Signals()) as run:
        before_workers()
        with closing(LocalBackend(reference, sweep.resources)) as backend:
            run.execute(backend)
        if error := run.finish():
            raise error
    return Result(run.state, reference)


def forget_modules(folder):
    """As a new process would have none of them."""
    for name, path in users_modules(sys.modules).items():
        if path.is_relative_to(folder):
            del sys.modules[name]


@contextmanager
def working_in(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield folder
    forget_modules(folder)

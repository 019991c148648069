"""Wires a search together: the task's check, the run on its backend, the report and MLflow."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from latebloom.backends.local import LocalBackend
from latebloom.backends.ray import _compat
from latebloom.config.sweep import Sweep
from latebloom.config.sweep_file import read_sweep
from latebloom.errors import InputError, SettingError
from latebloom.results.report.process import ReportProcess
from latebloom.results.result import LadderResult, Result
from latebloom.search.backend import Backend
from latebloom.search.devices import announce_devices
from latebloom.search.display import Display
from latebloom.search.run import RunOptions, SearchRun
from latebloom.search.signals import Signals
from latebloom.storage.store import Store
from latebloom.tracking.location import locate_tracker
from latebloom.tracking.sync_process import SyncProcess
from latebloom.worker.gpu import hidden_gpus
from latebloom.worker.library_imports import collector_paused
from latebloom.worker.python_state import PythonState
from latebloom.worker.task_loading import TaskRef, locate_code
from latebloom.worker.task_validation import Demands, ValidationProcess, validate_task


def search(
    sweep: str | os.PathLike[str] | Sweep,
    overrides: Sequence[str] = (),
    *,
    dir: str | os.PathLike[str] = "runs",
    tracking_uri: str | None = None,
    address: str | None = None,
    accept_edits: bool = False,
    quiet: bool = False,
) -> Result:
    """Run a sweep file, a shipped sweep or a `Sweep`. The same call resumes or extends it.

    Raises `InputError` for bad input, and RuntimeError if there is no usable result.
    """
    if isinstance(overrides, str):
        overrides = [overrides]
    arguments = [] if isinstance(sweep, Sweep) else [os.fspath(sweep), *overrides]
    options = RunOptions(
        dir=dir, tracking_uri=tracking_uri, address=address, accept_edits=accept_edits, quiet=quiet, arguments=arguments
    )
    with PythonState():  # Ray sets variables and warning filters, from its import on.
        return run_sweep(read_sweep(sweep, overrides), options)


def run_sweep(sweep: Sweep, options: RunOptions) -> Result:
    _refuse_temporary_dir(options.dir)
    try:
        with Signals() as signals:
            if sweep.ladder:
                return _run_ladder(sweep, options, signals)
            return _run_sweep(sweep, options, signals)
    except SettingError as error:
        raise sweep.located(error) from None


def _run_ladder(sweep: Sweep, options: RunOptions, signals: Signals) -> Result:
    from latebloom.ladder.run import run_ladder

    locate_tracker(Store(options.dir), options.tracking_uri)  # A bad one is refused before anything is made.

    def run_stage(stage: Sweep, stage_options: RunOptions, sources: dict[str, str]) -> None:
        try:
            _run_sweep(stage, stage_options, signals, sources)
        except SettingError as error:
            raise stage.located(error) from None

    ladder = run_ladder(sweep, options, signals, run_stage)
    return LadderResult(ladder, locate_code(sweep))


def _run_sweep(sweep: Sweep, options: RunOptions, signals: Signals, sources: dict[str, str] | None = None) -> Result:
    """`sources` are those of a task that has been checked already."""
    root = Store(options.dir)
    tracker = locate_tracker(root, options.tracking_uri)
    reference = locate_code(sweep)
    on_ray = not options.single or sweep.resources.workers > 1
    if sources is None and on_ray and isinstance(sweep.task, str):
        # Before MLflow's process takes a core from this. That one has time to load while a worker loads torch.
        sources = _validate_elsewhere(sweep, reference)
    with ExitStack() as stack:
        sync = stack.enter_context(SyncProcess(root / sweep.name, tracker))
        # This process is then the worker, and the task may start CUDA as soon as it is imported.
        hidden = 0 if on_ray or sweep.resources.gpus else stack.enter_context(hidden_gpus())
        if sources is None:  # Torch is loaded in this process anyway, or is not needed.
            sources = validate_task(reference, _examples(sweep), Demands.of(sweep))
        reference = replace(reference, sources=sources)
        run = stack.enter_context(SearchRun(sweep, reference, sources, options, signals))
        sync.start(run.display.say)
        report = stack.enter_context(ReportProcess(run.state.folder))

        def hurry() -> None:
            report.hurry()
            sync.hurry()

        with closing(_make_backend(sweep, reference, options, on_ray, run.display, hidden)) as backend:
            run.execute(backend)
            signals.defer_to(hurry)
            error = run.finish()
            # Both work while Ray shuts down.
            report.finish()
            sync.catch_up()
        if problem := report.wait():
            run.display.say(f"Warning: {problem}")
        sync.finish()  # Its last pass adds the report.
        for warning in sync.wait():
            run.display.say(f"Warning: {warning}")
        if sync.model:
            run.display.note(f"The winner's model is {sync.model} in MLflow.")
    if error:
        raise error
    return Result(run.state, reference)


def _refuse_temporary_dir(dir: str | os.PathLike[str]) -> None:
    root = Store(dir)
    if root.path is None or not _compat.runs_as_job():
        return
    if not os.path.isabs(os.path.expanduser(dir)) or _compat.UPLOADS_FOLDER in str(root):
        raise InputError(
            f'--dir "{dir}" lies in the job\'s working directory, which Ray deletes. '
            "Give an absolute path on shared storage, or a URI such as s3://bucket/runs."
        )


def _examples(sweep: Sweep) -> list[dict[str, Any]]:
    return [sweep.configuration(point)["params"] for point in sweep.probes()]


def _validate_elsewhere(sweep: Sweep, reference: TaskRef) -> dict[str, str]:
    """Check the task against the sweep's parameters. Returns the text of its modules."""
    with ValidationProcess(validate_task, reference, _examples(sweep), Demands.of(sweep)) as validation:
        with collector_paused():
            import_module("latebloom.backends.ray.backend")  # Ray loads while the other process loads torch.
        return validation.answer()


def _make_backend(
    sweep: Sweep, reference: TaskRef, options: RunOptions, on_ray: bool, display: Display, hidden: int
) -> Backend:
    announce = partial(announce_devices, display, sweep.resources)
    if not on_ray:
        return LocalBackend(reference, sweep.resources, announce, hidden)
    from latebloom.backends.ray.backend import RayBackend

    return RayBackend(reference, sweep.resources, options.address, Store(options.dir), sweep.name, announce)

"""An `lb.Task`, built once for a worker's life: it opens trials, and tests and exports the winner."""

from contextlib import ExitStack, nullcontext
from dataclasses import replace

from latebloom.errors import InputError
from latebloom.storage.events import (
    BaselinesScored,
    RecordedTask,
    TaskLogged,
    WinnerTested,
)
from latebloom.storage.store import Store
from latebloom.training.checkpoints import load_checkpoint
from latebloom.training.evaluation import score_baselines, score_split
from latebloom.training.learner import Learner
from latebloom.training.parallel import DistributedContext
from latebloom.training.task import Task
from latebloom.training.weights import load_weights
from latebloom.worker.code_history import has_no_file
from latebloom.worker.protocol import Open, RunTest
from latebloom.worker.session import WorkerServices
from latebloom.worker.sources import version_of
from latebloom.worker.task_loading import TaskRef
from latebloom.worker.task_session import TaskSession, build_learner
from latebloom.worker.task_versions import EarlierVersions, TaskVersion


class TaskProgram:
    def __init__(self, reference: TaskRef, services: WorkerServices) -> None:
        self._services = services
        self._earlier_versions = EarlierVersions(reference)
        self._until_next_trial = ExitStack()
        name = None if reference.sources is None else version_of(reference.sources)
        self._present = TaskVersion(reference.build(), name, nullcontext())
        self._logged_when_built = services.log.take("")  # It holds for every trial.

    @property
    def task(self) -> Task:
        return self._present.task

    def open(self, command: Open) -> TaskSession:
        """With the present code or, if an accepted edit has made its checkpoint unfit for that, with the earlier."""
        self._until_next_trial.close()
        session = TaskSession(self._services, command, self._present, self._logged_when_built)
        try:
            session.restore()
        except OSError:
            raise
        except Exception as error:
            checkpoints = [Store(f"{command.folder}/{name}") for name in command.resume]
            earlier = self._earlier_versions.find(command.trial, checkpoints)
            if earlier is None:
                raise
            if has_no_file(earlier):
                raise InputError(
                    f"{command.trial} was trained before {earlier.qualname} was edited, and its checkpoint no longer "
                    f"fits. Undo the edit and run with accept_edits to let it go on, or start another sweep.\n{error}"
                ) from None
        else:
            return session
        self._services.warn(
            "earlier_code",
            f"The checkpoints of some trials, such as {command.trial}, do not fit the edited task, so they go on with "
            "the code that trained them. To rank only the edited model, start another sweep.",
        )
        self._services.reset_process()
        session = TaskSession(self._services, command, self._switch_to(earlier), self._logged_when_built)
        session.restore()
        return session

    def test(self, command: RunTest) -> WinnerTested:
        services = self._services
        self._until_next_trial.close()
        version = self._version_to_test(command)
        with services.capturing(None):  # The trial has logged all this before.
            learner = build_learner(services, command, version)
        metrics = {}
        try:
            if learner.loader("test") is not None:
                metrics = score_checkpoint(learner, Store(command.checkpoint), "test", services.context)
                services.report(BaselinesScored(trial=command.trial, metrics=score_baselines(learner, "test")))
                if logged := services.log.take(command.trial):
                    services.report(_marked_as_test(logged))
        finally:  # Last, as unpickling a copy of the model rebinds its class's methods.
            if command.export_to and services.context.rank == 0:
                from latebloom.worker.export import export_model  # Nothing else in a worker needs cloudpickle.

                with services.capturing(None):
                    services.report(export_model(version.task, command, Store(command.export_to)))
        return WinnerTested(trial=command.trial, checkpoint=command.checkpoint.rpartition("/")[2], metrics=metrics)

    def close(self) -> None:
        self._until_next_trial.close()

    def _switch_to(self, earlier: RecordedTask) -> TaskVersion:
        with self._services.capturing(None):
            version = self._earlier_versions.build(earlier)
        self._until_next_trial.enter_context(version.code)
        return version

    def _version_to_test(self, command: RunTest) -> TaskVersion:
        earlier = self._earlier_versions.find(command.trial, [Store(command.checkpoint)])
        if earlier is None:
            return self._present
        if not has_no_file(earlier):
            return self._switch_to(earlier)
        self._services.warn(
            "tested_with_edits",
            f"{command.trial} was trained before {earlier.qualname} was edited, but is tested and exported with the "
            "edited class, as the record cannot rebuild one from a script or notebook. Keep the task in a file.",
        )
        return self._present


def score_checkpoint(
    learner: Learner, checkpoint: Store, split: str, context: DistributedContext | None = None
) -> dict[str, float]:
    manifest, saved = load_checkpoint(checkpoint, weights_only=True, context=context)
    load_weights(learner.model, learner.spread_weights(saved["model"]))
    learner.required_loader(split)
    return score_split(learner, split, manifest["epoch"], manifest["step"])


def _marked_as_test(logged: TaskLogged) -> TaskLogged:
    """A task's `evaluate` may log under one name for every split, and the test would then extend a validation curve."""
    metrics = [each if "test" in each.name else each._replace(name=f"test/{each.name}") for each in logged.metrics]
    return replace(logged, metrics=tuple(metrics))

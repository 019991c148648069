"""Checks every step of a ladder against the task, and counts its parameters and samples. Meant for a side process."""

import contextlib
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.params import parameters
from latebloom.config.sweep import Sweep
from latebloom.config.validation import check
from latebloom.errors import InputError, SettingError, Skip
from latebloom.worker.mlflow_capture import capture_mlflow
from latebloom.worker.task_loading import TaskRef, locate_code
from latebloom.worker.task_validation import Demands, validate_task


@dataclass(frozen=True)
class Question:
    """A step or the target, as plain data."""

    written_at: str
    reference: TaskRef
    examples: list[dict[str, Any]]
    demands: Demands
    middle: dict[str, Any]  # `params` and `loop`

    @classmethod
    def of(cls, written_at: str, sweep: Sweep) -> "Question":
        examples = [sweep.configuration(point)["params"] for point in sweep.probes()]
        middle = sweep.configuration(sweep.space.middle())
        return cls(written_at, locate_code(sweep), examples, Demands.of(sweep), middle)


@dataclass(frozen=True)
class Measurements:
    """The lists have an entry for each question, or none."""

    sources: dict[str, str]
    parameters: list[int] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)
    obstacle: str | None = None  # why a task's were not counted


def measure(questions: Sequence[Question]) -> Measurements:
    sources: dict[str, str] = {}
    for question in questions:
        try:
            sources |= validate_task(question.reference, question.examples, question.demands)
        except SettingError as error:
            raise _placed(error, question) from None
    first = questions[0].reference
    if first.command or not isinstance(first.code(), type):
        return Measurements(sources)
    counts: list[tuple[int, int | None]] = []
    task = None
    with capture_mlflow():
        for index, question in enumerate(questions):
            try:
                if task is None or question.reference != questions[index - 1].reference:
                    task = question.reference.build()
                counts.append(_count(task, question.middle))
            except Exception as error:
                if counts and not isinstance(error, Skip | OSError):
                    raise _unbuildable(question, error) from None
                return Measurements(sources, obstacle=f"{type(error).__name__}: {error!s:.200}")
    samples = [count for _, count in counts if count is not None]
    return Measurements(sources, [size for size, _ in counts], samples if len(samples) == len(counts) else [])


def _placed(error: SettingError, question: Question) -> SettingError:
    if error.key in ("task", "command", "metric"):
        return error
    return SettingError(error.key, f"{error.problem} (in {question.written_at})")


def _unbuildable(question: Question, error: Exception) -> InputError:
    return SettingError(
        question.written_at,
        f"the task builds the first step's model and data, but not this one's: {type(error).__name__}: {error!s:.300}",
    )


def _count(task: Any, configuration: dict[str, Any]) -> tuple[int, int | None]:
    """On the meta device a model of any size takes no memory."""
    import torch

    from latebloom.training import rng
    from latebloom.training.weights import parameter_count

    params = configuration["params"]
    with rng.fork(0):
        task.hp = parameters(task.Params, params)
        task.hp = parameters(task.Params, {**params, **task.derived_params(task.hp)})
        samples = _samples(task, check(LoopSettings, configuration["loop"], "loop"))
        with torch.device("meta"):
            model = task.model(task.hp)
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise ValueError("a lazy layer has no size before its first batch")
    return parameter_count(model), samples


def _samples(task: Any, settings: LoopSettings) -> int | None:
    """What a whole trial trains on. None for passes over a stream of unknown length."""
    limits = []
    if settings.max_steps:
        limits.append(settings.max_steps * task.hp.batch_size)
    if settings.steps_per_epoch:
        limits.append(settings.epochs * settings.steps_per_epoch * task.hp.batch_size)
    elif isinstance(data := task.data("train", task.hp), Sized):
        with contextlib.suppress(TypeError):  # A stream may have the method only to refuse.
            limits.append(settings.epochs * len(data))
    return min(limits, default=None)

"""A survey serves every trial that is alike in the parameters that it read, whatever its width and seed."""

import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import torch

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.params import describe, parameters, watch_reads
from latebloom.training import rng
from latebloom.training.compiling import plain_attributes
from latebloom.training.mup.survey import Survey, Surveyor
from latebloom.training.mup.widths import Widths, outgrowing, widths_in, with_defaults, with_widths
from latebloom.training.task import Task, set_params


class _Kept(NamedTuple):
    task: weakref.ref[Task]
    read: list[str]
    key: str
    survey: Survey


_kept: deque[_Kept] = deque(maxlen=16)


def forget_surveys() -> None:
    _kept.clear()


def survey_model(task: Task, params: Mapping[str, Any], settings: LoopSettings, device: torch.device) -> Survey:
    """Call it before the trial's own model is built, so that whatever `model` leaves in the task is the trial's."""
    base_widths: Widths = dict(settings.mup or {})
    described = describe(task.hp)
    widths = widths_in(described, base_widths)
    given = with_defaults(params, described, base_widths)
    underived = with_widths(describe(parameters(task.Params, params)), base_widths)
    at_base = {str(name): value for name, value in underived.items()}

    def key(read: list[str]) -> str:
        # A parameter that is new, or gone, may be one that the task asked for with a default.
        values = sorted(at_base), [at_base.get(name) for name in read]
        return repr([base_widths, outgrowing(base_widths, widths), values, plain_attributes(task)])

    for kept in list(_kept):
        if kept.task() is task and kept.key == key(kept.read):
            return kept.survey
    with rng.fork(device=device), closing(watch_reads(task.Params, at_base)) as reads:
        try:
            survey = Surveyor(task, given, settings, device).survey(base_widths, widths)
            read = reads.read()
        finally:
            set_params(task, params, device)
    _kept.appendleft(_Kept(weakref.ref(task), read, key(read), survey))
    return survey

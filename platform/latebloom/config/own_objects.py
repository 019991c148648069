"""A user's Ray Tune scheduler or Optuna sampler as a sweep's setting.

Classes are told apart by name, so that reading a sweep imports neither library.
"""

import copy
import threading
from typing import Any

from pydantic import PlainSerializer, ValidatorFunctionWrapHandler, WrapValidator

from latebloom.errors import SettingError

OWN_TUNER = "Use it in a Tuner of your own, with lb.trainable."
TIME_ATTRIBUTES = ("training_iteration", "epoch", "step", "samples", "time_total_s")
_MORE_THAN_STOPPING = {
    "PopulationBasedTraining": "changes the configuration of trials as they run",
    "PopulationBasedTrainingReplay": "changes the configuration of trials as they run",
    "HyperBandScheduler": "pauses trials",
    "ResourceChangingScheduler": "changes the resources of trials as they run",
}
_LOCKS: dict[type, Any] = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


class OwnObject(str):
    """The object's name, which is all that the record keeps of it."""

    given: Any

    def fresh_copy(self) -> Any:
        """A search works on a copy, so that the next call starts from the object as the user made it."""
        return copy.deepcopy(self.given, _new_locks(self.given))


def _new_locks(holder: Any, depth: int = 3) -> dict[int, Any]:
    """For deepcopy's memo, as it cannot copy a lock, and Optuna's genetic samplers hold one."""
    locks: dict[int, Any] = {}
    for value in getattr(holder, "__dict__", {}).values() if depth else ():
        if type(value) in _LOCKS:
            locks[id(value)] = _LOCKS[type(value)]()
        else:
            locks |= _new_locks(value, depth - 1)
    return locks


def _unless_own(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return value if isinstance(value, OwnObject) else validate(value)


OR_OWN_OBJECT = WrapValidator(_unless_own)
AS_IT_IS = PlainSerializer(lambda value: value)


def own_object(value: Any, key: str) -> OwnObject:
    """`key` is search.scheduler or search.sampler."""
    if isinstance(value, type):
        raise SettingError(key, f"needs an object, got the class {value.__name__}. Write {value.__name__}(...).")
    kind = type(value).__name__
    tune_bases = _bases(value, "ray.tune.")
    if tune_bases & {"Searcher", "SearchAlgorithm"}:
        raise SettingError(key, f"{kind} is a Tune searcher, and a sweep takes Optuna's samplers. {OWN_TUNER}")
    if key == "search.sampler" and "BaseSampler" not in _bases(value, "optuna."):
        raise SettingError(key, f"needs a name or an Optuna sampler, got a {kind}.")
    if key == "search.scheduler":
        if "TrialScheduler" not in tune_bases:
            raise SettingError(key, f"needs a name or a Ray Tune scheduler, got a {kind}.")
        _check_only_stops(value, tune_bases)
    named = OwnObject(f"{type(value).__module__.partition('.')[0]}.{kind}")
    named.given = value
    try:
        named.fresh_copy()
    except Exception as error:
        raise SettingError(
            key, f"a search works on a copy of the {kind}, and copy.deepcopy fails: {error}. Give it a __deepcopy__."
        ) from None
    return named


def _bases(value: Any, package: str) -> set[str]:
    return {base.__name__ for base in type(value).__mro__ if base.__module__.startswith(package)}


def _check_only_stops(scheduler: Any, bases: set[str]) -> None:
    reasons = [reason for name, reason in _MORE_THAN_STOPPING.items() if name in bases]
    if getattr(scheduler, "_hard_stop", True) is False:
        reasons.append("with hard_stop=False pauses trials")
    if reasons:
        raise SettingError(
            "search.scheduler",
            f"{type(scheduler).__name__} {reasons[0]}, and in a sweep a Tune scheduler can only stop them. {OWN_TUNER}",
        )
    time_attribute = getattr(scheduler, "_time_attr", "epoch")
    if time_attribute not in TIME_ATTRIBUTES:
        raise SettingError(
            "search.scheduler",
            f"a sweep's results have no time_attr {time_attribute!r}. Use one of {', '.join(TIME_ATTRIBUTES)}, "
            "or a Tuner of your own with lb.trainable.",
        )


def check_own_scheduler(scheduler: str, metric: str, mode: str, settings: dict[str, Any]) -> None:
    """`settings` are those of latebloom's own schedulers."""
    if not isinstance(scheduler, OwnObject):
        return
    kind = type(scheduler.given).__name__
    for name, value in settings.items():
        if value is not None:
            raise SettingError(f"search.{name}", f"does not reach a Tune scheduler. Set it on the {kind} itself.")
    for name, ours in (("metric", metric), ("mode", mode)):
        theirs = getattr(scheduler.given, f"_{name}", None)
        if theirs not in (None, ours):
            raise SettingError(
                "search.scheduler",
                f"the {kind} has {name}={theirs!r}, and the sweep {name}={ours!r}. Make them agree, or leave the "
                "scheduler's out. To keep them apart, use a Tuner of your own with lb.trainable.",
            )

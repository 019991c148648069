"""One Tune trial's configuration, results and checkpoints as the events that a sweep would record."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from latebloom.backends.ray import _compat
from latebloom.config.differences import flattened
from latebloom.storage.events import CheckpointSaved, Evaluated, TrialSampled
from latebloom.tracking.names import as_json_data
from latebloom.training.evaluation_schedule import is_power_of_two

_NOT_METRICS = {
    *_compat.automatic_result_keys(),
    _compat.SHOULD_CHECKPOINT,
    *("config", "epoch", "step", "samples", "seconds"),
}


class TrialEvents:
    """The trainable need not be `lb.trainable`, so a result may hold anything."""

    def __init__(self, trial: str, config: Mapping[str, Any]) -> None:
        self._trial = trial
        self._config = as_json_data(config)
        self._first_values = {key: as_json_data(value) for key, value in flattened(config).items()}
        self._changed: set[str] = set()  # the keys that a scheduler such as PBT has changed
        self._counts_results = False  # in place of epochs
        self._last_epoch = -math.inf
        self._epoch_offset = 0

    def sampled(self) -> TrialSampled:
        params = dict(self._config)
        loop = params.pop("loop") if isinstance(params.get("loop"), dict) else {}
        return TrialSampled(trial=self._trial, point={}, params=params, loop=loop, origin="tune", rerun_of=None)

    def evaluated(self, result: Mapping[str, Any]) -> Evaluated:
        reported = flattened({key: value for key, value in result.items() if key not in _NOT_METRICS})
        # The scheduler has seen this result first, and may have changed `trial.config` for the epochs to come.
        for key, value in flattened(result["config"]).items():
            if as_json_data(value) != self._first_values.get(key):
                self._changed.add(key)
            if key in self._changed:
                reported[f"params/{key}"] = value
        return Evaluated(
            trial=self._trial,
            epoch=self._next_epoch(result),
            step=int(_number(result, "step")),
            samples=int(_number(result, "samples")),
            seconds=_number(result, "seconds"),
            metrics={name: float(value) for name, value in reported.items() if isinstance(value, Real)},
        )

    def saved(self, last_result: Mapping[str, Any], checkpoint: Any) -> CheckpointSaved:
        epoch = int(_number(last_result, "epoch"))
        step = int(_number(last_result, "step"))
        name = f"epoch_{epoch}" if is_power_of_two(epoch) else f"step_{step}"
        scheme = checkpoint.filesystem.type_name
        path = checkpoint.path if scheme == "local" else f"{scheme}://{checkpoint.path}"
        return CheckpointSaved(
            trial=self._trial, name=name, epoch=epoch, step=step, bytes=0, best=None, last=name, path=path
        )

    def _next_epoch(self, result: Mapping[str, Any]) -> int:
        epoch = result.get("epoch", result["training_iteration"])
        if not isinstance(epoch, Real) or not float(epoch).is_integer():  # MLflow's steps are whole numbers.
            self._counts_results = True
        if self._counts_results:
            epoch = result["training_iteration"]
        # PBT can move a trial back to an earlier epoch of another's; its curve goes on from where it was.
        if (self._changed or self._counts_results) and epoch + self._epoch_offset <= self._last_epoch:
            self._epoch_offset = int(self._last_epoch + 1 - epoch)
        self._last_epoch = epoch + self._epoch_offset
        return int(self._last_epoch)


def _number(result: Mapping[str, Any], key: str) -> float:
    value = result.get(key)
    return float(value) if isinstance(value, Real) and math.isfinite(value) else 0.0

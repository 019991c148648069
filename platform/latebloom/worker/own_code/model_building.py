"""Has a function build its model, by running it up to its `trial.epochs`."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from latebloom.errors import InputError
from latebloom.training import rng
from latebloom.worker.own_code.link import Paused, Setup
from latebloom.worker.own_code.loop_state import model_among, spread
from latebloom.worker.own_code.trial import Trial, as_current
from latebloom.worker.process_state import ProcessState


class _TrialThatStops(Trial):
    model: nn.Module | None = None

    def epochs(self, **state: Any) -> Iterator[int]:
        self.model = model_among(spread(state))
        raise Paused


def model_of(function: Callable[[Trial], Any], name: str, params: dict[Any, Any], seed: int, horizon: int) -> nn.Module:
    process_state = ProcessState()
    with tempfile.TemporaryDirectory(prefix="latebloom-") as folder:
        trial = _TrialThatStops(Setup(name, params, seed, horizon, metric="", device="cpu", folder=folder), None)
        try:
            with as_current(trial), rng.fork(seed), suppress(Paused):
                function(trial)
        except Exception as error:
            raise InputError(
                f"the function cannot build its model in this process: {error!r:.300}. "
                "Pass a new one, as in load_model(task=model)."
            ) from error
        finally:
            process_state.restore()
    if trial.model is None:
        raise InputError("the function gave trial.epochs no model. Pass a new one, as in load_model(task=model).")
    return trial.model.cpu()

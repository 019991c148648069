"""The coordinate check's short runs: a few training steps on one batch, at a rate that can be measured."""

import copy
import math
import statistics
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from latebloom.config.loop_settings import Goal, LoopSettings
from latebloom.config.params import describe, parameters
from latebloom.config.validation import check
from latebloom.scaling.coord_probe import Probe
from latebloom.scaling.coord_verdict import FACTOR, Reading
from latebloom.training import rng
from latebloom.training.callbacks.base import CallbackList
from latebloom.training.data.cursor import Cursor
from latebloom.training.data.source import BatchSource, LocalBatch
from latebloom.training.learner import Learner
from latebloom.training.mup.widths import widths_in, with_widths
from latebloom.training.optimization import Optimization
from latebloom.training.parallel import DistributedContext
from latebloom.training.state import TrainerState
from latebloom.training.task import Task
from latebloom.training.train_step import TrainStep

WANTED_CHANGE = 0.1  # of the median layer at the narrowest width, as a fraction of its size
_MOST_FACTOR = 1e4  # on the rate, either way
_CALIBRATIONS = 6
_LONGEST_WARM_UP = 20_000
# Half precision would round the changes away, and the rest would only get between the hooks and the layers.
_PLAIN_LOOP = {
    "precision": "fp32",
    "compile": False,
    "activation_checkpointing": False,
    "loader_workers": 0,
    "schedule": [],
    "average": None,
    "activations": None,
}


class _OneBatch(Cursor):
    """Steps on one batch add up, where those on several would partly cancel."""

    def __init__(self, source: BatchSource, batch: LocalBatch) -> None:
        super().__init__(source)
        self._batch = batch

    def next(self, state: TrainerState) -> LocalBatch:
        return copy.deepcopy(self._batch)

    def advance(self, state: TrainerState, samples: int) -> bool:
        return False


@dataclass(frozen=True)
class Runs:
    """One configuration, to be built and trained at any width."""

    task: Task
    configuration: Mapping[str, Any]  # params and loop
    bases: Mapping[str, int]  # `loop.mup`. Widths are values of its first parameter, and the others keep in proportion.
    steps: int
    device: str = "cpu"
    warnings: dict[str, str] = field(default_factory=dict)

    @property
    def base(self) -> int:
        return next(iter(self.bases.values()))

    def learner(self, width: int, seed: int = 0) -> Learner:
        loop = self.configuration["loop"]
        loop = loop | _PLAIN_LOOP | {"seed": rng.derive(loop.get("seed", 0), "coords", seed)}
        settings = check(LoopSettings, loop, "loop")
        context = DistributedContext(self.device)
        return Learner(self.task, self._params(width), settings, context, self.warnings.__setitem__)

    def _params(self, width: int) -> dict[str, Any]:
        widths = {name: base * width // self.base for name, base in self.bases.items()}
        params = self.configuration["params"] | {name: value for name, value in widths.items() if "." not in name}
        # A nested width, such as channels.0, may lie in a default of the task's Params.
        described = describe(parameters(self.task.Params, params))
        widths_in(described, widths)
        holders = {name.partition(".")[0] for name in widths if "." in name}
        return params | with_widths({name: described[name] for name in holders}, widths)

    def measure(self, width: int, seed: int, rate_factor: float) -> dict[Reading, float]:
        """Before training, and after the first and the last step."""
        with closing(self.learner(width, seed)) as learner:
            train_step = TrainStep(learner, Goal(), CallbackList([]), learner.settings.epochs)
            _hold_at_peak(train_step.optimization, train_step.total_steps)
            state = TrainerState()
            rng.seed(learner.settings.seed, learner.context.device)  # Building draws more numbers at a larger width.
            batch = train_step.cursor.next(state)
            train_step.cursor.close()
            source = learner.required_loader("train")
            train_step.cursor = _OneBatch(source, batch)
            train_step.start_pass(state)
            _, first_part = batch.parts[0]
            probe = Probe(learner, first_part, source.ordered)
            readings = probe.sizes_at_start()
            for step in range(1, self.steps + 1):
                train_step.step(state, 1, rate_factor)
                if step in (1, self.steps):
                    readings |= probe.read(step)
            readings |= probe.factors()
            self.warnings.update(probe.blind_spots())
        return readings

    def rate_factor(self, width: int) -> float:
        """The factor on all rates at which layers change by far more than rounding does, and do not saturate.

        muP is a matter of how rates differ between widths, so one factor for all widths leaves it right or wrong.
        """
        factor = 1.0
        for attempt in range(_CALIBRATIONS):
            change = _typical_change(self.measure(width, 0, factor), self.steps)
            if not math.isfinite(change):  # If the sweep's own rate diverges, that is the finding.
                return factor / 10 if attempt else factor
            if WANTED_CHANGE / 2 < change < WANTED_CHANGE * 2:
                break
            correction = min(max(WANTED_CHANGE / change, 0.01), 10.0) if change else 10.0
            factor = min(max(factor * correction, 1 / _MOST_FACTOR), _MOST_FACTOR)
        return factor


def _typical_change(readings: Mapping[Reading, float], step: int) -> float:
    if not all(math.isfinite(value) for reading, value in readings.items() if reading.part != FACTOR):
        return math.inf
    ratios = [
        change / size
        for reading, change in readings.items()
        if reading.kind == "change" and reading.step == step and change
        if (size := readings[Reading(reading.layer, "size", 0)])
    ]
    return statistics.median_low(ratios) if ratios else 0.0


def _hold_at_peak(optimization: Optimization, total_steps: int) -> None:
    """Take the task's scheduler through its warm-up, and no further. It may set rates by the width, so it must run."""
    scheduler = optimization.scheduler
    optimization.scheduler = None
    if scheduler is None or isinstance(scheduler, ReduceLROnPlateau):
        return
    groups = optimization.optimizer.param_groups
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch expects an update first.
        for _ in range(min(total_steps - 1, _LONGEST_WARM_UP)):
            rates = [float(group["lr"]) for group in groups]
            scheduler.step()
            if any(rates) and sum(float(group["lr"]) for group in groups) <= sum(rates):
                for group, rate in zip(groups, rates, strict=True):
                    group["lr"] = rate
                return

"""When to stop, drop the learning rate and start averaging, from the scheduled evaluations alone."""

import math
from dataclasses import dataclass, field
from typing import Any

from latebloom.config.best import Best
from latebloom.config.loop_settings import LoopSettings, StopRules
from latebloom.training.events import Ending


@dataclass
class History:
    """All that the rules remember. Evaluations are numbered from 0, and values are signed so that lower is better."""

    evaluation: int = -1  # the number of the latest
    value: float = math.nan
    best: Best = field(default_factory=Best)  # counted in evaluations
    recent_bests: list[float] = field(default_factory=list)  # as of each evaluation that a window can reach
    drops: int = 0
    last_drop_evaluation: int = 0

    @property
    def best_evaluation(self) -> int:
        """0 until there is a finite value."""
        return self.best.at or 0

    @property
    def since_best(self) -> int:
        return self.evaluation - self.best_evaluation

    def state_dict(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format, whatever the fields are called."""
        return {
            "t": self.evaluation,
            "value": self.value,
            "best": self.best.value,
            "best_t": self.best_evaluation,
            "bests": self.recent_bests,
            "drops": self.drops,
            "last_drop_t": self.last_drop_evaluation,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "History":
        best = Best()
        best.update(state["best"], state["best_t"])
        return cls(
            evaluation=state["t"],
            value=state["value"],
            best=best,
            recent_bests=state["bests"],
            drops=state["drops"],
            last_drop_evaluation=state["last_drop_t"],
        )


class Rules:
    def __init__(self, settings: LoopSettings, sign: int) -> None:
        self.history = History()
        self._stop = settings.stop or StopRules()
        self._drop = settings.lr_drop
        self._average = settings.average
        self._sign = sign

    def observe(self, value: float) -> None:
        history = self.history
        history.evaluation += 1
        history.value = self._sign * value
        history.best.update(history.value, history.evaluation)
        kept = 1 + (self._stop.patience or 0)
        history.recent_bests = [*history.recent_bests, history.best.value][-kept:]

    def _window(self) -> int:
        """The patience in evaluations, which may still be ramping up."""
        patience = self._stop.patience or 0
        ramp = self._stop.patience_ramp
        if not ramp:
            return patience
        return 1 + (patience - 1) * min(ramp, self.history.evaluation) // ramp

    def _gain(self) -> float | None:
        """How far the best has fallen over the window, or None until a whole window has passed."""
        window = self._window()
        if not 0 < window < len(self.history.recent_bests):
            return None
        return self.history.recent_bests[-1 - window] - self.history.best.value

    def projected_best(self, evaluations_left: int) -> float | None:
        gain = self._gain()
        if gain is None:
            return None
        return self._sign * (self.history.best.value - gain * evaluations_left / self._window())

    def ending(self, metric: str, last_epoch: Ending | None, evaluations_left: int) -> Ending | None:
        """The first rule that holds. `last_epoch` is the ending at the horizon, which ranks after the target."""
        history = self.history
        stop = self._stop
        sign = self._sign
        if not math.isfinite(history.value):
            return Ending("diverged", f"{metric} was {sign * history.value} at evaluation {history.evaluation}.")
        if stop.target is not None and history.value <= sign * stop.target:
            detail = f"{metric} reached {sign * history.value:.6g}; the target was {stop.target:g}."
            return Ending("target_reached", detail)
        window = self._window()
        if last_epoch or not window:
            return last_epoch
        if history.since_best > window:
            return Ending(
                "no_improvement",
                f"{metric} has not bettered {sign * history.best.value:.6g} in {history.since_best} evaluations; "
                f"patience was {window}.",
            )
        gain = self._gain()
        if gain is not None and stop.min_rate and gain / window < stop.min_rate:
            return Ending(
                "too_slow",
                f"{metric} gained {gain / window:.3g} per evaluation over the last {window}; "
                f"min_rate is {stop.min_rate:g}.",
            )
        projected = self.projected_best(evaluations_left)
        if projected is not None and stop.give_up_beyond:
            level = stop.give_up_beyond[min(history.drops, len(stop.give_up_beyond) - 1)]
            if sign * projected > sign * level:
                return Ending(
                    "cannot_reach_target",
                    f"at its pace {metric} ends at {projected:.6g} in {evaluations_left} evaluations, "
                    f"short of {level:g}.",
                )
        return None

    def drop_if_due(self) -> None:
        drop = self._drop
        if drop is None:
            return
        history = self.history
        waited = history.evaluation - max(history.best_evaluation, history.last_drop_evaluation)
        stalled = drop.after is not None and waited > drop.after
        overdue = not history.drops and drop.at_latest is not None and history.evaluation >= drop.at_latest
        if stalled or overdue:
            history.drops += 1
            history.last_drop_evaluation = history.evaluation

    @property
    def rate_factor(self) -> float:
        return self._drop.factor**self.history.drops if self._drop else 1.0

    def averaging_due(self) -> bool:
        average = self._average
        if average is None:
            return False
        if average.after is None and average.at_latest is None:
            return True
        stalled = average.after is not None and self.history.since_best >= average.after
        overdue = average.at_latest is not None and self.history.evaluation >= average.at_latest
        return stalled or overdue

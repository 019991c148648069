"""When to stop, drop the learning rate and start averaging, from the scheduled evaluations alone."""

import math
from dataclasses import dataclass, field

from latebloom.config.loop_settings import LoopSettings, StopRules
from latebloom.training.events import Ending


@dataclass
class History:
    """All that the rules remember. Values are signed so that lower is better."""

    t: int = -1
    value: float = math.nan
    best: float = math.inf
    best_t: int = 0
    bests: list[float] = field(default_factory=list)  # as of each of the last evaluations, as far as a window reaches
    drops: int = 0
    last_drop_t: int = 0


class Rules:
    def __init__(self, settings: LoopSettings, sign: int) -> None:
        self.history = History()
        self._stop = settings.stop or StopRules()
        self._drop, self._average, self._sign = settings.lr_drop, settings.average, sign

    def observe(self, value: float) -> None:
        h = self.history
        h.t, h.value = h.t + 1, self._sign * value
        if math.isfinite(value) and h.value < h.best:
            h.best, h.best_t = h.value, h.t
        h.bests = [*h.bests, h.best][-1 - (self._stop.patience or 0) :]

    def _window(self) -> int:
        patience, ramp = self._stop.patience or 0, self._stop.patience_ramp
        return 1 + (patience - 1) * min(ramp, self.history.t) // ramp if ramp else patience

    def _gain(self) -> float | None:
        h, window = self.history, self._window()
        return h.bests[-1 - window] - h.best if 0 < window < len(h.bests) else None

    def projected_best(self, evaluations_left: int) -> float | None:
        gain = self._gain()
        return None if gain is None else self._sign * (self.history.best - gain * evaluations_left / self._window())

    def ending(self, metric: str, last_epoch: Ending | None, evaluations_left: int) -> Ending | None:
        """The first rule that holds. `last_epoch` is the ending to give, in its turn, at the horizon."""
        h, stop, sign, window, gain = self.history, self._stop, self._sign, self._window(), self._gain()
        if not math.isfinite(h.value):
            return Ending("diverged", f"{metric} was {sign * h.value} at evaluation {h.t}.")
        if stop.target is not None and h.value <= sign * stop.target:
            return Ending("target_reached", f"{metric} reached {sign * h.value:.6g}; the target was {stop.target:g}.")
        if last_epoch or not window:
            return last_epoch
        if h.best_t + window < h.t:
            return Ending(
                "no_improvement",
                f"{metric} has not bettered {sign * h.best:.6g} in {h.t - h.best_t} evaluations; "
                f"patience was {window}.",
            )
        if gain is not None and stop.min_rate and gain / window < stop.min_rate:
            return Ending(
                "too_slow",
                f"{metric} gained {gain / window:.3g} per evaluation over the last {window}; "
                f"min_rate is {stop.min_rate:g}.",
            )
        projected = self.projected_best(evaluations_left)
        if projected is not None and stop.give_up_beyond:
            level = stop.give_up_beyond[min(h.drops, len(stop.give_up_beyond) - 1)]
            if sign * projected > sign * level:
                return Ending(
                    "cannot_reach_target",
                    f"at its pace {metric} ends at {projected:.6g} in {evaluations_left} evaluations, "
                    f"short of {level:g}.",
                )
        return None

    def drop_if_due(self) -> None:
        h, drop = self.history, self._drop
        if drop is None:
            return
        stalled = drop.after is not None and max(h.best_t, h.last_drop_t) + drop.after < h.t
        if stalled or (not h.drops and drop.at_latest is not None and h.t >= drop.at_latest):
            h.drops, h.last_drop_t = h.drops + 1, h.t

    @property
    def rate_factor(self) -> float:
        return self._drop.factor**self.history.drops if self._drop else 1.0

    def averaging_due(self) -> bool:
        h, average = self.history, self._average
        if average is None:
            return False
        if average.after is None and average.at_latest is None:
            return True
        stalled = average.after is not None and h.t - h.best_t >= average.after
        return stalled or (average.at_latest is not None and h.t >= average.at_latest)

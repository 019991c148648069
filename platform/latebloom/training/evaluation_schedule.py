"""Which epochs get an evaluation and a checkpoint. Imports no torch."""

from collections.abc import Sequence
from functools import lru_cache

from latebloom.config.loop_settings import LoopSettings


def is_power_of_two(epoch: int) -> bool:
    return epoch > 0 and epoch & (epoch - 1) == 0


def scheduled_evaluations(settings: LoopSettings) -> Sequence[int]:
    """The epochs, in order, whose evaluations drive the stopping, dropping and averaging rules."""
    first = 0 if settings.eval_at_start else settings.eval_every
    if settings.eval_growth == 1:
        return range(first, settings.epochs + 1, settings.eval_every)
    return _growing_schedule(first, settings.eval_every, settings.eval_growth, settings.epochs)


@lru_cache(maxsize=16)
def _growing_schedule(epoch: int, least_gap: int, growth: float, horizon: int) -> tuple[int, ...]:
    epochs = []
    while epoch <= horizon:
        epochs.append(epoch)
        epoch = max(int(growth * epoch), epoch + least_gap)
    return tuple(epochs)

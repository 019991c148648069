"""When a Trainer will validate. Ask once training has started, when it knows the length of its data."""

import math
from typing import Any


def planned_validations(trainer: Any) -> int | None:
    """None if it cannot be told in advance. Without validation, it is the number of epochs."""
    batches = trainer.num_training_batches
    if batches in (0, math.inf) or trainer.val_check_batch is None:
        return None
    limits = [trainer.max_epochs * batches] if trainer.max_epochs != -1 else []
    if trainer.max_steps != -1:
        if not trainer.lightning_module.automatic_optimization:
            return None
        epochs, steps = divmod(trainer.max_steps, math.ceil(batches / trainer.accumulate_grad_batches))
        limits.append(epochs * batches + steps * trainer.accumulate_grad_batches)
    if not limits:
        return None
    total = min(limits)
    if not trainer.enable_validation:
        return math.ceil(total / batches)
    interval, every = trainer.val_check_batch, trainer.check_val_every_n_epoch
    if every is None:
        return total // interval
    epochs, rest = divmod(total, batches)
    in_last_epoch = rest // interval if (epochs + 1) % every == 0 else 0
    return epochs // every * (batches // interval) + in_last_epoch


def validates_within_epochs(trainer: Any) -> bool:
    interval = trainer.val_check_batch
    if not trainer.enable_validation or interval == math.inf:
        return False
    return interval is None or interval % trainer.num_training_batches != 0

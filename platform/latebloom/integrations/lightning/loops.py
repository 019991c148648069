"""All that reaches into the Trainer's loops, which Lightning does not document. Each has no public equivalent."""

from typing import Any


def unbegin_epoch(checkpoint: dict[str, Any]) -> None:
    """The first hook after an epoch's plateau scheduler is the next epoch's, which by then counts as begun.

    A resume would count it again, and Lightning would misread where any later checkpoint of the trial was taken.
    """
    for progress in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        progress["ready"] = progress["started"]


def forget_restart(trainer: Any) -> None:
    """A loop that knows it was restarted skips a plateau scheduler's step, and keeps a shuffle from its set-up."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (trainer.fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()


def load_validation_data(trainer: Any) -> None:
    """Lightning may put it off until the next validation, which is after the random streams are restored."""
    if trainer.enable_validation:
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
        trainer.training = True


def stop_training(trainer: Any) -> None:
    """`should_stop` yields to `min_epochs`, and in a checkpoint it could not be told from an EarlyStopping's."""
    trainer.fit_loop.epoch_loop.max_steps = trainer.global_step

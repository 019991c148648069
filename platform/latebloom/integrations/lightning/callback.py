"""The callback that reports a Trainer's validations to a search, and pauses it after one."""

from functools import cached_property, partial
from typing import Any, Self

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.seed import isolate_rng

from latebloom.integrations.framework_trial import FrameworkTrial
from latebloom.integrations.fresh_schedules import FreshSchedules
from latebloom.integrations.lightning.checkpoint import Checkpointer, loaders_of, obstacle_to_saving
from latebloom.integrations.lightning.loops import forget_restart, load_validation_data, stop_training
from latebloom.integrations.lightning.packages import imported_packages, package_of
from latebloom.integrations.lightning.placement import adapt_trainers, check_ranks, move_checkpoints
from latebloom.integrations.lightning.validation_plan import planned_validations, validates_within_epochs
from latebloom.worker.own_code.link import numbers_in
from latebloom.worker.own_code.trial import current_channel


class LatebloomCallback(Callback):
    """Give it to the Trainer, and its `resume_from` to `fit` as `ckpt_path`. Outside a search it does nothing.

    Each validation is one epoch of the search, with all that was logged as its metrics.
    """

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # A Trainer accepts only the callbacks of its own package.
        bases = tuple(package.Callback for package in imported_packages() if not issubclass(cls, package.Callback))
        return object.__new__(type(cls.__name__, (cls, *bases), {}) if bases else cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return LatebloomCallback, ()  # Lightning pickles its callbacks for the processes that it spawns.

    def __init__(self) -> None:
        channel = current_channel()
        self._trial = FrameworkTrial(channel, "ckpt_path") if channel else None
        self._curve = _Curve(self._trial) if self._trial and not self._trial.setup.has_one_result else None
        if self._trial:
            for package in imported_packages():
                adapt_trainers(package, _trial_of)

    @property
    def resume_from(self) -> str | None:
        """The checkpoint of a trial that was paused, and otherwise None."""
        return self._curve.resume_from if self._curve else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._trial:
            check_ranks(trainer, self._trial.setup.ranks)
            move_checkpoints(trainer, self._trial)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._curve:
            self._curve.on_load(trainer, checkpoint)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._curve:
            self._curve.checkpointer.amend(checkpoint)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._trial:
            return
        self._trial.check_seed(torch.initial_seed(), "seed_everything(trial.seed)")
        if any(isinstance(logger, package_of(trainer).loggers.WandbLogger) for logger in trainer.loggers):
            self._trial.warn_of_wandb("Leave out the WandbLogger, or run the code as a command.")
        if self._curve:
            # The state is saved as an epoch starts, and must hold nothing that another callback does then.
            trainer.callbacks = [self, *(each for each in trainer.callbacks if each is not self)]
            self._curve.on_fit_start(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._curve:
            self._curve.on_train_start(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._curve:
            self._curve.on_epoch_start(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._curve:
            self._curve.on_batch_start(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        if self._curve and trainer.state.fn == "fit":
            self._curve.on_evaluated(trainer)
        else:
            self._report_apart(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._curve and not trainer.enable_validation:
            self._curve.on_evaluated(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._curve:
            self._curve.on_train_end(trainer)
        else:
            self._report_apart(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._curve:
            self._curve.on_fit_end(trainer)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._report_apart(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._trial:
            self._trial.remove_unpacked()

    def _report_apart(self, trainer: Any) -> None:
        if self._trial:
            self._trial.report_apart(numbers_in(trainer.callback_metrics))


def _trial_of(callback: Any) -> FrameworkTrial | None:
    return callback._trial if isinstance(callback, LatebloomCallback) else None


class _Curve:
    """One `fit` of a trial that has epochs.

    A validation is ended when training next moves, since schedulers and other callbacks have yet to act on it.
    """

    def __init__(self, trial: FrameworkTrial) -> None:
        self.checkpointer = Checkpointer(trial)
        self._trial = trial
        self._is_passed_on = False
        self._is_restoring = False
        self._has_evaluated = False
        self._must_be_stopped = False
        self._schedules: FreshSchedules | None = None

    @cached_property
    def resume_from(self) -> str | None:
        return self.checkpointer.path_to_resume()

    def on_load(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        if self._trial.state and trainer.state.fn == "fit" and str(trainer.ckpt_path) == self.resume_from:
            self._is_passed_on = True
            for name, state in checkpoint["callbacks"].items():
                if "best_model_path" in state:
                    checkpoint["callbacks"][name] = self._trial.moved(state)

    def on_fit_start(self, trainer: Any) -> None:
        if not self._is_passed_on:
            return
        if trainer.num_sanity_val_steps:
            trainer.num_sanity_val_steps = 0  # The check could change the restored state.
            with isolate_rng():  # as the check did, so that val_dataloader() draws the same numbers again
                load_validation_data(trainer)
        if self._trial.has_new_horizon:
            self._schedules = FreshSchedules(config.scheduler for config in trainer.lr_scheduler_configs)

    def on_train_start(self, trainer: Any) -> None:
        self._begin(trainer)
        self._warn_of_unsaved_state(trainer)
        if self._is_passed_on:
            forget_restart(trainer)
            load_validation_data(trainer)
            trainer.should_stop = self._trial.state["should_stop"]
            self._is_restoring = True
        if self._schedules:
            self._schedules.catch_up()

    def on_evaluated(self, trainer: Any) -> None:
        self._has_evaluated = True
        if self._must_be_stopped and self._trial.evaluations + 1 >= self._trial.setup.horizon:
            stop_training(trainer)

    def on_epoch_start(self, trainer: Any) -> None:
        if self._is_restoring:
            self._is_restoring = False
            self.checkpointer.restore_epoch_start(trainer)
        elif (metrics := self._take_metrics(trainer)) is not None:
            self._trial.end_evaluation(metrics, partial(self.checkpointer.between_epochs, trainer))
        # Also after a resume, since the state that was loaded may have the schedules of an older horizon.
        if self._trial.can_save and trainer.global_step and validates_within_epochs(trainer):
            self.checkpointer.keep_epoch_start(trainer)

    def on_batch_start(self, trainer: Any) -> None:
        if (metrics := self._take_metrics(trainer)) is not None:
            self._trial.end_evaluation(metrics, partial(self.checkpointer.within_epoch, trainer))

    def on_train_end(self, trainer: Any) -> None:
        is_whole = trainer.is_last_batch or not validates_within_epochs(trainer)
        save = self.checkpointer.between_epochs if is_whole else self.checkpointer.within_epoch
        self._trial.end_training(self._take_metrics(trainer), partial(save, trainer))

    def on_fit_end(self, trainer: Any) -> None:
        trial = self._trial
        if not trial.has_trained:  # The checkpoint was at the Trainer's end, and Lightning has skipped its loop.
            self._begin(trainer)
            trial.end_training(None, dict)

    def _begin(self, trainer: Any) -> None:
        trial = self._trial
        trial.remove_unpacked()
        trial.begin(trainer.lightning_module, self._is_passed_on, obstacle_to_saving(trainer))
        planned = planned_validations(trainer)
        remedy = f"Set loop.epochs to {planned}, or build the Trainer's length from trial.horizon."
        averaging = package_of(trainer).callbacks.StochasticWeightAveraging
        if planned == trial.setup.horizon + 1 and any(isinstance(each, averaging) for each in trainer.callbacks):
            remedy = "StochasticWeightAveraging adds an epoch for BatchNorm, so set max_epochs to trial.horizon - 1."
        trial.check_length(planned, remedy)
        if not trainer.enable_validation:
            trial.reporter = "the Trainer, which has no validation,"
        self._must_be_stopped = planned is None or planned > trial.setup.horizon

    def _take_metrics(self, trainer: Any) -> dict[str, float] | None:
        if not self._has_evaluated:
            return None
        self._has_evaluated = False
        metrics = numbers_in(trainer.callback_metrics)
        if trainer.world_size > 1 and not self._trial.evaluations:
            self._compare_ranks(trainer, metrics)
        return metrics

    def _compare_ranks(self, trainer: Any, metrics: dict[str, float]) -> None:
        name = self._trial.setup.metric
        own = repr(metrics.get(name))
        if trainer.strategy.reduce_boolean_decision(own != trainer.strategy.broadcast(own), all=False):
            self._trial.channel.warn(
                "unsynced_metric",
                f"{name} differs between the workers, so trials are ranked on the first one's share of the data. "
                "Log it with sync_dist=True.",
            )

    def _warn_of_unsaved_state(self, trainer: Any) -> None:
        trial = self._trial
        loaders = loaders_of(trainer)
        if any(getattr(loader, "persistent_workers", False) for loader in loaders):
            trial.warn_inexact("persistent_workers=True", "Their random streams cannot be saved. Turn it off.")
        if any(hasattr(loader, "load_state_dict") for loader in loaders):
            trial.warn_inexact("a stateful data loader", "Run latebloom check to see whether it does.")
        if trainer.reload_dataloaders_every_n_epochs:
            trial.warn_inexact(
                "reload_dataloaders_every_n_epochs",
                "A resumed trial builds its loaders anew, so let them depend on the epoch and trial.seed alone.",
            )
        if trainer.enable_validation and trainer.val_check_batch is None:
            trial.warn_inexact("a time as val_check_interval", "Give a number of batches.")
        elif trial.can_save and validates_within_epochs(trainer):
            trial.channel.warn(
                "within_epochs",
                "The Trainer validates within its epochs. A trial that is paused there resumes exactly, but first "
                "repeats the part of the epoch that it had done. To avoid that, validate at the ends of epochs, and "
                "shorten them with limit_train_batches.",
            )

"""The callback that reports a Trainer's evaluations to a search, and pauses it after one."""

import inspect
import math
import sys
from functools import cached_property
from typing import Any

from transformers import Trainer, TrainerCallback

from latebloom.errors import InputError
from latebloom.integrations.framework_trial import FrameworkTrial
from latebloom.integrations.transformers import checkpoint
from latebloom.integrations.transformers.data_position import DataPosition
from latebloom.worker.own_code.link import Files, numbers_in
from latebloom.worker.own_code.trial import current_channel

_DEFAULT_OUTPUT_DIR = "trainer_output"


class LatebloomCallback(TrainerCallback):
    """Give it to the Trainer, and its `resume_from` to `train`. Outside a search it does nothing.

    Each evaluation is one epoch of the search, with the Trainer's own names for its metrics.
    """

    def __init__(self) -> None:
        channel = current_channel()
        self._trial = FrameworkTrial(channel, "resume_from_checkpoint") if channel else None
        self._curve = _Curve(self._trial) if self._trial and not self._trial.setup.has_one_result else None

    @property
    def resume_from(self) -> str | None:
        """The checkpoint of a trial that was paused, and otherwise None."""
        return self._curve.resume_from if self._curve else None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._trial:
            _move_output(args, self._trial)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trial = self._trial
        if not trial:
            return
        _move_output(args, trial)  # `add_callback` comes too late for `on_init_end`.
        _check_ranks(args, trial.setup.ranks)
        trial.check_seed(args.seed, "TrainingArguments(seed=trial.seed)")
        if "wandb" in args.report_to:
            trial.warn_of_wandb('Set report_to="none", or run the code as a command.')
        if self._curve:
            trainer, path = _running_trainer()
            # The state is saved as an epoch begins, and must hold nothing that another callback does then.
            handler = trainer.callback_handler
            handler.callbacks = [self, *(each for each in handler.callbacks if each is not self)]
            self._curve.on_train_begin(trainer, path)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._curve:
            self._curve.on_epoch_begin()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._curve and self._curve.is_training:
            self._curve.on_evaluate(_numbers(kwargs["metrics"]), control)
        else:
            self._report_apart(kwargs["metrics"])

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        self._report_apart(metrics)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if not self._curve:
            self._report_apart(logs)
        elif self._curve.is_training and "total_flos" in logs:
            # This is the summary. By `on_train_end`, the best model may have replaced the last.
            self._curve.on_train_end()
        else:
            self._curve.on_log(_numbers(logs))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._curve and self._curve.is_training:  # A subclass has logged no summary.
            self._curve.on_train_end()

    def _report_apart(self, metrics: Any) -> None:
        if self._trial:
            self._trial.report_apart(_numbers(metrics))


class _Curve:
    """One `train` of a trial that has epochs.

    An evaluation is ended when training next moves. By then all of its datasets are scored, and the plateau
    scheduler, early stopping and the Trainer's own checkpoint have acted on it.
    """

    def __init__(self, trial: FrameworkTrial) -> None:
        self._trial = trial
        self._trainer: Any = None
        self._position: DataPosition | None = None
        self._own_files: Files = {}  # of the checkpoint, until they are loaded
        self._metrics: dict[str, float] = {}  # since the last evaluation was ended
        self._planned: int | None = None
        self._has_evaluated = False
        self._has_skipped_eval_on_start = False
        self._has_begun_epoch = False

    @property
    def is_training(self) -> bool:
        return self._trial.is_training

    @cached_property
    def resume_from(self) -> str | None:
        trial = self._trial
        files = trial.checkpoint()
        if not trial.state.get("is_exact"):  # Training again from the start gives the right curve.
            trial.state = {}
            return None
        self._own_files = checkpoint.take_own_files(files, trial)
        return str(trial.unpack(files))

    def on_train_begin(self, trainer: Any, path: Any) -> None:
        if self._trainer:
            self._begin_again(trainer)
            return
        trial = self._trial
        args = trainer.args
        is_passed_on = bool(trial.state) and str(path) == self.resume_from
        trial.remove_unpacked()
        if args.eval_strategy == "no":
            raise InputError(
                "the Trainer never evaluates, so the search has no curve to judge. Set "
                'TrainingArguments(eval_strategy="epoch"), or leave loop.epochs out of the sweep to rank by one result.'
            )
        trial.begin(trainer.model, is_passed_on, checkpoint.obstacle_to_saving(trainer))
        self._trainer = trainer
        self._position = DataPosition(trainer, trial, self._end_evaluation)
        self._planned = _planned_evaluations(args, trainer.state)
        remedy = f"Set loop.epochs to {self._planned}, or build num_train_epochs or max_steps from trial.horizon."
        trial.check_length(self._planned, remedy)
        if is_passed_on:
            self._has_skipped_eval_on_start = args.eval_on_start
            args.eval_on_start = False  # Early stopping would count it.
            checkpoint.restore(trainer, trial, self._own_files)
        self._own_files = {}

    def on_epoch_begin(self) -> None:
        assert self._position is not None
        if self._has_skipped_eval_on_start:  # The arguments may serve the worker's next trial too.
            self._trainer.args.eval_on_start = True
        if self._has_begun_epoch:
            self._position.end_epoch()
        self._has_begun_epoch = True
        self._end_evaluation()
        self._position.start_epoch()

    def on_log(self, logs: dict[str, float]) -> None:
        if self._has_begun_epoch:  # and so not for `eval_on_start`
            self._metrics |= logs

    def on_evaluate(self, metrics: dict[str, float], control: Any) -> None:
        trial = self._trial
        state = self._trainer.state
        # A callback may score other data in between, under a prefix of its own.
        is_of_curve = any(name.startswith("eval_") or name == trial.setup.metric for name in metrics)
        if not (self._has_begun_epoch and is_of_curve):
            return
        self._metrics |= metrics
        self._has_evaluated = True
        if trial.evaluations + 1 < trial.setup.horizon or state.global_step >= state.max_steps:
            return
        control.should_training_stop = True
        if self._planned is None or self._planned <= trial.setup.horizon:  # `check_length` could not foresee it.
            trial.channel.warn(
                "horizon",
                f"The Trainer has evaluated {trial.setup.horizon} times by step {state.global_step} of "
                f"{state.max_steps}. Each evaluation counts as an epoch, so it is stopped there. Raise loop.epochs.",
            )

    def on_train_end(self) -> None:
        self._trial.end_training(self._take_metrics(), self._files)

    def _begin_again(self, trainer: Any) -> None:
        """`auto_find_batch_size` starts over when memory runs out, which is harmless while the curve is empty."""
        if trainer is not self._trainer or not self.is_training or self._trial.evaluations:
            raise InputError(
                "training began a second time, and a trial has one curve. Give LatebloomCallback to one call of "
                "train, and turn auto_find_batch_size off if that started it again."
            )
        self._metrics = {}
        self._has_evaluated = False
        self._has_begun_epoch = False

    def _end_evaluation(self) -> None:
        if (metrics := self._take_metrics()) is not None:
            self._trial.end_evaluation(metrics, self._files)

    def _take_metrics(self) -> dict[str, float] | None:
        if not self._has_evaluated:
            return None
        self._has_evaluated = False
        metrics, self._metrics = self._metrics, {}
        return metrics

    def _files(self) -> Files:
        assert self._position is not None
        obstacle = self._position.obstacle_to_resuming()
        if obstacle:
            cause, remedy = obstacle
            self._trial.channel.warn(
                "cannot_resume",
                f"With {cause}, a checkpoint would change the curve, so a paused trial trains again from its start. "
                + remedy,
            )
        state = {"position": self._position.state_dict(), "is_exact": obstacle is None}
        return checkpoint.save(self._trainer, self._trial, state)


def _numbers(metrics: Any) -> dict[str, float]:
    numbers = numbers_in(metrics)
    numbers.pop("epoch", None)  # The search has a column of that name.
    return numbers


def _planned_evaluations(args: Any, state: Any) -> int | None:
    """None if it cannot be told in advance."""
    if args.eval_strategy == "steps":
        delayed = max(math.ceil(args.eval_delay / state.eval_steps) - 1, 0)
        return max(math.ceil(state.max_steps / state.eval_steps) - delayed, 0)
    if state.num_train_epochs == sys.maxsize:  # The dataset has no length.
        return None
    return max(state.num_train_epochs - max(math.ceil(args.eval_delay) - 1, 0), 0)


def _running_trainer() -> tuple[Trainer, Any]:
    """The Trainer that calls this, and what it resumes from. A callback is told neither."""
    frame = inspect.currentframe()
    while frame:
        variables = frame.f_locals
        if isinstance(variables.get("self"), Trainer) and "resume_from_checkpoint" in variables:
            return variables["self"], variables["resume_from_checkpoint"]
        frame = frame.f_back
    raise InputError("LatebloomCallback works only within transformers.Trainer.train. Elsewhere, use trial.epochs.")


def _move_output(args: Any, trial: FrameworkTrial) -> None:
    given = trial.folder if args.output_dir == _DEFAULT_OUTPUT_DIR else args.output_dir
    args.output_dir = trial.own_folder(given, "output_dir")


def _check_ranks(args: Any, ranks: int) -> None:
    if args.world_size != ranks:
        raise InputError(
            f"the Trainer is set up for {args.world_size} process(es), and the trial runs on {ranks}. Start it with "
            "plain python, and choose the number by resources.workers. On CPUs, set TrainingArguments(use_cpu=True)."
        )

"""The training loop: it yields evaluations, and can save and load its whole state."""

import itertools
import math
import time
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor

from latebloom.config.loop_settings import Goal
from latebloom.errors import UnreportedMetric
from latebloom.training import rng, trees
from latebloom.training.callbacks.base import Callback, CallbackList
from latebloom.training.evaluation import LearnerEvaluator, TrainingInterrupted, evaluating, never_interrupted
from latebloom.training.evaluation_schedule import is_power_of_two, scheduled_evaluations
from latebloom.training.events import Ending, Evaluation, Pass, PassReason, Start
from latebloom.training.learner import Learner
from latebloom.training.lr_schedule import multiplier
from latebloom.training.requests import Request, Scored, ScoresWanted, StepsWanted
from latebloom.training.rules import History, Rules
from latebloom.training.state import TrainerState
from latebloom.training.train_step import TrainStep
from latebloom.training.weights import listed, parameter_count

_GPU_CHECK_STEPS = 16  # between looks at a loss on a GPU, each of which sees what the one before sent for

_Event = Evaluation | Request | None


class Trainer:
    def __init__(self, learner: Learner, goal: Goal, callbacks: Sequence[Callback] = ()) -> None:
        self.learner = learner
        self.goal = goal
        self.metric = goal.metric
        self.state = TrainerState()
        self.ending: Ending | None = None
        self.passes: list[Pass] = []  # for whoever drives the trainer to take away
        self.callback_list = CallbackList([*(learner.task.callbacks(learner.hp) or ()), *callbacks])
        self.is_in_stack = False  # Then `run` also yields requests.
        self._settings = learner.settings
        self._context = learner.context
        self._scheduled_epochs = scheduled_evaluations(self._settings)
        self._rules = Rules(self._settings, goal.sign)
        self.train_step = TrainStep(learner, goal, self.callback_list, self._evaluations_left(0))
        self.train_step.averaging.started = self._rules.averaging_due()
        self._clock = time.monotonic()
        self._saved_at = self._clock
        self._awaiting_replay: dict[str, Any] | None = None  # a loaded state that the model lacks parts for
        self._replayed = TrainerState()

    def start(self, folder: Path | None) -> None:
        """Tell the callbacks. What they do to the model at a start must not be done again at a resume."""
        state = self.state
        start = Start(
            epoch=state.epoch,
            step=state.step,
            epochs=self._settings.epochs,
            metric=self.metric,
            rank=self._context.rank,
            folder=folder,
            model=self.learner.model,
            optimizer=self.train_step.optimization.optimizer,
        )
        is_resume = (state.step > 0 or state.evaluated_epoch >= 0) and self._awaiting_replay is None
        is_undone = is_resume and self.callback_list.may_change_model_in("on_fit_start")
        with self.train_step.undoing_changes(keep_callbacks=True) if is_undone else nullcontext():
            self.callback_list.call("on_fit_start", start)

    def run(self, until: int, interrupted: Callable[[], bool] = never_interrupted) -> Iterator[Evaluation | None]:
        """`run_with_requests`, for a trainer that is in no stack."""
        for event in self.run_with_requests(until, interrupted):
            assert not isinstance(event, Request)
            yield event

    def run_with_requests(self, until: int, interrupted: Callable[[], bool]) -> Iterator[Evaluation | Request | None]:
        """Train to epoch `until`, or until `ending` is set or `interrupted` is true on any rank.

        Yields each evaluation, and None when `checkpoint_seconds` have passed. All ranks yield alike.
        What the caller does in between is not timed, and cannot disturb the random streams.
        """
        events = self._events_after_replay(min(until, self._settings.epochs), interrupted)
        device = self._context.device
        while True:
            self.learner.task.hp = self.learner.hp  # Another trainer may have used the task meanwhile.
            self._clock = time.monotonic()
            self.train_step.rng_snapshot.restore(device)
            try:
                event = next(events)
            except (StopIteration, TrainingInterrupted):
                return
            finally:
                self.train_step.rng_snapshot = rng.Snapshot.take(device)
            yield event

    def close(self) -> None:
        """End the loader workers."""
        self.train_step.cursor.close()
        self.learner.close()

    def evaluated_weights(self) -> AbstractContextManager[None]:
        """Inside, the model holds the weights that evaluation uses: the average, once there is one."""
        return self.train_step.evaluated.applied()

    def weights(self) -> dict[str, Tensor]:
        """A frozen copy of the weights that an evaluation would use now."""
        return self.train_step.weights()

    def scored_weights(self) -> dict[str, Tensor]:
        """A frozen copy of those that the evaluation just yielded did use."""
        return self.train_step.scored_weights()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Leave these in the model, which ends its training."""
        self.train_step.load_weights(weights)

    def _events_after_replay(self, until: int, interrupted: Callable[[], bool]) -> Iterator[_Event]:
        if (saved := self._awaiting_replay) is not None:
            begun = time.monotonic()
            self._regain_parts(saved, interrupted)
            self._awaiting_replay = None
            self._load(saved)
            self.train_step.rng_snapshot.restore(self._context.device)
            self._clock = self._saved_at = time.monotonic()
            self.state.evaluated_seconds -= self._clock - begun  # A search's budget pays for it; max_seconds does not.
        yield from self._events(until, interrupted)

    def _regain_parts(self, saved: dict[str, Any], interrupted: Callable[[], bool]) -> None:
        """Have the callbacks make again the hooks and modules that they had made, which no checkpoint can hold."""
        wanted = set(self.train_step.own_changes(saved).get("parts", ()))
        settled = max(_settled_positions(saved), key=lambda position: (position.step, position.epoch))
        self._replay(settled, interrupted)
        if unlike := sorted(wanted.symmetric_difference(self.train_step.changed_parts())):
            self.learner.warn(
                "replay",
                f"After a pause, {listed(unlike)} is not as it was: the callbacks did not change it alike when the "
                "first steps were trained again. Build it in the task's model method.",
            )

    def _replay(self, target: TrainerState, interrupted: Callable[[], bool]) -> None:
        """Train from the start to `target`, and report nothing of it."""
        is_mid_epoch = bool(target.epoch_steps or target.cut_short)
        loaded = self.state, self.ending, self._settings, self.is_in_stack
        self.is_in_stack = False
        self.state = self._replayed
        self.ending = None
        self._settings = self._settings.model_copy(update={"max_seconds": None})

        def is_over() -> bool:
            return interrupted() or (is_mid_epoch and self._replayed.step >= target.step)

        try:
            with self.callback_list.without_observers():
                for _ in self._events(target.epoch + bool(target.epoch_steps), is_over):
                    pass
        except TrainingInterrupted:
            if not is_mid_epoch or self._replayed.step < target.step:
                raise
        finally:
            self.state, self.ending, self._settings, self.is_in_stack = loaded
            self.callback_list.stop = None
            self.passes.clear()

    def _announce(self, event: str, value: Any, for_a_pause: bool) -> None:
        """A pause in mid-epoch ends the epoch early for the callbacks, and starts it once more."""
        if self.callback_list.wants(event):
            with self.train_step.undoing_changes() if for_a_pause else nullcontext():
                self.callback_list.call(event, value)

    def _events(self, until: int, interrupted: Callable[[], bool]) -> Iterator[_Event]:
        self.train_step.start_run(self.state)
        if self._settings.eval_at_start and self.state.evaluated_epoch < 0 and not self.state.step:
            evaluation: Evaluation | None = self._evaluate(0, None, interrupted)
            self.ending = self.ending or self._requested_stop()
            yield evaluation
        while self.ending is None and self.state.epoch < until:
            epoch = self.state.epoch + 1
            self._announce("on_epoch_start", epoch, for_a_pause=self.state.epoch_steps > 0)
            try:
                evaluation = yield from self._epoch(epoch, epoch == until, interrupted)
            except TrainingInterrupted:
                self._announce("on_epoch_end", epoch, for_a_pause=True)
                raise
            self.callback_list.call("on_epoch_end", epoch)
            self.train_step.note_parts(self.state)
            if self.ending is None:
                self.ending = self._requested_stop() or self._time_limit()
                if self.ending is not None and evaluation is None:
                    evaluation = self._evaluate(epoch, self.ending, never_interrupted)
            if evaluation is not None:
                yield evaluation

    def _epoch(
        self, epoch: int, last: bool, interrupted: Callable[[], bool]
    ) -> Generator[Request | None, None, Evaluation | None]:
        """Train and, if it is due, evaluate. A resumed epoch may have only its evaluation left."""
        state = self.state
        if state.epoch_trained:
            stop = self._step_limit()
        else:
            stop = yield from self._train(epoch, interrupted)
        if stop is not None and stop.reason == "diverged":
            self.ending = stop
            return None
        state.cut_short = not state.epoch_trained
        evaluation = None
        if stop:
            evaluation = self._evaluate(epoch, stop, never_interrupted)
        elif last or is_power_of_two(epoch) or self._is_scheduled(epoch):
            scores = ScoresWanted(self._splits())
            if self.is_in_stack:
                yield from self._ask(scores)
            evaluation = self._evaluate(epoch, None, interrupted, scores.scored)
        state.epoch = epoch
        state.epoch_steps = 0
        state.epoch_trained = False
        self.train_step.optimization.step_scheduler("epoch")
        return evaluation

    def _ask(self, request: Request) -> Iterator[Request]:
        """Only its own part of the stack's time counts toward a trial."""
        seconds = self._advance_clock()
        self.state.training_seconds += seconds if isinstance(request, StepsWanted) else 0.0
        yield request
        self._clock -= request.seconds

    def _is_scheduled(self, epoch: int) -> bool:
        index = bisect_right(self._scheduled_epochs, epoch)
        return index > 0 and self._scheduled_epochs[index - 1] == epoch

    def _evaluations_left(self, epoch: int) -> int:
        return len(self._scheduled_epochs) - bisect_right(self._scheduled_epochs, epoch)

    def _lr_multiplier(self, step: int) -> float:
        return multiplier(self._settings.schedule, step, self.train_step.total_steps) * self._rules.rate_factor

    def lr_multipliers(self) -> Iterator[float]:
        """Those of the steps to come."""
        if not self._settings.schedule:
            return itertools.repeat(self._rules.rate_factor)
        return map(self._lr_multiplier, itertools.count(self.state.step))

    def _steps_left(self) -> int:
        """In this epoch, of data whose length is known."""
        settings = self._settings
        left = (settings.steps_per_epoch or 0) - self.state.epoch_steps
        if not settings.steps_per_epoch:
            left = self.train_step.cursor.batches_left(self.state)
        return max(min(left, (settings.max_steps or math.inf) - self.state.step), 1)  # type: ignore[return-value]

    def _advance_clock(self) -> float:
        """Count the seconds since the last call toward the trial, and return them."""
        now = time.monotonic()
        elapsed = now - self._clock
        self._clock = now
        self.state.seconds += elapsed
        return elapsed

    def _step_limit(self) -> Ending | None:
        limit = self._settings.max_steps
        if limit is None or self.state.step < limit:
            return None
        return Ending("max_steps", f"took the {limit} steps allowed.")

    def _time_limit(self) -> Ending | None:
        """Call it on every rank."""
        limit = self._settings.max_seconds
        if limit is None:
            return None
        seconds = max(self._context.gather(self.state.seconds))
        if seconds < limit:
            return None
        return Ending("max_seconds", f"ran for {seconds:.1f} s; {limit:g} s were allowed.")

    def _requested_stop(self) -> Ending | None:
        """Call it on every rank."""
        if not self._context.sum([self.callback_list.stop is not None])[0]:
            return None
        return next(stop for stop in self._context.gather(self.callback_list.stop) if stop)

    def _train(self, epoch: int, interrupted: Callable[[], bool]) -> Generator[Request | None, None, Ending | None]:
        """One epoch's steps. Returns what cut it short or makes it the last, if anything."""
        state = self.state
        settings = self._settings
        callbacks = self.callback_list
        train_step = self.train_step
        on_cpu = self._context.device.type == "cpu"
        steps_per_epoch = settings.steps_per_epoch
        max_steps = settings.max_steps or math.inf
        max_seconds = settings.max_seconds or math.inf
        train_step.start_pass(state)
        self._announce("on_train_start", epoch, for_a_pause=state.epoch_steps > 0)
        alone = 0 if self.is_in_stack else math.inf  # steps to take before the stack is asked
        while True:
            if not alone:
                wanted = StepsWanted(self._steps_left())
                yield from self._ask(wanted)
                if wanted.error:
                    raise wanted.error
                alone = wanted.alone
            if alone:
                alone -= 1
                train_step.step(state, epoch, self._lr_multiplier(state.step))
            if steps_per_epoch:
                state.epoch_trained = state.epoch_steps >= steps_per_epoch
            else:
                state.epoch_trained = state.data_offset == 0
            last_step = state.epoch_trained or state.step >= max_steps
            check_loss = on_cpu or last_step or not alone or state.step % _GPU_CHECK_STEPS == 0
            diverged_here = check_loss and not train_step.sums.finite(wait=last_step)
            state.training_seconds += self._advance_clock()  # after the last check, which waits for a GPU to catch up
            # Each is true on every rank if it is true on any.
            diverged, stop_requested, out_of_time, was_interrupted, save_due = self._context.sum(
                (
                    diverged_here,
                    callbacks.stop is not None,
                    state.seconds >= max_seconds,
                    interrupted(),
                    self._clock - self._saved_at >= settings.checkpoint_seconds,
                )
            )
            if diverged or stop_requested or out_of_time or was_interrupted or last_step:
                break
            if save_due:
                self._saved_at = self._clock
                yield None

        self.passes.append(Pass("train", epoch, state.epoch_steps, self._train_pass_reason()))
        is_paused = not (diverged or stop_requested or out_of_time or last_step)
        self._announce("on_train_end", self.passes[-1], for_a_pause=is_paused)
        if diverged:
            return Ending("diverged", f"the training loss was not finite by step {state.step}, in epoch {epoch}.")
        if stop_requested:
            stop = self._requested_stop()
        elif out_of_time:
            stop = self._time_limit()
        else:
            stop = self._step_limit()
        if stop:
            return stop
        if was_interrupted:
            raise TrainingInterrupted
        if save_due:
            self._saved_at = self._clock
            yield None
        return None

    def _train_pass_reason(self) -> PassReason:
        if self.state.epoch_trained:
            return "step_limit" if self._settings.steps_per_epoch else "data_exhausted"
        return "max_steps" if self._step_limit() else "stop_requested"

    def _splits(self) -> list[str]:
        """Those that an evaluation scores."""
        splits = ["val"] if self.learner.loader("val") is not None else []
        return [*splits, "train"] if self._settings.full_train else splits

    def _compute_metrics(
        self, epoch: int, interrupted: Callable[[], bool], scored: Mapping[str, Scored] | None
    ) -> dict[str, float]:
        state = self.state
        learner = self.learner
        optimization = self.train_step.optimization
        evaluator = LearnerEvaluator(learner, epoch, state.step, self.callback_list, interrupted, scored)
        splits = self._splits()
        deciding = splits[-1:] if str(self.metric).startswith("full_train/") else splits[:1]
        note_weights = self.train_step.note_scored_weights
        metrics: dict[str, float] = {}
        with self.train_step.running_model("evaluation"), self.evaluated_weights():
            for split in splits:
                metrics |= evaluator.run_pass(split, self.passes, note_weights if split in deciding else None)
            if not splits:
                note_weights()
            running = learner.with_total(self._context.pool(self.train_step.sums).values())
            metrics |= {f"train/{name}": value for name, value in running.items()} | learner.weight_norms()
        if optimization.last_rate is None:
            metrics["lr"] = optimization.rate * self._lr_multiplier(0)
        else:
            metrics["lr"] = optimization.last_rate
        if state.step > state.evaluated_step:
            metrics["steps_per_second"] = (state.step - state.evaluated_step) / max(state.training_seconds, 1e-9)
        if self.metric is None:
            self.metric = next((name for name in ("val/loss", "full_train/loss") if name in metrics), "train/loss")
        metrics = self.goal.with_size(metrics, parameter_count(learner.model))
        for name in (self.metric, *self.goal.also_needs):
            if name not in metrics and (epoch or not name.startswith(("train/", "steps_per_second"))):
                raise UnreportedMetric.among(name, learner.name, metrics)
        # A task's own evaluation may differ between ranks in the last bits, and they must decide alike.
        return self._context.gather(metrics)[0]

    def _evaluate(
        self,
        epoch: int,
        stop: Ending | None,
        interrupted: Callable[[], bool],
        scored: Mapping[str, Scored] | None = None,
    ) -> Evaluation:
        with self.train_step.running_model("statistics"):
            self.train_step.prepare_evaluation(self.state.step, heartbeat=interrupted)
        # The callbacks too, or an extra evaluation could change training.
        with evaluating(self.learner):
            evaluation = self._record_evaluation(epoch, self._compute_metrics(epoch, interrupted, scored), stop)
            self.callback_list.call("on_evaluation", evaluation)
        return evaluation

    def _record_evaluation(self, epoch: int, metrics: dict[str, float], stop: Ending | None) -> Evaluation:
        """Apply the rules to an evaluation's metrics, and note it in the state."""
        state = self.state
        value = metrics.get(str(self.metric))
        weights_finite = math.isfinite(metrics["weight_norm/total"])
        if epoch >= self._settings.epochs and not state.cut_short:
            stop = self._epoch_limit()
        if not weights_finite:
            self.ending = Ending("diverged", f"the weights were not finite after step {state.step}, in epoch {epoch}.")
        elif value is not None and not state.cut_short and self._is_scheduled(epoch):
            self._rules.observe(value)
            self.ending = self._apply_rules(epoch, stop)
            if (projected := self._rules.projected_best(self._evaluations_left(epoch))) is not None:
                metrics["projected_best"] = projected
        elif stop and value is not None and not math.isfinite(value):
            self.ending = Ending("diverged", f"{self.metric} was {value} at epoch {epoch}.")
        else:
            self.ending = stop
        is_best = False
        if weights_finite and value is not None and self.goal.counts(metrics):
            is_best = state.best.update(value * self.goal.sign, epoch)
        self._advance_clock()
        seconds = state.seconds - state.evaluated_seconds
        state.metrics = metrics
        state.training_seconds = 0.0
        state.evaluated_epoch = epoch
        state.evaluated_step = state.step
        state.evaluated_seconds = state.seconds
        return Evaluation(epoch, state.step, state.samples, seconds, metrics, is_best)

    def _epoch_limit(self) -> Ending:
        return Ending("max_epochs", f"trained all {self._settings.epochs} epochs.")

    def _apply_rules(self, epoch: int, stop: Ending | None) -> Ending | None:
        ending = self._rules.ending(str(self.metric), stop, self._evaluations_left(epoch))
        self.state.rules_pending = ending is not None and ending.reason == "max_epochs"
        if ending is None:
            self._rules.drop_if_due()
            self.train_step.averaging.started |= self._rules.averaging_due()
            self.train_step.optimization.step_scheduler("evaluation", self._rules.history.value * self.goal.sign)
        return ending

    def state_dict(self) -> dict[str, Any] | None:
        """A frozen copy of everything, or None if training has diverged. Call it on every rank.

        Those that hold state get it.
        """
        if self._awaiting_replay is not None:
            return dict(self._awaiting_replay) if self._context.holds_state else None
        # Before the copies from a GPU are queued, or this would wait for them.
        are_weights_finite = math.isfinite(self.learner.weight_norms()["weight_norm/total"])
        state = self.train_step.state_dict(self.state)
        if state is None or not are_weights_finite:
            return None
        # The keys are part of the checkpoint format.
        own = {
            "position": self.state.state_dict(),
            "ending": self.ending.state_dict() if self.ending else None,
            "rules": self._rules.history.state_dict(),
            "callbacks": self.callback_list.state_dict(),
        }
        return state | trees.frozen(self.learner.parallelism.as_saved(own))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Where callbacks had changed the model's parts, the rest waits for `run`, which can be interrupted."""
        if not _settled_positions(state):
            self._load(state)
            return
        self._awaiting_replay = state
        self.state = TrainerState.from_state_dict(state["position"])
        self.callback_list.load_state_dict(trees.frozen(state["callbacks"]), observers_only=True)

    def _load(self, state: dict[str, Any]) -> None:
        self.state = TrainerState.from_state_dict(state["position"])
        self._rules.history = History.from_state_dict(state["rules"])
        self.train_step.load_state_dict(state, self.state)
        self.callback_list.load_state_dict(self.learner.parallelism.from_saved(trees.frozen(state["callbacks"])))
        self.ending = Ending.from_state_dict(state["ending"]) if state["ending"] else None
        if self.state.epoch >= self._settings.epochs:
            self.ending = self.ending or self._epoch_limit()
        elif self.ending and self.ending.reason == "max_epochs":
            # The horizon has been raised since.
            self.ending = self._step_limit()
            if self.state.rules_pending:
                self.ending = self._apply_rules(self.state.epoch, self.ending)


def _settled_positions(saved: dict[str, Any]) -> list[TrainerState]:
    """For each rank on which callbacks changed the model's parts, the position by which they had last done so."""
    changes = [rank.get("changes", {}) for rank in saved["ranks"]]
    return [TrainerState.from_state_dict(entry["settled"]) for entry in changes if "settled" in entry]

"""The training loop: it yields evaluations, and can hand over and take up its whole state."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from latebloom.config.loop_settings import Goal
from latebloom.errors import UnreportedMetric
from latebloom.training import rng, trees
from latebloom.training.callbacks.base import Callback, CallbackList
from latebloom.training.evaluation import LearnerEvaluator, TrainingInterrupted, evaluating
from latebloom.training.evaluation_schedule import is_power_of_two, scheduled_evaluations
from latebloom.training.events import Ending, Evaluation, Pass, PassReason
from latebloom.training.learner import Learner
from latebloom.training.lr_schedule import multiplier
from latebloom.training.means import Sums
from latebloom.training.rules import History, Rules
from latebloom.training.state import TrainerState
from latebloom.training.train_step import TrainStep

_GPU_CHECK_STEPS = 16  # looking at a loss on a GPU waits for it, so do it only this often


def _never() -> bool:
    return False


class Trainer:
    def __init__(self, learner: Learner, goal: Goal, callbacks: Sequence[Callback] = ()) -> None:
        self.learner, self.goal, self.metric = learner, goal, goal.metric
        self.state = TrainerState()
        self.ending: Ending | None = None
        self.passes: list[Pass] = []  # for whoever drives the loop to take away
        self.callback_list = CallbackList([*(learner.task.callbacks(learner.hp) or ()), *callbacks])
        self._settings, self._context = learner.settings, learner.context
        self._scheduled = scheduled_evaluations(self._settings)
        self._rules = Rules(self._settings, goal.sign)
        self._train_step = TrainStep(learner, self.callback_list, self._evaluations_left(0))
        self._train_step.averaging.started = self._rules.averaging_due()
        self._clock = self._saved_at = time.monotonic()

    def run(self, until: int, interrupted: Callable[[], bool] = _never) -> Iterator[Evaluation | None]:
        """Train to epoch `until`, or until `ending` is set or `interrupted` is true on any rank.

        Yields each evaluation, and None when `checkpoint_seconds` have passed. All ranks yield alike.
        What the caller does in between is not timed, and cannot disturb the random streams.
        """
        events, device = self._events(min(until, self._settings.epochs), interrupted), self._context.device
        while True:
            self.learner.task.hp, self._clock = self.learner.hp, time.monotonic()
            self._train_step.random.restore(device)
            try:
                event = next(events)
            except (StopIteration, TrainingInterrupted):
                return
            finally:
                self._train_step.random = rng.Snapshot.take(device)
            yield event

    def evaluated_weights(self) -> AbstractContextManager[None]:
        """Inside, the model holds the weights that evaluation uses: the average, once there is one."""
        return self._train_step.averaging.applied()

    def _events(self, until: int, interrupted: Callable[[], bool]) -> Iterator[Evaluation | None]:
        if self._settings.eval_at_start and self.state.evaluated_epoch < 0 and not self.state.step:
            evaluation: Evaluation | None = self._evaluate(0, None, interrupted)
            self.ending = self.ending or self._requested_stop()
            yield evaluation
        while self.ending is None and self.state.epoch < until:
            epoch = self.state.epoch + 1
            self.callback_list.call("on_epoch_start", epoch)
            try:
                evaluation = yield from self._epoch(epoch, epoch == until, interrupted)
            except TrainingInterrupted:
                self.callback_list.call("on_epoch_end", epoch)
                raise
            self.callback_list.call("on_epoch_end", epoch)
            if self.ending is None and (stop := self._requested_stop() or self._overtime()):
                self.ending = stop
                evaluation = evaluation or self._evaluate(epoch, stop, _never)
            if evaluation is not None:
                yield evaluation

    def _epoch(
        self, epoch: int, last: bool, interrupted: Callable[[], bool]
    ) -> Generator[None, None, Evaluation | None]:
        at, evaluation = self.state, None
        stop = self._limit() if at.epoch_trained else (yield from self._train(epoch, interrupted))
        if stop is not None and stop.reason == "diverged":
            self.ending = stop
            return None
        at.cut_short = not at.epoch_trained
        if stop or last or is_power_of_two(epoch) or self._is_due(epoch):
            evaluation = self._evaluate(epoch, stop, _never if stop else interrupted)
        at.epoch, at.epoch_steps, at.epoch_trained = epoch, 0, False
        self._train_step.optimization.tick("epoch")
        return evaluation

    def _is_due(self, epoch: int) -> bool:
        place = bisect_right(self._scheduled, epoch)
        return place > 0 and self._scheduled[place - 1] == epoch

    def _evaluations_left(self, epoch: int) -> int:
        return len(self._scheduled) - bisect_right(self._scheduled, epoch)

    def _multiplier(self, step: int) -> float:
        return multiplier(self._settings.schedule, step, self._train_step.total_steps) * self._rules.rate_factor

    def _tick(self) -> float:
        before, self._clock = self._clock, time.monotonic()
        self.state.seconds += self._clock - before
        return self._clock - before

    def _limit(self) -> Ending | None:
        limit = self._settings.max_steps
        return Ending("max_steps", f"took the {limit} steps allowed.") if limit and self.state.step >= limit else None

    def _overtime(self) -> Ending | None:
        """Call it on every rank."""
        limit = self._settings.max_seconds
        if limit is None or (seconds := max(self._context.gather(self.state.seconds))) < limit:
            return None
        return Ending("max_seconds", f"ran for {seconds:.1f} s; {limit:g} s were allowed.")

    def _requested_stop(self) -> Ending | None:
        """Call it on every rank."""
        if not self._context.sum([self.callback_list.stop is not None])[0]:
            return None
        return next(stop for stop in self._context.gather(self.callback_list.stop) if stop)

    def _train(self, epoch: int, interrupted: Callable[[], bool]) -> Generator[None, None, Ending | None]:
        """One epoch's steps. Returns what cut it short or makes it the last, if anything."""
        at, settings, callback_list, training = self.state, self._settings, self.callback_list, self._train_step
        on_cpu, max_seconds = self._context.device.type == "cpu", settings.max_seconds or math.inf
        steps_per_epoch, max_steps = settings.steps_per_epoch, settings.max_steps or math.inf
        if not at.epoch_steps:
            training.sums = Sums()
        self.learner.train_mode()
        callback_list.call("on_train_start", epoch)
        while True:
            training.step(at, epoch, self._multiplier(at.step))
            at.epoch_trained = at.epoch_steps >= steps_per_epoch if steps_per_epoch else not at.data_offset
            look = on_cpu or at.epoch_trained or at.step >= max_steps or not at.step % _GPU_CHECK_STEPS
            diverged: float = look and not training.sums.finite()
            at.training_seconds += self._tick()  # after the look, which waits for a GPU to catch up
            diverged, requested, late, halted, save = self._context.sum(
                (
                    diverged,
                    callback_list.stop is not None,
                    at.seconds >= max_seconds,
                    interrupted(),
                    self._clock - self._saved_at >= settings.checkpoint_seconds,
                )
            )
            if diverged or requested or late or halted or at.epoch_trained or at.step >= max_steps:
                break
            if save:
                self._saved_at = self._clock
                yield None
        reason: PassReason = "max_steps" if at.step >= max_steps else "stop_requested"
        if at.epoch_trained:
            reason = "step_limit" if steps_per_epoch else "data_exhausted"
        self.passes.append(Pass("train", epoch, at.epoch_steps, reason))
        callback_list.call("on_train_end", self.passes[-1])
        if diverged:
            return Ending("diverged", f"the training loss was not finite by step {at.step}, in epoch {epoch}.")
        stop = self._requested_stop() if requested else self._overtime() if late else self._limit()
        if halted and not stop:
            raise TrainingInterrupted
        if save and not stop:
            self._saved_at = self._clock
            yield None
        return stop

    def _measure(self, epoch: int, interrupted: Callable[[], bool]) -> dict[str, float]:
        at, learner, optimization = self.state, self.learner, self._train_step.optimization
        evaluator = LearnerEvaluator(learner, epoch, at.step, self.callback_list, interrupted)
        metrics: dict[str, float] = {}
        with self.evaluated_weights():
            if learner.loader("val") is not None:
                metrics |= evaluator.run_pass("val", self.passes)
            if self._settings.full_train:
                metrics |= evaluator.run_pass("train", self.passes)
            running = learner.with_total(self._context.pool(self._train_step.sums).values())
            metrics |= {f"train/{name}": value for name, value in running.items()} | learner.weight_norms()
        used = optimization.last_rate
        metrics["lr"] = optimization.rate * self._multiplier(0) if used is None else used
        if at.step > at.evaluated_step:
            metrics["steps_per_second"] = (at.step - at.evaluated_step) / max(at.training_seconds, 1e-9)
        if self.metric is None:
            self.metric = next((name for name in ("val/loss", "full_train/loss") if name in metrics), "train/loss")
        if self.metric not in metrics and (epoch or not self.metric.startswith("train/")):
            raise UnreportedMetric.among(self.metric, learner.name, metrics)
        # A task's own evaluation may differ between ranks in the last bits, and they must decide alike.
        return self._context.gather(metrics)[0]

    def _evaluate(self, epoch: int, stop: Ending | None, interrupted: Callable[[], bool]) -> Evaluation:
        # The callbacks too, or an extra evaluation could change training.
        with evaluating(self.learner):
            evaluation = self._judge(epoch, self._measure(epoch, interrupted), stop)
            self.callback_list.call("on_evaluation", evaluation)
        return evaluation

    def _judge(self, epoch: int, metrics: dict[str, float], stop: Ending | None) -> Evaluation:
        """Apply the rules to an evaluation's metrics, and note it in the position."""
        at = self.state
        value, sound = metrics.get(str(self.metric)), math.isfinite(metrics["weight_norm/total"])
        if epoch >= self._settings.epochs and not at.cut_short:
            stop = self._horizon()
        if not sound:
            self.ending = Ending("diverged", f"the weights were not finite after step {at.step}, in epoch {epoch}.")
        elif value is not None and not at.cut_short and self._is_due(epoch):
            self._rules.observe(value)
            self.ending = self._decide(epoch, stop)
            if (projected := self._rules.projected_best(self._evaluations_left(epoch))) is not None:
                metrics["projected_best"] = projected
        elif stop and value is not None and not math.isfinite(value):
            self.ending = Ending("diverged", f"{self.metric} was {value} at epoch {epoch}.")
        else:
            self.ending = stop
        signed = value * self.goal.sign if sound and value is not None else math.nan
        is_best = at.best.update(signed, epoch)
        self._tick()
        evaluation = Evaluation(epoch, at.step, at.samples, at.seconds - at.evaluated_seconds, metrics, is_best)
        at.metrics, at.training_seconds = metrics, 0.0
        at.evaluated_epoch, at.evaluated_step, at.evaluated_seconds = epoch, at.step, at.seconds
        return evaluation

    def _horizon(self) -> Ending:
        return Ending("max_epochs", f"trained all {self._settings.epochs} epochs.")

    def _decide(self, epoch: int, stop: Ending | None) -> Ending | None:
        ending = self._rules.ending(str(self.metric), stop, self._evaluations_left(epoch))
        self.state.rules_pending = ending is not None and ending.reason == "max_epochs"
        if ending is None:
            self._rules.drop_if_due()
            self._train_step.averaging.started |= self._rules.averaging_due()
            self._train_step.optimization.tick("evaluation", self._rules.history.value * self.goal.sign)
        return ending

    def state_dict(self) -> dict[str, Any] | None:
        """A frozen copy of everything, or None if training has diverged. Call it on every rank; rank 0 gets it."""
        state = self._train_step.state_dict()
        if state is None or not math.isfinite(self.learner.weight_norms()["weight_norm/total"]):
            return None
        own = {
            "position": self.state.state_dict(),
            "ending": self.ending.state_dict() if self.ending else None,
            "rules": self._rules.history.state_dict(),
            "callbacks": self.callback_list.state_dict(),
        }
        return state | trees.frozen(own)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = TrainerState.from_state_dict(state["position"])
        self._rules.history = History.from_state_dict(state["rules"])
        self._train_step.load_state_dict(state, self.state)
        self.callback_list.load_state_dict(trees.frozen(state["callbacks"]))
        self.ending = Ending.from_state_dict(state["ending"]) if state["ending"] else None
        if self.state.epoch >= self._settings.epochs:
            self.ending = self.ending or self._horizon()
        elif self.ending and self.ending.reason == "max_epochs":
            self.ending = self._decide(self.state.epoch, self._limit()) if self.state.rules_pending else self._limit()

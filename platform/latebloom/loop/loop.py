"""The training loop: it yields evaluations, and can hand over and take up its whole state."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from typing import Any

from ..errors import UnreportedMetric
from . import randomness, trees
from .averaging import Averaging
from .batches import Share
from .callbacks import Callback, Listeners
from .evaluation import Abandoned, Evaluator, evaluate_split
from .gradients import Gradients, batch_metrics
from .learner import Learner, load_weights, weights_of
from .means import Mean, Sums
from .moments import Ending, Evaluation, Pass, PassReason, Step, Update
from .optimization import Optimization
from .rules import History, Rules
from .schedule import multiplier
from .settings import Goal
from .timing import is_power_of_two, scheduled_evaluations

_GPU_CHECK_STEPS = 16  # looking at a loss on a GPU waits for it, so do it only this often


@dataclass
class Position:
    epoch: int = 0  # whole epochs, each trained and, if it was due, evaluated
    step: int = 0
    samples: int = 0
    epoch_steps: int = 0  # taken in the epoch under way
    trained: bool = False  # that epoch's training is over and its evaluation is not
    lap: int = 0  # passes over the data
    offset: int = 0  # samples into the pass
    evaluated_epoch: int = -1
    evaluated_step: int = 0
    evaluated_seconds: float = 0.0
    seconds: float = 0.0
    training_seconds: float = 0.0  # since the last evaluation
    best: float = math.inf  # signed, so that lower is better
    best_epoch: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # of the last evaluation
    undecided: bool = False  # the horizon kept the rules from acting on the last evaluation


class Loop:
    def __init__(self, learner: Learner, goal: Goal, callbacks: Sequence[Callback] = ()) -> None:
        self.learner, self.goal, self.metric = learner, goal, goal.metric
        self.at = Position()
        self.ending: Ending | None = None
        self.passes: list[Pass] = []  # for whoever drives the loop to take away
        self.listeners = Listeners([*learner.task.callbacks(learner.hp), *callbacks])
        settings, ranks = self._settings, self._ranks = learner.settings, learner.ranks
        self._feed = learner.required_feed("train")
        self._scheduled = scheduled_evaluations(settings)
        self._total_steps = settings.epochs * (settings.steps_per_epoch or len(self._feed))
        horizons = {"step": self._total_steps, "epoch": settings.epochs, "evaluation": len(self._scheduled)}
        self._gradients = Gradients(learner, self._feed)
        self._optimization = Optimization(learner, horizons)
        self._rules = Rules(settings, goal.sign)
        self._averaging = Averaging(learner.model, settings.average)
        self._averaging.started = self._rules.averaging_due()
        self._sums = Sums()
        self._shares: Iterator[Share] | None = None
        self._clock = self._saved_at = time.monotonic()
        if ranks.rank:  # Every rank built the same model from one seed; their dropout must differ.
            randomness.seed(randomness.derive(settings.seed, "rank", ranks.rank), ranks.device)

    def run(self, until: int, interrupted: Callable[[], bool] = lambda: False) -> Iterator[Evaluation | None]:
        """Train to epoch `until`, or until `ending` is set or `interrupted` is true on any rank.

        Yields each evaluation, and None when `checkpoint_seconds` have passed. All ranks yield alike.
        """
        at, settings, until = self.at, self._settings, min(until, self._settings.epochs)
        self.learner.task.hp = self.learner.hp
        self._clock = time.monotonic()
        try:
            if settings.eval_at_start and at.evaluated_epoch < 0 and not at.step:
                yield self._evaluate(0, None, interrupted)
            while self.ending is None and at.epoch < until:
                epoch = at.epoch + 1
                self.listeners.tell("on_epoch_start", epoch)
                stop = self._limit()
                if not at.trained:
                    stop = yield from self._train(epoch, interrupted)
                if stop is not None and stop.reason == "diverged":
                    self.ending = stop
                evaluation = None
                if self.ending is None and (stop or epoch == until or is_power_of_two(epoch) or self._is_due(epoch)):
                    evaluation = self._evaluate(epoch, stop, interrupted)
                elif self.ending is None:
                    self._close(epoch)
                    self.ending = self._requested_stop()
                if evaluation is not None:
                    yield evaluation
        except Abandoned:
            self.listeners.tell("on_epoch_end", at.epoch + 1)

    def evaluated_weights(self) -> AbstractContextManager[None]:
        """Inside, the model holds the weights that evaluation uses: the average, once there is one."""
        return self._averaging.applied()

    def _is_due(self, epoch: int) -> bool:
        place = bisect_right(self._scheduled, epoch)
        return place > 0 and self._scheduled[place - 1] == epoch

    def _tick(self) -> float:
        before, self._clock = self._clock, time.monotonic()
        self.at.seconds += self._clock - before
        return self._clock - before

    def _limit(self) -> Ending | None:
        limit = self._settings.max_steps
        return Ending("max_steps", f"took the {limit} steps allowed.") if limit and self.at.step >= limit else None

    def _requested_stop(self) -> Ending | None:
        if not self._ranks.sum([self.listeners.stop is not None])[0]:
            return None
        return next(stop for stop in self._ranks.gather(self.listeners.stop) if stop)

    def _train(self, epoch: int, interrupted: Callable[[], bool]) -> Generator[None, None, Ending | None]:
        """One epoch's steps. Returns what cut it short or makes it the last, if anything."""
        at, settings, listeners = self.at, self._settings, self.listeners
        on_cpu, max_seconds = self._ranks.device.type == "cpu", settings.max_seconds or math.inf
        self.learner.model.train()
        listeners.tell("on_train_start", epoch)
        stop: Ending | None = None
        while True:
            self._step(epoch)
            at.training_seconds += self._tick()
            at.trained = at.epoch_steps >= settings.steps_per_epoch if settings.steps_per_epoch else not at.offset
            diverged, requested, late, halted, save = self._ranks.sum(
                (
                    (on_cpu or at.trained or not at.step % _GPU_CHECK_STEPS) and not self._sums.finite(),
                    listeners.stop is not None,
                    at.seconds >= max_seconds,
                    interrupted(),
                    self._clock - self._saved_at >= settings.checkpoint_seconds,
                )
            )
            if diverged:
                stop = Ending("diverged", f"the training loss was not finite at step {at.step}, in epoch {epoch}.")
            elif requested:
                stop = self._requested_stop()
            elif late:
                stop = Ending("max_seconds", f"ran for {at.seconds:.1f} s; {max_seconds:g} s were allowed.")
            else:
                stop = self._limit()
            if stop or halted or at.trained:
                break
            if save:
                yield None
        reason: PassReason = "max_steps" if self._limit() else "stop_requested"
        if at.trained:
            reason = "step_limit" if settings.steps_per_epoch else "data_exhausted"
        self.passes.append(Pass("train", epoch, at.epoch_steps, reason))
        listeners.tell("on_train_end", self.passes[-1])
        if halted and not stop:
            raise Abandoned
        if save and not stop:
            yield None
        return stop

    def _step(self, epoch: int) -> None:
        at, listeners, optimization, gradients = self.at, self.listeners, self._optimization, self._gradients
        if self._shares is None:
            self._shares = self._feed.shares(at.lap, at.offset, shuffle=True)
        share = next(self._shares)
        listeners.tell("on_batch_start", "train")
        optimization.optimizer.zero_grad()
        seen = gradients.compute(share, optimization.scaler.scale)
        optimization.finish_gradients()
        if listeners.want("before_update"):
            listeners.tell("before_update", Update(at.step + 1, self.learner.model, optimization.optimizer))
        optimization.step(self._multiplier(at.step))
        if self._averaging.started:
            self._averaging.update()
        for losses in seen:
            self._sums.add(losses)
        at.step, at.epoch_steps = at.step + 1, at.epoch_steps + 1
        at.samples, at.offset = at.samples + share.size, at.offset + share.size
        if at.offset >= len(self._feed.dataset):
            at.lap, at.offset, self._shares = at.lap + 1, 0, None
            if gradients.carry and not self._settings.steps_per_epoch:
                gradients.carry.state = None
        if listeners.want("on_batch_end"):
            listeners.tell("on_batch_end", Step("train", epoch, at.step, share.size, batch_metrics(seen)))

    def _multiplier(self, step: int) -> float:
        return multiplier(self._settings.schedule, step, self._total_steps) * self._rules.rate_factor

    def _close(self, epoch: int) -> None:
        if epoch:
            self.at.epoch, self.at.epoch_steps, self.at.trained, self._sums = epoch, 0, False, Sums()
            self._optimization.tick("epoch")
            self.listeners.tell("on_epoch_end", epoch)

    def _measure(self, epoch: int, interrupted: Callable[[], bool]) -> dict[str, float]:
        at, learner = self.at, self.learner
        evaluator = Evaluator(learner, epoch, at.step, self.listeners, interrupted)
        metrics: dict[str, float] = {}
        with self._averaging.applied():
            if learner.feed("val") is not None:
                metrics |= evaluate_split(evaluator, "val", self.passes)
            if self._settings.full_train:
                metrics |= evaluate_split(evaluator, "train", self.passes)
            running = learner.with_total(self._ranks.pool(self._sums).values())
            metrics |= {f"train/{name}": value for name, value in running.items()} | learner.weight_norms()
        metrics["lr"] = self._optimization.rate * self._multiplier(max(at.step - 1, 0))
        if at.step > at.evaluated_step:
            metrics["steps_per_second"] = (at.step - at.evaluated_step) / max(at.training_seconds, 1e-9)
        if self.metric is None:
            self.metric = next((name for name in ("val/loss", "full_train/loss") if name in metrics), "train/loss")
        if self.metric not in metrics and (epoch or not self.metric.startswith("train/")):
            raise UnreportedMetric.among(self.metric, learner.name, metrics)
        # A task's own evaluation may differ between ranks in the last bits, and they must decide alike.
        return self._ranks.gather(metrics)[0]

    def _evaluate(self, epoch: int, stop: Ending | None, interrupted: Callable[[], bool]) -> Evaluation:
        at, whole = self.at, self.at.trained or not epoch
        metrics = self._measure(epoch, interrupted if stop is None else lambda: False)
        value = metrics.get(str(self.metric))
        if whole and epoch >= self._settings.epochs:
            stop = Ending("max_epochs", f"trained all {epoch} epochs.")
        if not math.isfinite(metrics["weight_norm/total"]):
            self.ending = Ending("diverged", f"the weights were not finite after step {at.step}, in epoch {epoch}.")
        elif value is not None and whole and self._is_due(epoch):
            self._rules.observe(value)
            self.ending = self._decide(epoch, stop)
            if (projected := self._rules.projected_best(self._evaluations_left(epoch))) is not None:
                metrics["projected_best"] = projected
        elif stop and value is not None and not math.isfinite(value):
            self.ending = Ending("diverged", f"{self.metric} was {value} at epoch {epoch}.")
        else:
            self.ending = stop
        signed = (
            math.nan if value is None or not math.isfinite(metrics["weight_norm/total"]) else value * self.goal.sign
        )
        is_best = math.isfinite(signed) and signed < at.best
        self._tick()
        evaluation = Evaluation(epoch, at.step, at.samples, at.seconds - at.evaluated_seconds, metrics, is_best)
        if is_best:
            at.best, at.best_epoch = signed, epoch
        at.metrics, at.training_seconds = metrics, 0.0
        at.evaluated_epoch, at.evaluated_step, at.evaluated_seconds = epoch, at.step, at.seconds
        self.listeners.tell("on_evaluation", evaluation)
        self._close(epoch)
        requested = self._requested_stop()
        self.ending = self.ending or requested
        return evaluation

    def _evaluations_left(self, epoch: int) -> int:
        return len(self._scheduled) - bisect_right(self._scheduled, epoch)

    def _decide(self, epoch: int, stop: Ending | None) -> Ending | None:
        ending = self._rules.ending(str(self.metric), stop, self._evaluations_left(epoch))
        self.at.undecided = ending is not None and ending.reason == "max_epochs"
        if ending is None:
            self._rules.drop_if_due()
            self._averaging.started |= self._rules.averaging_due()
            self._optimization.tick("evaluation", self._rules.history.value * self.goal.sign)
        return ending

    def state_dict(self) -> dict[str, Any] | None:
        """A frozen copy of everything, or None if the weights are not finite. Call it on every rank; rank 0 gets it."""
        self._saved_at = time.monotonic()
        carry = self._gradients.carry
        own = {
            "random": randomness.state(self._ranks.device),
            "sums": {name: [entry.total, entry.weight] for name, entry in self._sums.on_host().items()},
            "carry": trees.frozen(carry.state if carry else None, "the recurrent state"),
        }
        ranks = self._ranks.gather(own)
        if self._ranks.rank or not math.isfinite(self.learner.weight_norms()["weight_norm/total"]):
            return None
        with self._averaging.applied():
            weights = trees.frozen(weights_of(self.learner.model), "model")
        carried = [state for rank in ranks if (state := rank.pop("carry")) is not None]
        rest = {
            "position": vars(self.at),
            "ending": asdict(self.ending) if self.ending else None,
            "batch_size": self._feed.batch_size,
            "counts": self._gradients.counts,
            "optimization": self._optimization.state_dict(),
            "rules": asdict(self._rules.history),
            "averaging": self._averaging.state_dict(),
            "callbacks": self.listeners.state_dict(),
        }
        carry_state = trees.joined(carried) if carried else None
        return {"model": weights, "ranks": ranks, "carry": carry_state, **trees.frozen(rest)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        ranks, carry = self._ranks, self._gradients.carry
        load_weights(self.learner.model, state["model"])
        self._averaging.load_state_dict(state["averaging"])
        self._optimization.load_state_dict(state["optimization"])
        self.listeners.load_state_dict(state["callbacks"])
        self._rules.history, self._gradients.counts = History(**state["rules"]), dict(state["counts"])
        self.at, self._shares, self._sums = Position(**state["position"]), None, Sums()
        if len(state["ranks"]) == ranks.size:
            randomness.restore(state["ranks"][ranks.rank]["random"], ranks.device)
        else:
            randomness.seed(randomness.derive(self._settings.seed, ranks.rank, self.at.step), ranks.device)
        for saved in state["ranks"][ranks.rank :: ranks.size]:
            self._sums.add({name: Mean(*entry) for name, entry in saved["sums"].items()})
        if carry and state["batch_size"] != self._feed.batch_size:
            self.at.offset -= self.at.offset % self._feed.batch_size  # The streams are cut anew.
        elif carry and state["carry"] is not None:
            low, high = ranks.rows(self._feed.batch_size)
            carry.state = trees.each(lambda tensor: tensor[low:high].to(ranks.device), state["carry"])
        self.ending = Ending(**state["ending"]) if state["ending"] else None
        if self.ending and self.ending.reason == "max_epochs" and self.at.epoch < self._settings.epochs:
            self.ending = self._decide(self.at.epoch, self._limit()) if self.at.undecided else self._limit()

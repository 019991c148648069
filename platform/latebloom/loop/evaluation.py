"""Scoring a split exactly, without a trace on training."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from ..errors import InputError
from . import randomness, trees
from .batches import Feed
from .callbacks import Listeners
from .carry import Carry
from .gradients import batch_metrics
from .learner import Learner, writable
from .means import Mean, Sums, named_means
from .moments import Pass, Step
from .ranks import Ranks
from .task import overrides

Value = TypeVar("Value")


class Abandoned(BaseException):
    """An interruption arrived during an evaluation. Raised on all ranks together."""


def phase_of(split: str) -> str:
    return "full_train" if split == "train" else split


class Evaluator:
    """What `Task.evaluate` scores with. `epoch` and `rank` say where it runs; the rest is its three methods."""

    def __init__(
        self,
        learner: Learner,
        epoch: int = 0,
        step: int = 0,
        listeners: Listeners | None = None,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        self.epoch, self.rank = epoch, learner.ranks.rank
        self._learner, self._step, self._interrupted = learner, step, interrupted
        self._listeners = listeners or Listeners(())
        self._steps = 0
        self._capped = False

    def _feed(self, split: str, batch_size: int | None) -> Feed:
        return self._learner.required_feed(split).resized(batch_size or self._learner.settings.eval_batch_size)

    def score(
        self,
        split: str,
        forward: Callable[[Any, Any], tuple[Any, Any]] | None = None,
        scores: Callable[[Any, Any], Mapping[str, Mean]] | None = None,
    ) -> dict[str, float]:
        """Pool `scores(output, batch)` over the split, shared among the ranks. Call it on all of them.

        `forward(batch, state)` returns the output and the next state (None unless the data is `lb.Streams`).
        Both default to the task's own.
        """
        learner, task, listeners, phase = self._learner, self._learner.task, self._listeners, phase_of(split)
        model, feed, cap = learner.model, self._feed(split, None), getattr(learner.settings.max_batches, phase)
        carry = Carry(forward or partial(learner.forward_stream, model)) if forward or feed.ordered else None
        score, per_batch = scores or task.scores, listeners.want("on_batch_start") or listeners.want("on_batch_end")
        capped = cap is not None and cap < len(feed)
        sums, stopped = Sums(), False
        # A capped look at the training set should not be its first class alone.
        for share in itertools.islice(feed.shares(shuffle=capped and split == "train"), cap):
            if stopped := self._interrupted():
                break
            if per_batch:
                listeners.tell("on_batch_start", phase)
            seen, first = [], 0
            for rows, batch in share.parts:
                with learner.autocast():
                    output = carry.forward(batch, first, rows) if carry else learner.forward(model, batch)
                    seen.append(named_means(score(output, batch), "scores"))
                sums.add(seen[-1])
                first += rows
            if carry and feed.ordered:
                carry.advance()
            self._steps += 1
            if per_batch:
                listeners.tell("on_batch_end", Step(phase, self.epoch, self._step, share.size, batch_metrics(seen)))
        if learner.ranks.sum([stopped])[0]:
            raise Abandoned
        self._capped |= capped
        means = learner.ranks.pool(sums).values()
        if scores is not None:
            return means
        means = means if overrides(task, "scores") else learner.with_total(means)
        return {**means, **task.derived_metrics(means)}

    def batches(self, split: str, batch_size: int | None = None) -> Iterator[Any]:
        """Every batch of the split, whole, in order and on the device, for this rank alone."""
        feed = replace(self._feed(split, batch_size), ranks=Ranks(self._learner.ranks.device), micro_batch_size=None)
        for share in feed.shares():
            self._steps += 1
            yield share.parts[0][1]

    def once(self, work: Callable[[], Value]) -> Value:
        """Do `work` on rank 0 alone, and give every rank its result. Call it on all of them."""
        result: Any = work() if self.rank == 0 else None
        return self._learner.ranks.gather(result)[0]


@contextmanager
def evaluating(learner: Learner) -> Iterator[None]:
    """Eval mode without gradients. Afterwards every module's mode and the random streams are as they were."""
    model = learner.model
    modes = [(module, module.training) for module in model.modules()]
    with torch.no_grad(), randomness.apart(device=learner.ranks.device):
        model.eval()
        try:
            yield
        finally:
            model.train(modes[0][1])  # A module's own `train` may do more than set the flag.
            for module, training in modes:
                if module.training != training:
                    module.training = training


@contextmanager
def _own_pass(learner: Learner, epoch: int) -> Iterator[None]:
    """Inside `evaluating`: a pass whose draws and changes to the model reach no other."""
    model, ranks, custom = learner.model, learner.ranks, overrides(learner.task, "evaluate")
    exposed = writable([*model.buffers(), *(model.parameters() if custom else ())])
    before = [tensor.detach().clone() for tensor in exposed]
    randomness.seed(randomness.derive(learner.settings.seed, "evaluation", epoch, ranks.rank), ranks.device)
    try:
        yield
    finally:
        if custom:
            model.eval()
        for tensor, value in zip(exposed, before, strict=True):
            tensor.copy_(value)


def evaluate_split(evaluator: Evaluator, split: str, passes: list[Pass]) -> dict[str, float]:
    """The task's evaluation of one split, as `<phase>/<metric>`. The pass is added to `passes`."""
    with evaluating(evaluator._learner):
        return evaluation_pass(evaluator, split, passes)


def evaluation_pass(evaluator: Evaluator, split: str, passes: list[Pass]) -> dict[str, float]:
    """`evaluate_split` for a caller that is already inside `evaluating`."""
    learner, listeners, phase = evaluator._learner, evaluator._listeners, phase_of(split)
    evaluator._steps, evaluator._capped = 0, False
    reason: Any = "stop_requested"
    with _own_pass(learner, evaluator.epoch):
        listeners.tell("on_eval_start", phase)
        try:
            metrics = learner.task.evaluate(learner.model, split, evaluator)
            reason = "step_limit" if evaluator._capped else "data_exhausted"
        finally:
            passes.append(Pass(phase, evaluator.epoch, evaluator._steps, reason))
            listeners.tell("on_eval_end", passes[-1])
    try:
        return {f"{phase}/{name}": float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(
            f"evaluate and derived_metrics must return a dict of single numbers, but {learner.name} gave "
            f"{metrics!r:.120}."
        ) from None


def score_baselines(learner: Learner, split: str) -> dict[str, float]:
    metrics = {}
    if overrides(learner.task, "baselines") and learner.feed(split) is not None:
        with evaluating(learner), _own_pass(learner, 0):
            for name, predict in learner.task.baselines(learner.hp).items():
                scored = Evaluator(learner).score(split, partial(_stateless, predict))
                metrics.update({f"baseline/{name}/{phase_of(split)}/{key}": float(v) for key, v in scored.items()})
    return metrics


def _stateless(predict: Callable[[Any], Any], batch: Any, state: Any) -> tuple[Any, None]:
    return predict(batch), None


def capture_activations(learner: Learner) -> dict[str, Any] | None:
    """The first batch of a split, the model's output for it, and what the named modules gave on the way."""
    wanted = learner.settings.activations
    if wanted is None:
        return None
    modules, seen = dict(learner.model.named_modules()), {}

    def keep(name: str, module: Any, inputs: Any, output: Any) -> None:
        seen[name] = trees.frozen(output, f"the output of {name}")

    hooks = [modules[name].register_forward_hook(partial(keep, name)) for name in wanted.modules]
    try:
        with evaluating(learner), _own_pass(learner, 0), learner.autocast():
            batch = next(Evaluator(learner).batches(wanted.split, learner.settings.micro_batch_size))
            if learner.required_feed(wanted.split).ordered:
                output, _ = learner.task.forward_stream(learner.model, batch, None)
            else:
                output = learner.task.forward(learner.model, batch)
    finally:
        for hook in hooks:
            hook.remove()
    return trees.frozen({"inputs": batch, "outputs": output, "activations": seen}, "activations")

"""Scoring a split exactly, without a trace on training."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from latebloom.errors import InputError
from latebloom.training import rng, trees
from latebloom.training.callbacks.base import CallbackList
from latebloom.training.data.loader import BatchLoader
from latebloom.training.data.recurrent_state import RecurrentState
from latebloom.training.events import Pass, Step
from latebloom.training.gradients import batch_metrics
from latebloom.training.learner import Learner, writable
from latebloom.training.means import Mean, Sums, named_means
from latebloom.training.parallel import DistributedContext
from latebloom.training.task import overrides

Value = TypeVar("Value")


class TrainingInterrupted(BaseException):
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
        callback_list: CallbackList | None = None,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        self.epoch, self.rank = epoch, learner.context.rank
        self._learner, self._step, self._interrupted = learner, step, interrupted
        self._callback_list = callback_list or CallbackList(())
        self._steps = 0
        self._capped = False

    def _loader(self, split: str, batch_size: int | None) -> BatchLoader:
        return self._learner.required_loader(split).resized(batch_size or self._learner.settings.eval_batch_size)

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
        learner, task, callback_list, phase = self._learner, self._learner.task, self._callback_list, phase_of(split)
        model, loader, cap = learner.model, self._loader(split, None), getattr(learner.settings.max_batches, phase)
        recurrent = (
            RecurrentState(forward or partial(learner.forward_stream, model)) if forward or loader.ordered else None
        )
        score, per_batch = (
            scores or task.scores,
            callback_list.wants("on_batch_start") or callback_list.wants("on_batch_end"),
        )
        capped = cap is not None and cap < len(loader)
        sums, stopped = Sums(), False
        # A capped look at the training set should not be its first class alone.
        for share in itertools.islice(loader.batches(shuffle=capped and split == "train"), cap):
            if stopped := self._interrupted():
                break
            if per_batch:
                callback_list.call("on_batch_start", phase)
            seen, first = [], 0
            for rows, batch in share.parts:
                with learner.autocast():
                    output = recurrent.forward(batch, first, rows) if recurrent else learner.forward(model, batch)
                    seen.append(named_means(score(output, batch), "scores"))
                sums.add(seen[-1])
                first += rows
            if recurrent and loader.ordered:
                recurrent.advance()
            self._steps += 1
            if per_batch:
                callback_list.call("on_batch_end", Step(phase, self.epoch, self._step, share.size, batch_metrics(seen)))
        if learner.context.sum([stopped])[0]:
            raise TrainingInterrupted
        self._capped |= capped
        means = learner.context.pool(sums).values()
        if scores is not None:
            return means
        means = means if overrides(task, "scores") else learner.with_total(means)
        return {**means, **task.derived_metrics(means)}

    def batches(self, split: str, batch_size: int | None = None) -> Iterator[Any]:
        """Every batch of the split, whole, in order and on the device, for this rank alone."""
        loader = replace(
            self._loader(split, batch_size),
            context=DistributedContext(self._learner.context.device),
            micro_batch_size=None,
        )
        for share in loader.batches():
            self._steps += 1
            yield share.parts[0][1]

    def once(self, work: Callable[[], Value]) -> Value:
        """Do `work` on rank 0 alone, and give every rank its result. Call it on all of them."""
        result: Any = work() if self.rank == 0 else None
        return self._learner.context.gather(result)[0]


@contextmanager
def evaluating(learner: Learner) -> Iterator[None]:
    """Eval mode without gradients. Afterwards every module's mode and the random streams are as they were."""
    model = learner.model
    modes = [(module, module.training) for module in model.modules()]
    with torch.no_grad(), rng.fork(device=learner.context.device):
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
    model, context, custom = learner.model, learner.context, overrides(learner.task, "evaluate")
    exposed = writable([*model.buffers(), *(model.parameters() if custom else ())])
    before = [tensor.detach().clone() for tensor in exposed]
    rng.seed(rng.derive(learner.settings.seed, "evaluation", epoch, context.rank), context.device)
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
    learner, callback_list, phase = evaluator._learner, evaluator._callback_list, phase_of(split)
    evaluator._steps, evaluator._capped = 0, False
    reason: Any = "stop_requested"
    with _own_pass(learner, evaluator.epoch):
        callback_list.call("on_eval_start", phase)
        try:
            metrics = learner.task.evaluate(learner.model, split, evaluator)
            reason = "step_limit" if evaluator._capped else "data_exhausted"
        finally:
            passes.append(Pass(phase, evaluator.epoch, evaluator._steps, reason))
            callback_list.call("on_eval_end", passes[-1])
    try:
        return {f"{phase}/{name}": float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(
            f"evaluate and derived_metrics must return a dict of single numbers, but {learner.name} gave "
            f"{metrics!r:.120}."
        ) from None


def score_baselines(learner: Learner, split: str) -> dict[str, float]:
    metrics = {}
    if overrides(learner.task, "baselines") and learner.loader(split) is not None:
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
            if learner.required_loader(wanted.split).ordered:
                output, _ = learner.task.forward_stream(learner.model, batch, None)
            else:
                output = learner.task.forward(learner.model, batch)
    finally:
        for hook in hooks:
            hook.remove()
    return trees.frozen({"inputs": batch, "outputs": output, "activations": seen}, "activations")

"""Scoring a split exactly, without a trace on training."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from latebloom.errors import InputError
from latebloom.training import rng, trees
from latebloom.training.batches import records_as_dicts
from latebloom.training.callbacks.base import CallbackList
from latebloom.training.data.lengths import batch_limit
from latebloom.training.data.recurrent_state import RecurrentState
from latebloom.training.data.source import BatchSource, LocalBatch
from latebloom.training.evaluator import Evaluator as Evaluator
from latebloom.training.events import Pass, PassReason, Step
from latebloom.training.gradients import batch_metrics
from latebloom.training.learner import Learner, put_back, writable
from latebloom.training.means import Mean, Sums, named_means
from latebloom.training.requests import Scored
from latebloom.training.task import overrides

Value = TypeVar("Value")


class TrainingInterrupted(BaseException):
    """An interruption arrived during an evaluation. Raised on all ranks together."""


def phase_of(split: str) -> str:
    return "full_train" if split == "train" else split


def never_interrupted() -> bool:
    return False


class PlannedPass(NamedTuple):
    loader: BatchSource
    limit: int | None
    is_capped: bool
    is_shuffled: bool

    def batches(self) -> Iterator[LocalBatch]:
        return self.loader.batches(shuffle=self.is_shuffled, limit=self.limit)


def planned_pass(learner: Learner, split: str) -> PlannedPass:
    loader = learner.required_loader(split).resized(learner.settings.eval_batch_size)
    limit = batch_limit(learner.settings, phase_of(split), loader, learner.warn)
    whole = loader.batch_count()
    is_capped = limit is not None and (whole is None or limit < whole)
    # A capped look at the training set should not be its first class alone.
    return PlannedPass(loader, limit, is_capped, is_shuffled=is_capped and split == "train")


class LearnerEvaluator(Evaluator):
    """Scores a learner's model on its task's data. Use it inside `evaluating`."""

    def __init__(
        self,
        learner: Learner,
        epoch: int = 0,
        step: int = 0,
        callbacks: CallbackList | None = None,
        interrupted: Callable[[], bool] = never_interrupted,
        scored: Mapping[str, Scored] | None = None,
    ) -> None:
        """`scored` are the splits that a stack has scored already."""
        self._scored = scored or {}
        self.epoch = epoch
        self.rank = learner.context.rank
        self._learner = learner
        self._step = step
        self._callbacks = callbacks or CallbackList(())
        self._interrupted = interrupted
        self._batches_seen = 0
        self._capped = False

    def run_pass(
        self, split: str, passes: list[Pass], before_scoring: Callable[[], None] | None = None
    ) -> dict[str, float]:
        """The task's evaluation of one split, as `<phase>/<metric>`. The pass is added to `passes`."""
        learner = self._learner
        phase = phase_of(split)
        self._batches_seen = 0
        self._capped = False
        reason: PassReason = "stop_requested"
        with _isolated_pass(learner, self.epoch):
            self._callbacks.call("on_eval_start", phase)
            if before_scoring:
                before_scoring()
            try:
                with learner.parallelism.inference():
                    metrics = learner.task.evaluate(learner.model, split, self)
                reason = "step_limit" if self._capped else "data_exhausted"
            finally:
                passes.append(Pass(phase, self.epoch, self._batches_seen, reason))
                self._callbacks.call("on_eval_end", passes[-1])
        try:
            return {f"{phase}/{name}": _number(value) for name, value in metrics.items()}
        except InputError:
            raise
        except (AttributeError, TypeError, ValueError):
            raise InputError(
                f"evaluate and derived_metrics must return a dict of single numbers, but {learner.name} gave "
                f"{metrics!r:.120}."
            ) from None

    def _loader(self, split: str, batch_size: int | None) -> BatchSource:
        return self._learner.required_loader(split).resized(batch_size or self._learner.settings.eval_batch_size)

    def score(
        self,
        split: str,
        forward: Callable[[Any, Any], tuple[Any, Any]] | None = None,
        scores: Callable[[Any, Any], Mapping[str, Mean]] | None = None,
    ) -> dict[str, float]:
        learner = self._learner
        task = learner.task
        phase = phase_of(split)
        planned = planned_pass(learner, split)
        scored = self._scored.get(split) if forward is None and scores is None else None
        scored = scored or self._sum_scores(planned, phase, forward, scores or task.scores)
        self._batches_seen += scored.batches
        self._capped |= planned.is_capped and scored.batches == planned.limit
        means = learner.context.pool(scored.sums).values(partial(self._warn_of_undefined, phase))
        if scores is not None:
            return means
        if not overrides(task, "scores"):
            means = learner.with_total(means)
        return {**means, **task.derived_metrics(means)}

    def _sum_scores(
        self,
        planned: PlannedPass,
        phase: str,
        forward: Callable[[Any, Any], tuple[Any, Any]] | None,
        score: Callable[[Any, Any], Mapping[str, Mean]],
    ) -> Scored:
        learner = self._learner
        model = learner.model
        callbacks = self._callbacks
        loader = planned.loader
        recurrent = None
        if forward or loader.ordered:
            recurrent = RecurrentState(forward or partial(learner.forward_stream, model))
        per_batch = callbacks.wants("on_batch_start") or callbacks.wants("on_batch_end")

        sums = Sums()
        stopped = False
        count = 0
        for local_batch in planned.batches():
            learner.heartbeat()
            stopped = self._interrupted()
            if loader.in_lockstep:
                stopped = bool(learner.context.sum([stopped])[0])
            if stopped:
                break
            if per_batch:
                callbacks.call("on_batch_start", phase)
            batch_scores = []
            first = 0
            for rows, batch in local_batch.parts:
                with learner.autocast():
                    output = recurrent.forward(batch, first, rows) if recurrent else learner.forward(model, batch)
                    batch_scores.append(named_means(score(output, batch), "scores"))
                sums.add(batch_scores[-1])
                first += rows
            if recurrent and loader.ordered:
                recurrent.advance()
            count += 1
            if per_batch:
                step = Step(phase, self.epoch, self._step, local_batch.size, batch_metrics(batch_scores))
                callbacks.call("on_batch_end", step)
        if learner.context.sum([stopped])[0]:
            raise TrainingInterrupted
        return Scored(sums, count)

    def _warn_of_undefined(self, phase: str, name: str, cause: str) -> None:
        self._learner.warn(f"undefined {phase}/{name}", f"{phase}/{name} is NaN: {cause}")

    def batches(self, split: str, batch_size: int | None = None) -> Iterator[Any]:
        loader = self._loader(split, batch_size)
        if loader.sharded_by_rank:
            raise InputError(
                f"evaluator.batches gives one rank the whole split, but {loader.name} is sharded by rank. "
                "Use evaluator.score, or let every rank read the whole stream."
            )
        for local_batch in loader.alone().batches():
            self._learner.heartbeat()
            # One of several ranks cannot stop alone, as the others would wait for it.
            if self._interrupted() and self._learner.context.size == 1:
                raise TrainingInterrupted
            self._batches_seen += 1
            _, batch = local_batch.parts[0]
            yield batch

    def once(self, work: Callable[[], Value]) -> Value:
        self._learner.heartbeat()
        result: Any = work() if self.rank == 0 else None
        self._learner.heartbeat()
        context = self._learner.context
        if context.size == 1:
            return result
        # A pickled tensor would arrive on rank 0's GPU, and not on the receiver's.
        packed = io.BytesIO()
        torch.save(result, packed, pickle_protocol=4)
        device, content = context.gather((str(context.device), packed.getvalue()))[0]
        return torch.load(io.BytesIO(content), map_location={device: str(context.device)}, weights_only=False)


def _number(value: Any) -> float:
    """torch would raise a RuntimeError for these, which cannot be told from a GPU's failure."""
    if isinstance(value, torch.Tensor) and (value.numel() != 1 or value.is_complex()):
        raise TypeError
    return float(value)


@contextmanager
def evaluating(learner: Learner) -> Iterator[None]:
    """Eval mode without gradients. Afterwards every module's mode and the random streams are as they were."""
    model = learner.model
    was_training = model.training
    modes = [(module, module.training) for module in model.modules()]
    with torch.no_grad(), rng.fork(device=learner.context.device):
        model.eval()
        try:
            yield
        finally:
            model.train(was_training)  # A module's own `train` may do more than set the flag.
            for module, training in modes:
                if module.training != training:
                    module.training = training


@contextmanager
def _isolated_pass(learner: Learner, epoch: int) -> Iterator[None]:
    """Inside `evaluating`: a pass whose draws and changes to the model reach no other."""
    model = learner.model
    context = learner.context
    custom = overrides(learner.task, "evaluate")
    exposed = writable(model.buffers())
    if custom:  # A task's own evaluation may adapt the weights.
        exposed += writable(model.parameters())
    before = [tensor.detach().clone() for tensor in exposed]
    rng.seed(rng.derive(learner.settings.seed, "evaluation", epoch, context.rank), context.device)
    try:
        yield
    finally:
        if custom:
            model.eval()
        for tensor, value in zip(exposed, before, strict=True):
            put_back(tensor, value)


def score_split(
    learner: Learner, split: str, epoch: int = 0, step: int = 0, interrupted: Callable[[], bool] = never_interrupted
) -> dict[str, float]:
    """The task's evaluation of one split, as `<phase>/<metric>`, outside training and with no callbacks."""
    with evaluating(learner):
        return LearnerEvaluator(learner, epoch, step, interrupted=interrupted).run_pass(split, [])


def score_baselines(learner: Learner, split: str) -> dict[str, float]:
    metrics = {}
    if overrides(learner.task, "baselines") and learner.loader(split) is not None:
        with evaluating(learner), _isolated_pass(learner, 0):
            for name, predict in learner.task.baselines(learner.hp).items():
                scored = LearnerEvaluator(learner).score(split, partial(_stateless, predict))
                for key, value in scored.items():
                    metrics[f"baseline/{name}/{phase_of(split)}/{key}"] = float(value)
    return metrics


def _stateless(predict: Callable[[Any], Any], batch: Any, state: Any) -> tuple[Any, None]:
    return predict(batch), None


def capture_activations(learner: Learner) -> dict[str, Any] | None:
    """The first batch of a split, the model's output for it, and what the named modules gave on the way."""
    wanted = learner.settings.activations
    if wanted is None:
        return None
    modules = dict(learner.model.named_modules())
    activations = {}

    def keep(name: str, module: Any, inputs: Any, output: Any) -> None:
        activations[name] = trees.frozen(records_as_dicts(output), f"the output of {name}")

    hooks = [modules[name].register_forward_hook(partial(keep, name)) for name in wanted.modules]
    try:
        with evaluating(learner), _isolated_pass(learner, 0), learner.autocast(), learner.parallelism.inference():
            settings = learner.settings
            loader = learner.required_loader(wanted.split).alone()
            learner.heartbeat()
            first = next(loader.resized(settings.micro_batch_size or settings.eval_batch_size).batches(), None)
            batch = first.parts[0][1] if first else loader.example()  # This rank's shard may be empty.
            if loader.ordered:
                output, _ = learner.task.forward_stream(learner.model, batch, None)
            else:
                output = learner.task.forward(learner.model, batch)
    finally:
        for hook in hooks:
            hook.remove()
    captured = {"inputs": batch, "outputs": output, "activations": activations}
    return trees.frozen(records_as_dicts(captured), "activations")

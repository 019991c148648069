"""One optimizer step after another, and the state that they depend on. The trainer decides how many to take."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from latebloom.training import rng, trees
from latebloom.training.averaging import Averaging
from latebloom.training.callbacks.base import CallbackList
from latebloom.training.data.loader import LocalBatch
from latebloom.training.events import Step, Update
from latebloom.training.gradients import Gradients, batch_metrics
from latebloom.training.learner import Learner
from latebloom.training.means import Mean, Sums
from latebloom.training.optimization import Optimization
from latebloom.training.state import TrainerState
from latebloom.training.weights import load_weights, weights_of


class TrainStep:
    def __init__(self, learner: Learner, callbacks: CallbackList, evaluations: int) -> None:
        """`evaluations` is the number that are scheduled after training has begun."""
        settings = learner.settings
        context = learner.context
        self._learner = learner
        self._callbacks = callbacks
        self._loader = learner.required_loader("train")
        self._samples_per_pass = len(self._loader.dataset)
        self.total_steps = settings.epochs * (settings.steps_per_epoch or len(self._loader))
        self._gradients = Gradients(learner, self._loader)
        horizons = {"step": self.total_steps, "epoch": settings.epochs, "evaluation": evaluations}
        self.optimization = Optimization(learner, horizons, callbacks.wants("before_update"))
        self.averaging = Averaging(learner.model, settings.average)
        self.sums = Sums()  # the losses of the latest epoch
        self._batches: Iterator[LocalBatch] | None = None
        if context.rank:  # Every rank built the same model from one seed; their dropout must differ.
            rng.seed(rng.derive(settings.seed, "rank", context.rank), context.device)
        self.rng_snapshot = rng.Snapshot.take(context.device)  # the streams, while the trainer is not running

    def step(self, state: TrainerState, epoch: int, multiplier: float) -> None:
        callbacks = self._callbacks
        optimization = self.optimization
        recurrent = self._gradients.recurrent
        if self._batches is None:
            self._batches = self._loader.batches(state.data_pass, state.data_offset, shuffle=True)
        local_batch = next(self._batches)
        callbacks.call("on_batch_start", "train")
        batch_losses = self._gradients.compute(local_batch, optimization.scaler.scale)
        optimization.finish_gradients()
        if callbacks.wants("before_update"):
            callbacks.call("before_update", Update(state.step + 1, self._learner.model, optimization.optimizer))
        closure = self._closure(local_batch, batch_losses) if optimization.needs_closure else None
        optimization.step(multiplier, closure)
        if recurrent:
            recurrent.advance()
        if self.averaging.started:
            self.averaging.update()
        for losses in batch_losses:
            self.sums.add(losses)
        state.step += 1
        state.epoch_steps += 1
        state.samples += local_batch.size
        state.data_offset += local_batch.size
        if state.data_offset >= self._samples_per_pass:
            state.data_pass += 1
            state.data_offset = 0
            self._batches = None
            if recurrent and not self._learner.settings.steps_per_epoch:
                recurrent.state = None
        if callbacks.wants("on_batch_end"):
            callbacks.call(
                "on_batch_end", Step("train", epoch, state.step, local_batch.size, batch_metrics(batch_losses))
            )

    def _closure(self, local_batch: LocalBatch, batch_losses: list[Mapping[str, Mean]]) -> Callable[[], float]:
        """For L-BFGS and its kind. The first call finds the gradient already there."""
        first_call = True

        def closure() -> float:
            nonlocal first_call
            if first_call:
                first_call = False
                return self._gradients.value(batch_losses)
            recomputed = self._gradients.compute(local_batch, self.optimization.scaler.scale)
            self.optimization.finish_gradients()
            return self._gradients.value(recomputed)

        return closure

    def state_dict(self) -> dict[str, Any] | None:
        """Call it on every rank; rank 0 gets a frozen copy, unless a loss was not finite.

        The keys are those of checkpoint format 1, in which "carry" is the recurrent state.
        """
        context = self._learner.context
        recurrent = self._gradients.recurrent
        local_state: dict[str, Any] = {
            "random": self.rng_snapshot.state_dict(),
            "sums": {name: [entry.total, entry.weight] for name, entry in self.sums.on_host().items()},
            "carry": trees.frozen(recurrent.state if recurrent else None, "the recurrent state"),
        }
        rank_states = context.gather(local_state)
        totals = [total for rank_state in rank_states for total, _ in rank_state["sums"].values()]
        if context.rank or not math.isfinite(sum(totals)):  # On a GPU the trainer may not have checked yet.
            return None
        with self.averaging.applied():
            weights = trees.frozen(weights_of(self._learner.model), "model")
        # The ranks' recurrent states are stored as one, so that any number of ranks can resume.
        recurrent_states = []
        for rank_state in rank_states:
            recurrent_state = rank_state.pop("carry")
            if recurrent_state is not None:
                recurrent_states.append(recurrent_state)
        rest = {
            "ranks": rank_states,
            "batch_size": self._loader.batch_size,
            "counts": self._gradients.counts,
            "optimization": self.optimization.state_dict(),
            "averaging": self.averaging.state_dict(),
        }
        joined = trees.concatenated(recurrent_states) if recurrent_states else None
        return {"model": weights, "carry": joined, **trees.frozen(rest)}

    def load_state_dict(self, saved: dict[str, Any], state: TrainerState) -> None:
        """Also moves `state` to where this loader can resume the pass."""
        context = self._learner.context
        load_weights(self._learner.model, saved["model"])
        self.averaging.load_state_dict(saved["averaging"])
        self.optimization.load_state_dict(saved["optimization"])
        self._gradients.counts = dict(saved["counts"])
        self._batches = None

        rank_states = saved["ranks"]
        with rng.fork(rng.derive(self._learner.settings.seed, context.rank, state.step), context.device):
            if len(rank_states) == context.size:
                rng.Snapshot.from_state_dict(rank_states[context.rank]["random"]).restore(context.device)
            self.rng_snapshot = rng.Snapshot.take(context.device)
        self.sums = Sums()
        for rank_state in rank_states[context.rank :: context.size]:
            self.sums.add({name: Mean(*entry) for name, entry in rank_state["sums"].items()})

        if state.data_offset >= self._samples_per_pass:  # The data has shrunk, as a searched fraction of it can.
            state.data_pass += 1
            state.data_offset = 0
        recurrent = self._gradients.recurrent
        if recurrent:
            recurrent.state = None
            batch_size = self._loader.batch_size
            if saved["batch_size"] != batch_size:
                state.data_offset -= state.data_offset % batch_size  # The streams are cut anew.
            elif saved["carry"] is not None:
                low, high = context.rows(batch_size)
                recurrent.state = trees.each(
                    lambda tensor: tensor[low:high].to(context.device, copy=True), saved["carry"]
                )

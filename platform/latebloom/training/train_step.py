"""One optimizer step after another, and the state that they depend on. The loop decides how many to take."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from latebloom.training import rng, trees
from latebloom.training.averaging import Averaging
from latebloom.training.callbacks.base import CallbackList
from latebloom.training.data.loader import LocalBatch
from latebloom.training.events import Step, Update
from latebloom.training.gradients import Gradients, batch_metrics
from latebloom.training.learner import Learner, load_weights, weights_of
from latebloom.training.means import Mean, Sums
from latebloom.training.optimization import Optimization
from latebloom.training.state import TrainerState


class TrainStep:
    def __init__(self, learner: Learner, callback_list: CallbackList, evaluations: int) -> None:
        """`evaluations` is the number that are scheduled after training has begun."""
        self._learner, self._callback_list, settings, context = (
            learner,
            callback_list,
            learner.settings,
            learner.context,
        )
        self._loader = learner.required_loader("train")
        self._samples_per_pass = len(self._loader.dataset)
        self.total_steps = settings.epochs * (settings.steps_per_epoch or len(self._loader))
        self._gradients = Gradients(learner, self._loader)
        horizons = {"step": self.total_steps, "epoch": settings.epochs, "evaluation": evaluations}
        self.optimization = Optimization(learner, horizons, callback_list.wants("before_update"))
        self.averaging = Averaging(learner.model, settings.average)
        self.sums = Sums()  # the losses of the latest epoch
        self._batches: Iterator[LocalBatch] | None = None
        if context.rank:  # Every rank built the same model from one seed; their dropout must differ.
            rng.seed(rng.derive(settings.seed, "rank", context.rank), context.device)
        self.random = rng.Snapshot.take(context.device)  # the streams, while the loop is not running

    def step(self, at: TrainerState, epoch: int, multiplier: float) -> None:
        callback_list, optimization, recurrent = self._callback_list, self.optimization, self._gradients.recurrent
        if self._batches is None:
            self._batches = self._loader.batches(at.data_pass, at.data_offset, shuffle=True)
        share = next(self._batches)
        callback_list.call("on_batch_start", "train")
        seen = self._gradients.compute(share, optimization.scaler.scale)
        optimization.finish_gradients()
        if callback_list.wants("before_update"):
            callback_list.call("before_update", Update(at.step + 1, self._learner.model, optimization.optimizer))
        optimization.step(multiplier, self._closure(share, seen) if optimization.needs_closure else None)
        if recurrent:
            recurrent.advance()
        if self.averaging.started:
            self.averaging.update()
        for losses in seen:
            self.sums.add(losses)
        at.step, at.epoch_steps = at.step + 1, at.epoch_steps + 1
        at.samples, at.data_offset = at.samples + share.size, at.data_offset + share.size
        if at.data_offset >= self._samples_per_pass:
            at.data_pass, at.data_offset, self._batches = at.data_pass + 1, 0, None
            if recurrent and not self._learner.settings.steps_per_epoch:
                recurrent.state = None
        if callback_list.wants("on_batch_end"):
            callback_list.call("on_batch_end", Step("train", epoch, at.step, share.size, batch_metrics(seen)))

    def _closure(self, share: LocalBatch, seen: list[Mapping[str, Mean]]) -> Callable[[], float]:
        """For L-BFGS and its kind. The first call finds the gradient already there."""
        ready = [seen]

        def closure() -> float:
            if ready:
                return self._gradients.value(ready.pop())
            again = self._gradients.compute(share, self.optimization.scaler.scale)
            self.optimization.finish_gradients()
            return self._gradients.value(again)

        return closure

    def state_dict(self) -> dict[str, Any] | None:
        """Call it on every rank; rank 0 gets a frozen copy, unless a loss was not finite."""
        recurrent = self._gradients.recurrent
        own: dict[str, Any] = {
            "random": self.random.state_dict(),
            "sums": {name: [entry.total, entry.weight] for name, entry in self.sums.on_host().items()},
            "carry": trees.frozen(recurrent.state if recurrent else None, "the recurrent state"),
        }
        context = self._learner.context.gather(own)
        totals = [total for rank in context for total, _ in rank["sums"].values()]
        if self._learner.context.rank or not math.isfinite(sum(totals)):  # On a GPU the loop may not have looked yet.
            return None
        with self.averaging.applied():
            weights = trees.frozen(weights_of(self._learner.model), "model")
        carried = [state for rank in context if (state := rank.pop("carry")) is not None]
        rest = {
            "ranks": context,
            "batch_size": self._loader.batch_size,
            "counts": self._gradients.counts,
            "optimization": self.optimization.state_dict(),
            "averaging": self.averaging.state_dict(),
        }
        return {"model": weights, "carry": trees.joined(carried) if carried else None, **trees.frozen(rest)}

    def load_state_dict(self, state: dict[str, Any], at: TrainerState) -> None:
        """Also moves `at` to where this feed can take up the pass."""
        context, recurrent, batch_size = self._learner.context, self._gradients.recurrent, self._loader.batch_size
        load_weights(self._learner.model, state["model"])
        self.averaging.load_state_dict(state["averaging"])
        self.optimization.load_state_dict(state["optimization"])
        self._gradients.counts, self._batches, self.sums = dict(state["counts"]), None, Sums()
        with rng.fork(rng.derive(self._learner.settings.seed, context.rank, at.step), context.device):
            if len(state["ranks"]) == context.size:
                rng.Snapshot.from_state_dict(state["ranks"][context.rank]["random"]).restore(context.device)
            self.random = rng.Snapshot.take(context.device)
        for saved in state["ranks"][context.rank :: context.size]:
            self.sums.add({name: Mean(*entry) for name, entry in saved["sums"].items()})
        if at.data_offset >= self._samples_per_pass:  # The data has shrunk, as a searched fraction of it can.
            at.data_pass, at.data_offset = at.data_pass + 1, 0
        if recurrent:
            recurrent.state = None
            if state["batch_size"] != batch_size:
                at.data_offset -= at.data_offset % batch_size  # The streams are cut anew.
            elif state["carry"] is not None:
                low, high = context.rows(batch_size)
                recurrent.state = trees.each(
                    lambda tensor: tensor[low:high].to(context.device, copy=True), state["carry"]
                )

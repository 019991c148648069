"""One optimizer step after another, and the state that they depend on. The loop decides how many to take."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import randomness, trees
from .averaging import Averaging
from .batches import Share
from .callbacks import Listeners
from .gradients import Gradients, batch_metrics
from .learner import Learner, load_weights, weights_of
from .means import Mean, Sums
from .moments import Step, Update
from .optimization import Optimization
from .position import Position


class Training:
    def __init__(self, learner: Learner, listeners: Listeners, evaluations: int) -> None:
        """`evaluations` is the number that are scheduled after training has begun."""
        self._learner, self._listeners, settings, ranks = learner, listeners, learner.settings, learner.ranks
        self._feed = learner.required_feed("train")
        self._samples_per_pass = len(self._feed.dataset)
        self.total_steps = settings.epochs * (settings.steps_per_epoch or len(self._feed))
        self._gradients = Gradients(learner, self._feed)
        horizons = {"step": self.total_steps, "epoch": settings.epochs, "evaluation": evaluations}
        self.optimization = Optimization(learner, horizons, listeners.want("before_update"))
        self.averaging = Averaging(learner.model, settings.average)
        self.sums = Sums()  # the losses of the latest epoch
        self._shares: Iterator[Share] | None = None
        if ranks.rank:  # Every rank built the same model from one seed; their dropout must differ.
            randomness.seed(randomness.derive(settings.seed, "rank", ranks.rank), ranks.device)
        self.random = randomness.Snapshot.take(ranks.device)  # the streams, while the loop is not running

    def step(self, at: Position, epoch: int, multiplier: float) -> None:
        listeners, optimization, carry = self._listeners, self.optimization, self._gradients.carry
        if self._shares is None:
            self._shares = self._feed.shares(at.lap, at.offset, shuffle=True)
        share = next(self._shares)
        listeners.tell("on_batch_start", "train")
        seen = self._gradients.compute(share, optimization.scaler.scale)
        optimization.finish_gradients()
        if listeners.want("before_update"):
            listeners.tell("before_update", Update(at.step + 1, self._learner.model, optimization.optimizer))
        optimization.step(multiplier, self._closure(share, seen) if optimization.needs_closure else None)
        if carry:
            carry.advance()
        if self.averaging.started:
            self.averaging.update()
        for losses in seen:
            self.sums.add(losses)
        at.step, at.epoch_steps = at.step + 1, at.epoch_steps + 1
        at.samples, at.offset = at.samples + share.size, at.offset + share.size
        if at.offset >= self._samples_per_pass:
            at.lap, at.offset, self._shares = at.lap + 1, 0, None
            if carry and not self._learner.settings.steps_per_epoch:
                carry.state = None
        if listeners.want("on_batch_end"):
            listeners.tell("on_batch_end", Step("train", epoch, at.step, share.size, batch_metrics(seen)))

    def _closure(self, share: Share, seen: list[Mapping[str, Mean]]) -> Callable[[], float]:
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
        carry = self._gradients.carry
        own: dict[str, Any] = {
            "random": self.random.state_dict(),
            "sums": {name: [entry.total, entry.weight] for name, entry in self.sums.on_host().items()},
            "carry": trees.frozen(carry.state if carry else None, "the recurrent state"),
        }
        ranks = self._learner.ranks.gather(own)
        totals = [total for rank in ranks for total, _ in rank["sums"].values()]
        if self._learner.ranks.rank or not math.isfinite(sum(totals)):  # On a GPU the loop may not have looked yet.
            return None
        with self.averaging.applied():
            weights = trees.frozen(weights_of(self._learner.model), "model")
        carried = [state for rank in ranks if (state := rank.pop("carry")) is not None]
        rest = {
            "ranks": ranks,
            "batch_size": self._feed.batch_size,
            "counts": self._gradients.counts,
            "optimization": self.optimization.state_dict(),
            "averaging": self.averaging.state_dict(),
        }
        return {"model": weights, "carry": trees.joined(carried) if carried else None, **trees.frozen(rest)}

    def load_state_dict(self, state: dict[str, Any], at: Position) -> None:
        """Also moves `at` to where this feed can take up the pass."""
        ranks, carry, batch_size = self._learner.ranks, self._gradients.carry, self._feed.batch_size
        load_weights(self._learner.model, state["model"])
        self.averaging.load_state_dict(state["averaging"])
        self.optimization.load_state_dict(state["optimization"])
        self._gradients.counts, self._shares, self.sums = dict(state["counts"]), None, Sums()
        with randomness.apart(randomness.derive(self._learner.settings.seed, ranks.rank, at.step), ranks.device):
            if len(state["ranks"]) == ranks.size:
                randomness.Snapshot.from_state_dict(state["ranks"][ranks.rank]["random"]).restore(ranks.device)
            self.random = randomness.Snapshot.take(ranks.device)
        for saved in state["ranks"][ranks.rank :: ranks.size]:
            self.sums.add({name: Mean(*entry) for name, entry in saved["sums"].items()})
        if at.offset >= self._samples_per_pass:  # The data has shrunk, as a searched fraction of it can.
            at.lap, at.offset = at.lap + 1, 0
        if carry:
            carry.state = None
            if state["batch_size"] != batch_size:
                at.offset -= at.offset % batch_size  # The streams are cut anew.
            elif state["carry"] is not None:
                low, high = ranks.rows(batch_size)
                carry.state = trees.each(lambda tensor: tensor[low:high].to(ranks.device, copy=True), state["carry"])

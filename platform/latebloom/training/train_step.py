"""One optimizer step after another, and the state that they depend on. The trainer decides how many to take."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from latebloom.config.loop_settings import Goal
from latebloom.training import rng, trees
from latebloom.training.averaging import Averaging
from latebloom.training.callbacks.base import CallbackList
from latebloom.training.data.cursor import Cursor
from latebloom.training.data.lengths import total_steps
from latebloom.training.data.source import LocalBatch
from latebloom.training.evaluated_weights import EvaluatedWeights
from latebloom.training.events import Step, Update
from latebloom.training.gradients import Gradients, batch_metrics
from latebloom.training.learner import Learner, put_back, writable
from latebloom.training.means import Mean, Sums
from latebloom.training.model_changes import ModelChanges, affects_outputs
from latebloom.training.optimization import Optimization
from latebloom.training.state import TrainerState
from latebloom.training.weight_copies import WeightCopier
from latebloom.training.weights import BUILD_IT_IN, are_same_weights, changes_in, listed, load_tensors, weights_of

_EVENTS_BETWEEN_STEPS = ("on_batch_start", "before_update", "on_batch_end", "after_checkpoint")


class TrainStep:
    def __init__(self, learner: Learner, goal: Goal, callbacks: CallbackList, evaluations: int) -> None:
        """`evaluations` is the number that are scheduled after training has begun."""
        settings = learner.settings
        context = learner.context
        self._learner = learner
        self._callbacks = callbacks
        self._loader = learner.required_loader("train")
        self.cursor = Cursor(self._loader)
        self.total_steps = total_steps(learner.task, settings, self._loader)
        self._gradients = Gradients(learner, self._loader)
        horizons = {"step": self.total_steps, "epoch": settings.epochs, "evaluation": evaluations}
        self.optimization = Optimization(learner, goal, horizons)
        self.averaging = Averaging(learner.model, settings.average)
        self.evaluated = EvaluatedWeights(learner, self.optimization, self.averaging)
        self._copier = WeightCopier(learner)
        self._changes = ModelChanges(learner.model, self.optimization.optimizer)
        self._may_change_each_step = callbacks.may_change_model_in(*_EVENTS_BETWEEN_STEPS)
        self._is_first_step = True  # of a pass, so that other events have come since the last
        self._phases_run: set[str] = set()
        self._parts_settled = TrainerState()  # from where on the model's parts have been as they are
        # Empty after a checkpoint of the first release, which leaves it to the callbacks to set things up again.
        self._loaded_changes: dict[str, Any] | None = None
        self._is_just_loaded = False
        self._scored: dict[str, Tensor] | None = None  # until the next step, where a callback could change them
        self.sums = Sums()  # the losses of the latest epoch
        if context.rank:  # Every rank built the same model from one seed; their dropout must differ.
            rng.seed(rng.derive(settings.seed, "rank", context.rank), context.device)
        self.rng_snapshot = rng.Snapshot.take(context.device)  # the streams, while the trainer is not running

    def start_run(self, state: TrainerState) -> None:
        """`on_fit_start` has been called by now. At a resume, it must not take the model back to how it began."""
        if self._is_just_loaded and self._loaded_changes:
            self._changes.load_state_dict(self._loaded_changes)
        self._is_just_loaded = False
        if not state.step:
            self.note_parts(state)

    def start_pass(self, state: TrainerState) -> None:
        """Before an epoch's steps, or before the rest of them."""
        if not state.epoch_steps:
            self.sums = Sums()
            self._learner.train_mode()
        self.optimization.set_mode("train")
        self._follow_parameters()
        self._is_first_step = True

    def _follow_parameters(self) -> None:
        if self._gradients.follow_parameters():
            self.averaging.follow_parameters()

    def prepare_evaluation(self, step: int, heartbeat: Callable[[], object] = lambda: None) -> None:
        """Call it on every rank. Each may have drawn the weights of a new layer by itself."""
        if self._callbacks.may_change_model:
            self._follow_parameters()
        self.evaluated.prepare(step, heartbeat)

    def running_model(self, phase: str) -> AbstractContextManager[None]:
        """Around forward calls. The first of each phase show what the model changes by itself."""
        if phase in self._phases_run or not self._callbacks.may_change_model:
            return nullcontext()
        self._phases_run.add(phase)
        return self._changes.by_the_model()

    def note_parts(self, state: TrainerState) -> None:
        """The more often this is called, the sooner a replay can end."""
        if self._callbacks.may_change_model and self._changes.have_parts_changed():
            self._parts_settled = TrainerState.from_state_dict(state.state_dict())

    def changed_parts(self) -> list[str]:
        return self._changes.state_dict()["parts"]

    @contextmanager
    def undoing_changes(self, keep_callbacks: bool = False) -> Iterator[None]:
        """Around events that only a pause brings about. What a callback does at each epoch must not be done twice."""
        if not (self._callbacks.may_change_model and self._loaded_changes != {}):
            yield
            return
        model = self._learner.model
        self.optimization.set_mode("train")
        changes = self._changes.state_dict()
        callbacks = trees.frozen(self._callbacks.state_dict())
        tensors = [(tensor, tensor.detach().clone()) for tensor in writable([*model.parameters(), *model.buffers()])]
        groups = [(group, dict(group)) for group in self.optimization.optimizer.param_groups]
        with rng.fork(device=self._learner.context.device):
            yield
        if self.changed_parts() != changes["parts"]:
            return  # The rest belongs with something that cannot be undone.
        self.optimization.set_mode("train")
        if not keep_callbacks:
            self._callbacks.load_state_dict(callbacks)
        self._changes.load_state_dict(changes)
        for group, options in groups:
            group.update(options)
        for tensor, before in tensors:
            put_back(tensor, before)

    def step(self, state: TrainerState, epoch: int, multiplier: float) -> None:
        callbacks = self._callbacks
        optimization = self.optimization
        recurrent = self._gradients.recurrent
        local_batch = self.cursor.next(state)
        self._scored = None
        callbacks.call("on_batch_start", "train")
        if self._may_change_each_step or (self._is_first_step and callbacks.may_change_model):
            self._is_first_step = False
            self._follow_parameters()
            with self.running_model("train"):
                batch_losses = self._gradients.compute(local_batch, optimization.scaler.scale)
        else:
            batch_losses = self._gradients.compute(local_batch, optimization.scaler.scale)
        optimization.finish_gradients()
        if callbacks.wants("before_update"):
            callbacks.call("before_update", Update(state.step + 1, self._learner.model, optimization.optimizer))
        closure = self._closure(local_batch, batch_losses) if optimization.needs_closure else None
        optimization.step(multiplier, closure)
        if recurrent:
            recurrent.advance()
        if self.averaging.started:
            if self._may_change_each_step:
                self._follow_parameters()
            self.averaging.update()
        for losses in batch_losses:
            self.sums.add(losses)
        state.step += 1
        state.epoch_steps += 1
        state.samples += local_batch.size
        ends_pass = self.cursor.advance(state, local_batch.size)
        if ends_pass and recurrent and not self._learner.settings.steps_per_epoch:
            recurrent.state = None
        if callbacks.wants("on_batch_end"):
            callbacks.call(
                "on_batch_end", Step("train", epoch, state.step, local_batch.size, batch_metrics(batch_losses))
            )

    def step_unrecorded(self, local_batch: LocalBatch) -> Mapping[str, Mean]:
        """To compare a stack with: it changes the model and the optimizer's state, and nothing else."""
        (losses,) = self._gradients.compute(local_batch, self.optimization.scaler.scale)
        self.optimization.finish_gradients()
        self.optimization.update()
        return losses

    def note_steps(self, state: TrainerState, count: int, losses: Mapping[str, Mean]) -> None:
        """A stack has taken them."""
        self._scored = None
        self.sums.add(losses)
        state.step += count
        state.epoch_steps += count

    def _closure(self, local_batch: LocalBatch, batch_losses: list[Mapping[str, Mean]]) -> Callable[[], float]:
        """For L-BFGS and its kind. The first call finds the gradient already there, unless the weights have moved."""
        first_call = True
        weights = [] if isinstance(self.optimization.optimizer, torch.optim.LBFGS) else self.optimization.parameters()
        before = [weight.detach().clone() for weight in weights]

        def closure() -> float:
            nonlocal first_call
            is_unmoved = first_call and all(map(torch.equal, weights, before))
            first_call = False
            if is_unmoved:
                return self._gradients.value(batch_losses)
            recomputed = self._gradients.compute(local_batch, self.optimization.scaler.scale)
            self.optimization.finish_gradients()
            return self._gradients.value(recomputed)

        return closure

    def weights(self, changes: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
        """A frozen copy of the evaluated weights, with what else callbacks have changed in the model."""
        with self.evaluated.applied():
            return self._present_weights(changes)

    def note_scored_weights(self) -> None:
        """Call it while the model holds the evaluated weights, just before they are scored."""
        events = ("on_eval_start", "on_eval_end", "on_evaluation", "on_epoch_end")
        if self._learner.context.holds_state and self._callbacks.may_change_model_in(*events):
            self._scored = self._present_weights()

    def scored_weights(self) -> dict[str, Tensor]:
        """Those of the evaluation just made, whatever a callback has done to the model since."""
        return self.weights() if self._scored is None else self._scored

    def _present_weights(self, changes: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
        values, parts = {}, []
        if self._callbacks.may_change_model:
            changes = changes or self._changes.state_dict()
            values, parts = changes["values"], list(filter(affects_outputs, changes["parts"]))
        return self._copier.copy(weights_of(self._learner.model, values, parts))

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Once training is over: put `weights()` from earlier into the model, which must have the same parts."""
        load_tensors(self._learner.model, weights)
        if self._callbacks.may_change_model:
            self._changes.load_values(changes_in(weights)["values"])

    def _saved_changes(self, state: TrainerState) -> dict[str, Any] | None:
        changes = self._changes.state_dict()
        if not self._callbacks.may_change_model:
            # The model has done this by itself. Its values may well describe its parts, as those of a cache do.
            is_worth_keeping = (changes["values"] or changes["trainable"]) and not changes["parts"]
            return changes if is_worth_keeping else None
        self.note_parts(state)
        if changes["parts"]:
            changes["settled"] = self._parts_settled.state_dict()
        return changes

    def _warn_of_parts(self, changes: dict[str, Any] | None, weights: dict[str, Tensor]) -> None:
        if changes and changes["parts"] and self._parts_settled.step:
            self._learner.warn(
                "replayed_parts",
                f"A callback has changed {listed(changes['parts'])}. To get that back, a resume first trains again "
                f"from the start until it has changed, and callbacks see those steps again. {BUILD_IT_IN}",
            )
        if lost := changes_in(weights).get("plan", {}).get("lost"):
            self._learner.warn(
                "lost_parts",
                f"A callback has changed {listed(lost)}, which a checkpoint cannot hold, so a model that is loaded, "
                f"tested or exported from one lacks it. If that alters its outputs: {BUILD_IT_IN}",
            )

    def state_dict(self, state: TrainerState) -> dict[str, Any] | None:
        """Call it on every rank; those that hold state get a frozen copy, unless a loss was not finite.

        The keys are part of the checkpoint format, in which "carry" is the recurrent state.
        """
        context = self._learner.context
        recurrent = self._gradients.recurrent
        local_state: dict[str, Any] = {
            "random": self.rng_snapshot.state_dict(),
            "sums": {name: [entry.total, entry.weight] for name, entry in self.sums.on_host().items()},
            "carry": trees.frozen(recurrent.state if recurrent else None, "the recurrent state"),
            **self.cursor.state_dict(state),
        }
        if changes := self._saved_changes(state):
            local_state["changes"] = changes
        self.prepare_evaluation(state.step)
        rank_states = context.gather(local_state)
        totals = [total for rank_state in rank_states for total, _ in rank_state["sums"].values()]
        if not context.holds_state or not math.isfinite(sum(totals)):  # On a GPU the trainer may not have checked yet.
            return None
        weights = self.weights(changes)
        self._warn_of_parts(changes, weights)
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
            "averaging": self.evaluated.state_dict(),
        }
        joined = trees.concatenated(recurrent_states) if recurrent_states else None
        rest = trees.frozen(self._learner.parallelism.as_saved(rest), may_lag=True)
        saved = {"model": weights, "carry": joined, **rest}
        if self._scored is not None and context.any_holder(not are_same_weights(self._scored, weights)):
            saved |= {"model": self._scored, "changed_model": weights}
        return saved

    def own_changes(self, saved: dict[str, Any]) -> dict[str, Any]:
        """What a checkpoint says of this rank's model. Empty if it says nothing."""
        context = self._learner.context
        rank = context.rank if len(saved["ranks"]) == context.size else 0
        return saved["ranks"][rank].get("changes", {})

    def _load_model(self, saved: dict[str, Any], state: TrainerState) -> None:
        with self._changes.by_the_model():
            load_tensors(self._learner.model, self._learner.spread_weights(saved.get("changed_model", saved["model"])))
        self._scored = saved["model"] if "changed_model" in saved else None
        self.evaluated.load_state_dict(saved["averaging"], state.step)
        self._learner.train_mode()
        changes = self.own_changes(saved)
        self._loaded_changes = changes
        self._is_just_loaded = True
        if changes:
            self._changes.load_state_dict(changes)
        if "settled" in changes:
            self._changes.have_parts_changed()
            self._parts_settled = TrainerState.from_state_dict(changes["settled"])

    def load_state_dict(self, saved: dict[str, Any], state: TrainerState) -> None:
        """Also moves `state` to where this loader can resume the pass."""
        context = self._learner.context
        self.optimization.set_mode("train")  # as it was when saved; switching afterwards would move the weights
        self._load_model(saved, state)
        self.optimization.load_state_dict(saved["optimization"])
        self._gradients.counts = dict(saved["counts"])

        rank_states = saved["ranks"]
        with rng.fork(rng.derive(self._learner.settings.seed, context.rank, state.step), context.device):
            if len(rank_states) == context.size:
                rng.Snapshot.from_state_dict(rank_states[context.rank]["random"]).restore(context.device)
            self.rng_snapshot = rng.Snapshot.take(context.device)
        self.sums = Sums()
        for rank_state in rank_states[context.rank :: context.size]:
            self.sums.add({name: Mean(*entry) for name, entry in rank_state["sums"].items()})

        self.cursor.load_state_dict(rank_states, state)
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

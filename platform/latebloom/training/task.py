"""What a user writes: a model, its data and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from latebloom.config.params import parameters
from latebloom.errors import InputError
from latebloom.training import rng
from latebloom.training.batches import collated
from latebloom.training.blocks import default_blocks
from latebloom.training.callbacks.base import Callback
from latebloom.training.evaluator import Evaluator
from latebloom.training.means import Mean


class Task(ABC):
    """Lives as long as its worker and serves trial after trial, so load data once and keep no trial's state."""

    Params: ClassVar[Any] = None
    """Optionally a subclass of `lb.Params`, which `hp` is then an instance of."""

    scheduler_interval: ClassVar[Literal["step", "epoch", "evaluation"]] = "step"

    hp: Any
    """The current trial's parameters, for the methods that are not passed them."""

    @abstractmethod
    def model(self, hp: Any) -> nn.Module:
        """A new, untrained model."""

    @abstractmethod
    def data(self, split: str, hp: Any) -> Any:
        """The `train`, `val` or `test` samples, or None.

        They are a dataset with `__len__` and `__getitem__` (wrap it in `lb.Streams` to keep its order), an
        `IterableDataset`, or a Ray Data `Dataset`.
        """

    @abstractmethod
    def losses(self, output: Any, batch: Any) -> Mapping[str, Mean]:
        """Named `lb.mean`s, whose weighted sum is minimised. Free of side effects."""

    def scores(self, output: Any, batch: Any) -> Mapping[str, Mean]:
        """What an evaluation reports. Free of side effects."""
        return self.losses(output, batch)

    def forward(self, model: Any, batch: Any) -> Any:
        if not isinstance(batch, (list, tuple)):
            raise InputError(
                f"a batch is a {type(batch).__name__}, and the default forward call is model(batch[0]). "
                f"Make each sample a tuple, or define forward(self, model, batch) in {type(self).__name__}."
            )
        return model(batch[0])

    def forward_stream(self, model: Any, batch: Any, state: Any) -> tuple[Any, Any]:
        """The forward call for `lb.Streams` data, which returns the output and the next state.

        State is tensors, alone or in tuples, lists and dicts, whose first axis is the batch's. It starts as None.
        """
        return self.forward(model, batch), None

    def model_blocks(self, model: Any) -> Sequence[nn.Module]:
        """The parts that sharding gathers, and activation checkpointing computes again, one at a time."""
        return default_blocks(model)

    def init_meta_module(self, name: str, module: Any, hp: Any) -> None:
        """For a model built on the meta device: set this module's own parameters and buffers, in place."""
        raise NotImplementedError

    def collate(self, samples: list[Any]) -> Any:
        return collated(samples)

    def sample_weights(self, hp: Any) -> Any:
        """A number for each train sample, in proportion to which training draws it, with replacement. Or None."""
        return None

    def derived_params(self, hp: Any) -> Mapping[str, Any]:
        """Parameters that follow from others or from the data. They replace those in `hp`."""
        return {}

    def optimizer(self, model: Any, hp: Any) -> torch.optim.Optimizer:
        fused = all(parameter.is_floating_point() for parameter in model.parameters())
        return torch.optim.AdamW(model.parameters(), lr=hp.lr, weight_decay=hp.weight_decay, fused=fused)

    def scheduler(self, optimizer: torch.optim.Optimizer, hp: Any, steps: int) -> Any:
        """A `torch.optim` scheduler or None. Up to the horizon it is stepped `steps` times, by `scheduler_interval`."""
        return None

    def loss_weights(self, hp: Any) -> Mapping[str, float]:
        """The weight of each named loss; 1 for those not listed."""
        return {}

    def derived_metrics(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """Metrics computed from a whole split's pooled scores, such as a ratio of two."""
        return {}

    def baselines(self, hp: Any) -> Mapping[str, Callable[[Any], Any]]:
        """Named functions from a batch to an output that `scores` accepts, made without the model."""
        return {}

    def evaluate(self, model: Any, split: str, evaluator: Evaluator) -> Mapping[str, float]:
        """Score `train`, `val` or `test`. Runs on every rank, in eval mode; changes to the weights are undone."""
        return evaluator.score(split)

    def callbacks(self, hp: Any) -> Sequence[Callback]:
        """New callbacks for one trial."""
        return ()


def overrides(task: Task, method: str) -> bool:
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)


def set_params(task: Task, params: Mapping[str, Any], device: torch.device) -> Any:
    """Make these the task's `hp`, with those that it derives, and return that."""
    task.hp = parameters(task.Params, params)
    with rng.fork(0, device):
        if derived := task.derived_params(task.hp):
            task.hp = parameters(task.Params, {**params, **derived})
    return task.hp

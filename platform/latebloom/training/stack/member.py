"""One trial, as a stack sees it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from latebloom.training.learner import Learner
from latebloom.training.stack.fingerprint import Fingerprint
from latebloom.training.train_step import TrainStep
from latebloom.training.trainer import Trainer


@dataclass(eq=False)
class Member:
    """All trials share one task object, so `enter` makes it this one's before any of the user's code runs for it."""

    trainer: Trainer
    name: str
    number: int  # It is another each time that a trial is opened.
    enter: Callable[[], None]
    own_state: Callable[[], Mapping[str, tuple[dict[Any, Any], Any, Any]]]
    """By name: where the task keeps something of this trial's, as a dict and a key, and the value."""

    obstacle: str | None = None  # why it trains alone
    layout: list[list[tuple[int, bool]]] | None = None  # of its optimizer, when it last took a step alone
    fingerprint: Fingerprint | None = None
    kind: Hashable = None  # equal for members that have the same fingerprint and the same groups in their optimizers
    is_checked: bool = False  # whether a stack's step has been seen to equal its own, since the fingerprint was taken
    are_scores_checked: bool = False
    trained: list[list[Tensor]] = field(default_factory=list)  # by optimizer group: the weights that get a gradient
    tensors: dict[str, Tensor] = field(default_factory=dict)  # its parameters and buffers
    data_names: dict[str, Hashable] = field(default_factory=dict)  # by split; equal for equal samples

    @property
    def learner(self) -> Learner:
        return self.trainer.learner

    @property
    def model(self) -> nn.Module:
        return self.trainer.learner.model

    @property
    def train_step(self) -> TrainStep:
        return self.trainer.train_step

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.train_step.optimization.optimizer.param_groups

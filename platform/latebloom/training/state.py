"""How far a trial has come. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any

from latebloom.config.best import Best


@dataclass
class TrainerState:
    epoch: int = 0  # epochs that are over: trained and, if it was due, evaluated
    step: int = 0
    samples: int = 0
    epoch_steps: int = 0  # taken in the epoch under way
    epoch_trained: bool = False  # that epoch's training is over and its evaluation is not
    cut_short: bool = False  # the trial ended before the steps of its last epoch did
    data_pass: int = 0  # whole passes over the training data
    data_offset: int = 0  # samples into the pass under way
    evaluated_epoch: int = -1
    evaluated_step: int = 0
    evaluated_seconds: float = 0.0
    seconds: float = 0.0
    training_seconds: float = 0.0  # since the last evaluation
    best: Best = field(default_factory=Best)  # counted in epochs
    metrics: dict[str, float] = field(default_factory=dict)  # of the last evaluation
    rules_pending: bool = False  # the horizon kept the rules from acting on the last evaluation

    def state_dict(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format, whatever the fields are called."""
        return {
            "epoch": self.epoch,
            "step": self.step,
            "samples": self.samples,
            "epoch_steps": self.epoch_steps,
            "trained": self.epoch_trained,
            "cut_short": self.cut_short,
            "lap": self.data_pass,
            "offset": self.data_offset,
            "evaluated_epoch": self.evaluated_epoch,
            "evaluated_step": self.evaluated_step,
            "evaluated_seconds": self.evaluated_seconds,
            "seconds": self.seconds,
            "training_seconds": self.training_seconds,
            "best": self.best.value,
            "best_epoch": self.best.at,
            "metrics": self.metrics,
            "undecided": self.rules_pending,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "TrainerState":
        return cls(
            epoch=state["epoch"],
            step=state["step"],
            samples=state["samples"],
            epoch_steps=state["epoch_steps"],
            epoch_trained=state["trained"],
            cut_short=state["cut_short"],
            data_pass=state["lap"],
            data_offset=state["offset"],
            evaluated_epoch=state["evaluated_epoch"],
            evaluated_step=state["evaluated_step"],
            evaluated_seconds=state["evaluated_seconds"],
            seconds=state["seconds"],
            training_seconds=state["training_seconds"],
            best=Best(state["best"], state["best_epoch"]),
            metrics=state["metrics"],
            rules_pending=state["undecided"],
        )

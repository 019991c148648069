"""How far a trial has come. Imports no torch."""

import math
from dataclasses import dataclass, field


@dataclass
class TrainerState:
    epoch: int = 0  # epochs that are over: trained and, if it was due, evaluated
    step: int = 0
    samples: int = 0
    epoch_steps: int = 0  # taken in the epoch under way
    trained: bool = False  # that epoch's training is over and its evaluation is not
    cut_short: bool = False  # the trial ended before the steps of its last epoch did
    lap: int = 0  # passes over the data
    offset: int = 0  # samples into the pass
    evaluated_epoch: int = -1
    evaluated_step: int = 0
    evaluated_seconds: float = 0.0
    seconds: float = 0.0
    training_seconds: float = 0.0  # since the last evaluation
    best: float = math.inf  # signed, so that lower is better
    best_epoch: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # of the last evaluation
    undecided: bool = False  # the horizon kept the rules from acting on the last evaluation

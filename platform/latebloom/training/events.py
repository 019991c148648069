"""The small, complete values that the loop yields and that callbacks receive. Imports no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

PassReason = Literal["data_exhausted", "step_limit", "max_steps", "stop_requested"]


@dataclass(frozen=True)
class Start:
    """Training starts or resumes after `epoch` whole epochs. `folder` is the trial's, if it has a local one."""

    epoch: int
    step: int
    epochs: int
    metric: str | None
    rank: int
    folder: Path | None
    model: Any = field(default=None, repr=False)
    optimizer: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class Step:
    """One batch, and in phase `train` one optimizer step. `metrics` are over this rank's part of the batch."""

    phase: str  # train, val, full_train or test
    epoch: int
    step: int
    samples: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Update:
    """The optimizer is about to take step number `step`. Gradients are whole, unscaled and clipped."""

    step: int
    model: Any
    optimizer: Any


@dataclass(frozen=True)
class Pass:
    phase: str
    epoch: int
    steps: int
    reason: PassReason


@dataclass(frozen=True)
class Evaluation:
    epoch: int
    step: int
    samples: int  # trained on so far
    seconds: float  # since the last evaluation
    metrics: dict[str, float]
    is_best: bool


@dataclass(frozen=True)
class Saved:
    epoch: int
    step: int
    path: str


@dataclass(frozen=True)
class Ending:
    reason: str
    detail: str

    def state_dict(self) -> dict[str, str]:
        """The keys are part of the checkpoint format."""
        return {"reason": self.reason, "detail": self.detail}

    @classmethod
    def from_state_dict(cls, state: dict[str, str]) -> "Ending":
        return cls(reason=state["reason"], detail=state["detail"])

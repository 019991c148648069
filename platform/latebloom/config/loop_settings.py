"""The keys under `loop:` in a sweep file, which are also the keywords of `fit`. Imports no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from latebloom.config.differences import flattened
from latebloom.config.direction import known_mode
from latebloom.config.validation import Checked, Count, Number, Positive, Whole, check
from latebloom.errors import SettingError

MAX_EPOCHS = 10_000_000

CHANGEABLE = (
    "loop.epochs",
    "loop.checkpoint_seconds",
    "loop.save_frozen",
    "loop.loader_workers",
    "loop.compile",
    "loop.activation_checkpointing",
    "loop.activations",
)
"""The settings that may differ when training resumes, because earlier results stay comparable."""


class Segment(Checked):
    """A stretch of the learning-rate schedule. `start` and `end` multiply the optimizer's own rate."""

    kind: Literal["constant", "linear", "cosine", "exponential", "inverse_sqrt"]
    steps: Whole | None = None
    start: Annotated[Number, Field(ge=0)] | None = None
    end: Annotated[Number, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.kind == "exponential" and not (self.end and self.start != 0):
            raise ValueError("an exponential segment needs start and end above 0. Try end: 0.01.")
        if self.kind in ("constant", "inverse_sqrt") and self.end is not None:
            raise ValueError(f"a {self.kind} segment has no end. Remove it, or use start.")
        return self


class StopRules(Checked):
    target: Number | None = None
    patience: Count | None = None
    patience_ramp: Whole | None = None
    min_rate: Annotated[Number, Field(ge=0)] | None = None
    give_up_beyond: list[Number] | None = None

    @model_validator(mode="after")
    def _check_patience(self) -> Self:
        for key in ("min_rate", "give_up_beyond", "patience_ramp"):
            if getattr(self, key) and self.patience is None:
                raise ValueError(f"{key} works over a window of evaluations. Set patience too.")
        return self


class RateDrop(Checked):
    factor: Annotated[Number, Field(gt=0, le=1)] = 0.1
    after: Whole | None = None
    at_latest: Whole | None = None


class Average(Checked):
    kind: Literal["mean", "ema"] = "mean"
    decay: Annotated[Number, Field(gt=0, lt=1)] = 0.999
    after: Whole | None = None
    at_latest: Whole | None = None


class MaxBatches(Checked):
    val: Count | None = None
    full_train: Count | None = None
    test: Count | None = None


class Activations(Checked):
    modules: list[str] = Field(default_factory=list)
    split: Literal["val", "train"] = "val"


def _with_dotted_keys(widths: Any) -> Any:
    """A sweep file reads `net.width` as a nested key."""
    return flattened(widths) if isinstance(widths, Mapping) else widths


class LoopSettings(Checked):
    epochs: Annotated[Count, Field(le=MAX_EPOCHS)]
    steps_per_epoch: Count | None = None
    max_steps: Count | None = None
    max_seconds: Positive | None = None
    seed: Annotated[Whole, Field(lt=2**32)] = 0

    micro_batch_size: Count | None = None
    training_samples: Count = 1
    clip_norm: Positive | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: bool = False
    activation_checkpointing: bool = False
    loader_workers: Whole = 0
    drop_last: bool = False
    schedule: list[Segment] = Field(default_factory=list)
    lr_drop: RateDrop | None = None
    average: Average | None = None
    stop: StopRules | None = None
    mup: Annotated[dict[str, Count] | None, BeforeValidator(_with_dotted_keys)] = None  # each width's base value

    eval_at_start: bool = False
    eval_every: Count = 1
    eval_growth: Annotated[Number, Field(ge=1)] = 1.0
    eval_batch_size: Count | None = None
    full_train: bool = True
    max_batches: MaxBatches = MaxBatches()

    checkpoint_seconds: Positive = 600.0
    save_frozen: bool = True
    activations: Activations | None = None

    @model_validator(mode="after")
    def _check_segment_lengths(self) -> Self:
        if any(segment.steps is None for segment in self.schedule[:-1]):
            raise ValueError("only the last segment of schedule takes the rest. Give the others their steps.")
        return self


_OWN_LOOP_KEYS = ("epochs", "seed", "stop", "max_seconds", "checkpoint_seconds")


def check_own_loop(loop: Mapping[str, Any]) -> LoopSettings:
    """For a function or a script, which has a loop of its own."""
    settings = check(LoopSettings, {"epochs": 1, **loop}, "loop")
    for key in loop:
        if key not in _OWN_LOOP_KEYS:
            raise SettingError(
                f"loop.{key}",
                "sets latebloom's own loop, which only an lb.Task uses. Put it under params for your code to read. "
                f"Here, loop takes {', '.join(_OWN_LOOP_KEYS)}.",
            )
    return settings


class _Unstated(str):
    pass


UNSTATED_MODE: Any = _Unstated("min")
"""The default of `mode`, which can be told from a "min" that the caller wrote."""


class Goal(Checked):
    """The metric that makes a checkpoint the best and drives the rules. None takes a loss that the task reports."""

    metric: str | None = None
    mode: Literal["min", "max"] = "min"

    @property
    def sign(self) -> int:
        """Multiplies a value so that lower is better."""
        return 1 if self.mode == "min" else -1

    @property
    def also_needs(self) -> list[str]:
        """The other metrics that every evaluation must have."""
        return []

    def with_size(self, metrics: dict[str, float], parameters: int | None) -> dict[str, float]:
        """With the model's size among them, if the goal asks about that."""
        return metrics

    def check_size(self, parameters: int) -> None:
        """Raises `RuledOut` for a model that could never count."""

    def counts(self, metrics: Mapping[str, float]) -> bool:
        """Whether an evaluation may be the best."""
        return True

    @model_validator(mode="before")
    @classmethod
    def _infer_mode(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("mode", UNSTATED_MODE), _Unstated):
            return {**given, "mode": known_mode(str(given.get("metric"))) or "min"}
        return given

    def inference_note(self, given_mode: str) -> str | None:
        """What to tell a caller who left the mode to the metric's name."""
        if given_mode == self.mode:
            return None
        return f'{self.metric} is maximised, as its name implies. Pass mode="min" if lower is better.'

    @model_validator(mode="after")
    def _check_not_test(self) -> Self:
        if self.metric and self.metric.startswith("test/"):
            raise ValueError(f"the test split never steers a search. Try val/{self.metric.removeprefix('test/')}.")
        return self

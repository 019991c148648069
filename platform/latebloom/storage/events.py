"""The events that make up a sweep's record, and their form as JSON. Building one checks its fields."""

import dataclasses
import json
from dataclasses import field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator
from pydantic.dataclasses import dataclass

from latebloom.errors import encodable


def _without_surrogates(value: Any) -> Any:
    return encodable(value) if isinstance(value, str) else value


Prose = Annotated[str, BeforeValidator(_without_surrogates)]  # An error may name a file that is not UTF-8.
Text = Annotated[Prose, BeforeValidator(str)]  # A callback or a user's Tuner may give any value as a reason.
Outcome = Literal["finished", "interrupted", "failed"]
Origin = Literal["sampler", "first", "earlier", "added", "confirm", "tune"]
Pausing = Literal["checkpoint", "restart", "none"]  # "none" is for trials that have just one result


class PassSummary(NamedTuple):
    """Passes over a split in consecutive epochs, which took as many steps and ended for the same reason."""

    phase: str
    first_epoch: int
    last_epoch: int
    steps: int
    reason: Prose


class LoggedMetric(NamedTuple):
    name: str
    value: float
    step: int


@dataclass(frozen=True, kw_only=True)
class RecordedTask:
    """How to import the task, and the text of its modules by path from `root`. Empty for a user's own Tuner."""

    module: str = ""
    qualname: str = ""
    root: str = ""
    home: str = ""
    sources: dict[str, str] = field(default_factory=dict)
    hashes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Environment:
    arguments: list[str] = field(default_factory=list)  # the sweep and its overrides, as typed
    options: list[str] = field(default_factory=list)  # --tracking-uri and --address, if given, without passwords
    git: str | None = None
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Event:
    time: float = 0.0  # Unix time. The journal sets it, so all of a record's times come from the driver's clock.


@dataclass(frozen=True, kw_only=True, slots=True)
class TrialEvent(Event):
    trial: str


@dataclass(frozen=True, kw_only=True, slots=True)
class SweepOpened(Event):
    """A run of the sweep begins. A new `id` discards the trials so far."""

    id: str
    sweep: dict[str, Any]
    task: RecordedTask
    environment: Environment


@dataclass(frozen=True, kw_only=True, slots=True)
class SweepClosed(Event):
    status: Outcome
    detail: Prose
    findings: Prose | None
    paused: dict[str, Prose]  # why each paused trial waits


@dataclass(frozen=True, kw_only=True, slots=True)
class FindingsUpdated(Event):
    """What the scheduler has learnt about trusting early results."""

    findings: Prose | None


@dataclass(frozen=True, kw_only=True, slots=True)
class PausingFound(Event):
    """How the trials of a function or a command go on after a pause. Only running one shows it."""

    pausing: Pausing


@dataclass(frozen=True, kw_only=True, slots=True)
class PauseMeasured(Event):
    """What it costs to pause a trial and go on with it later, as far as the search has seen."""

    seconds: float  # 0 where it is too little to count
    epoch_seconds: float  # of training, on average

    @property
    def epochs(self) -> float:
        return self.seconds / self.epoch_seconds


@dataclass(frozen=True, kw_only=True, slots=True)
class SourcesFound(Event):
    """The text of modules that no import statement names, as with `importlib.import_module`, by path from the root."""

    sources: dict[str, str]


@dataclass(frozen=True, kw_only=True, slots=True)
class WarningRaised(Event):
    """Something that may make the results wrong. The verdict repeats the latest of each topic."""

    topic: Prose
    text: Prose


@dataclass(frozen=True, kw_only=True, slots=True)
class EarlierSweepRead(Event):
    """What a sweep in `search.learn_from` had found, so that a resume does not depend on it."""

    source: str  # as the sweep file names it
    metric: str  # that its trials are ranked by
    trials: int  # that had a result, of which `points` may be a selection
    points: list[dict[str, Any]]  # the best first
    ranks: list[float]  # one for each point, from 0 for the best to 1 for a failure


@dataclass(frozen=True, kw_only=True, slots=True)
class TrialSampled(TrialEvent):
    point: dict[str, Any]  # the searched values, by dotted key
    params: dict[Any, Any]
    loop: dict[str, Any]
    origin: Origin
    rerun_of: str | None  # the finalist that this trains again on a fresh seed
    members: list[dict[str, Any]] = field(default_factory=list)  # for each of its runs, the averaged values by key


@dataclass(frozen=True, kw_only=True, slots=True)
class TrialStarted(TrialEvent):
    until: int


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelBuilt(TrialEvent):
    parameters: int
    params: dict[Any, Any]  # with the task's defaults and derived values


@dataclass(frozen=True, kw_only=True, slots=True)
class Evaluated(TrialEvent):
    epoch: int
    step: int
    samples: int  # trained on so far
    seconds: float  # since the trial's last evaluation
    metrics: dict[str, float]
    passes: tuple[PassSummary, ...] = ()
    repeated: int = 0  # epochs that a function or a command trained again on the way, which `seconds` includes


@dataclass(frozen=True, kw_only=True, slots=True)
class Retrained(TrialEvent):
    """A task has come again to an evaluation that the record has. The first stands, and the budget pays for both."""

    epoch: int
    step: int
    epochs: int  # trained on the way
    seconds: float
    value: float  # of the sweep's metric, this time


@dataclass(frozen=True, kw_only=True, slots=True)
class TaskLogged(TrialEvent):
    """What the task's own MLflow calls logged. Their files are in the trial's `artifacts` folder."""

    params: dict[Prose, Prose] = field(default_factory=dict)
    tags: dict[Prose, Prose] = field(default_factory=dict)
    metrics: tuple[LoggedMetric, ...] = ()
    artifacts: list[str] = field(default_factory=list)  # paths within that folder


@dataclass(frozen=True, kw_only=True, slots=True)
class ParamsRead(TrialEvent):
    """Which searched parameters the trial has read so far, by dotted key, of those that none had read before."""

    read: list[str]
    unread: list[str]


@dataclass(frozen=True, kw_only=True, slots=True)
class CheckpointSaved(TrialEvent):
    """`best` and `last` name the trial's best and last checkpoints, as its worker saw them then."""

    name: str
    epoch: int
    step: int
    bytes: int
    best: str | None
    last: str | None
    path: str | None = None  # where a user's own Tuner keeps it
    frozen: dict[str, int] | None = None  # the files in the sweep's `frozen` folder that it needs, with their bytes

    @property
    def progress(self) -> tuple[int, bool]:
        """For ordering. A partial checkpoint comes before the whole one of its step."""
        return self.step, "partial" not in self.name


@dataclass(frozen=True, kw_only=True, slots=True)
class CheckpointsRemoved(TrialEvent):
    names: list[str]


@dataclass(frozen=True, kw_only=True, slots=True)
class FilesMeasured(TrialEvent):
    """What a function or a command has left in `trial.folder`."""

    bytes: int
    removed: bool = False  # to meet `keep.gigabytes`


@dataclass(frozen=True, kw_only=True, slots=True)
class TrialPaused(TrialEvent):
    detail: Prose
    passes: tuple[PassSummary, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkerLost(TrialEvent):
    """The trial's worker or node died, and the trial goes on from its last checkpoint."""

    detail: Prose
    seconds: float = 0.0  # that its job took and no evaluation counts


@dataclass(frozen=True, kw_only=True, slots=True)
class TrialEnded(TrialEvent):
    reason: Text
    detail: Text
    traceback: Prose | None = None
    bad_input: bool = False
    ruled_out: bool = False  # by `lb.Skip` or by its size, whereas a callback may give any reason
    seconds: float = 0.0  # that a failed job took and no evaluation counts
    passes: tuple[PassSummary, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class BaselinesScored(TrialEvent):
    """They hold for the whole sweep; `trial` is the one whose worker scored them."""

    metrics: dict[str, float]


@dataclass(frozen=True, kw_only=True, slots=True)
class WinnerTested(TrialEvent):
    checkpoint: str
    metrics: dict[str, float]  # empty without a test split


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelExported(TrialEvent):
    checkpoint: str
    problem: Prose | None  # why the export failed, if it did
    pretrained_call: Prose | None = None  # what opens a Hugging Face model's folder, with FOLDER for its path
    pretrained_warning: Prose | None = None


# The names in the record. They stay, whatever the classes and fields are called.
STORED_KINDS: dict[type[Event], str] = {
    SweepOpened: "opened",
    TrialSampled: "sampled",
    TrialStarted: "started",
    ModelBuilt: "built",
    BaselinesScored: "baselines",
    Evaluated: "evaluated",
    CheckpointSaved: "saved",
    CheckpointsRemoved: "removed",
    TrialPaused: "paused",
    WorkerLost: "lost",
    TrialEnded: "ended",
    FindingsUpdated: "learnt",
    ModelExported: "packaged",
    WinnerTested: "tested",
    SweepClosed: "closed",
    # Since format 2:
    WarningRaised: "warned",
    TaskLogged: "logged",
    ParamsRead: "read",
    PausingFound: "pausing",
    SourcesFound: "imported",
    # Since format 3:
    Retrained: "retrained",
    FilesMeasured: "files",
    PauseMeasured: "timed",
    # Since format 4:
    EarlierSweepRead: "learnt_from",
}
STORED_FIELDS = {"rerun_of": "confirms"}
# JSON's keys are text. In these fields, a mapping with any other key is stored as {"$pairs": [[key, value], ...]}.
_USERS_VALUES: dict[type[Event], tuple[str, ...]] = {
    SweepOpened: ("sweep",),
    TrialSampled: ("point", "params", "loop", "members"),
    ModelBuilt: ("params",),
    EarlierSweepRead: ("points",),
}
_PAIRS = "$pairs"
_CLASSES = {kind: cls for cls, kind in STORED_KINDS.items()}


def encode_event(event: Event) -> str:
    """One line of JSON. Raises TypeError for a value that JSON cannot hold."""
    stored = {"kind": STORED_KINDS[type(event)], **_stored_fields(event)}
    if isinstance(event, CheckpointSaved) and event.frozen is None:
        del stored["frozen"]
    for name in _USERS_VALUES.get(type(event), ()):
        stored[name] = _with_pairs(stored[name])
    return json.dumps(stored, default=_stored_fields)


def _with_pairs(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_with_pairs(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _PAIRS in value or not all(isinstance(key, str) for key in value):
        return {_PAIRS: [[key, _with_pairs(inner)] for key, inner in value.items()]}
    return {key: _with_pairs(inner) for key, inner in value.items()}


def _from_pairs(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_pairs(item) for item in value]
    if not isinstance(value, dict):
        return value
    try:
        pairs = dict(value[_PAIRS]) if len(value) == 1 and _PAIRS in value else value
    except TypeError:
        raise ValueError(f"{_PAIRS} holds no pairs") from None
    return {key: _from_pairs(inner) for key, inner in pairs.items()}


def _stored_fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, Event | RecordedTask | Environment):
        raise TypeError(f"a {type(value).__name__} cannot be recorded.")
    names = [declared.name for declared in dataclasses.fields(value)]
    if isinstance(value, Environment) and not value.options:
        names.remove("options")
    return {STORED_FIELDS.get(name, name): getattr(value, name) for name in names}


def decode_event(stored: dict[str, Any]) -> Event:
    """Raises ValueError for an unknown kind, or for a field that is missing or of another type."""
    values = dict(stored)
    kind = str(values.pop("kind"))
    if kind not in _CLASSES:
        raise ValueError(f'no event is of the kind "{kind}"')
    for name, stored_name in STORED_FIELDS.items():
        if stored_name in values:
            values[name] = values.pop(stored_name)
    for name in values.keys() & _USERS_VALUES.get(_CLASSES[kind], ()):
        values[name] = _from_pairs(values[name])
    return _CLASSES[kind](**values)

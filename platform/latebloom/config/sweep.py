"""A sweep: every key of its file, checked without torch or Ray."""

import itertools
import re
import shlex
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationError, model_validator

from latebloom.config.averaging import averaged_values, check_averaging, member_points, with_values
from latebloom.config.command import DEFAULT_FLAGS, Command, check_placeholders, read_command
from latebloom.config.differences import flattened
from latebloom.config.direction import known_mode
from latebloom.config.document import Document
from latebloom.config.ladder import MAX_NAME_BYTES, TRAINING_SECTIONS, Ladder, section_of
from latebloom.config.lookalikes import check_lookalikes
from latebloom.config.loop_settings import LoopSettings, check_own_loop
from latebloom.config.objectives import Criteria, Limits, Mode, check_objectives, leading_objective
from latebloom.config.own_objects import AS_IT_IS, OR_OWN_OBJECT, check_own_scheduler, max_t_warning
from latebloom.config.params import parameters
from latebloom.config.plain_values import plain
from latebloom.config.space import Choice, Dimension, Point, Range, Space
from latebloom.config.space_notation import full_key, read_space
from latebloom.config.validation import Checked, Count, Number, Positive, Whole, check, explain
from latebloom.config.values import key_text
from latebloom.errors import InputError, SettingError, nearest

MAX_TRIALS = 100_000
DEFAULT_TRIALS = 16
MAX_STACK = 1024
TEST_METRIC = "the test split never steers a search. Use a val/ or full_train/ metric."
_MOST_PROBED_VALUES = 200_000  # in all of a sweep's probes together
_COUNTLESS = 10**18
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if found := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(s|min|m|h|d)\s*", value):
        return float(found[1]) * _SECONDS[found[2]]
    raise ValueError(f"needs a length of time, got {value!r:.80}. Try 90s, 20m, 1.5h or a number of seconds.")


def check_name(name: Any) -> str:
    name = str(name) if type(name) in (int, float) else name
    usable = isinstance(name, str) and name.isprintable() and name == name.strip() and 0 < len(name.encode()) <= 200
    if not usable or re.search(r"^[.-]|[/\\]", name) or name.startswith(("mlflow.db", "mlartifacts")):
        raise ValueError(
            f"{name!r:.60} cannot name a folder inside the results folder. Use up to 200 bytes of plain text, "
            "with no slash and no leading dot or dash."
        )
    return name


def _sweep_names(value: Any) -> Any:
    names = value if isinstance(value, list) else [] if value is None else [value]
    return [str(name) if type(name) in (int, float) else name for name in names]


Duration = Annotated[Positive, BeforeValidator(_duration)]


class Budget(Checked):
    time: Duration | None = None
    worker_hours: Positive | None = None


class Confirm(Checked):
    top: Annotated[Count, Field(le=100)] = 3
    seeds: Annotated[Count, Field(ge=2, le=100)] = 5


class Search(Checked):
    trials: Annotated[Count, Field(le=MAX_TRIALS)] | None = None
    budget: Budget = Budget()
    sampler: Annotated[Literal["random", "grid", "sobol", "tpe"], OR_OWN_OBJECT, AS_IT_IS] = "random"
    scheduler: Annotated[Literal["promote", "asha", "median", "none"], OR_OWN_OBJECT, AS_IT_IS] = "promote"
    grace: Count | None = None
    factor: Annotated[Number, Field(gt=1)] | None = None
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    first: list[dict[Any, Any]] = Field(default_factory=list)
    learn_from: Annotated[list[str], BeforeValidator(_sweep_names)] = Field(default_factory=list)
    confirm: Confirm | None = None
    average_over: dict[Any, Any] = Field(default_factory=dict)
    concurrency: Count | None = None
    stack: Annotated[Count, Field(le=MAX_STACK)] = 1
    retries: Whole = 3
    timeout: Duration = 3600.0


ONLY_TASKS_ARE_SHARDED = "shards the model of an lb.Task, but this code builds and trains its own. Remove it."

ONLY_TASKS_ARE_STACKED = "stacks the steps of an lb.Task, but this code has a loop of its own. Remove it."


class Resources(Checked):
    workers: Annotated[Count, Field(le=4096)] = 1
    cpus: Annotated[Number, Field(ge=0.01, le=1_000_000)] = 1.0
    gpus: Annotated[Number, Field(ge=0, le=1)] = 0.0
    sharding: Literal["none", "fsdp"] = "none"

    @property
    def is_sharded(self) -> bool:
        return self.sharding == "fsdp" and self.workers > 1

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A Tuner that the first release pickled has no `sharding`."""
        super().__setstate__({**state, "__dict__": {"sharding": "none", **state["__dict__"]}})

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.workers > 1 and 0 < self.gpus < 1:
            raise ValueError("NCCL cannot put two workers of a trial on one GPU. Use gpus: 1, or workers: 1.")
        if self.cpus > 1 and self.cpus % 1:
            raise ValueError(f"Ray gives more than one CPU in whole numbers only. Try cpus: {round(self.cpus)}.")
        return self


class Keep(Checked):
    trials: Count | None = None
    gigabytes: Positive | None = 50.0


class Tracking(Checked):
    weight_norms: bool = False
    model: bool = True
    register_as: str | None = None
    experiment: Annotated[str, Field(min_length=1, max_length=500)] | None = None  # the sweep's name by default


class Sweep(Checked):
    """Takes the keys of a sweep file. In code, `task` may be a class or a function, and ranges `tune.*` spaces."""

    name: Annotated[str, BeforeValidator(check_name)]
    task: Any = None
    task_args: dict[str, Any] = Field(default_factory=dict)
    command: Any = None
    flags: Any = DEFAULT_FLAGS
    metrics: dict[str, Any] = Field(default_factory=dict)
    metric: str = "val/loss"
    mode: Literal["min", "max"] = "min"
    objectives: dict[str, Mode] = Field(default_factory=dict)
    constraints: dict[str, Limits] = Field(default_factory=dict)
    params: dict[Any, Any] = Field(default_factory=dict)
    loop: dict[str, Any]
    search: Search = Search()
    resources: Resources = Resources()
    keep: Keep = Keep()
    tracking: Tracking = Tracking()
    ladder: Ladder | None = None

    _document: Document | None = PrivateAttr(None)
    _overrides: tuple[str, ...] = PrivateAttr(())
    _mode_was_given: bool = PrivateAttr(False)
    _warnings: dict[str, str] = PrivateAttr(default_factory=dict)
    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    def __init__(self, /, **values: Any) -> None:
        given = {key: value if key == "task" else plain(value, key) for key, value in values.items()}
        if "flags" in given and given["flags"] is None:
            given["flags"] = ""
        # A heading with nothing under it, as commenting lines out leaves, is as good as none.
        given = {key: value for key, value in given.items() if value is not None or key not in type(self).model_fields}
        if isinstance(given.get("objectives"), dict) and given["objectives"]:
            given = _with_leading_objective(given)
        if isinstance(given.get("metrics"), dict) and len(given["metrics"]) == 1:
            given.setdefault("metric", next(iter(given["metrics"])))
        mode_was_given = "mode" in given
        if not mode_was_given and known_mode(str(given.get("metric"))) == "max":
            given["mode"] = "max"
        if isinstance(given.get("task_args"), dict):  # They are keywords.
            given["task_args"] = {key_text(name): value for name, value in given["task_args"].items()}
        if "ladder" in given:
            given = _with_first_step(given)
        try:
            super().__init__(**{"loop": {}, **given})
        except ValidationError as error:
            raise explain(Sweep, error) from None
        self._check_code()
        if self.metric.startswith("test/") and self._must_be_a_task:
            raise SettingError("metric", TEST_METRIC)
        if not self.metric:
            raise SettingError("metric", "is empty. Name one, such as val/loss.")
        self._check_criteria()
        self._check_ladder()
        self._mode_was_given = mode_was_given
        self._warnings = check_lookalikes(self.params, self.loop, self.task_args)
        if self.metric.startswith(("test/", "test_")) and not self._must_be_a_task:
            self._warnings["test_metric"] = (
                f"The search is steered by {self.metric}, so the winner's value flatters it as any validation metric "
                "would. Keep other data for the final score."
            )
        if isinstance(self.space.template["loop"].get("epochs"), Dimension):
            raise SettingError("loop.epochs", "is the horizon that all trials share. Give one number.")
        ours = {"grace": self.search.grace, "factor": self.search.factor}
        check_own_scheduler(self.search.scheduler, self.metric, self.mode, ours)
        self._check_grid()
        searched = [dimension.key for dimension in self.space.dimensions]
        check_averaging(self.search.average_over, searched, {"params": self.params, "loop": self.loop})
        for point in self.probes():
            self._check_configuration(self.configuration(point))
        if text := max_t_warning(self.search.scheduler, self.epochs):
            self._warnings["max_t"] = text

    @property
    def _must_be_a_task(self) -> bool:
        """Of a name in lower case, only its import can tell whether it is a function."""
        if isinstance(self.task, str):
            return ":" not in self.task or re.split(r"[:.]", self.task)[-1][:1].isupper()
        return isinstance(self.task, type)

    def _check_code(self) -> None:
        if self.command is None:
            if self.task is None:
                raise SettingError("task", "is missing. Name a task or a function, or give a command for a script.")
            if not isinstance(self.task, str | type | FunctionType):
                kind = type(self.task).__name__
                raise SettingError("task", f"needs file.py:Name, module:Name, a class or a function, got {kind}.")
            if self.metrics or self.flags != DEFAULT_FLAGS:
                raise SettingError("metrics" if self.metrics else "flags", "goes with a command. Remove it.")
        elif self.task is not None:
            raise SettingError("command", "stands in place of task. Keep one of the two.")
        elif self.task_args:
            raise SettingError("task_args", "do not reach a command. Put them in the command, or under params.")
        elif self.resources.sharding != "none":
            raise SettingError("resources.sharding", ONLY_TASKS_ARE_SHARDED)
        elif self.search.stack > 1:
            raise SettingError("search.stack", ONLY_TASKS_ARE_STACKED)
        if self.search.stack > 1 and self.resources.workers > 1:
            raise SettingError(
                "search.stack", "puts several trials on one rank, and resources.workers one trial on several. Keep one."
            )

    def _check_criteria(self) -> None:
        check_objectives(self.objectives)
        for section, names in (("objectives", self.objectives), ("constraints", self.constraints)):
            for name in names:
                if name.startswith("test/") and self._must_be_a_task:
                    raise SettingError(f"{section}.{name}", TEST_METRIC)

    def _check_ladder(self) -> None:
        if self.ladder and self.objectives:
            raise SettingError(
                "objectives", "a ladder follows one best setting from size to size. Use metric, with constraints."
            )
        if self.ladder and len(self.name.encode()) > MAX_NAME_BYTES:
            raise SettingError("name", f"is over {MAX_NAME_BYTES} bytes, the limit for a ladder. Shorten it.")

    def _check_configuration(self, configuration: dict[str, Any]) -> None:
        loop = configuration["loop"]
        if self.resources.is_sharded and loop.get("save_frozen") is False:
            raise SettingError(
                "resources.sharding",
                "a sharded model's checkpoints hold its frozen weights too. Set loop.save_frozen: true.",
            )
        if self._must_be_a_task:
            check(LoopSettings, loop, "loop")
            parameters(None, configuration["params"])
        elif self.script:
            check_own_loop(loop)
            check_placeholders(self.script, configuration["params"])
        else:
            check(LoopSettings, {"epochs": 1, **loop}, "loop")

    @cached_property
    def script(self) -> Command | None:
        if self.command is None:
            return None
        averaged = {key.removeprefix("params."): None for key in averaged_values(self.search.average_over)}
        return read_command(self.command, self.flags, self.metrics, averaged | self.params)

    @property
    def has_one_result(self) -> bool:
        """Without `loop.epochs`, a function or a script runs to its end, and the last value that it gives counts."""
        return "epochs" not in self.loop

    @cached_property
    def space(self) -> Space:
        return read_space({"params": self.params, "loop": self.loop})

    @property
    def warnings(self) -> dict[str, str]:
        """By topic, what may not mean what its writer thinks."""
        return dict(self._warnings)

    @cached_property
    def goal(self) -> Criteria:
        return Criteria.of(self.model_dump(include={"metric", "mode", "objectives", "constraints"}))

    @cached_property
    def members(self) -> list[Point]:
        """The averaged values of each run of a configuration; none without `search.average_over`."""
        return member_points(self.search.average_over)

    @property
    def inferred_direction(self) -> str | None:
        """A sentence for the user, if `mode` was left out and the metric is not plainly a loss."""
        if self._mode_was_given or known_mode(self.metric) == "min":
            return None
        if self.mode == "min":
            return f"{self.metric} is minimised, as no mode is set. Set mode: max if higher is better."
        return f"{self.metric} is maximised, as its name implies. Set mode: min if lower is better."

    @cached_property
    def epochs(self) -> int:
        return check(LoopSettings, {"epochs": 1, **self.configuration(self.space.middle())["loop"]}, "loop").epochs

    @cached_property
    def enumerated(self) -> list[Dimension]:
        """The dimensions whose every combination is tried, instead of being sampled."""
        if self.search.sampler == "grid":
            return list(self.space.dimensions)
        return [
            dimension
            for dimension in self.space.dimensions
            if isinstance(dimension.distribution, Choice) and dimension.distribution.grid
        ]

    @cached_property
    def first_points(self) -> list[Point]:
        dimensions = {dimension.key: dimension for dimension in self.space.dimensions}
        return [
            self._first_point(f"search.first.{index}", given, dimensions)
            for index, given in enumerate(self.search.first)
        ]

    def configuration(self, point: Point) -> dict[str, Any]:
        """`params` and `loop` for one trial. Trials share one seed, so that they differ by their values alone."""
        filled = self.space.configuration(self.space.as_listed(point))
        configuration = {"params": filled["params"], "loop": {"seed": self.search.seed, **filled["loop"]}}
        if not self.members:
            return configuration
        return with_values(configuration, {key: point.get(key, first) for key, first in self.members[0].items()})

    def probes(self) -> Iterator[Point]:
        """Points that between them hold every choice and each end of every range, for checking settings early.

        A very large space gets only the first of them.
        """
        size = _size(self.space.template)
        fixed_values = itertools.chain([{}], self.first_points[:100], self._extremes(), self.first_points[100:])
        most = max(_MOST_PROBED_VALUES // size, 3)
        members = (self.space.middle() | member for member in self.members[1:most])
        return itertools.chain(map(self.space.middle, itertools.islice(fixed_values, most)), members)

    def _extremes(self) -> Iterator[Point]:
        for dimension in sorted(self.space.dimensions, key=lambda dimension: not dimension.key.startswith("loop.")):
            distribution = dimension.distribution
            if isinstance(distribution, Range):
                values: tuple[Any, ...] = (distribution.at(0), distribution.at(1))
            else:
                values = distribution.values[:100]
            activating = {key: allowed[0] for key, allowed in dimension.when.items() if allowed}
            for value in values:
                yield {**activating, dimension.key: value}

    def _check_grid(self) -> None:
        cells = 1
        for dimension in self.enumerated:
            if dimension.distribution.count is None:
                raise SettingError(
                    dimension.key, "sampler: grid cannot list a continuous range. Give it a step or a grid."
                )
            cells = min(cells * dimension.distribution.count, _COUNTLESS)
        if cells > MAX_TRIALS:
            count = f"{cells:,}" if cells < _COUNTLESS else f"at least {cells:.0e}"
            raise SettingError(
                self.enumerated[0].key,
                f"the grid has {count} cells, and the limit is {MAX_TRIALS:,}. "
                "Use fewer values, or choice with the random, sobol or tpe sampler.",
            )

    def _first_point(
        self, where: str, given: Mapping[Any, Any], dimensions: Mapping[str, Dimension], under: str = ""
    ) -> Point:
        point: Point = {}
        for given_name, value in given.items():
            name = key_text(given_name)
            key = full_key(under + name)
            if key in dimensions:
                distribution = dimensions[key].distribution
                if not distribution.holds(value):
                    raise SettingError(f"{where}.{name}", f"{value!r:.80} is outside what {key} searches. Widen that.")
                if isinstance(distribution, Choice):
                    value = distribution.nth(distribution.values.index(value))
                point[key] = value
            elif isinstance(value, Mapping):
                point |= self._first_point(f"{where}.{name}", value, dimensions, f"{under}{name}.")
            elif key not in self.space.fixed_keys:
                searched = (known.removeprefix("params.") for known in dimensions)
                raise SettingError(f"{where}.{name}", f"is not searched. {nearest(name, searched)}")
        return point

    def located(self, error: SettingError) -> InputError:
        return self._document.locate(error) if self._document else error

    def recorded(self) -> dict[str, Any]:
        """Plain data, with a class or a function by its name, and a command as text in `task` too."""
        keys = self.model_dump(exclude={"task"} if self.script else {"task", "command", "flags", "metrics"})
        del keys["ladder"]  # Each of its steps is recorded as a sweep without one.
        if self.script:
            keys["task"] = shlex.join(self.script.arguments)
        else:
            is_named = isinstance(self.task, str)
            keys["task"] = self.task if is_named else f"{self.task.__module__}:{self.task.__qualname__}"
        keys["search"] |= {"sampler": str(self.search.sampler), "scheduler": str(self.search.scheduler)}
        if self.has_one_result:
            keys["one_result"] = True
        return {**keys, "loop": {**self.loop, "epochs": self.epochs}}

    def _keys(self) -> dict[str, Any]:
        """For building a sweep like this one. Unless `mode` was given, that one's follows its own metric."""
        keys = {**self.model_dump(exclude={"task"}), "task": self.task}
        if self.objectives:
            del keys["metric"]
        if self.objectives or not self._mode_was_given:
            del keys["mode"]
        if "sampler" not in self.search.model_fields_set:
            del keys["search"]["sampler"]
        return keys


def _with_first_step(given: dict[str, Any]) -> dict[str, Any]:
    """What only a ladder's steps set has the first one's value, so that the sweep can also be trained alone."""
    document = Document("", {section: given.get(section, {}) for section in TRAINING_SECTIONS})
    if not all(isinstance(section, dict) for section in document.values.values()):
        return given
    present = list(flattened(document.values))
    for key, value in check(Ladder, given["ladder"], "ladder").set_everywhere().items():
        if section_of(key) in TRAINING_SECTIONS and not any(_overlap(key, other) for other in present):
            document.set(key, value, "")
    return given | document.values


def _overlap(key: str, other: str) -> bool:
    return "." in other and (f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}."))


def _with_leading_objective(given: dict[str, Any]) -> dict[str, Any]:
    objectives = given["objectives"]
    leading = leading_objective({key_text(name): mode for name, mode in objectives.items()})
    if objectives.get(leading) not in ("min", "max"):
        raise SettingError(f"objectives.{leading}", f"should be 'min' or 'max', got {objectives.get(leading)!r:.80}.")
    implied = {"metric": leading, "mode": objectives[leading]}
    for key, value in implied.items():
        if given.get(key, value) != value:
            raise SettingError(key, "objectives stands in place of metric and mode. Remove it, or the objectives.")
    return given | implied


def _size(node: Any) -> int:
    """About how many values a configuration holds."""
    if isinstance(node, Dimension):
        return 2 + len(node.when) + _size(node.distribution.at(0.5))
    if isinstance(node, dict | list):
        return 1 + sum(map(_size, node.values() if isinstance(node, dict) else node))
    return 1

"""A task as a class Trainable, for a user's own Tuner, scheduler and searcher."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from ray import tune
from ray.tune.result import DONE, SHOULD_CHECKPOINT

from latebloom.backends.ray.placement import actor_resources, start_runner
from latebloom.backends.ray.preflight import count_slots
from latebloom.config.loop_settings import Goal, LoopSettings
from latebloom.config.plain_values import plain
from latebloom.config.sweep import Resources
from latebloom.config.validation import check
from latebloom.errors import InputError
from latebloom.storage.checkpoints import read_file, read_manifest, write_checkpoint
from latebloom.storage.store import Store
from latebloom.training.evaluation_schedule import is_power_of_two
from latebloom.worker.protocol import Advance, Close, Command, Export, Message, Open, WorkerHandle
from latebloom.worker.task_loading import TaskRef, locate_task


class TaskTrainable(tune.Trainable):
    """One step is one evaluation. The worker, and with it the task and its data, outlives the trial."""

    reference: TaskRef
    resources: Resources
    goal: Goal
    loop: dict[str, Any]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        # Tune does not count a nested trainer's resources. Each actor takes such a share of its node's own resource
        # that Tune runs just as many as there is room for groups, so no actor waits on one that sits idle.
        return actor_resources(cls.resources, math.floor(10_000 / (count_slots(cls.resources) + 0.5)) / 10_000)

    def setup(self, config: dict[str, Any]) -> None:
        self._runner: WorkerHandle | None = None
        self._files: dict[str, bytes] | None = None  # a checkpoint that the next step starts from
        self._open = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        if self._open and self._runner:
            self._ask("closed", Close())
        self._open, self._files = False, None
        return True

    def _ask(self, kind: str, *orders: Command) -> dict[str, Message]:
        """Send orders and wait for a report of this kind. Returns the latest of each kind."""
        assert self._runner
        for order in orders:
            self._runner.send(order)
        heard: dict[str, Message] = {}
        while kind not in heard:
            for report in self._runner.receive(60):
                heard[report["kind"]] = report
                if report["kind"] in ("failed", "broken"):
                    self.cleanup()  # Tune destroys an actor that raises, so nothing may be left to it.
                    problem = report.get("traceback") or report["detail"]
                    raise InputError(problem) if report.get("bad_input") else RuntimeError(problem)
        return heard

    def _ensure_open(self) -> None:
        if self._runner is None:
            self._runner = start_runner(self.reference, self.resources, cleaner=True)
            self._ask("ready")
        if not self._open:
            params = plain(self.config, "config")
            loop = {**self.loop, **params.pop("loop", {})}
            self._runner.send(Open(self.trial_id, params, loop, self.goal, files=self._files))
            self._open, self._files = True, None

    def step(self) -> dict[str, Any]:
        self._ensure_open()
        heard = self._ask("waiting", Advance(None))
        ending, evaluated = heard["waiting"]["ending"], heard.get("evaluated")
        if evaluated:
            result = {
                **evaluated["metrics"],
                **{key: evaluated[key] for key in ("epoch", "step", "samples", "seconds")},
            }
        else:  # It ended between evaluations, and Tune would end the whole search over a result without its metric.
            result = heard["waiting"]["standing"]
        result |= {DONE: ending is not None, **(ending or {})}
        return {**result, SHOULD_CHECKPOINT: bool(evaluated) and is_power_of_two(result["epoch"])}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._ensure_open()
        exported = self._ask("exported", Export())["exported"]
        facts = {"epoch": exported["epoch"], "step": exported["step"], "best": None, "params": self.config}
        write_checkpoint(Store(checkpoint_dir), exported["files"] or {}, facts)

    def load_checkpoint(self, checkpoint: Any) -> None:
        folder = Store(checkpoint)
        manifest = read_manifest(folder)
        self.reset_config(self.config)
        self._files = {name: read_file(folder, manifest, name) for name in manifest["files"]}

    def cleanup(self) -> None:
        runner, self._runner, self._open = self._runner, None, False
        if runner:
            runner.close()


def trainable(
    task: type | str,
    *,
    workers: int = 1,
    cpus: float = 1,
    gpus: float = 0,
    task_args: Mapping[str, Any] | None = None,
    metric: str | None = None,
    mode: Literal["min", "max"] = "min",
    **loop: Any,
) -> type[tune.Trainable]:
    """A Trainable for `tune.Tuner`, which reports every evaluation with its `epoch`.

    Tune's config becomes `hp`, except for its key `loop`, which overrides the `loop` settings given here.
    `metric` and `mode` are for the loop's own stopping, dropping and averaging rules.
    """
    if not isinstance(task, type | str):
        raise InputError(f"trainable needs the task's class, not {task!r}. Pass its arguments as task_args.")
    check(LoopSettings, loop)
    reference = locate_task(task, dict(task_args or {}), Path.cwd())
    reference.task_class()
    fields = {
        "reference": reference,
        "resources": check(Resources, {"workers": workers, "cpus": cpus, "gpus": gpus}),
        "goal": check(Goal, {"metric": metric, "mode": mode}),
        "loop": loop,
    }
    return type(reference.qualname.rpartition(".")[2], (TaskTrainable,), fields)

"""What the callbacks for Lightning and Transformers share: a trial whose epochs are a framework's evaluations."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from latebloom.errors import UnreportedMetric
from latebloom.training import rng
from latebloom.training.checkpoints import deserialize
from latebloom.training.weights import parameter_count
from latebloom.worker.own_code.link import Channel, Files, LoopLeft, Paused, Resume
from latebloom.worker.own_code.script_hooks import script_channel
from latebloom.worker.own_code.shared_weights import refuse_inherited

STATE = "latebloom.pt"  # in a checkpoint: what the framework leaves out of its own files


class FrameworkTrial:
    """`argument` names the framework's parameter that takes the callback's `resume_from`."""

    def __init__(self, channel: Channel, argument: str) -> None:
        self.channel = channel
        self.setup = channel.setup
        self.folder = Path(self.setup.folder).resolve()
        self.evaluations = 0
        self.state: dict[str, Any] = {}  # from STATE, if the trial resumes
        self.has_new_horizon = False
        self.can_save = False
        self.is_training = False
        self.has_trained = False
        self.reporter = "the Trainer"
        self._argument = argument
        self._was_asked = False
        self._has_same_ranks = True
        self._recorded = 0  # The search has the evaluations up to here.
        self._unpacked: tempfile.TemporaryDirectory[str] | None = None

    @property
    def is_at_horizon(self) -> bool:
        return self.evaluations >= self.setup.horizon

    def checkpoint(self) -> Files:
        """The files to go on from, which are none at the start."""
        self._was_asked = True
        resume = Resume() if self.setup.has_one_result else self.channel.peek()
        if STATE not in resume.files:
            return {}
        self.state = deserialize(resume.files[STATE])
        self.has_new_horizon = resume.horizon != self.setup.horizon
        self._has_same_ranks = resume.has_same_ranks
        return dict(resume.files)

    def unpack(self, files: Files) -> Path:
        """A folder with these files, until `remove_unpacked`."""
        self._unpacked = tempfile.TemporaryDirectory(prefix="latebloom-resume-")
        for name, content in files.items():
            path = Path(self._unpacked.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                content.write_to(file)
        return Path(self._unpacked.name)

    def remove_unpacked(self) -> None:
        if self._unpacked:
            self._unpacked.cleanup()

    def begin(self, model: nn.Module, is_passed_on: bool, obstacle: str | None) -> None:
        """`is_passed_on`: the framework has loaded what was unpacked. `obstacle`: a setting that rules out saving."""
        refuse_inherited(model)
        is_unused = not self._was_asked or (self._unpacked is not None and not is_passed_on)
        self.can_save = not is_unused and obstacle is None
        if is_unused:
            self.state = {}
            self.channel.warn(
                "resume_from",
                "The callback's resume_from was not passed on, so a paused trial trains again from its start, and no "
                f"checkpoint is kept. Pass {self._argument}=callback.resume_from.",
            )
        elif obstacle:
            self.channel.warn(
                "cannot_save", f"The callback cannot save {obstacle}, so a paused trial trains again from its start."
            )
        self._recorded = self.channel.begin(parameter_count(model), self.can_save).epoch
        self.evaluations = self.state.get("evaluations", 0)
        self.is_training = True

    def end_evaluation(self, metrics: dict[str, float], files: Callable[[], Files]) -> None:
        """Waits for the search. May raise `Paused`."""
        if self.is_at_horizon:  # The framework was asked to stop, and has gone on.
            raise Paused
        self._report_evaluation(metrics)
        if self.evaluations > self._recorded and self.channel.end_epoch(self.evaluations):
            self.channel.save(files())

    def end_training(self, metrics: dict[str, float] | None, files: Callable[[], Files]) -> None:
        """`metrics` are those of a last evaluation that has not been ended."""
        self.remove_unpacked()
        last_files: Files = {}
        if metrics is not None and self.evaluations + 1 == self.setup.horizon:
            self.end_evaluation(metrics, files)
        elif metrics is not None and not self.is_at_horizon:
            self._report_evaluation(metrics)
            last_files = files() if self.can_save else {}
        if not self.is_at_horizon:
            self.channel.send(LoopLeft(max(self.evaluations, self._recorded), last_files))
        self.is_training = False
        self.has_trained = True

    def report_apart(self, metrics: dict[str, float]) -> None:
        """For scores from outside the curve. One from before training would be taken for its first epoch."""
        if self.setup.has_one_result or self.has_trained:
            self.channel.report(metrics)

    def state_dict(self, device: torch.device) -> dict[str, Any]:
        random = rng.Snapshot.take(device).state_dict()
        return {"evaluations": self.evaluations, "folder": str(self.folder), "random": random}

    def restore_random(self, saved: dict[str, Any], device: torch.device) -> None:
        if self._has_same_ranks:
            rng.Snapshot.from_state_dict(saved).restore(device)
        else:
            rng.seed(rng.derive(self.setup.seed, self.evaluations), device)

    def own_folder(self, path: str | os.PathLike[str], setting: str) -> str:
        """In place of a folder that all trials would write to."""
        resolved = Path(path).resolve()
        is_named_for_trial = re.search(rf"(?<![^\W_]){re.escape(self.setup.name)}(?![^\W_])", os.fspath(path))
        if resolved.is_relative_to(self.folder) or is_named_for_trial:
            return os.fspath(path)
        self.channel.warn(
            f"shared_folder/{setting}",
            f"All trials would write to {path}, so each uses {resolved.name} in its own folder instead. "
            f"Code that reads {path} by name misses them, or finds older files. Make {setting} a path under "
            "trial.folder, or {folder} in a command.",
        )
        return str(self.folder / resolved.name)

    def moved(self, saved: Any) -> Any:
        """With its paths brought up to date. With results in an object store, a pause moves the trial's folder."""
        if isinstance(saved, Mapping):
            return {self.moved(key): self.moved(value) for key, value in saved.items()}
        if isinstance(saved, str) and Path(saved).is_relative_to(self.state["folder"]):
            return str(self.folder / Path(saved).relative_to(self.state["folder"]))
        return saved

    def check_length(self, planned: int | None, remedy: str) -> None:
        """`planned` is the number of evaluations that the framework will make, if that is known."""
        horizon = self.setup.horizon
        if planned is None or planned == horizon:
            return
        outcome = "is stopped before its schedule ends" if planned > horizon else "ends early"
        self.channel.warn(
            "horizon",
            f"The Trainer is set to evaluate {planned} times, and loop.epochs is {horizon}. Each evaluation counts as "
            f"an epoch, so a trial {outcome}. {remedy}",
        )

    def check_seed(self, seed: int, remedy: str) -> None:
        if seed not in (self.setup.seed, self.setup.seed + self.setup.rank):
            self.channel.warn(
                "fixed_seed",
                f"Training is seeded with {seed}, which is not the trial's seed. If that is fixed, reruns on fresh "
                f"seeds repeat the same random draws, and their error bars are too narrow. Use {remedy}.",
            )

    def warn_inexact(self, cause: str, remedy: str) -> None:
        if self.can_save:
            self.channel.warn(f"inexact/{cause}", f"With {cause}, a pause may change a trial's curve. {remedy}")

    def warn_of_wandb(self, remedy: str) -> None:
        if script_channel() is None:  # A script's calls go to the search.
            self.channel.warn(
                "wandb", f"A worker runs trial after trial, and W&B would log them all to one run. {remedy}"
            )

    def _report_evaluation(self, metrics: dict[str, float]) -> None:
        if self.setup.metric not in metrics:
            raise UnreportedMetric.among(self.setup.metric, self.reporter, metrics)
        self.evaluations += 1
        # An evaluation that is repeated on the way back to a pause is only a sign of life.
        self.channel.report(metrics if self.evaluations > self._recorded else {})

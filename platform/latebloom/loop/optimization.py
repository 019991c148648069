"""The optimizer and all that shapes its step: loss scaling, clipping, the task's scheduler and our multiplier."""

import warnings
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .learner import Learner


class Optimization:
    def __init__(self, learner: Learner, horizons: dict[str, int]) -> None:
        """`horizons` is the number of steps, epochs and evaluations in a whole trial."""
        task, self._model, self._clip_norm = learner.task, learner.model, learner.settings.clip_norm
        self.optimizer = task.optimizer(learner.model, learner.hp)
        self.scaler = torch.amp.GradScaler(learner.ranks.device.type, enabled=learner.settings.precision == "fp16")
        self.interval, self._horizon = task.scheduler_interval, horizons[task.scheduler_interval]
        self.scheduler = task.scheduler(self.optimizer, learner.hp, self._horizon)
        self._on_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        if self._on_plateau:
            self.interval = "evaluation"
        self._ticks = 0
        self._built = self._hyperparameters()

    def _hyperparameters(self) -> list[dict[str, Any]]:
        return [
            {key: float(value) if key == "lr" else value for key, value in group.items() if _is_setting(key, value)}
            for group in self.optimizer.param_groups
        ]

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def finish_gradients(self) -> None:
        self.scaler.unscale_(self.optimizer)
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._clip_norm)

    def step(self, multiplier: float) -> None:
        # The multiplier lasts for the step alone, so a task's own scheduler never sees it.
        groups = self.optimizer.param_groups if multiplier != 1 else []
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * multiplier
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        self.tick("step")

    def tick(self, interval: str, value: float | None = None) -> None:
        if self.scheduler is not None and interval == self.interval:
            self._ticks += 1
            self.scheduler.step(*([value] if self._on_plateau else []))

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "scaler": self.scaler.state_dict(),
            "built": self._built,
            "horizon": self._horizon,
            "ticks": self._ticks,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up the saved state, but keep what has been changed since: a new rate from PBT, a longer horizon."""
        self._ticks = state["ticks"]
        changed = state["built"] != self._built or state["horizon"] != self._horizon
        replay = changed and self.scheduler is not None and not self._on_plateau
        if replay:
            with warnings.catch_warnings(action="ignore"):  # torch objects to a scheduler step without an update
                for _ in range(min(self._ticks, self._horizon)):
                    self.scheduler.step()
        elif self.scheduler is not None and state["scheduler"] is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        current = self._hyperparameters()
        self.optimizer.load_state_dict(state["optimizer"])
        for group, now, then in zip(self.optimizer.param_groups, current, state["built"], strict=True):
            for key, value in now.items():
                if replay:
                    group[key] = value
                elif value != then.get(key):
                    group[key] = value * (group[key] / then[key]) if key == "lr" and then[key] else value
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def _is_setting(key: str, value: Any) -> bool:
    return key == "lr" or (key != "params" and isinstance(value, int | float | tuple))

"""The optimizer and all that shapes its step: loss scaling, clipping, the task's scheduler and our multiplier."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.lr_scheduler import ReduceLROnPlateau

from latebloom.config.loop_settings import Goal
from latebloom.errors import InputError, nearest
from latebloom.training import trees
from latebloom.training.learner import Learner
from latebloom.training.mup.optimizers import ScaledOptimizer
from latebloom.training.task import overrides

_SCHEDULED_OPTIONS = ("lr", "betas", "momentum")  # those that torch's schedulers set
_OPTIMIZER_MEMBERS = ("param_groups", "state", "step", "state_dict", "load_state_dict")

Options = dict[str, Any]  # of one parameter group


class Optimization:
    def __init__(self, learner: Learner, goal: Goal, horizons: dict[str, int]) -> None:
        """`horizons` is a whole trial's steps, epochs and evaluations."""
        task = learner.task
        self._learner = learner
        self._goal = goal
        self._clip_norm = learner.settings.clip_norm
        self.optimizer = _checked_optimizer(task.optimizer(learner.model, learner.hp), learner)
        self._scaled: ScaledOptimizer | None = None
        if learner.mup:
            scaled = ScaledOptimizer(self.optimizer, learner.mup, learner.model, learner.warn)  # It may refuse.
            self._scaled = None if learner.mup.is_at_base else scaled
        self.has_modes = all(callable(getattr(self.optimizer, mode, None)) for mode in ("train", "eval"))
        self._built_groups = self._group_members()
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.scaler = torch.amp.GradScaler(learner.context.device.type, enabled=learner.settings.precision == "fp16")
        if self.needs_closure and self.scaler.is_enabled():
            raise InputError(f"{type(self.optimizer).__name__} cannot work with fp16's loss scaling. Use bf16 or fp32.")
        if learner.parallelism.is_sharded and (self.needs_closure or type(self.optimizer).__name__ == "Adafactor"):
            raise InputError(
                f"{type(self.optimizer).__name__} cannot work on sharded weights. Use another optimizer, such as "
                "AdamW, or remove resources.sharding."
            )
        self.interval: str = task.scheduler_interval
        if self.interval not in horizons:
            raise InputError(f'scheduler_interval is "{self.interval}". {nearest(str(self.interval), horizons)}')
        self._horizon = horizons[self.interval]
        self._unscheduled = self._hyperparameters()
        self.scheduler = task.scheduler(self.optimizer, learner.hp, self._horizon)
        if self.scheduler is not None and not all(hasattr(self.scheduler, name) for name in ("step", "state_dict")):
            raise InputError(
                f"{learner.name}.scheduler returned {self.scheduler!r:.80}. Return one torch.optim scheduler or None, "
                "and set its interval as the class attribute scheduler_interval."
            )
        self._on_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        if self._on_plateau:
            self.interval = "evaluation"
            self._face_the_goal()
        self._can_step_directly = not (overrides(task, "optimizer") or self.scheduler or self.scaler.is_enabled())
        self._scheduler_steps = 0
        self._initial_hyperparameters = self._hyperparameters()
        self._initial_scheduler_state = copy.deepcopy(self.scheduler.state_dict()) if self.scheduler else None
        self.last_rate: float | None = None  # of the first group, in the last update

    def _face_the_goal(self) -> None:
        """A plateau scheduler is given the goal's metric, so no other direction than the goal's makes sense."""
        scheduler = self.scheduler
        mode = self._goal.mode
        if scheduler.mode == mode:
            return
        self._learner.warn(
            "plateau_mode",
            f'{self._learner.name}.scheduler returned a ReduceLROnPlateau with mode="{scheduler.mode}", but it watches '
            f'{self._goal.metric or "the loss"}, whose mode is "{mode}". It is turned round; give it mode="{mode}".',
        )
        scheduler.load_state_dict({"mode": mode, "best": self._goal.sign * math.inf, "num_bad_epochs": 0})

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def set_mode(self, mode: Literal["train", "eval"]) -> None:
        """A schedule-free optimizer keeps one set of weights in the model for training, and another for scoring."""
        if self.has_modes:
            getattr(self.optimizer, mode)()

    def _group_members(self) -> list[list[int]]:
        return [[id(parameter) for parameter in group["params"]] for group in self.optimizer.param_groups]

    def _group_names(self) -> list[list[str | None]] | None:
        """Each group's parameters, if a callback has regrouped them."""
        members = self._group_members()
        if members == self._built_groups:
            return None
        names = {id(parameter): name for name, parameter in self._learner.model.named_parameters()}
        return [[names.get(member) for member in group] for group in members]

    @contextmanager
    def _without_idle_state(self) -> Iterator[dict[str, Any]]:
        """torch cannot save the state of a parameter that a callback took out of its group. Yields that by name."""
        members = set(map(id, self.parameters()))
        state = self.optimizer.state
        idle = {key: state.pop(key) for key in list(state) if isinstance(key, Tensor) and id(key) not in members}
        try:
            yield {name: idle[weight] for name, weight in self._learner.model.named_parameters() if weight in idle}
        finally:
            state.update(idle)

    def _load_idle_state(self, idle: dict[str, Any]) -> None:
        for name, entries in idle.items():
            weight = self._learner.model.get_parameter(name)
            self.optimizer.state[weight] = {
                key: value if key == "step" else trees.moved(value, weight.device) for key, value in entries.items()
            }

    def _spread(self, state: dict[str, Any]) -> None:
        """Shard each parameter's saved state as that parameter is. torch numbers them in the order of the groups."""
        learner = self._learner
        by_number = state["optimizer"]["state"]
        owned = [(weight, by_number.get(number, {})) for number, weight in enumerate(self.parameters())]
        owned += [(learner.model.get_parameter(name), entries) for name, entries in state.get("idle", {}).items()]
        for weight, entries in owned:
            entries.update({key: learner.parallelism.like(value, weight) for key, value in entries.items()})

    def _regroup(self, names: list[list[str | None]]) -> None:
        """The groups' options follow with the optimizer's state dict."""
        parameters = dict(self._learner.model.named_parameters())
        if all(name in parameters for group in names for name in group):  # Or else a replay has made the groups.
            self.optimizer.param_groups[:] = [{"params": [parameters[str(name)] for name in group]} for group in names]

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
        if self._clip_norm and self._scaled:
            self._scaled.clip(self.parameters(), self._clip_norm, self._learner.parallelism)
        elif self._clip_norm:
            self._learner.parallelism.clip(self.parameters(), self._clip_norm)

    def step(self, multiplier: float, closure: Callable[[], float] | None = None) -> None:
        # The multiplier lasts for the step alone, so a task's own scheduler never sees it.
        rates = []
        if multiplier != 1:
            rates = [(group, group["lr"]) for group in self.optimizer.param_groups]
        for group, rate in rates:
            group["lr"] = rate * multiplier
        self.last_rate = self.rate
        self.update(closure)
        for group, rate in rates:
            group["lr"] = rate
        self.step_scheduler("step")

    def update(self, closure: Callable[[], float] | None = None) -> None:
        if closure:
            self.optimizer.step(closure)
        elif self._scaled:
            with self._scaled.applied():
                self.scaler.step(self.optimizer)
            self.scaler.update()
        elif not (self._can_step_directly and _direct_adamw_step(self.optimizer)):
            self.scaler.step(self.optimizer)
            self.scaler.update()

    def note_step(self, multiplier: float) -> None:
        """A stack has made the update."""
        self.last_rate = self.rate * multiplier
        self.step_scheduler("step")

    @property
    def moves_each_step(self) -> bool:
        return self.scheduler is not None and self.interval == "step"

    def groups_in_effect(self) -> list[Options]:
        """Those that an update uses, which under muP are not the task's own."""
        return self._scaled.split_groups() if self._scaled else self.optimizer.param_groups

    def clip_factor(self, weight: Tensor) -> float:
        """How much this weight's gradient counts in the norm that is clipped."""
        return self._scaled.clip_factor(weight) if self._scaled else 1.0

    def step_scheduler(self, interval: str, value: float | None = None) -> None:
        """An `interval` has passed. `value` is the metric, after an evaluation."""
        if self.scheduler is None or interval != self.interval:
            return
        # Only a scheduler that watches the metric has a use for the untrained model's evaluation.
        if self.last_rate is None and not self._on_plateau:
            return
        if self._scheduler_steps:
            self._advance_scheduler(value)
        else:
            self._advance_scheduler_quietly(value)
        self._scheduler_steps += 1

    def _advance_scheduler(self, value: float | None) -> None:
        if self._on_plateau:
            self.scheduler.step(value)
        else:
            self.scheduler.step()

    def _advance_scheduler_quietly(self, value: float | None) -> None:
        # torch objects to a first scheduler step without an update, which a resume or a skipped fp16 step brings about.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self._advance_scheduler(value)

    def state_dict(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        with self._without_idle_state() as idle:
            optimizer = self.optimizer.state_dict()
        return {
            "optimizer": optimizer,
            "idle": idle,
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "scaler": self.scaler.state_dict(),
            "built": self._initial_hyperparameters,
            "horizon": self._horizon,
            "ticks": self._scheduler_steps,
            "last_rate": self.last_rate,
            "groups": self._group_names(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the saved state, but keep what has been changed since: a new rate from PBT, a longer horizon."""
        state = trees.frozen(state)  # torch would keep the tensors and update them in place.
        self._scheduler_steps = state["ticks"]
        self.last_rate = state["last_rate"]
        if state.get("groups"):
            self._regroup(state["groups"])
        if self._learner.parallelism.is_sharded:
            self._spread(state)
        try:
            self.optimizer.load_state_dict(state["optimizer"])
        except ValueError as error:
            raise InputError(f"the checkpoint does not fit this optimizer: {error}.") from None
        self._load_idle_state(state.get("idle", {}))
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        # Groups that a callback has added come last, and stay as they were saved.
        groups = list(zip(self.optimizer.param_groups, self._initial_hyperparameters, state["built"], strict=False))
        has_new_options = state["built"] != self._initial_hyperparameters
        if (has_new_options or state["horizon"] != self._horizon) and self.scheduler and not self._on_plateau:
            self._rerun_scheduler(groups, None if has_new_options else state["horizon"])
            return
        if self.scheduler is not None and state["scheduler"] is not None:
            self.scheduler.load_state_dict(state["scheduler"])
            if self._on_plateau:
                self._face_the_goal()
        for group, now, then in groups:
            for key, value in now.items():
                if value == then.get(key):
                    continue
                if key == "lr" and then[key]:
                    group[key] = value * (group[key] / then[key])  # Keep the factor that the scheduler has reached.
                else:
                    group[key] = value

    def _rerun_scheduler(self, groups: list[tuple[Options, Options, Options]], earlier_horizon: int | None) -> None:
        """From its start, under the new settings. Each group comes with its options as built now, and as built then."""
        reached = [dict(group) for group, _, _ in groups]
        all_groups = self.optimizer.param_groups
        added = all_groups[len(groups) :]
        del all_groups[len(groups) :]
        unaided = reached if earlier_horizon is None else self._scheduled_under(earlier_horizon)
        for group, now, _ in groups:
            group.update(now)
        self.scheduler.load_state_dict(copy.deepcopy(self._initial_scheduler_state))
        _step_quietly(self.scheduler, min(self._scheduler_steps, self._horizon))
        all_groups += added
        # What neither the scheduler nor the settings have changed is a callback's, or the optimizer's own count.
        for (group, now, then), options, scheduled in zip(groups, reached, unaided, strict=True):
            for key in now.keys() & options.keys():
                if key not in _SCHEDULED_OPTIONS:
                    if group[key] == now[key] == then.get(key):
                        group[key] = options[key]
                elif group[key] == scheduled[key]:
                    group[key] = options[key]
                elif key == "lr" and scheduled[key]:
                    group[key] *= float(options[key] / scheduled[key])

    def _scheduled_under(self, horizon: int) -> list[Options]:
        """Each group's options, had nothing but the task's scheduler for that horizon set them so far."""
        for group, options in zip(self.optimizer.param_groups, self._unscheduled, strict=False):
            group.update(options)
        scheduler = self._learner.task.scheduler(self.optimizer, self._learner.hp, horizon)
        if scheduler is not None:
            _step_quietly(scheduler, min(self._scheduler_steps, horizon))
        return [dict(group) for group in self.optimizer.param_groups]


def _step_quietly(scheduler: Any, steps: int) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for _ in range(steps):
            scheduler.step()


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def _direct_adamw_step(optimizer: torch.optim.Optimizer) -> bool:
    """The default optimizer's update, without the hooks and checks that `optimizer.step` wraps it in.

    Going through `optimizer.step` makes `lb.fit` take about a tenth longer in benchmarks/fit_overhead.py.

    Returns False, having done nothing, where `optimizer.step` is needed: it creates a weight's state, and it
    heeds whatever a callback has done to the optimizer.
    """
    group, *added = optimizer.param_groups
    if added or has_step_hooks(optimizer) or "step" in vars(optimizer) or group["amsgrad"] or group["maximize"]:
        return False
    weights = [weight for weight in group["params"] if weight.grad is not None]
    states = [optimizer.state[weight] for weight in weights]
    if not (group["fused"] and all(states)):
        return False
    with torch.no_grad():
        adamw(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )
    return True


def _checked_optimizer(optimizer: Any, learner: Learner) -> torch.optim.Optimizer:
    if not all(hasattr(optimizer, name) for name in _OPTIMIZER_MEMBERS):  # A wrapper need be no torch Optimizer.
        raise InputError(
            f"{learner.name}.optimizer returned {optimizer!r:.80}. Return one torch.optim optimizer; "
            "a scheduler goes in the method scheduler."
        )
    own = {id(parameter) for parameter in learner.model.parameters()}
    if any(id(parameter) not in own for group in optimizer.param_groups for parameter in group["params"]):
        raise InputError(
            f"{learner.name}.optimizer trains a tensor that is not a parameter of the model it was given, so no "
            "checkpoint would hold it. Make it an nn.Parameter of that model."
        )
    return optimizer


def _is_setting(key: str, value: Any) -> bool:
    return key == "lr" or (key != "params" and isinstance(value, int | float | tuple))

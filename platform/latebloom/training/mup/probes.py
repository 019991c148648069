"""The task's model at the base width and at another, built only to be looked at."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.params import describe
from latebloom.errors import InputError, SettingError
from latebloom.training import rng
from latebloom.training.data.loader import make_loader
from latebloom.training.means import named_means
from latebloom.training.mup.even_draws import EvenDraws
from latebloom.training.mup.trace import Trace
from latebloom.training.mup.widths import Widths, shown, widths_in, with_widths
from latebloom.training.parallel import DistributedContext
from latebloom.training.parallelism.meta_init import fill_model, has_meta_weights
from latebloom.training.task import Task, set_params


@dataclass(frozen=True)
class Example:
    batch: Any
    is_stream: bool

    @classmethod
    def of(cls, task: Task, settings: LoopSettings, device: torch.device) -> "Example":
        loader = make_loader(task, "train", settings, DistributedContext(device))
        if loader is None:
            raise InputError("there is no train split")
        with closing(loader):
            return cls(loader.example(), loader.ordered)


class Probe:
    def __init__(self, task: Task, params: Mapping[str, Any], widths: Widths, device: torch.device, sign: int = 1):
        """Leaves `task.hp` at these widths."""
        self.widths = widths
        self._task = task
        self._device = device
        self.hp = set_params(task, with_widths(params, widths), device)
        rng.seed(rng.derive("mup", sign), device)
        with EvenDraws(sign):
            model = task.model(self.hp)
            self.model = model.module if isinstance(model, nn.DataParallel | DistributedDataParallel) else model
            if has_meta_weights(self.model):
                fill_model(self.model, self._initialize, lambda module: None, "init_meta_module")
        self.parameters = dict(self.model.named_parameters())

    def _initialize(self, name: str, module: nn.Module) -> None:
        self._task.init_meta_module(name, module, self.hp)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return shapes_of(self.model)

    def require_widths_kept(self) -> None:
        values = widths_in(describe(self.hp), self.widths)
        for name, width in self.widths.items():
            if values[name] != width:
                raise SettingError(
                    f"loop.mup.{name}",
                    f"derived_params turns {shown({name: width})} into {values[name]!r}. Give a base value that it "
                    f"keeps, or name the parameter that {name} is derived from.",
                )

    def trace(self, example: Example) -> Trace:
        trace = Trace(self.model.to(self._device))
        self.run(example, trace)
        return trace

    def run(self, example: Example, trace: Trace) -> list[Tensor]:
        """A forward pass and its losses, which it returns."""
        task = self._task
        task.hp = self.hp
        rng.seed(0, self._device)
        batch = copy.deepcopy(example.batch)
        with self._evaluating(trace), trace:
            if example.is_stream:
                output = task.forward_stream(self.model, batch, None)[0]
            else:
                output = task.forward(self.model, batch)
            losses = named_means(task.losses(output, batch), "losses")
        return [loss.total for loss in losses.values()]

    @contextmanager
    def _evaluating(self, trace: Trace) -> Iterator[None]:
        """A frozen part may belong to the trial's model too, so it is left as it was."""
        with ExitStack() as stack, torch.compiler.set_stance("force_eager"), torch.no_grad():
            for path, module in self.model.named_modules():
                stack.callback(setattr, module, "training", module.training)
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(partial(trace.note_output, path)))
            self.model.eval()
            yield


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    for name, parameter in model.named_parameters():
        if is_lazy(parameter):
            raise SettingError(
                "loop.mup", f'"{name}" is in a lazy layer, which has no size until it runs. Give it its input size.'
            )
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def require_same_layers(
    base: Mapping[str, tuple[int, ...]], other: Mapping[str, tuple[int, ...]], base_widths: Widths, widths: Widths
) -> None:
    for name in {**base, **other}:
        if name not in base or name not in other or len(base[name]) != len(other[name]):
            raise SettingError(
                "loop.mup",
                f'the model has other layers at {shown(widths)} than at {shown(base_widths)}, starting with "{name}". '
                "muP covers width alone: name only parameters that change the sizes of layers, and not their number.",
            )

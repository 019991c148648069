"""The settings of a process that one trial can change for the next, and putting them back."""

import gc
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch

from latebloom.worker.python_state import PythonState

_UNKNOWN = object()


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]

    def read(self) -> Any:
        try:
            return self.get()
        except (RuntimeError, OSError):  # torch will not name a precision that was set in both of its ways.
            return _UNKNOWN


def _attribute(owner: Any, name: str) -> _Setting:
    return _Setting(partial(getattr, owner, name), partial(setattr, owner, name))


def _autocast(device: str) -> list[_Setting]:
    return [
        _Setting(partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)),
        _Setting(partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)),
    ]


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    """Inside an autocast that was never left, torch would go on using the casts that it made of earlier weights."""
    while _autocast_depth() > depth:
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()


_entered: list[torch.inference_mode] = []


def _set_inference_mode(enabled: bool) -> None:
    """torch has no setter. The mode holds for as long as the object that entered it lives."""
    _entered.append(torch.inference_mode(enabled))
    _entered[-1].__enter__()


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)  # Naming the CPU would slow every call.


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0


def _hook_tables() -> list[_Setting]:
    """The hooks on every module or optimizer. torch has no public way to list them."""

    def refill(table: dict[Any, Any], hooks: dict[Any, Any]) -> None:
        table.clear()
        table.update(hooks)

    settings = []
    for module in map(import_module, ("torch.nn.modules.module", "torch.optim.optimizer")):
        for name, value in vars(module).items():
            if name.startswith("_global_") and isinstance(value, dict):
                settings.append(_Setting(value.copy, partial(refill, value)))
            elif name.startswith("_global_"):
                settings.append(_attribute(module, name))
    return settings


def _settings() -> list[_Setting]:
    """In the order of restoring: a broad switch comes before the narrow ones that it moves."""
    backends: Any = torch.backends
    cuda, cudnn, mkldnn = backends.cuda, backends.cudnn, backends.mkldnn
    precisions = [backends, cudnn, mkldnn, cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    attention = ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
    return [
        _Setting(torch.is_inference_mode_enabled, _set_inference_mode),
        _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
        _Setting(torch.get_default_dtype, torch.set_default_dtype),
        _Setting(torch.get_default_device, _set_default_device),
        _Setting(torch.get_num_threads, torch.set_num_threads),
        _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        _Setting(_flushes_denormals, torch.set_flush_denormal),
        _Setting(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda modes: torch.autograd.set_detect_anomaly(*modes),
        ),
        *_autocast("cpu"),
        *_autocast("cuda"),
        _Setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        _Setting(_autocast_depth, _set_autocast_depth),
        _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        *(_attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
        *(_attribute(owner, "fp32_precision") for owner in precisions),
        *(_attribute(cuda.matmul, f"allow_{dtype}_reduced_precision_reduction") for dtype in ("fp16", "bf16")),
        *(_attribute(mkldnn, name) for name in ("enabled", "deterministic")),
        *(_Setting(getattr(cuda, f"{name}_enabled"), getattr(cuda, f"enable_{name}")) for name in attention),
        _Setting(backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
        *_hook_tables(),
        _Setting(np.geterr, lambda handling: np.seterr(**handling)),
        _Setting(os.getcwd, os.chdir),
        _Setting(gc.isenabled, lambda enabled: gc.enable() if enabled else gc.disable()),
        _Setting(sys.getrecursionlimit, sys.setrecursionlimit),
    ]


class ProcessState:
    """The settings as they are when this is built. Some belong to a thread, so restore them on the same one."""

    def __init__(self) -> None:
        self._python = PythonState()
        self._values = [(setting, setting.read()) for setting in _settings()]

    def __repr__(self) -> str:
        return repr([value for _, value in self._values if value is not _UNKNOWN])

    def has_changed(self) -> bool:
        return any(value is not _UNKNOWN and setting.read() != value for setting, value in self._values)

    def restore(self) -> None:
        self._python.restore()
        for setting, value in self._values:
            if value is not _UNKNOWN and setting.read() != value:
                with suppress(FileNotFoundError), warnings.catch_warnings(action="ignore"):
                    setting.set(value)

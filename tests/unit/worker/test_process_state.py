"""A trial finds the process as the task's constructor left it."""

import gc
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import latebloom as lb
from latebloom.backends.local import LocalBackend
from latebloom.config.sweep import Resources
from latebloom.errors import SearchError
from latebloom.worker.process_state import ProcessState
from latebloom.worker.task_loading import locate_task
from support.file_searches import plane_sweep, search_with_sources, write_task
from support.tasks import Line, straight

HELD = []


def enter(context):
    HELD.append(context)
    context.__enter__()


def shrink(optimizer, *_):
    optimizer.param_groups[0]["params"][0].data.mul_(0.5)


CHANGES = {
    "grad": lambda: torch.set_grad_enabled(False),
    "inference": lambda: enter(torch.inference_mode()),
    "dtype": lambda: torch.set_default_dtype(torch.float64),
    "device": lambda: torch.set_default_device("meta"),
    "threads": lambda: torch.set_num_threads(3),
    "determinism": lambda: torch.use_deterministic_algorithms(True, warn_only=True),
    "precision": lambda: torch.set_float32_matmul_precision("medium"),
    "tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "new_precision": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "convolutions": lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    "autocast": lambda: enter(torch.autocast("cpu", torch.float16)),
    "cudnn": lambda: setattr(torch.backends.cudnn, "benchmark", True),
    "attention": lambda: torch.backends.cuda.enable_flash_sdp(False),
    "module_hook": lambda: nn.modules.module.register_module_forward_hook(lambda module, given, output: 2 * output),
    "optimizer_hook": lambda: register_optimizer_step_post_hook(shrink),
    "numpy": lambda: np.seterr(all="raise"),
    "folder": lambda: os.chdir("/"),
    "variables": lambda: os.environ.update(OMP_NUM_THREADS="7", LEFT_BEHIND="1"),
    "warnings": lambda: warnings.simplefilter("error"),
    "collector": gc.disable,
}


def answer(ask):
    try:
        return ask()
    except RuntimeError:
        return "refused"


def observe():
    layer = nn.Linear(2, 2)
    nn.init.ones_(layer.weight)
    nn.init.zeros_(layer.bias)
    torch.optim.SGD(layer.parameters()).step()
    output = layer(torch.ones(2))
    backends = torch.backends
    return [
        (output.requires_grad, output.is_inference(), output.dtype, output.is_meta or output.tolist()),
        (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled()),
        (answer(torch.get_float32_matmul_precision), answer(lambda: backends.cudnn.allow_tf32)),
        (backends.fp32_precision, backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision),
        (backends.cudnn.benchmark, backends.cuda.flash_sdp_enabled()),
        (np.geterr(), os.getcwd(), dict(os.environ), list(warnings.filters), gc.isenabled()),
    ]


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_setting_is_put_back(change):
    def change_and_restore():
        before = observe()
        state = ProcessState()
        try:
            CHANGES[change]()
            changed = observe()
        finally:
            state.restore()
        assert changed != before and observe() == before

    with ThreadPoolExecutor(1) as thread:  # An inference mode that was never left stays with its thread.
        thread.submit(change_and_restore).result(60)


class Vandal(lb.Callback):
    def on_fit_end(self, ending):
        for name in ("grad", "dtype", "module_hook", "optimizer_hook", "autocast"):
            CHANGES[name]()


class Careless(Line):
    def callbacks(self, hp):
        return [Vandal()]


def test_trials_after_a_careless_one_train_as_they_would_alone(project):
    result = search_with_sources(project, plane_sweep(Careless, [0.01, 0.02, 0.03]))
    assert len(result.trials) == 3 and result.best.test
    for trial in result.trials:
        curve = [(row["epoch"], row["val/loss"]) for row in trial.history]
        assert curve == straight(Line(), trial.params, **trial.loop)
    assert not any(trial.worker_failures for trial in result._state.trials.values())
    assert torch.get_default_dtype() == torch.float32


def test_what_the_constructor_sets_holds_for_every_trial(project):
    write_task(
        project,
        """
        class Precise(Plane):
            def __init__(self):
                torch.set_default_dtype(torch.float64)

            def model(self, hp):
                assert torch.get_default_dtype() == torch.float64
                return super().model(hp)
        """,
    )
    result = search_with_sources(project, plane_sweep("task.py:Precise", [0.01, 0.02]))
    assert [trial.reason for trial in result.trials] == ["max_epochs"] * 2


def test_a_worker_thread_that_a_trial_has_spoilt_is_replaced(project):
    write_task(
        project,
        """
        class Leaky(Plane):
            used = False

            def model(self, hp):
                if self.used and hp.lr == 0.02:
                    raise MemoryError
                self.used = True
                return super().model(hp)
        """,
    )
    result = search_with_sources(project, plane_sweep("task.py:Leaky", [0.01, 0.02, 0.03]))
    assert [trial.reason for trial in result.trials] == ["max_epochs"] * 3
    assert any("works on a fresh one" in warning for warning in result.warnings)


RELEASE = threading.Event()


class Stuck(Line):
    def __init__(self):
        RELEASE.wait(60)


@pytest.mark.slow
def test_a_thread_that_hangs_is_not_replaced(project, monkeypatch):
    monkeypatch.setattr(sys.modules[LocalBackend.__module__], "_ENDING_SECONDS", 0)
    backend = LocalBackend(locate_task(Stuck, {}, project), Resources())
    worker = backend.start_worker()
    with pytest.raises(SearchError, match="hangs"):
        backend.discard_worker(worker)
    RELEASE.set()
    assert worker.has_ended(60)

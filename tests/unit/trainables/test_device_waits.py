"""An ordinary training step never waits for the device.

The meta device stands in for a GPU: it is not the CPU, and it has no values that could be read.
"""

import math
import traceback
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from latebloom.trainables.downscaling import Downscaling
from latebloom.trainables.grokking import Grokking
from latebloom.trainables.language_model import LanguageModel
from latebloom.trainables.transformer import Transformer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import latebloom as lb
from latebloom.training.means import Mean, Sums
from latebloom.training.parallel import DistributedContext
from support.loop_tasks import Blobs, Poisoned, build, drive, same

aten = torch.ops.aten
WARM_UP = 3
STEPS = 33  # past two looks at the loss
LOOP = {"epochs": 1, "clip_norm": 1, "average": {"kind": "ema"}, "full_train": False, "eval_at_start": False}
ALL_LOSSES = {"mae_weight": 1, "gradient_weight": 1, "angle_weight": 1}
SHAPED_BY_VALUES = (aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.bincount)


class Waits(TorchDispatchMode):
    """Notes where the host would wait: a value is read, a shape depends on values, or a copy blocks."""

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        op = func.overloadpacket
        on_device = any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves(args))
        if op in (aten._local_scalar_dense, aten.equal) and on_device:
            self._note("read")
            return True if op is aten.equal or args[0].dtype == torch.bool else 1
        if op is aten._to_copy and torch.device(kwargs.get("device") or args[0].device) != args[0].device:
            if not kwargs.get("non_blocking"):
                self._note("copy")
            if args[0].is_meta:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if op is aten.copy_ and args[0].device != args[1].device and not any(args[2:]):
            self._note("copy")
        if op in (aten.index, aten.index_put_) and on_device:
            indices = [index for index in args[1] if index is not None]
            if any(index.dtype == torch.bool or index.is_cpu for index in indices):
                self._note("index")
        if op in SHAPED_BY_VALUES and on_device:
            self._note("shape")
        return func(*args, **kwargs)

    def _note(self, kind):
        frames = [frame for frame in traceback.extract_stack()[:-2] if "/torch/" not in frame.filename]
        self.places.append(f"{kind} at {frames[-1].filename}:{frames[-1].lineno}")


def ordinary_steps(trainer, begin, end):
    """Calls `begin` after the first steps, and stops the trainer with `end` before the pass is over."""

    def is_over():  # It is asked after each step.
        if trainer.state.step == WARM_UP:
            begin()
        if trainer.state.step == STEPS:
            end()
        return trainer.state.step >= STEPS

    assert list(trainer.run(1, is_over)) == [] and trainer.state.step == STEPS


def fake_events(monkeypatch, is_done):
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=is_done))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)


@pytest.fixture
def waits_on_meta(monkeypatch):
    fake_events(monkeypatch, lambda: True)
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda parameter: None)
    context = DistributedContext()
    context.device = torch.device("meta")

    def count(task, params):
        found = []
        with Waits() as waits:
            # `torch.tensor(1.0, device=...)` copies below the dispatcher.
            for name in ("tensor", "as_tensor"):
                monkeypatch.setattr(torch, name, noting_copies(getattr(torch, name), waits))
            trainer = build(task, params, context=context, **LOOP)
            ordinary_steps(trainer, waits.places.clear, lambda: found.extend(waits.places))
        return sorted(set(found))

    return count


def noting_copies(make, waits):
    def made(data, *arguments, **options):
        tensor = make(data, *arguments, **options)
        if tensor.is_meta and not isinstance(data, torch.Tensor):
            waits._note("copy")
        return tensor

    return made


@pytest.fixture(params=["language_model", "transformer", "downscaling"])
def case(request, tmp_path):
    (tmp_path / "text").write_text("".join(f"{n}={n * n}\n" for n in range(80)))
    if request.param == "transformer":
        return Transformer(tmp_path / "text"), {"width": 16, "layers": 1, "window": 2, "tied": True, "batch_size": 3}
    if request.param == "language_model":
        params = {"hidden": 4, "window": 2, "tied": True, "input_dropout": 0.1, "batch_size": 3}
        return LanguageModel(tmp_path / "text"), params
    u, v, height = np.random.default_rng(0).normal(size=(3, 120, 8, 8))
    np.savez(tmp_path / "wind.npz", u=u, v=v, height=height[0])
    task = Downscaling(tmp_path / "wind.npz", ["u", "v"], factor=2, static="height", vector=True)
    return task, {"network": "linear", "batch_size": 2, **ALL_LOSSES}


@pytest.mark.slow
def test_no_step_of_a_shipped_task_waits(case, waits_on_meta):
    assert waits_on_meta(*case) == []


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_torch_itself_sees_no_wait_on_a_gpu(case, precision):
    trainer = build(*case, context=DistributedContext("cuda"), precision=precision, **LOOP)
    set_mode = torch.cuda.set_sync_debug_mode
    try:
        ordinary_steps(trainer, lambda: set_mode("error"), lambda: set_mode("default"))
    finally:
        set_mode("default")


@pytest.mark.cuda
def test_a_gpu_trains_them_like_the_cpu(case, accelerator):
    task, params = case
    params = {key: value for key, value in params.items() if key != "input_dropout"}  # A GPU draws other masks.
    found, expected = (
        drive(task, params, epochs=2, steps_per_epoch=3, context=DistributedContext(device)).metrics
        for device in (accelerator, "cpu")
    )
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3)


class Careless(Blobs):
    def losses(self, output, batch):
        bool(output.isnan().any())
        output = output * torch.ones(3).to(output.device)
        output = output + torch.tensor(1.0, device=output.device)
        output = output[:, torch.arange(3)]
        return super().losses(output, batch)


@pytest.mark.slow
def test_the_count_sees_each_kind_of_wait(waits_on_meta):
    places = waits_on_meta(Careless(train=400), {})
    assert [place.split()[0] for place in places] == ["copy", "copy", "index", "read"]
    assert all(__file__ in place for place in places)


class Collated(LanguageModel):
    def collate(self, samples):
        return [torch.stack(column) for column in zip(*samples, strict=True)]


@pytest.mark.slow
def test_sliced_windows_train_as_collated_ones_do(tmp_path):
    (tmp_path / "text").write_text("".join(f"{n}={n * n}\n" for n in range(50)))
    params = {"hidden": 4, "window": 8, "batch_size": 7, "input_dropout": 0.2}
    sliced, collated = (drive(task(tmp_path / "text"), params, epochs=2) for task in (LanguageModel, Collated))
    assert sliced.metrics == collated.metrics
    same(sliced.weights, collated.weights)


def test_noise_on_the_update_follows_the_optimizers_own_count():
    def after(task, params, **options):
        return drive(task, {"modulus": 5, "width": 4, "layers": 1, "batch_size": 5, **params}, epochs=2, **options)

    saved = after(Grokking(), {"update_noise": 1}, halt=2).saved
    same(after(Grokking(), {"update_noise": 1}, saved=saved).weights, after(Grokking(), {"update_noise": 1}).weights)


class Slow(torch.Tensor):
    """A number that claims to be on a GPU."""

    is_cpu = False


def test_a_look_at_the_loss_takes_only_what_has_arrived(monkeypatch):
    arrived = False
    fake_events(monkeypatch, lambda: arrived)
    sums = Sums()
    sums.add({"loss": Mean(torch.tensor(1.0).as_subclass(Slow), 1)})
    assert sums.finite(wait=False)
    sums.add({"loss": Mean(torch.tensor(math.nan).as_subclass(Slow), 1)})
    assert sums.finite(wait=False) and not sums.finite()
    arrived = True
    assert [sums.finite(wait=False), sums.finite(wait=False)] == [True, False]


@pytest.mark.cuda
def test_divergence_ends_a_long_epoch_early(accelerator):
    options = {"epochs": 1, "steps_per_epoch": 2000, "callbacks": [], "device": accelerator}
    task = Poisoned(call=6)
    assert lb.fit(task, {"batch_size": 8}, **options).reason == "diverged"
    assert task.calls_left > -200

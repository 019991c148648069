"""The winner's checkpoint as a model that runs on a CPU without the task's folder."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.validation import check
from latebloom.storage.events import ModelExported
from latebloom.storage.outages import StorageFailed
from latebloom.storage.store import Store
from latebloom.training import trees
from latebloom.training.checkpoints import load_checkpoint
from latebloom.training.learner import Learner
from latebloom.training.mup.readout_hooks import drop_marks, load_without_hooks
from latebloom.training.parallel import DistributedContext
from latebloom.worker.example_call import ROWS, Call, example_call, tensors_in
from latebloom.worker.model_folder import PRETRAINED, Packed, Spec, write_model
from latebloom.worker.pickling import pickle_model
from latebloom.worker.pretrained import Pretrained, export_pretrained
from latebloom.worker.protocol import RunTest

logger = logging.getLogger(__name__)


def export_model(task: Any, command: RunTest, folder: Store) -> ModelExported:
    """Raises only if storage is down: a search is worth more than its export."""
    checkpoint = command.checkpoint.rpartition("/")[2]
    problem = None
    pretrained = Pretrained()
    try:
        folder.remove("")
        settings = check(LoopSettings, {**command.loop, "compile": False, "mup": None})
        learner = Learner(task, command.params, settings, DistributedContext())
        manifest, saved = load_checkpoint(Store(command.checkpoint), weights_only=True)
        load_without_hooks(learner.model, saved["model"])
        del saved
        facts = {"trial": command.trial, "checkpoint": checkpoint, "epoch": manifest["epoch"]}
        problem = _export_for_mlflow(learner, folder, facts)
        drop_marks(learner.model)
        pretrained = export_pretrained(learner, folder / PRETRAINED)
    except StorageFailed:
        raise
    except Exception as error:
        problem = _problem(error)
    return ModelExported(
        trial=command.trial,
        checkpoint=checkpoint,
        problem=problem,
        pretrained_call=pretrained.call,
        pretrained_warning=pretrained.warning,
    )


def _problem(error: Exception) -> str:
    logger.debug("The export failed.", exc_info=True)
    return " ".join(str(error).split())[:600] or type(error).__name__


def _export_for_mlflow(learner: Learner, folder: Store, facts: dict[str, Any]) -> str | None:
    """Returns the problem, if there is one. The model goes through a file, to be in memory only once."""
    try:
        with tempfile.TemporaryDirectory(prefix="latebloom-", ignore_cleanup_errors=True) as scratch:
            write_model(folder, _packed(learner, Path(scratch)), facts)
    except StorageFailed:
        raise
    except Exception as error:
        return _problem(error)
    return None


def _packed(learner: Learner, scratch: Path) -> Packed:
    """A pickle comes first: it takes milliseconds, and stays a module that takes inputs of any size on any device."""
    model = learner.model.eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return _as_pickle(learner, scratch / "model.pth")
        except Exception as unpicklable:
            try:
                return _as_graph(model, example_call(learner, model), scratch / "model.pt2")
            except Exception as untraceable:
                reasons = f"pickle: {_brief(unpicklable)}; torch.export: {_brief(untraceable)}"
                raise ValueError(f"it can be neither pickled nor traced ({reasons})") from None


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def _as_pickle(learner: Learner, file: Path) -> Packed:
    modules = pickle_model(learner.model, file)  # before any call, which might leave state in it
    copy = torch.load(file, weights_only=False, mmap=True)
    call = example_call(learner, copy)
    if call is None and example_call(learner, learner.model):
        raise ValueError("its unpickled copy does not run")
    return Packed("pickle", file, modules, *_signature(copy, call))


def _as_graph(model: nn.Module, call: Call | None, file: Path) -> Packed:
    if call is None or call.kwargs or not all(isinstance(value, Tensor) for value in call.args):
        raise ValueError("its arguments are not plain tensors")
    program = torch.export.export(model, call.args, dynamic_shapes=[{0: torch.export.Dim.AUTO} for _ in call.args])
    torch.export.save(program, file)
    loaded = torch.export.load(file).module()
    for rows in (1, 2, ROWS):
        _require_same(Call(tuple(value[:rows] for value in call.args), {}, {}), loaded, model)
    return Packed("pt2", file, set(), *_signature(loaded, call))


def _require_same(call: Call, copy: Any, model: nn.Module) -> None:
    found = tensors_in(call.on(copy))
    expected = tensors_in(call.on(model))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True, msg="the copy's output differs")


def _signature(model: Any, call: Call | None) -> tuple[list[Spec], Spec | None]:
    """MLflow refuses any other size than the signature's, so an axis is fixed only if the model needs it to be."""
    if call is None or not call.named:
        return [], None
    calls = [call]
    outputs = [call.on(model)]
    for shorter in _shortened(call):
        with suppress(Exception):
            outputs.append(shorter.on(model))
            calls.append(shorter)
    try:
        # With a name, an input can be given as the task gave it: in a dict.
        with_names = len(call.named) > 1 or call.lost_targets
        inputs = [_spec(name if with_names else None, [each.named[name] for each in calls]) for name in call.named]
        return inputs, _spec(None, outputs) if isinstance(outputs[0], Tensor) else None
    except TypeError:  # NumPy has no bfloat16.
        return [], None


def _shortened(call: Call) -> Iterator[Call]:
    """The call with one axis halved: of one input, and of all that have it."""
    names = list(call.named)
    for axis in range(1, max(tensor.ndim for tensor in call.named.values())):
        for group in [names, *([name] for name in names if names[1:])]:
            cut = {
                id(tensor): tensor.narrow(axis, 0, tensor.shape[axis] // 2).contiguous()
                for tensor in map(call.named.__getitem__, group)
                if tensor.ndim > axis and tensor.shape[axis] > 1
            }
            if cut:
                yield Call(*trees.each(lambda t, cut=cut: cut.get(id(t), t), (call.args, call.kwargs, call.named)))


def _spec(name: str | None, tensors: list[Tensor]) -> Spec:
    first = tensors[0].detach()
    same = [tensor for tensor in tensors if tensor.ndim == first.ndim]
    shape = [size if axis and all(t.shape[axis] == size for t in same) else -1 for axis, size in enumerate(first.shape)]
    return Spec(name, str(first.numpy().dtype), shape)

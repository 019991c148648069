"""The winner's checkpoint as a model that runs on a CPU without the task's folder."""

import inspect
import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.validation import check
from latebloom.storage.events import ModelExported
from latebloom.storage.outages import StorageFailed
from latebloom.storage.store import Store
from latebloom.training import trees
from latebloom.training.batches import records_as_dicts
from latebloom.training.checkpoints import load_checkpoint
from latebloom.training.learner import Learner
from latebloom.training.parallel import DistributedContext
from latebloom.training.weights import load_weights
from latebloom.worker.model_folder import Packed, Spec, write_model
from latebloom.worker.pickling import pickled
from latebloom.worker.protocol import RunTest

logger = logging.getLogger(__name__)

_ROWS = 3
_TARGET = re.compile(r"(.*_)?(labels?|targets?)|y|(start|end)_positions")


@dataclass(frozen=True)
class _Call:
    """Arguments that the model accepts. `named` holds them by name if all are tensors."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Tensor]
    lost_targets: bool = False  # whether the task passed targets as well

    def on(self, model: Any) -> Any:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            args, kwargs = trees.each(Tensor.clone, (self.args, self.kwargs))  # A model may work in place.
            return model(*args, **kwargs)


def export_model(task: Any, command: RunTest, folder: Store) -> ModelExported:
    """Raises only if storage is down: a search is worth more than its export."""
    checkpoint = command.checkpoint.rpartition("/")[2]
    problem = None
    try:
        folder.remove("")
        settings = check(LoopSettings, {**command.loop, "compile": False})
        learner = Learner(task, command.params, settings, DistributedContext())
        manifest, saved = load_checkpoint(Store(command.checkpoint), weights_only=True)
        load_weights(learner.model, saved["model"])
        facts = {"trial": command.trial, "checkpoint": checkpoint, "epoch": manifest["epoch"]}
        write_model(folder, _packed(learner), facts)
    except StorageFailed:
        raise
    except Exception as error:
        logger.debug("The export failed.", exc_info=True)
        problem = " ".join(str(error).split())[:600] or type(error).__name__
    return ModelExported(trial=command.trial, checkpoint=checkpoint, problem=problem)


def _packed(learner: Learner) -> Packed:
    """A pickle comes first: it takes milliseconds, and stays a module that takes inputs of any size on any device."""
    model = learner.model.eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return _as_pickle(learner)
        except Exception as unpicklable:
            try:
                return _as_graph(model, _example(learner, model))
            except Exception as untraceable:
                reasons = f"pickle: {_brief(unpicklable)}; torch.export: {_brief(untraceable)}"
                raise ValueError(f"it can be neither pickled nor traced ({reasons})") from None


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def _example(learner: Learner, model: nn.Module) -> _Call | None:
    """What the task passes to the model for a few samples. None if that cannot be found out."""
    task = learner.task
    seen: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
    hook = model.register_forward_pre_hook(lambda _, *given: seen.append(given), with_kwargs=True)
    try:
        loader = learner.loader("val") or learner.required_loader("train")
        batch = next(iter(loader.resized(_ROWS).batches())).parts[0][1]
        with torch.no_grad():
            if loader.ordered:
                task.forward_stream(model, batch, None)
            else:
                task.forward(model, batch)
        args, kwargs = seen[0] if seen else ((batch[0],), {})
        bound = inspect.signature(model.forward).bind(*args, **kwargs)
        call = _call_with(model, bound.arguments)
        call.on(model)
        return _without_targets(model, bound.arguments) or call
    except Exception:
        return None
    finally:
        hook.remove()


def _call_with(model: nn.Module, arguments: dict[str, Any]) -> _Call:
    bound = inspect.signature(model.forward).bind_partial()
    bound.arguments.update(arguments)
    named = {name: value for name, value in arguments.items() if value is not None}
    plain = all(isinstance(value, Tensor) for value in named.values())
    return _Call(bound.args, bound.kwargs, named if plain else {})


def _without_targets(model: nn.Module, arguments: dict[str, Any]) -> _Call | None:
    """The call for a model that computes its own loss, as Hugging Face's do. None unless it predicts as well so."""
    targets = {name: value for name, value in arguments.items() if _TARGET.fullmatch(name) and torch.is_tensor(value)}
    inputs = {name: value for name, value in arguments.items() if name not in targets}
    if not targets:
        return None
    with suppress(Exception):  # It needs them.
        # Hugging Face's encoder-decoders make their decoder's input from the labels, unless they are given it.
        if decoder_input_from := getattr(model, "prepare_decoder_input_ids_from_labels", None):
            inputs.setdefault("decoder_input_ids", decoder_input_from(targets["labels"]))
        call = replace(_call_with(model, inputs), lost_targets=True)
        found = _predictions(call, model)
        expected = _predictions(_call_with(model, arguments), model)
        if found and _all_among(found, expected):
            return call
        # Without targets it gives something else. That is in order unless they are an input, as a class to draw is.
        others = {name: (value == 0).to(value.dtype) for name, value in targets.items()}
        if found and _all_among(_predictions(_call_with(model, arguments | others), model), expected):
            return call
    return None


def _predictions(call: _Call, model: nn.Module) -> list[Tensor]:
    """All outputs but the single numbers, which are losses."""
    return [tensor for tensor in _tensors(records_as_dicts(call.on(model))) if tensor.ndim]


def _all_among(tensors: list[Tensor], others: list[Tensor]) -> bool:
    return all(any(torch.equal(tensor, other) for other in others) for tensor in tensors)


def _as_pickle(learner: Learner) -> Packed:
    content, modules = pickled(learner.model)  # before any call, which might leave state in it
    copy = torch.load(io.BytesIO(content), weights_only=False)
    call = _example(learner, copy)
    if call is None and _example(learner, learner.model):
        raise ValueError("its unpickled copy does not run")
    return Packed("pickle", content, modules, *_signature(copy, call))


def _as_graph(model: nn.Module, call: _Call | None) -> Packed:
    if call is None or call.kwargs or not all(isinstance(value, Tensor) for value in call.args):
        raise ValueError("its arguments are not plain tensors")
    program = torch.export.export(model, call.args, dynamic_shapes=[{0: torch.export.Dim.AUTO} for _ in call.args])
    content = io.BytesIO()
    torch.export.save(program, content)
    loaded = torch.export.load(io.BytesIO(content.getvalue())).module()
    for rows in (1, 2, _ROWS):
        _require_same(_Call(tuple(value[:rows] for value in call.args), {}, {}), loaded, model)
    return Packed("pt2", content.getvalue(), set(), *_signature(loaded, call))


def _require_same(call: _Call, copy: Any, model: nn.Module) -> None:
    found = _tensors(call.on(copy))
    expected = _tensors(call.on(model))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True, msg="the copy's output differs")


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    trees.each(found.append, tree)
    return found


def _signature(model: Any, call: _Call | None) -> tuple[list[Spec], Spec | None]:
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


def _shortened(call: _Call) -> Iterator[_Call]:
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
                yield _Call(*trees.each(lambda t, cut=cut: cut.get(id(t), t), (call.args, call.kwargs, call.named)))


def _spec(name: str | None, tensors: list[Tensor]) -> Spec:
    first = tensors[0].detach()
    same = [tensor for tensor in tensors if tensor.ndim == first.ndim]
    shape = [size if axis and all(t.shape[axis] == size for t in same) else -1 for axis, size in enumerate(first.shape)]
    return Spec(name, str(first.numpy().dtype), shape)

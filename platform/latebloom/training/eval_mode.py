"""Finding the parts of a model that stay in eval mode during training, probably by accident."""

import inspect
import re
from collections.abc import Sequence

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

_DROPOUT = re.compile(r"dropout|drop_?(path|prob|rate|connect|p$)|(^|_)p?drop$|layerdrop|stochastic_?depth", re.I)
_NAMED = 3


def eval_mode_warning(task_name: str, model: nn.Module, kept_in_eval: Sequence[nn.Module]) -> str | None:
    kept = {id(part) for part in kept_in_eval}
    found: dict[str, set[str]] = {}  # by the name of an outermost part in eval mode: what it holds
    outermost = None
    for name, part in model.named_modules():
        if id(part) not in kept:
            continue
        if outermost is None or not name.startswith(f"{outermost}."):
            outermost = name
        if _has_dropout(part):
            found.setdefault(outermost, set()).add("dropout")
        if _has_weights_to_train(part):
            found.setdefault(outermost, set()).add("trainable weights")
    if not found:
        return None
    parts = [
        f'"{name}" ({type(model.get_submodule(name)).__name__}, with {" and ".join(sorted(holds))})'
        for name, holds in list(found.items())[:_NAMED]
    ]
    if len(found) > _NAMED:
        parts.append(f"{len(found) - _NAMED} more")
    return (
        f"{task_name}.model left {', '.join(parts)} in eval mode. Such a part stays in it during training, so its "
        "dropout is off and its BatchNorm statistics are fixed. from_pretrained returns a model in eval mode. "
        "Unless you mean that, call .train() on the part before you return the model."
    )


def _has_weights_to_train(part: nn.Module) -> bool:
    if isinstance(part, _NormBase):  # Eval mode is the way to freeze its statistics.
        return False
    return any(parameter.requires_grad for parameter in part.parameters(recurse=False))


def _has_dropout(part: nn.Module) -> bool:
    """Of its own: as a layer, as a rate like that of attention or an LSTM, or as a call in its `forward`."""
    if isinstance(part, nn.RNNBase) and part.num_layers == 1:
        return False
    if _DROPOUT.search(type(part).__name__):
        return any(map(_is_rate, vars(part).values()))
    rates = [value for name, value in vars(part).items() if _DROPOUT.search(name)]
    if rates or any(_DROPOUT.search(name) for name, _ in part.named_children()):
        return any(map(_is_rate, rates))
    forward = inspect.getattr_static(type(part), "forward")
    code = getattr(inspect.unwrap(forward), "__code__", None)
    names = code.co_names if code else ()
    return "training" in names and any(map(_DROPOUT.search, names))


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= 1

"""Refuses a model that has outlived an earlier trial of this worker, as one that is built at the top of a file does."""

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from latebloom.errors import InputError

_SAMPLE = 64  # values of each tensor, which is enough to see that it has been trained

_first_seen = WeakIdKeyDictionary()  # by module


def refuse_inherited(model: nn.Module) -> None:
    """Call it as a trial begins. Frozen parts may be shared, and so may those that are set back to where they began."""
    for part in model.modules():
        own = [weight for weight in part.parameters(recurse=False) if type(weight) is nn.Parameter]
        if not any(weight.requires_grad for weight in own):
            continue
        sample = [weight.detach().flatten()[:_SAMPLE].tolist() for weight in own if _is_dense(weight)]
        if _first_seen.setdefault(part, sample) != sample:
            raise InputError(
                "the model has weights that an earlier trial has trained, so this one would go on from there. Build it "
                "inside the function, or take copy.deepcopy of a pretrained one."
            )


def _is_dense(weight: nn.Parameter) -> bool:
    return weight.layout == torch.strided and not weight.is_meta

"""A model's state dict, under the names that it has without torch.compile."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from latebloom.errors import InputError
from latebloom.training.blueprints import NoBlueprint, plan_rebuilding, rebuild
from latebloom.training.lagging_copies import wait_for_copies
from latebloom.training.model_values import are_equal, set_values
from latebloom.training.trees import is_ordinary

# In a state dict's metadata, beside the modules' versions. No module's name has this form, so torch passes it over.
_CHANGES = ".changes"

BUILD_IT_IN = "Build that in the task's model method, and let the callback switch it on with a plain attribute."


def uncompiled_name(key: str) -> str:
    return key.replace("_orig_mod.", "")


def metadata_of(weights: Mapping[str, Any]) -> dict[str, Any]:
    return getattr(weights, "_metadata", {})


def state_dict_of(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> dict[str, Tensor]:
    weights: Any = OrderedDict(tensors)
    weights._metadata = OrderedDict(metadata)
    return weights


def _uncompiled_path(path: str) -> str:
    return uncompiled_name(f"{path}.").removesuffix(".")


def weights_of(model: nn.Module, values: Mapping[str, Any] | None = None, parts: Sequence[str] = ()) -> dict[str, Any]:
    """`values` and `parts` are what callbacks have changed, as `ModelChanges` gives them."""
    own = model.state_dict()
    metadata = {_uncompiled_path(path): entry for path, entry in metadata_of(own).items()}
    if values or parts:
        metadata[_CHANGES] = {"values": values or {}, "parts": list(parts), "plan": plan_rebuilding(model, parts)}
    return state_dict_of({uncompiled_name(key): value for key, value in own.items()}, metadata)


def changes_in(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The `values` and `parts` that `weights_of` was given, and with any parts a `plan` to rebuild them."""
    return metadata_of(weights).get(_CHANGES, {"values": {}, "parts": []})


def are_same_weights(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    wait_for_copies()
    if list(first) != list(second) or not are_equal(changes_in(first), changes_in(second)):
        return False
    return all(_is_shared(first[name], second[name]) or are_equal(first[name], second[name]) for name in first)


def _is_shared(first: Any, second: Any) -> bool:
    is_comparable = is_ordinary(first) and is_ordinary(second)
    return is_comparable and (first.dtype, first.device) == (second.dtype, second.device) and first.is_set_to(second)


def listed(parts: Sequence[str]) -> str:
    more = f" and {len(parts) - 3} more" if len(parts) > 3 else ""
    return ", ".join(parts[:3]) + more


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Make a newly built model the one that these weights were taken from, or say why it is not."""
    changes = changes_in(weights)
    lost = []
    if changes["parts"]:
        lost = changes["plan"]["lost"]
        try:
            rebuild(model, changes["plan"])
        except (NoBlueprint, AttributeError):  # Its class, or its place in the model, is not there.
            lost = changes["parts"]
    lacking = f"a callback changed {listed(lost)} during training, which a checkpoint cannot hold. {BUILD_IT_IN}"
    try:
        load_tensors(model, weights)
    except InputError:
        if lost:
            raise InputError(f"the checkpoint does not fit a new model: {lacking}") from None
        raise
    if lost:
        warnings.warn(f"This model may not predict as the trained one did: {lacking}", stacklevel=2)
    set_values(model, changes["values"])


def load_tensors(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        _prune_alike(model, weights)
        own = model.state_dict()
        names = {uncompiled_name(key): key for key in own}
        saved = metadata_of(weights)
        # Checkpoints of the first release have no metadata, and torch would take them for its own oldest layout.
        metadata = {path: saved.get(_uncompiled_path(path), entry) for path, entry in metadata_of(own).items()}
        given = {**weights, **_in_place_already({name: own[key] for name, key in names.items()}, weights)}
        model.load_state_dict(state_dict_of({names.get(key, key): value for key, value in given.items()}, metadata))
    except (RuntimeError, KeyError) as error:  # A quantised layer looks its keys up by itself.
        raise InputError(
            f"the checkpoint does not fit this model. Use the parameters and code that trained it.\n{error}"
        ) from None
    if shared := getattr(weights, "frozen", None):
        _give_own_memory(model, {weights[name].untyped_storage().data_ptr() for name in shared})
    with torch.no_grad():
        for key in _pruned(own):  # torch would bring these up to date only at the next forward call.
            module, name = _owner(model, key)
            if isinstance(vars(module).get(name), Tensor):
                setattr(module, name, getattr(module, f"{name}_orig") * getattr(module, f"{name}_mask"))


def _in_place_already(own: Mapping[str, Any], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The model's frozen tensors that equal the saved ones. torch copies nothing from a tensor to itself."""
    same: dict[str, Tensor] = {}
    for name, (held, first_name) in getattr(weights, "frozen", {}).items():
        tensor = own.get(name)
        if _is_shared(tensor, same.get(first_name)) or (is_ordinary(tensor) and held.equals(tensor)):
            same[name] = own[name]
    return same


def _give_own_memory(model: nn.Module, addresses: set[int]) -> None:
    """A module may adopt a tensor that it is given to load, and must not write to one that other trials share."""
    for tensor in filter(is_ordinary, [*model.parameters(), *model.buffers()]):
        if tensor.untyped_storage().data_ptr() in addresses:
            tensor.data = tensor.data.clone()


def _pruned(weights: Mapping[str, Tensor]) -> list[str]:
    stems = [key.removesuffix("_orig") for key in weights if key.endswith("_orig")]
    return [stem for stem in stems if f"{stem}_mask" in weights]


def _owner(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    path, _, name = key.rpartition(".")
    return model.get_submodule(path), name


def _prune_alike(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give masks to just those parameters that have one in `weights`."""
    for key in _pruned(dict(model.named_parameters()) | dict(model.named_buffers())):
        if uncompiled_name(key) in weights:
            prune.remove(*_owner(model, key))
    if wanted := _pruned(weights):
        own = {uncompiled_name(key): key for key, _ in model.named_parameters(remove_duplicate=False)}
        for key in wanted:
            if key in own:
                module, name = _owner(model, own[key])
                if name in dict(module.named_parameters(recurse=False)):  # A shared module has several names.
                    prune.identity(module, name)


def parameter_count(model: nn.Module) -> int:
    """A lazy layer counts from its first batch on."""
    return sum(parameter.numel() for parameter in model.parameters() if not nn.parameter.is_lazy(parameter))

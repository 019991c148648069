"""A model's state dict, under the names that it has without torch.compile."""

from collections.abc import Mapping

from torch import Tensor, nn

from latebloom.errors import InputError


def uncompiled_name(key: str) -> str:
    return key.replace("_orig_mod.", "")


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {uncompiled_name(key): value for key, value in model.state_dict().items()}


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    own = {uncompiled_name(key): key for key in model.state_dict()}
    try:
        model.load_state_dict({own.get(key, key): value for key, value in weights.items()})
    except RuntimeError as error:
        raise InputError(
            f"the checkpoint does not fit this model. Use the parameters and code that trained it.\n{error}"
        ) from None

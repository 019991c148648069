"""Validated settings, with pydantic's findings put as one sentence about one key."""

import types
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from latebloom.errors import SettingError, nearest

Model = TypeVar("Model", bound=BaseModel)


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"needs a number, got {str(value).lower()}.")
    return value


def _countable(value: Any) -> Any:
    if isinstance(value, int) and value > 1e100:  # Products of such counts overflow a float.
        raise ValueError("is over 1e100, the limit. Use a smaller number.")
    return _no_boolean(value)


Number = Annotated[float, BeforeValidator(_no_boolean), Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Whole = Annotated[int, BeforeValidator(_countable), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_countable), Field(ge=1)]


class Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def check(model: type[Model], values: Mapping[str, Any], under: str = "") -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise explain(model, error, under) from None


def explain(model: type[BaseModel], error: ValidationError, under: str = "") -> SettingError:
    # A misspelt key also leaves the right one missing, and is the better clue.
    found = min(error.errors(), key=lambda finding: finding["type"] != "extra_forbidden")
    path = found["loc"]
    kind = found["type"]
    if kind == "extra_forbidden":
        problem = "unknown key. " + nearest(str(path[-1]), _keys(model, path[:-1]))
    elif kind == "missing":
        problem = "is missing. Add it."
    elif kind == "value_error":
        problem = str(found["ctx"]["error"])
    elif kind in ("model_type", "dict_type"):
        keys = _keys(model, path)
        remedy = nearest("", keys) if keys else "Write each as key: value, with a plain space after the colon."
        problem = f"needs keys under it, got {found['input']!r:.80}. {remedy}"
    else:
        problem = f"{found['msg'].removeprefix('Input ')}, got {found['input']!r:.80}."
    return SettingError(".".join(str(part) for part in (under, *path) if part != ""), problem)


def _keys(annotation: Any, path: Sequence[str | int]) -> list[str]:
    if isinstance(annotation, type) and not isinstance(annotation, types.GenericAlias):
        if not issubclass(annotation, BaseModel):
            return []
        path = [part for part in path if isinstance(part, str)]
        if not path:
            return list(annotation.model_fields)
        field = annotation.model_fields.get(str(path[0]))
        return _keys(field.annotation, path[1:]) if field else []
    return [key for inner in typing.get_args(annotation) for key in _keys(inner, path)]

"""The parameters that `loop.mup` names, whose nested ones have dots."""

from collections.abc import Iterable, Mapping
from typing import Any

from latebloom.config.differences import flattened
from latebloom.config.values import key_text
from latebloom.errors import SettingError, nearest

Widths = dict[str, float]


def shown(widths: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={width}" for name, width in widths.items())


def _with_positions(values: Mapping[str, Any]) -> dict[str, Any]:
    """Also the items of lists, as in `channels.0`."""
    flat = flattened(values)
    lists = {name: dict(enumerate(value)) for name, value in flat.items() if isinstance(value, list) and value}
    return flat | _with_positions(lists) if lists else flat


def widths_in(params: Mapping[str, Any], names: Iterable[str]) -> Widths:
    values = _with_positions(params)
    widths = {}
    for name in names:
        if name not in values:
            raise SettingError(f"loop.mup.{name}", f'there is no parameter "{name}". {nearest(name, values)}')
        value = widths[name] = values[name]
        if type(value) not in (int, float) or not value > 0:
            items = f" Name each of its items, as in {name}.0." if isinstance(value, list) else ""
            raise SettingError(f"loop.mup.{name}", f"a width is a number above 0, but {name} is {value!r:.80}.{items}")
    return widths


def with_widths(values: Any, widths: Mapping[str, float], path: str = "") -> Any:
    """A copy of the parameters."""
    if path[:-1] in widths:
        return widths[path[:-1]]
    if not any(name.startswith(path) for name in widths):
        return values
    if isinstance(values, dict):
        return {key: with_widths(value, widths, f"{path}{key_text(key)}.") for key, value in dict.items(values)}
    if isinstance(values, list | tuple):
        return [with_widths(value, widths, f"{path}{index}.") for index, value in enumerate(values)]
    return values


def with_defaults(params: Mapping[Any, Any], described: Mapping[Any, Any], names: Iterable[str]) -> dict[Any, Any]:
    """With those of the widths that are defaults of the task's Params, and whatever holds them."""
    filled = dict(dict.items(params) if isinstance(params, dict) else params)
    for key, value in described.items():
        inner = [name.removeprefix(f"{key}.") for name in names if f"{name}.".startswith(f"{key}.")]
        if inner and key not in filled:
            filled[key] = value
        elif inner and isinstance(filled[key], dict):
            filled[key] = with_defaults(filled[key], value, inner)
    return filled


def outgrowing(base_widths: Widths, widths: Widths) -> list[str]:
    """Those that have grown the most, if the others have not kept up."""
    ratios = {name: widths[name] / base for name, base in base_widths.items()}
    leading = [name for name, ratio in ratios.items() if ratio == max(ratios.values())]
    return leading if len(leading) < len(ratios) else []

"""W&B's `parameters` as `params`: their nesting, and the names that would mean something else here."""

from collections.abc import Mapping
from typing import Any

from latebloom.config.space_notation import KINDS, as_constant, is_fixed_value, kinds_in
from latebloom.errors import SettingError
from latebloom.integrations.wandb.distributions import convert_distribution
from latebloom.integrations.wandb.source import Source


class Group(dict[str, Any]):
    """Nested parameters of which some are searched, as opposed to the notation for one."""


def convert_parameters(source: Source, is_grid: bool) -> tuple[Group, dict[str, str]]:
    """Also returns, for each parameter that had to be renamed, its new name by its old one."""
    params = _parameters(source, "parameters", source.get("parameters"), is_grid)
    renamed = _new_names(params)
    for old, new in renamed.items():
        source.note(
            f"parameters.{old}",
            f'is named {new} here, since other names begin with "{old}.". '
            f"wandb.config and JSON arguments have {new}. Its flag keeps the old name, always has a value, "
            "and gives a list or a mapping as JSON.",
        )
    return Group({renamed.get(name, name): node for name, node in params.items()}), renamed


def _parameters(source: Source, key: str, given: Any, is_grid: bool) -> Group:
    if not isinstance(given, Mapping) or not given:
        raise SettingError(key, f"needs parameters by name, as in lr: {{values: [0.1, 0.01]}}. Got {given!r:.80}.")
    group = Group()
    for name, inner in given.items():
        node = _parameter(source, f"{key}.{name}", inner, is_grid)
        if not isinstance(node, Group) or not kinds_in(node):
            group[name] = node
            continue
        group |= {f"{name}.{part}": each for part, each in node.items()}
        if key == "parameters":
            source.note(
                f"{key}.{name}",
                f"nested, it would read as a distribution, so the script gets {name}.{next(iter(node))} as one key. "
                "Rename the inner parameter to keep it nested.",
            )
    return group


def _parameter(source: Source, key: str, given: Any, is_grid: bool) -> Any:
    if isinstance(given, list) or given is None:
        raise SettingError(key, "needs values: [...] to search a list, or value: ... for a constant.")
    if not isinstance(given, Mapping):
        source.note(key, "is taken as a constant, for which W&B asks for value: ...")
        return as_constant(given)
    if "parameters" not in given:
        return convert_distribution(source, key, given, is_grid)

    for extra in sorted(given.keys() - {"parameters"}):
        source.note(f"{key}.{extra}", "is left out, as it stands beside nested parameters.")
    group = _parameters(source, f"{key}.parameters", given["parameters"], is_grid)
    if all(map(_is_constant, group.values())):
        return {"value": {name: node["value"] if isinstance(node, dict) else node for name, node in group.items()}}
    for name in given["parameters"]:
        if "." in name:
            source.note(
                f"{key}.parameters.{name}",
                "reaches the script as nested keys, split at each dot, where W&B keeps the name whole.",
            )
    # Bare, a constant such as grid: [2, 2] would make the group read as a distribution.
    return Group({name: _wrapped(name, node) for name, node in group.items()})


def _is_constant(node: Any) -> bool:
    return not isinstance(node, dict) or (not isinstance(node, Group) and is_fixed_value(node))


def _wrapped(name: str, node: Any) -> Any:
    is_doubtful = isinstance(node, list) or name in KINDS
    return {"value": node} if is_doubtful and not isinstance(node, dict) else node


def _new_names(params: Group) -> dict[str, str]:
    """Dots nest here, so `model` cannot hold a value beside `model.depth`, as it does in sweeps for Hydra."""
    prefixes = {name[:place] for name in params for place, letter in enumerate(name) if letter == "."}
    renamed: dict[str, str] = {}
    for name, node in params.items():
        if name in prefixes and not isinstance(node, Group):
            new = f"{name}_"
            while new in params or new in prefixes or new in renamed.values():
                new += "_"
            renamed[name] = new
    return renamed

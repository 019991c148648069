"""Refuses flags that a script's argparse would reject or misread as `true` and `false`. Imports no torch."""

import ast
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

from latebloom.config.command import Command
from latebloom.errors import SettingError


def check_switches(command: Command, sources: Mapping[str, str], examples: Iterable[Mapping[Any, Any]]) -> None:
    options = _argparse_options(sources)
    for params in examples:
        for flag, following in pairwise([*command.flags_for(params), ""]):
            name, has_value, value = flag.partition("=")
            value = value if has_value else following
            kinds = options.get(name)
            if kinds == {"bool"} and value == "False":
                raise SettingError(
                    "flags",
                    f"the script declares {name} with type=bool, which reads any text as true, even False. "
                    'Set flags: {false: "--{key}="}, which passes empty text.',
                )
            if kinds == {"store_true"} and value in ("True", "False"):
                raise SettingError(
                    "flags",
                    f'{name} is a switch, which takes no value. Set flags: {{true: "--{{key}}", false: ""}}.',
                )


def _argparse_options(sources: Mapping[str, str]) -> dict[str, set[str]]:
    """By flag, the `action` or else the `type` of each `add_argument` that declares it."""
    options: dict[str, set[str]] = {}
    for name, text in sources.items():
        if not name.endswith(".py") or "add_argument" not in text:
            continue
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "add_argument":
                    given = {keyword.arg: ast.unparse(keyword.value).strip("'") for keyword in node.keywords}
                    for flag in node.args:
                        kinds = options.setdefault(ast.unparse(flag).strip("'"), set())
                        kinds.add(given.get("action", given.get("type", "")))
    return options

"""A sweep's `command`, `flags` and `metrics`: how a trial's values become arguments, and its output numbers."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from latebloom.config.differences import flattened
from latebloom.config.values import key_text
from latebloom.errors import InputError, SettingError, nearest

DEFAULT_FLAGS = "--{key}={value}"
FLAGS = "{flags}"  # as a whole argument: where the flags go, if not at the end
_NAMES = r"seed|epochs|name|folder|json|json_file|env:\w+|params\.[^{}]+"
_PLACEHOLDER = re.compile(rf"\{{\{{(?:{_NAMES})\}}\}}|\{{({_NAMES})\}}")
_LIKE_A_PLACEHOLDER = re.compile(rf"\{{(?:{_NAMES})\}}")
_IN_FLAG = re.compile(r"\{(\w*)\}")
_SHELL_WORDS = ("|", "||", "&&", ";", ">", ">>", "2>&1")
_BARE_IN_HYDRA = re.compile(r"(?!(?i:true|false|null|inf|nan)$)[A-Za-z_/][\w./-]*", re.ASCII)


@dataclass(frozen=True)
class Command:
    arguments: tuple[str, ...]
    flags: dict[str, str]  # the template for any `value`, and perhaps for `true` and `false`
    patterns: dict[str, str]  # by metric
    dotted_keys: tuple[str, ...] = ()  # the parameters whose names the sweep writes with dots

    def mentions(self, placeholder: str) -> bool:
        return any(placeholder in _placeholders(argument) for argument in self.arguments)

    def values(self, params: Mapping[Any, Any]) -> dict[Any, Any]:
        """The parameters in the shape that the sweep wrote them."""
        return with_dotted_keys(params, self.dotted_keys)

    def line(self, params: Mapping[Any, Any], facts: Mapping[str, Any], for_hydra: bool = False) -> list[str]:
        """`facts` has `seed`, `epochs`, `name`, `folder` and `json_file`."""

        def fill(found: re.Match[str]) -> str:
            name = found[1]
            if name is None:
                return found[0][1:-1]
            if name.startswith("env:"):
                return _variable(name.removeprefix("env:"))
            if name.startswith("params."):
                return _as_text(_look_up(params, name))
            return json.dumps(self.values(params)) if name == "json" else str(facts[name])

        flags = list(self.flags_for(params, for_hydra))
        line = []
        for argument in self.arguments:
            line += flags if argument == FLAGS else [_PLACEHOLDER.sub(fill, argument)]
        line += [] if FLAGS in self.arguments else flags
        if any("\0" in argument for argument in line):
            raise InputError("a value holds the character NUL, which no program can take as an argument. Remove it.")
        return line

    def flags_for(self, params: Mapping[Any, Any], for_hydra: bool = False) -> Iterator[str]:
        placed = {name for argument in self.arguments for name in _placeholders(argument)}
        is_whole = "{str}" in self.flags["value"]
        for key, value in self.values(params).items() if is_whole else flattened(params).items():
            name = f"params.{key_text(key)}"
            if any(name == each or name.startswith(f"{each}.") for each in placed):
                continue
            template = self.flags.get(key_text(value) if isinstance(value, bool) else "value", self.flags["value"])
            in_hydra = for_hydra and not template.startswith("-")
            texts = {"key": key_text(key), "str": str(value), "value": (as_hydra if in_hydra else _as_text)(value)}
            for word in template.split():
                if word == "{items}":
                    yield from map(_as_text, value if isinstance(value, list) else [value])
                else:
                    yield _filled(word, texts)


def read_command(arguments: Any, flags: Any, metrics: Mapping[str, Any], params: Mapping[Any, Any]) -> Command:
    return Command(_read_arguments(arguments), _read_flags(flags), _read_patterns(metrics), dotted_keys(params))


def check_placeholders(command: Command, params: Mapping[Any, Any]) -> None:
    for index, argument in enumerate(command.arguments):
        for name in _placeholders(argument):
            if name.startswith("params."):
                try:
                    _look_up(params, name)
                except InputError as error:
                    raise SettingError(f"command.{index}", str(error)) from None


def escaped(text: str) -> str:
    """What to write in an argument for the script to get just this text."""
    return _LIKE_A_PLACEHOLDER.sub(r"{\g<0>}", text)


def dotted_keys(params: Mapping[Any, Any]) -> tuple[str, ...]:
    return tuple(key for key in params if isinstance(key, str) and "." in key)


def with_dotted_keys(params: Mapping[Any, Any], keys: tuple[str, ...]) -> dict[Any, Any]:
    """With `{"a.b": 1}` in place of `{"a": {"b": 1}}`, for each of these keys."""

    def reshaped(key: Any, value: Any) -> dict[Any, Any]:
        if key in keys or not isinstance(value, Mapping) or not any(each.startswith(f"{key}.") for each in keys):
            return {key: value}
        lifted: dict[Any, Any] = {}
        rest = {}
        for name, inner in value.items():
            for full, found in reshaped(f"{key}.{name}", inner).items():
                if full in keys:
                    lifted[full] = found
                else:
                    rest[name] = found
        return ({key: rest} if rest else {}) | lifted

    return {name: found for key, value in params.items() for name, found in reshaped(key, value).items()}


def _read_arguments(given: Any) -> tuple[str, ...]:
    if not isinstance(given, list) or not given:
        raise SettingError(
            "command", f"needs a list of arguments, as no shell splits it: [python, train.py]. Got {given!r:.80}."
        )
    arguments = []
    for index, argument in enumerate(given):
        if isinstance(argument, Mapping) and list(argument.values()) == [None]:  # YAML's reading of a bare {seed}
            argument = f"{{{next(iter(argument))}}}"
        if isinstance(argument, Mapping | list):
            raise SettingError(
                f"command.{index}", "is not one argument. Quote it if it is text, or search it in params."
            )
        if argument in _SHELL_WORDS:
            raise SettingError(
                f"command.{index}", f'"{argument}" needs a shell, and there is none. Put the steps in a script.'
            )
        arguments.append(key_text(argument))
    return tuple(arguments)


def _read_flags(given: Any) -> dict[str, str]:
    templates = (
        {key_text(name): text for name, text in given.items()} if isinstance(given, Mapping) else {"value": given}
    )
    templates.setdefault("value", DEFAULT_FLAGS)
    for name, template in templates.items():
        if name not in ("value", "true", "false"):
            raise SettingError(f"flags.{name}", f"unknown key. {nearest(name, ['value', 'true', 'false'])}")
        if not isinstance(template, str):
            raise SettingError("flags", f'needs a quoted template, such as "{DEFAULT_FLAGS}", or "" for no flags.')
        used = {found for word in template.split() for found in _IN_FLAG.findall(word) if word != "{items}"}
        if unknown := used - {"key", "value", "str"}:
            raise SettingError(
                "flags", f"{{{min(unknown)}}} means nothing there. Use {{key}}, {{value}}, {{str}} or a lone {{items}}."
            )
        has_value = used & {"value", "str"} or "{items}" in template.split()
        if name == "value" and template.strip() and not has_value:
            raise SettingError("flags", f'passes no value. Try "{DEFAULT_FLAGS}", or "" for no flags.')
    return templates


def _read_patterns(metrics: Mapping[str, Any]) -> dict[str, str]:
    for name, pattern in metrics.items():
        example = r"such as 'val loss (\S+)'"
        if not isinstance(pattern, str):
            raise SettingError(f"metrics.{name}", f"needs a regular expression in single quotes, {example}.")
        try:
            groups = re.compile(pattern).groups
        except (re.error, OverflowError, RecursionError) as error:
            raise SettingError(f"metrics.{name}", f"is no regular expression: {error}. Write one {example}.") from None
        if groups != 1:
            raise SettingError(
                f"metrics.{name}",
                f"needs one pair of parentheses, around the number, {example}. It has {groups}; write others (?:...).",
            )
    return dict(metrics)


def _filled(word: str, texts: Mapping[str, str]) -> str:
    return _IN_FLAG.sub(lambda found: texts[found[1]], word)


def _placeholders(argument: str) -> list[str]:
    return [name for name in _PLACEHOLDER.findall(argument) if name]


def _variable(name: str) -> str:
    if name not in os.environ:
        raise InputError(f"the command has {{env:{name}}}, and that variable is not set. Set it where the trial runs.")
    return os.environ[name]


def _look_up(params: Mapping[Any, Any], name: str) -> Any:
    found: Any = params
    for part in name.split(".")[1:]:
        known = {key_text(key): value for key, value in found.items()} if isinstance(found, Mapping) else {}
        if part not in known:
            raise InputError(f"the command has {{{name}}}, which params does not always set. {nearest(part, known)}")
        found = known[part]
    return found


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | Mapping) else str(value)


def as_hydra(value: Any) -> str:
    """In the grammar of Hydra's overrides, where a comma or a bracket in bare text has a meaning."""
    if isinstance(value, list):
        return f"[{','.join(map(as_hydra, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key_text(key)}:{as_hydra(inner)}" for key, inner in value.items()) + "}"
    if not isinstance(value, str) or _BARE_IN_HYDRA.fullmatch(value):
        return key_text(value)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: 2 * found[1] + ("\\'" if found[2] else ""), value) + "'"

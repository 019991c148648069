"""W&B's `program` and `command`, with their macros, as `command` and `flags`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from latebloom.config.command import FLAGS, escaped
from latebloom.errors import SettingError
from latebloom.integrations.wandb.source import Source

_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_USUAL_PROGRAM = "train.py"
_FLAG_MACROS: dict[str, Any] = {
    "args": "--{key}={str}",
    "args_no_equals": "--{key} {str}",
    "args_no_hyphens": "{key}={str}",
    "args_no_boolean_flags": {"value": "--{key}={str}", True: "--{key}", False: ""},
    "args_append_hydra": "+{key}={str}",
    "args_override_hydra": "++{key}={str}",
}
_WORD_MACROS = {"env": "/usr/bin/env", "interpreter": "python", "args_json": "{json}", "args_json_file": "{json_file}"}
_VARIABLE = re.compile(r"\$\{envvar:([A-Z0-9_]+)\}")
_MACRO_IN_TEXT = re.compile(r"\$\{(?:env|interpreter|program|args\w*|envvar:\w+)\}")
_SCRIPT = re.compile(r"[^-=$][^=$]*\.(py|sh)")


def convert_command(source: Source, renamed: Mapping[str, str], folder: Path) -> dict[str, Any]:
    """`folder` is where the new sweep file will lie, and so where its command will run."""
    words = _words(source)
    has_program = "${program}" in words
    if not has_program and source.get("program") is not None:
        source.note("program", "is left out, as the command has no ${program}.")
    script = None if has_program else next(filter(_SCRIPT.fullmatch, words), None)

    command: list[str] = []
    flag_macro = None
    for index, word in enumerate(words):
        key = f"command.{index}"
        macro = _macro(word)
        if macro is None:
            command.append(_argument(source, key, _find_script(source, key, word, folder) if word == script else word))
        elif macro == "program":
            command.append(escaped(_program(source, folder)))
        elif macro in _WORD_MACROS:
            command.append(_WORD_MACROS[macro])
        elif macro not in _FLAG_MACROS:
            source.note(key, f"{word:.80} is left out, as it is none of W&B's macros.")
        elif flag_macro in (None, macro):
            flag_macro = macro
            command += [*_renamed_flags(macro, renamed), FLAGS]
        else:
            source.note(key, f"{word} is left out, as flags have one form here: that of ${{{flag_macro}}}.")

    # Before a program, env does nothing. Before NAME=value or an option, it has work to do.
    if words[0] == "${env}" and len(command) > 1 and not re.match(r"-|\w+=", command[1]):
        del command[0]
    if not command or command[0] == FLAGS:
        raise SettingError("command", "names nothing to run. Begin it with ${interpreter} and ${program}.")
    return {"command": command, "flags": _FLAG_MACROS[flag_macro] if flag_macro else ""}


def _words(source: Source) -> list[str]:
    given = source.get("command") or _DEFAULT_COMMAND
    if not isinstance(given, list):
        source.note("command", "is left out: W&B ignores one that is no list, and runs program with flags.")
        given = _DEFAULT_COMMAND
    return [str(word) for word in given]


def _macro(word: str) -> str | None:
    """W&B fills in variables first, and then takes only a whole argument for a macro."""
    filled = _VARIABLE.sub("x", word)
    return filled[2:-1] if filled.startswith("${") and filled.endswith("}") else None


def _argument(source: Source, key: str, word: str) -> str:
    parts = _VARIABLE.split(word)  # text, a variable's name, text, and so on
    for name in parts[1::2]:
        source.note(
            key, f"{name} must be set where trials run. If it is not, W&B passes its name; here it is an error."
        )
    if found := _MACRO_IN_TEXT.search(_VARIABLE.sub("x", word)):
        source.note(key, f"{found[0]} reaches the script as it is written, since W&B does not fill it in there.")
    if word == FLAGS or re.search(rf"\{{{_VARIABLE.pattern}\}}", word):
        raise SettingError(key, f"the braces of {word!r:.80} would mean something else here. Add a space inside them.")
    return "".join(f"{{env:{part}}}" if place % 2 else escaped(part) for place, part in enumerate(parts))


def _renamed_flags(macro: str, renamed: Mapping[str, str]) -> list[str]:
    template = _FLAG_MACROS[macro]
    words = (template["value"] if isinstance(template, dict) else template).split()
    return [word.format(key=escaped(old), str=f"{{params.{new}}}") for old, new in renamed.items() for word in words]


def _program(source: Source, folder: Path) -> str:
    program = source.get("program")
    if program is None or program == "":
        source.note("program", f"is missing, so the command runs {_USUAL_PROGRAM}. Put your script's path there.")
        return _USUAL_PROGRAM
    if not isinstance(program, str):
        raise SettingError("program", f"needs the path of a script, such as train.py, got {program!r:.80}.")
    return _find_script(source, "program", program, folder)


def _find_script(source: Source, key: str, script: str, folder: Path) -> str:
    """Its path from `folder`. W&B's is from wherever the agent was started, which the file does not say."""
    if "\\" in script:
        script = script.replace("\\", "/")
        source.note(key, "its backslashes became slashes.")
    if os.path.isabs(script) or os.path.exists(folder / script):
        return script
    for start in _likely_starts(Path(source.document.name)):
        if os.path.isfile(start / script):
            moved = os.path.relpath(start / script, folder)
            source.note(
                key,
                f"{script} became {moved}, since a command runs in the folder of its sweep file. Other relative paths "
                f"start there too. To keep them all as they were, write the sweep file in {os.path.relpath(start)}/.",
            )
            return moved
    if re.search(r"/|\.(py|sh)$", script):  # Anything else may be a module, or a program on the PATH.
        source.note(
            key,
            f"{script} was not found. A command runs in the folder of its sweep file, "
            "so keep that file where you would start `wandb agent`.",
        )
    return script


def _likely_starts(file: Path) -> list[Path]:
    """The W&B file's folder and those above it, up to the repository's root, and then the current one."""
    starts = []
    for folder in file.parent.resolve().joinpath(file.name).parents:
        starts.append(folder)
        if os.path.exists(folder / ".git"):
            break
    return [*starts, Path.cwd()]

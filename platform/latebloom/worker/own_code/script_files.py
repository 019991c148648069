"""What can be told of a command from its files: its sources, and what it imports first. Imports no torch."""

import ast
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from latebloom.config.command import Command
from latebloom.errors import SettingError, nearest
from latebloom.worker.sources import collect_sources, module_files, read_source

_OUR_PYTHON = ("python", "python3", sys.executable)
_CODE_SUFFIXES = (".py", ".sh", ".bash", ".r", ".jl", ".js", ".lua", ".pl", ".rb")
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".gin")
_HYDRA_FOLDERS = ("conf", "config", "configs")
_HYDRA_IMPORT = re.compile(r"^[ \t]*(import|from) [^#\n]*\bhydra(\b|_)", re.MULTILINE)
_HYDRA_PATH = re.compile(r"""config_path\s*=\s*["']([\w./-]*\w)/?["']""")
_QUOTED_SETTINGS = re.compile(r"""["']([\w./-]+\.(?:yaml|yml|toml|gin))["']""")
_WRITING = re.compile(r"""save|dump|write|["'][wa]b?["']""")
_LONGEST_SOURCE = 1_000_000
_MOST_SETTINGS_FILES = 200
# These start no thread and open no device while they load, so a fork of the process is as good as a new one.
_SAFE_TO_FORK = frozenset(
    {
        *("torch", "torchvision", "torchaudio", "torchmetrics", "numpy", "scipy", "sklearn", "pandas", "PIL", "einops"),
        *("lightning", "pytorch_lightning", "transformers", "accelerate", "datasets", "peft", "timm", "matplotlib"),
        *("tqdm", "yaml", "click", "typer", "rich", "hydra", "omegaconf", "wandb", "mlflow", "latebloom"),
    }
)


def search_path() -> str:
    """With latebloom's own environment first, whether or not it has been activated."""
    return os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])


def with_our_python(line: Sequence[str]) -> list[str]:
    return [sys.executable, *line[1:]] if line[0] in _OUR_PYTHON else list(line)


def python_arguments(line: Sequence[str]) -> list[str] | None:
    """The script or `-m MODULE` with what follows, if latebloom's own Python runs it with no option that matters."""
    if line[0] not in _OUR_PYTHON:
        return None
    arguments = list(line[2:] if "-u" in line[1:2] else line[1:])
    is_module = len(arguments) > 1 and arguments[0] == "-m"
    return arguments if is_module or (arguments and arguments[0].endswith(".py")) else None


def check_program(command: Command, root: Path) -> None:
    program = command.arguments[0]
    is_known = "{" in program or program in _OUR_PYTHON
    if not is_known and not shutil.which(str(root / program) if "/" in program else program, path=search_path()):
        if " " in program and not (root / program).exists():
            remedy = "Give each word as an item of the list, as no shell splits it."
        elif (root / program).is_file():
            remedy = "Put its interpreter before it, such as python, or make it executable and begin it with ./"
        else:
            remedy = f"It must be on the PATH, or a path from {root}."
        raise SettingError("command.0", f'"{program:.200}" is no program. {remedy}')
    script = (python_arguments(command.arguments) or ["-m"])[0]
    if script != "-m" and "{" not in script and not (root / script).is_file():
        known = [path.name for path in root.glob("*.py")]
        raise SettingError("command.1", f'there is no "{script:.200}" in {root}. {nearest(script, known)}')


def script_sources(command: Command, root: Path) -> dict[str, str]:
    """The text of the scripts and settings that the command names, and of the user's files that they use."""
    words = list(command.arguments)
    for shell_script in _named_files(words, root, (".sh", ".bash")):
        lines = (read_source(shell_script) or "").splitlines()
        words += [word for line in lines for word in re.findall(r"[\w./-]+", line.partition("#")[0])]
    files = _named_files(words, root, _CODE_SUFFIXES + _SETTINGS_SUFFIXES)
    sources: dict[str, str] = {}
    for script in [*_main_files(command.arguments, root), *(path for path in files if path.suffix == ".py")]:
        is_module = "-m" in command.arguments[:3]
        base = root if is_module else script.parent  # where Python looks for its imports
        found = collect_sources([script], base, as_script=True)
        sources |= {_key(base / name, root): text for name, text in found.items()}
        files += [folder / name for name in _settings_read_by(found) for folder in (root, script.parent)]
        if uses_hydra(found):
            files += _hydra_files(found, script.parent, root)
    for path in files:
        with suppress(OSError, ValueError):
            if path.suffix != ".py" and path.stat().st_size <= _LONGEST_SOURCE:
                sources[_key(path, root)] = path.read_text(encoding="utf-8", errors="replace")
    return dict(sorted(sources.items()))


def uses_hydra(sources: Mapping[str, str]) -> bool:
    return any(_HYDRA_IMPORT.search(text) for text in sources.values())


def first_imports(command: Command, root: Path) -> list[str]:
    """The libraries' import statements that the script runs before anything that could change what they do."""
    arguments = python_arguments(command.arguments)
    if arguments is None:
        return []
    statements: list[str] = []
    seen: set[Path] = set()
    for script in _main_files(command.arguments, root):
        for statement in _leading_imports(script, root if arguments[0] == "-m" else script.parent, seen):
            if statement is None:
                return statements
            statements.append(statement)
    return statements


def _key(path: Path, root: Path) -> str:
    return Path(os.path.relpath(path, root)).as_posix()


def _main_files(line: Sequence[str], root: Path) -> list[Path]:
    arguments = python_arguments(line)
    if arguments is None:
        return []
    if arguments[0] == "-m":
        return list(module_files(f"{arguments[1]}.__main__", root))
    return [root / arguments[0]]


def _named_files(words: Sequence[str], root: Path, suffixes: tuple[str, ...]) -> list[Path]:
    named = [root / word.rpartition("=")[2] for word in words if "\0" not in word]
    return [path for path in named if path.suffix.lower() in suffixes]


def _settings_read_by(sources: Mapping[str, str]) -> list[str]:
    lines = [line.partition("#")[0] for text in sources.values() for line in text.splitlines()]
    names = [name for line in lines for name in _QUOTED_SETTINGS.findall(line)]
    written = {name for line in lines if _WRITING.search(line) for name in _QUOTED_SETTINGS.findall(line)}
    return [name for name in names if name not in written][:_MOST_SETTINGS_FILES]


def _hydra_files(sources: Mapping[str, str], *folders: Path) -> list[Path]:
    names = [*_HYDRA_FOLDERS, *(name for text in sources.values() for name in _HYDRA_PATH.findall(text))]
    found = {path for folder in folders for name in names for path in (folder / name).rglob("*.yaml")}
    found.update(path for folder in folders for path in folder.glob("config.yaml"))
    return sorted(found)[:_MOST_SETTINGS_FILES]


def _leading_imports(file: Path, base: Path, seen: set[Path]) -> Iterator[str | None]:
    """None marks the first thing that may matter to later imports, such as setting a variable."""
    if file in seen:
        return
    seen.add(file)
    try:
        body = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        yield None
        return
    for node in body:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _imported(alias.name, f"import {alias.name}", base, seen)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from _imported(node.module, ast.unparse(node), base, seen)
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef) and _may_act(node):
            yield None


def _imported(name: str, statement: str, base: Path, seen: set[Path]) -> Iterator[str | None]:
    top = name.partition(".")[0]
    if (base / f"{top}.py").is_file() or (base / top / "__init__.py").is_file():
        for file in module_files(name, base):
            yield from _leading_imports(file, base, seen)
    elif top == "latebloom" and name == top:
        yield "import latebloom.worker.own_code.trial"
    elif top in _SAFE_TO_FORK:
        yield statement
    elif top not in sys.stdlib_module_names:
        yield None


def _may_act(node: ast.stmt) -> bool:
    return any(isinstance(part, ast.Call | ast.Subscript | ast.Import | ast.ImportFrom) for part in ast.walk(node))

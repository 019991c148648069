"""The text of a task's own modules: which they are, and whether two versions of them differ. Imports no torch."""

import ast
import hashlib
import importlib.util
import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType

_MAX_SOURCE_BYTES = 1_000_000
_MOST_OUTSIDE = 200  # files beyond the task's folder, which may belong to a checkout of some large library
_RUNS_FILES = re.compile(r"\b(exec|run_path|spec_from_file_location)\(")
_PYTHON_FILE = re.compile(r"[\w./-]+\.py")
_INSTALLED = tuple(sysconfig.get_paths()[name] for name in ("purelib", "platlib", "stdlib"))


def is_file_name(key: str) -> bool:
    """The other keys of a record's sources describe code that has no file."""
    return key.endswith(".py")


def users_file(module: object) -> Path | None:
    """The module's source file, unless it is a library's or latebloom's."""
    # Not getattr, which would wake every lazy module.
    known = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    file = known.get("__file__")
    if not isinstance(file, str) or str(known.get("__name__")).partition(".")[0] in ("latebloom", "__main__"):
        return None
    return Path(os.path.abspath(file)) if is_users_path(file) else None


def is_users_path(file: str) -> bool:
    installed = file.startswith(_INSTALLED) or {"site-packages", "dist-packages"} & set(file.split(os.sep))
    return file.endswith(".py") and not installed


def read_source(path: Path) -> str | None:
    with suppress(OSError, ValueError, SyntaxError):
        if path.stat().st_size <= _MAX_SOURCE_BYTES:
            return importlib.util.decode_source(path.read_bytes())
    return None


def collect_sources(files: Iterable[Path], root: Path, as_script: bool = False) -> dict[str, str]:
    """These files and the user's modules that they import or `exec`, by path from `root`.

    Reading the statements also finds the modules that were loaded before the task, or that it loads only later.
    """
    sources = {}
    seen = set()
    outside = 0
    waiting = sorted(files)
    scripts = set(waiting) if as_script else set()
    while waiting:
        path = waiting.pop(0)
        if path in seen:
            continue
        seen.add(path)
        text = read_source(path)
        if not path.is_relative_to(root):
            outside += 1
            if outside > _MOST_OUTSIDE:
                continue
        if text is not None:
            sources[Path(os.path.relpath(path, root)).as_posix()] = text
            waiting += _imported_files(text, path, root, path in scripts)
    return dict(sorted(sources.items()))


def module_files(name: str, root: Path) -> Iterator[Path]:
    """The user's files that importing this name runs: those of its packages, and its own."""
    parts = name.split(".")
    if parts[0] in sys.stdlib_module_names or parts[0] == "latebloom":
        return
    top = sys.modules.get(parts[0])
    if top is None or not getattr(top, "__file__", None):
        yield from _files_below(root, parts)
    elif file := users_file(top):
        yield file
        if file.name == "__init__.py":
            yield from _files_below(file.parent, parts[1:])
    for length in range(2, len(parts) + 1):  # in a namespace package, which may lie anywhere
        if file := users_file(sys.modules.get(".".join(parts[:length]))):
            yield file


def _files_below(folder: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        yield from filter(Path.is_file, [folder / part / "__init__.py", folder / f"{part}.py"])
        folder /= part


def _imported_files(text: str, path: Path, root: Path, is_script: bool) -> Iterator[Path]:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return
    tree.body = [statement for statement in tree.body if is_script or not _runs_only_as_script(statement)]
    runs_files = _RUNS_FILES.search(text)
    for node in ast.walk(tree):
        if runs_files and isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _files_named(node.value, path.parent, root)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                yield from module_files(alias.name, root)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if node.module else alias.name
                if not node.level:
                    yield from module_files(name, root)
                elif node.level <= len(path.parents):
                    package = path.parents[node.level - 1]
                    yield from filter(Path.is_file, [package / "__init__.py"])
                    yield from _files_below(package, name.split("."))


def _files_named(text: str, *folders: Path) -> list[Path]:
    places = [os.path.normpath(folder / text) for folder in folders] if _PYTHON_FILE.fullmatch(text) else []
    return [Path(place) for place in places if os.path.isfile(place)]


def _runs_only_as_script(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def fingerprint(source: str) -> str:
    """A hash that comments, docstrings and layout do not change."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return hashlib.sha256(source.encode()).hexdigest()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()


def edited(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """What has changed, in words. What only one version names is no edit: whatever came to use it has changed too."""
    found = set()
    for key in before.keys() & after.keys():
        if before[key] != after[key] and fingerprint(before[key]) != fingerprint(after[key]):
            found.add(key or "the task's class")
    return sorted(found)


def version_of(sources: Mapping[str, str]) -> str:
    """A short name for exactly this text, which a checkpoint keeps."""
    return hashlib.sha256(json.dumps(sources, sort_keys=True).encode()).hexdigest()[:16]

"""The command that writes a starter sweep and its code."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from latebloom.errors import InputError, nearest

_CODE_FILES = {"task": "task.py", "loop": "train.py", "script": "train.py", "lightning": "train.py"}  # by kind


def init(
    folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path(),
    kind: Annotated[str, typer.Option(help="task (an lb.Task), loop (a function), script or lightning.")] = "task",
) -> None:
    """Write a starter sweep.yaml and the code that it searches."""
    if kind not in _CODE_FILES:
        raise InputError(f'there is no --kind "{kind}". {nearest(kind, _CODE_FILES)}')
    code = folder / _CODE_FILES[kind]
    sweep = folder / "sweep.yaml"
    templates = {code: f"starter_{kind}.py.txt", sweep: f"starter_{kind}.yaml"}
    if taken := [str(path) for path in templates if path.exists()]:
        raise InputError(f"{' and '.join(taken)} would be overwritten. Name another folder: latebloom init FOLDER.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, template in templates.items():
            path.write_bytes((files(__package__) / template).read_bytes())
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}. Name another folder.") from None
    print(f"Wrote {code} and {sweep}. Put in your model and data, then:")
    print(f"  latebloom check {shlex.quote(str(sweep))}\n  latebloom run {shlex.quote(str(sweep))}")

"""The command that writes a starter task and sweep."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from latebloom.errors import InputError

_FILES = {"task.py": "task.py.txt", "sweep.yaml": "sweep.yaml"}


def init(folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path()) -> None:
    """Write a starter task.py and sweep.yaml."""
    if taken := [str(folder / name) for name in _FILES if (folder / name).exists()]:
        raise InputError(f"{' and '.join(taken)} would be overwritten. Name another folder: latebloom init FOLDER.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, template in _FILES.items():
            (folder / name).write_bytes((files(__package__) / f"starter_{template}").read_bytes())
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}. Name another folder.") from None
    sweep = shlex.quote(str(folder / "sweep.yaml"))
    print(f"Wrote {folder / 'task.py'} and {folder / 'sweep.yaml'}. Put in your model and data, then:")
    print(f"  latebloom check {sweep}\n  latebloom run {sweep}")

"""The command that converts a W&B sweep file."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from latebloom.errors import InputError


def import_sweep(
    file: Annotated[Path, typer.Argument(metavar="WANDB.yaml", help="A W&B sweep file.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: standard output.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the output file.")] = False,
) -> None:
    """Convert a W&B sweep file, and say what had to change. Its program is not run."""
    from latebloom.integrations.wandb.conversion import convert

    conversion = convert(file, output.parent if output else Path.cwd())
    if output is None:
        print(conversion.text, end="")
    elif os.path.exists(output) and output.samefile(file):
        raise InputError(f"{output} is the W&B file itself. Name another, such as -o latebloom.yaml.")
    else:
        _write(output, conversion.text, force)
    for note in conversion.notes:
        print(f"note: {note}", file=sys.stderr)
    if output:
        print(f"Wrote {output}. Run it with: latebloom run {shlex.quote(str(output))}")


def _write(output: Path, text: str, force: bool) -> None:
    if os.path.isdir(output):
        raise InputError(f"{output} is a folder. Name a file, such as -o {output / 'latebloom.yaml'}.")
    try:
        if not output.parent.exists():
            output.parent.mkdir(parents=True)
        with output.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{output} would be overwritten. Name another file, or add --force.") from None
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}. Name another file.") from None

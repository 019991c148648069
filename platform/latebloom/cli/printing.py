"""Plain tables and JSON on standard output."""

import io
import json
import sys
from typing import Any


def escape_what_cannot_be_printed() -> None:
    """Make standard output take any text, as standard error does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_json(result: dict[str, Any]) -> None:
    from latebloom.results.formatting import json_safe

    print(json.dumps(json_safe(result), indent=1))


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for row in (headings, *rows):
        print("  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))

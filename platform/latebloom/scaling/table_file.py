"""From a file to a sheet: Parquet, or CSV in the encoding that a spreadsheet saved it in."""

from pathlib import Path

from bs4 import UnicodeDammit

from latebloom.errors import InputError
from latebloom.scaling.csv_sheet import Reading, csv_sheet
from latebloom.scaling.sheet import Sheet
from latebloom.storage.parquet_table import ParquetTable

MAX_BYTES = 50_000_000
# Tried in order, after the one that a byte-order mark names. cp1252 leaves five bytes undefined and palmos, its near
# twin, none, so no file gets as far as a statistical guess.
_ENCODINGS = ("utf-8", "cp1252", "palmos")


def read_sheet(path: Path, reading: Reading) -> Sheet:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB. Keep one row per run, and only the columns needed.")
    if content.startswith(b"PAR1"):
        table = ParquetTable(content, str(path))
        sheet = Sheet(str(path), table.names, table.length, lambda n: table.column(table.names[n]))
    else:
        sheet = csv_sheet(str(path), _text(content, path), reading)
    if not sheet.length:
        raise InputError(f"{path} has no rows. It needs a header, and a row for each run.")
    return sheet


def _text(content: bytes, path: Path) -> str:
    if not content:  # UnicodeDammit takes an empty result for a failure, and logs a warning.
        return ""
    text = UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{path} is neither CSV text nor Parquet. Save a workbook as CSV in UTF-8.")
    return text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a")

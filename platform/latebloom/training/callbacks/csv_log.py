"""A trial's numbers as one CSV file."""

import csv
import io
import itertools
import os
from pathlib import Path
from typing import Any, Literal

from latebloom.errors import InputError
from latebloom.training.callbacks.statistics import Recorder
from latebloom.training.events import Start


class CsvLog(Recorder):
    """Rank 0 writes whole rows to `path`, which is relative to the trial's folder if it has one.

    A metric that appears late gets its column. A resume first drops the rows past its checkpoint.
    """

    def __init__(self, path: str | os.PathLike[str] = "log.csv", per: Literal["epoch", "batch"] = "epoch") -> None:
        super().__init__(per)
        self._given = Path(path)
        self._path: Path | None = None
        self._columns = ["epoch", "step", "phase"]
        self._rows = 0

    def on_fit_start(self, start: Start) -> None:
        if start.rank:
            return
        self._path = start.folder / self._given if start.folder else self._given
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._rewrite(self._path)
        except OSError as error:
            raise InputError(f"CsvLog cannot write {self._path}: {error.strerror}. Give it another path.") from None

    def _record(self, row: dict[str, Any]) -> None:
        if self._path is None:
            return
        row = {name.encode(errors="backslashreplace").decode(): value for name, value in row.items()}
        if late := [name for name in row if name not in self._columns]:
            self._columns += late
            self._rewrite(self._path)
        line = io.StringIO()
        csv.DictWriter(line, self._columns).writerow(row)
        with self._path.open("ab", buffering=0) as file:
            file.write(line.getvalue().encode())
        self._rows += 1

    def _rewrite(self, path: Path) -> None:
        kept: list[dict[str, str]] = []
        if self._rows and path.exists():
            with path.open(newline="", encoding="utf-8") as file:
                reader = csv.DictReader(file)
                self._columns = list(dict.fromkeys([*(reader.fieldnames or ()), *self._columns]))
                kept = list(itertools.islice(reader, self._rows))
        draft = path.with_name(f".{path.name}.part")
        with draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(kept)
        draft.replace(path)
        self._rows = len(kept)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rows = state["rows"]

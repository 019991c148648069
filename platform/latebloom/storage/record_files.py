"""The record on storage: numbered files of events, one JSON object a line, never changed once whole."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from latebloom.errors import InputError
from latebloom.storage.store import Store

FORMAT = 1
FOLDER = "record"
Event = dict[str, Any]


def _name(number: int) -> str:
    return f"{FOLDER}/{number:08d}.jsonl"


def write_segment(folder: Store, number: int, events: Sequence[Event]) -> None:
    lines = [{"format": FORMAT, "events": len(events)}, *events]
    folder.write(_name(number), "".join(json.dumps(line) + "\n" for line in lines).encode(), durable=True)


def is_written(folder: Store, number: int) -> bool:
    return _content(folder, number) is not None


def _content(folder: Store, number: int) -> bytes | None:
    try:
        return folder.read(_name(number))
    except FileNotFoundError:
        return None


def _parse(content: bytes, where: str) -> tuple[list[Event], bool]:
    """The events on whole lines, and whether that is all of them."""
    lines: list[Any] = []
    for line in content.split(b"\n")[:-1]:
        try:
            parsed = json.loads(line)
        except ValueError:
            break
        if not isinstance(parsed, dict) or ("kind" if lines else "format") not in parsed:
            break
        lines.append(parsed)
    if lines and lines[0]["format"] > FORMAT:
        raise InputError(f"{where} has record format {lines[0]['format']}, newer than {FORMAT}. Upgrade latebloom.")
    return lines[1:], bool(lines) and lines[0]["events"] == len(lines) - 1


class Reader:
    """Each call to `read` returns the events that have appeared since the last."""

    def __init__(self, folder: Store) -> None:
        self.folder = folder
        self.count = 0  # of segments read
        self._torn: list[Event] | None = None

    def read(self) -> list[Event]:
        try:
            contents = self._following() if self.count else self._all()
        except OSError as error:
            raise InputError(f"cannot read {self.folder}: {error}. Check the path and its permissions.") from None
        events: list[Event] = []
        for place, content in enumerate(contents, 1):
            self.count += 1
            where = f"{self.folder}/{_name(self.count)}"
            found, whole = _parse(content, where)
            if not whole and place < len(contents):
                raise InputError(
                    f"{where} is missing or damaged, and later segments build on it. Restore it from a backup, "
                    "or move the later ones away to go back to that point."
                )
            self._torn = None if whole else found
            events += found
        return events

    def _all(self) -> list[bytes]:
        stems = [name.removesuffix(".jsonl") for name in self.folder.names(FOLDER) if name.endswith(".jsonl")]
        numbers = range(1, max((int(stem) for stem in stems if stem.isdecimal()), default=0) + 1)
        if self.folder.path:
            return [_content(self.folder, number) or b"" for number in numbers]
        with ThreadPoolExecutor(16) as pool:
            return [content or b"" for content in pool.map(partial(_content, self.folder), numbers)]

    def _following(self) -> list[bytes]:
        contents: list[bytes] = []
        while (content := _content(self.folder, self.count + len(contents) + 1)) is not None:
            contents.append(content)
        return contents

    def mend(self) -> bool:
        """For the lease's holder: make a torn last segment whole from its sound lines. Returns whether it was torn."""
        torn, self._torn = self._torn, None
        if torn is not None:
            write_segment(self.folder, self.count, torn)
        return torn is not None

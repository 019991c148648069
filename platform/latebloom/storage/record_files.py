"""The record on storage: numbered files of events, one JSON object a line, never changed once whole."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from latebloom.errors import InputError
from latebloom.storage.events import Event, decode_event, encode_event
from latebloom.storage.store import Store

FORMAT = 2
FOLDER = "record"


def _name(number: int) -> str:
    return f"{FOLDER}/{number:08d}.jsonl"


def write_record_file(folder: Store, number: int, encoded_events: Sequence[str]) -> None:
    header = json.dumps({"format": FORMAT, "events": len(encoded_events)})
    text = "".join(f"{line}\n" for line in [header, *encoded_events])
    folder.write(_name(number), text.encode(), durable=True)


def is_written(folder: Store, number: int) -> bool:
    return _content(folder, number) is not None


def _content(folder: Store, number: int) -> bytes | None:
    try:
        return folder.read(_name(number))
    except FileNotFoundError:
        return None


def _sound_lines(content: bytes) -> list[dict[str, Any]]:
    """The header and the events, up to the first line that is cut short or garbled."""
    lines: list[dict[str, Any]] = []
    for line in content.split(b"\n")[:-1]:
        try:
            parsed = json.loads(line)
        except ValueError:
            break
        required_key = "kind" if lines else "format"
        if not isinstance(parsed, dict) or required_key not in parsed:
            break
        lines.append(parsed)
    return lines


def _parse(content: bytes, where: str) -> tuple[list[Event], bool]:
    """The events on whole lines, and whether that is all of them."""
    lines = _sound_lines(content)
    if not lines:
        return [], False
    header, *stored_events = lines
    if header["format"] > FORMAT:
        raise InputError(f"{where} has record format {header['format']}, newer than {FORMAT}. Upgrade latebloom.")
    events = []
    for line_number, stored in enumerate(stored_events, 2):
        try:
            events.append(decode_event(stored))
        except ValueError as error:
            problem = " ".join(str(error).split())[:300]
            raise InputError(
                f"{where}:{line_number} is not a valid event ({problem}). Restore the file from a backup, or upgrade "
                "latebloom if a newer one wrote it."
            ) from None
    return events, header["events"] == len(events)


class RecordReader:
    """Each call to `read` returns the events that have appeared since the last."""

    def __init__(self, folder: Store) -> None:
        self.folder = folder
        self.files_read = 0
        self._torn: list[Event] | None = None  # the sound events of a last file that is not whole

    def read(self) -> list[Event]:
        try:
            contents = self._new_files() if self.files_read else self._all_files()
        except OSError as error:
            raise InputError(f"cannot read {self.folder}: {error}. Check the path and its permissions.") from None
        events: list[Event] = []
        for place, content in enumerate(contents, 1):
            self.files_read += 1
            where = f"{self.folder}/{_name(self.files_read)}"
            found, whole = _parse(content, where)
            if not whole and place < len(contents):
                raise InputError(
                    f"{where} is missing or damaged, and later files build on it. Restore it from a backup, "
                    "or move the later ones away to go back to that point."
                )
            self._torn = None if whole else found
            events += found
        return events

    def _all_files(self) -> list[bytes]:
        stems = [name.removesuffix(".jsonl") for name in self.folder.names(FOLDER) if name.endswith(".jsonl")]
        last = max((int(stem) for stem in stems if stem.isdecimal()), default=0)
        numbers = range(1, last + 1)
        if self.folder.path:
            return [_content(self.folder, number) or b"" for number in numbers]
        with ThreadPoolExecutor(16) as pool:
            return [content or b"" for content in pool.map(partial(_content, self.folder), numbers)]

    def _new_files(self) -> list[bytes]:
        contents: list[bytes] = []
        while (content := _content(self.folder, self.files_read + len(contents) + 1)) is not None:
            contents.append(content)
        return contents

    def repair(self) -> bool:
        """For the lease's holder: make a torn last file whole from its sound lines. Returns whether it was torn."""
        if self._torn is None:
            return False
        write_record_file(self.folder, self.files_read, [encode_event(event) for event in self._torn])
        self._torn = None
        return True

"""The record on storage: numbered files of events, one JSON object a line, never changed once whole."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from latebloom.errors import InputError
from latebloom.storage.events import Event
from latebloom.storage.outages import patiently, without_waiting
from latebloom.storage.store import Store
from latebloom.storage.weight_norms import NormPacking

FORMAT = 4
FOLDER = "record"
_PIECE_BYTES = 2**20  # A file is read in pieces, so that its size does not matter.
_FILES_AT_ONCE = 32  # from an object store


def _name(number: int) -> str:
    return f"{FOLDER}/{number:08d}.jsonl"


def record_file_content(encoded_events: Sequence[str]) -> bytes:
    header = json.dumps({"format": FORMAT, "events": len(encoded_events)})
    return "".join(f"{line}\n" for line in [header, *encoded_events]).encode()


def write_record_file(folder: Store, number: int, encoded_events: Sequence[str]) -> None:
    folder.write(_name(number), record_file_content(encoded_events), durable=True)


def stored_record_file(folder: Store, number: int, length: int | None = None) -> bytes | None:
    try:
        return folder.read(_name(number), length=length)
    except FileNotFoundError:
        return None


def _whole_lines(folder: Store, number: int, first_piece: bytes) -> Iterator[bytes]:
    piece = first_piece
    position = 0
    unfinished = b""
    while True:
        *lines, unfinished = (unfinished + piece).split(b"\n")
        yield from lines
        if len(piece) < _PIECE_BYTES:
            return
        position += len(piece)
        piece = folder.read(_name(number), position, _PIECE_BYTES)


def _sound_lines(folder: Store, number: int, first_piece: bytes) -> Iterator[dict[str, Any]]:
    """The header and the events, up to the first line that is cut short or garbled."""
    required_key = "format"
    for line in _whole_lines(folder, number, first_piece):
        try:
            parsed = json.loads(line)
        except ValueError:
            return
        if not isinstance(parsed, dict) or required_key not in parsed:
            return
        yield parsed
        required_key = "kind"


class RecordReader:
    """Each call to `read` yields the events that it has not yet yielded."""

    def __init__(self, folder: Store) -> None:
        self.folder = folder
        self.files_read = 0
        self._events_read = 0  # of the next file, if reading it broke off
        self._torn = False  # whether the last file is not whole
        self._packing = NormPacking()

    def read(self) -> Iterator[Event]:
        try:
            if self.files_read:
                yield from self._read_new_files()
            else:
                yield from self._read_listed_files()
        except OSError as error:
            raise InputError(f"cannot read {self.folder}: {error}. Check the path and its permissions.") from None

    def repair(self) -> bool:
        """For the lease's holder: make a torn last file whole from its sound lines. Returns whether it was torn."""
        if not self._torn:
            return False
        lines = list(_sound_lines(self.folder, self.files_read, self._first_piece(self.files_read) or b""))
        write_record_file(self.folder, self.files_read, [json.dumps(stored) for stored in lines[1:]])
        self._torn = False
        return True

    def _read_listed_files(self) -> Iterator[Event]:
        stems = [name.removesuffix(".jsonl") for name in self.folder.names(FOLDER) if name.endswith(".jsonl")]
        last = max((int(stem) for stem in stems if stem.isdecimal()), default=0)
        at_once = 1 if self.folder.path else _FILES_AT_ONCE
        while self.files_read < last:
            numbers = range(self.files_read + 1, min(self.files_read + at_once, last) + 1)
            for piece in self._first_pieces(numbers):
                yield from self._read_next_file(piece or b"", is_last=self.files_read + 1 == last)

    def _read_new_files(self) -> Iterator[Event]:
        piece = self._first_piece(self.files_read + 1)
        while piece is not None:
            following = self._first_piece(self.files_read + 2)
            yield from self._read_next_file(piece, is_last=following is None)
            piece = following

    def _first_piece(self, number: int) -> bytes | None:
        return stored_record_file(self.folder, number, _PIECE_BYTES)

    def _first_pieces(self, numbers: range) -> list[bytes | None]:
        if len(numbers) == 1:
            return [self._first_piece(numbers[0])]

        def fetch(number: int) -> bytes | None:
            with without_waiting():  # The waiting is done by the thread that Ctrl-C reaches.
                return self._first_piece(number)

        with ThreadPoolExecutor(16) as pool:
            return patiently(lambda: list(pool.map(fetch, numbers)), self.folder.location)

    def _read_next_file(self, first_piece: bytes, is_last: bool) -> Iterator[Event]:
        number = self.files_read + 1
        where = f"{self.folder}/{_name(number)}"
        lines = _sound_lines(self.folder, number, first_piece)
        header = next(lines, {})
        if header and header["format"] > FORMAT:
            raise InputError(f"{where} has record format {header['format']}, newer than {FORMAT}. Upgrade latebloom.")
        for count, stored in enumerate(lines, 1):
            if count > self._events_read:
                event = self._decode(stored, f"{where}:{count + 1}")
                self._events_read = count
                yield event
        self._torn = header.get("events") != self._events_read
        if self._torn and not is_last:
            raise InputError(
                f"{where} is missing or damaged, and later files build on it. Restore it from a backup, "
                "or move the later ones away to go back to that point."
            )
        self.files_read = number
        self._events_read = 0

    def _decode(self, stored: dict[str, Any], where: str) -> Event:
        try:
            return self._packing.decode(stored)
        except ValueError as error:
            problem = " ".join(str(error).split())[:300]
            raise InputError(
                f"{where} is not a valid event ({problem}). Restore the file from a backup, or upgrade "
                "latebloom if a newer one wrote it."
            ) from None

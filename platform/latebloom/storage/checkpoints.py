"""Checkpoints as files and a manifest. One exists once its manifest does."""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from latebloom.errors import InputError
from latebloom.storage.outages import without_waiting
from latebloom.storage.store import Store

FORMAT = 2
MANIFEST = "manifest.json"


class DamagedCheckpoint(InputError):
    pass


class MissingCheckpoint(DamagedCheckpoint):
    """It may have been deleted, or be sound and not yet visible on this machine."""


def write_checkpoint(folder: Store, files: Mapping[str, bytes | memoryview], facts: Mapping[str, Any]) -> int:
    """Returns the number of bytes stored."""
    listed = {name: {"bytes": len(content), "crc32": zlib.crc32(content)} for name, content in files.items()}
    try:
        for name, content in files.items():
            folder.write(name, content)
        folder.write(MANIFEST, json.dumps({"format": FORMAT, **facts, "files": listed}, default=repr).encode())
    except OSError:
        # On a full disk, half a checkpoint would keep even the record from being written.
        with suppress(OSError), without_waiting():
            if folder.path and MANIFEST not in folder.names():
                folder.remove("")
        raise
    return sum(len(content) for content in files.values())


def read_manifest(folder: Store) -> dict[str, Any]:
    unreadable = f"{folder} has no readable {MANIFEST}. Use another checkpoint."
    try:
        manifest = json.loads(folder.read(MANIFEST))
    except (FileNotFoundError, NotADirectoryError):
        raise MissingCheckpoint(unreadable) from None
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise DamagedCheckpoint(unreadable) from None
    if manifest["format"] > FORMAT:
        raise InputError(
            f"{folder} has checkpoint format {manifest['format']}, newer than {FORMAT}. Upgrade latebloom."
        )
    return manifest


def read_file(folder: Store, manifest: Mapping[str, Any], name: str) -> bytes:
    unsound = f"{folder}/{name} is missing, cut short or changed. Use another checkpoint."
    try:
        content = folder.read(name)
    except FileNotFoundError:
        raise MissingCheckpoint(unsound) from None
    if manifest["files"][name] != {"bytes": len(content), "crc32": zlib.crc32(content)}:
        raise DamagedCheckpoint(unsound)
    return content

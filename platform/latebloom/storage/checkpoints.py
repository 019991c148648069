"""Checkpoints as files and a manifest. One exists once its manifest does."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from latebloom.errors import InputError
from latebloom.storage.store import Store

FORMAT = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(InputError):
    pass


def write_checkpoint(folder: Store, files: Mapping[str, bytes | memoryview], facts: Mapping[str, Any]) -> int:
    """Returns the number of bytes stored."""
    listed = {name: {"bytes": len(content), "crc32": zlib.crc32(content)} for name, content in files.items()}
    try:
        for name, content in files.items():
            folder.write(name, content)
        folder.write(MANIFEST, json.dumps({"format": FORMAT, **facts, "files": listed}, default=repr).encode())
    except OSError:
        if folder.path and not (folder.path / MANIFEST).exists():
            folder.remove("")  # On a full disk, half a checkpoint would keep even the record from being written.
        raise
    return sum(len(content) for content in files.values())


def read_manifest(folder: Store) -> dict[str, Any]:
    try:
        manifest = json.loads(folder.read(MANIFEST))
    except (FileNotFoundError, ValueError):
        raise DamagedCheckpoint(f"{folder} has no readable {MANIFEST}. Use another checkpoint.") from None
    if manifest["format"] > FORMAT:
        raise InputError(
            f"{folder} has checkpoint format {manifest['format']}, newer than {FORMAT}. Upgrade latebloom."
        )
    return manifest


def read_file(folder: Store, manifest: Mapping[str, Any], name: str) -> bytes:
    try:
        content = folder.read(name)
    except FileNotFoundError:
        content = b""
    if manifest["files"][name] != {"bytes": len(content), "crc32": zlib.crc32(content)}:
        raise DamagedCheckpoint(f"{folder}/{name} is missing, cut short or changed. Use another checkpoint.")
    return content

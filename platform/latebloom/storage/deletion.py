"""Removes a sweep's files and nothing else, in such a way that it can be begun again after a crash."""

import os
import re
import shutil
from contextlib import suppress

from latebloom.errors import InputError
from latebloom.storage import ladder, lease, progress, record_files, requests
from latebloom.storage.frozen_files import FROZEN
from latebloom.storage.state import MODEL
from latebloom.storage.store import Store

_MARK = ".deleting"  # empty, so that a full disk takes it
_OURS = ("trials", FROZEN, MODEL, requests.FOLDER, progress.FILE, "report.html", "trials.parquet", "metrics.parquet")
_DRAFT_OR_COMPARISON = re.compile(r"\.[0-9a-f]{32}\.part|\.probe-[0-9a-f]{32}|against-.+\.html")
_RECORD_FILE = re.compile(r"\d{8,}\.jsonl")


def is_half_deleted(folder: Store) -> bool:
    return folder.status(_MARK) is not None


def is_sweep(folder: Store) -> bool:
    """Also one that is damaged, or half deleted."""
    return any(map(_RECORD_FILE.fullmatch, folder.names(record_files.FOLDER))) or is_half_deleted(folder)


def refuse_half_deleted(folder: Store) -> None:
    if is_half_deleted(folder):
        raise InputError(f"{folder} is half deleted. Finish that with `latebloom delete`, or use another name.")


def remove_files(folder: Store) -> None:
    """Hold the lease. A link is removed, and what it points to stays. Raises OSError."""
    folder.write(_MARK, b"", durable=True)
    for name in [*_OURS, *filter(_DRAFT_OR_COMPARISON.fullmatch, folder.names()), record_files.FOLDER, ladder.FILE]:
        if folder.path is None:
            folder.remove(name)
        elif (folder.path / name).is_dir() and not (folder.path / name).is_symlink():
            shutil.rmtree(folder.path / name)
        else:
            (folder.path / name).unlink(missing_ok=True)
    if folder.path:
        folder.remove(lease.NAME)
    folder.remove(_MARK)


def remove_if_empty(folder: Store) -> list[str]:
    """After the lease has been given back. Returns what somebody else keeps there."""
    if others := [name for name in folder.names() if not name.startswith(".nfs")]:
        return others
    if folder.path is None:
        folder.remove("")
    else:
        with suppress(OSError):  # A new run may have begun there already.
            os.rmdir(folder.path)
    return []

"""What makes the page of a running search follow it."""

import base64
import hashlib
import time
from dataclasses import dataclass, field
from importlib.resources import files

from markupsafe import Markup

from latebloom.results.report import FILE
from latebloom.storage.store import Store

RELOAD_SECONDS = 5
_MARK = b'<div id="live"'  # by which a page that is live can be told from one that is final
SCRIPT = Markup((files(__package__) / "live.js.txt").read_text(encoding="utf-8"))
SCRIPT_HASH = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()  # The page may run no other.


@dataclass(frozen=True)
class Live:
    rewritten_within: float | None = None  # seconds; None if nothing has undertaken to write the page again
    written: float = field(default_factory=time.time)


def has_live_report(folder: Store) -> bool:
    """Whether the stored page says that its search is running."""
    try:
        return _MARK in folder.read(FILE)
    except OSError:
        return False

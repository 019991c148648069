"""Loading a page's template, and writing the page."""

import re
import time
from collections.abc import Callable

import jinja2
from markupsafe import Markup, escape

from latebloom.results.formatting import count_of, format_value, short_key
from latebloom.results.report import FILE, live
from latebloom.results.widening import split_off_command
from latebloom.storage.store import Store

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("latebloom.results.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _with_code(text: str) -> Markup:
    """Messages put a command in backticks, for the terminal."""
    return Markup(re.sub(r"`(latebloom [^`]*)`", r"<code>\1</code>", escape(text)))


def _clock(when: float) -> str:
    return time.strftime("%H:%M:%S %Z on %Y-%m-%d", time.localtime(when))


_ENVIRONMENT.filters |= {"shown": format_value, "short_key": short_key, "clock": _clock, "with_code": _with_code}
_ENVIRONMENT.globals |= {"count_of": count_of, "split_off_command": split_off_command}
_ENVIRONMENT.globals |= {"script": live.SCRIPT, "script_hash": live.SCRIPT_HASH, "reload_seconds": live.RELOAD_SECONDS}


def load_template(name: str) -> jinja2.Template:
    return _ENVIRONMENT.get_template(name)


def write_page(folder: Store, render: Callable[[], str], name: str = FILE) -> str | None:
    """Returns what went wrong, if anything: no search should be lost for its report."""
    try:
        folder.write(name, render().encode(errors="backslashreplace"))
    except Exception as error:
        return f"cannot write {folder}/{name}: {getattr(error, 'strerror', None) or repr(error)}."
    return None

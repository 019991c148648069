"""Loading a page's template, and writing the page."""

from collections.abc import Callable

import jinja2

from latebloom.results.formatting import format_value, short_key
from latebloom.results.report import FILE
from latebloom.storage.store import Store

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("latebloom.results.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {"shown": format_value, "short_key": short_key}


def load_template(name: str) -> jinja2.Template:
    return _ENVIRONMENT.get_template(name)


def write_page(folder: Store, render: Callable[[], str]) -> str | None:
    """Returns what went wrong, if anything: no search should be lost for its report."""
    try:
        folder.write(FILE, render().encode(errors="backslashreplace"))
    except Exception as error:
        return f"cannot write {folder}/{FILE}: {getattr(error, 'strerror', None) or repr(error)}."
    return None

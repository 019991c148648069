"""Keeps the passwords of addresses out of what is shown or logged."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

_SIGN_IN = re.compile(r"(?<=://)(?!/)\S*@")  # To the last @, as a password may hold one, or a slash.
_IN_QUERY = re.compile(r"(?i)([?&;][\w.-]*(?:password|pwd|token|secret|signature|odbc_connect)=)([^&\s]*)")
_SHORTEST = 4  # Hiding each "a" would garble a message, and show what was hidden.


def without_passwords(text: str, known: Iterable[str] = ()) -> str:
    """`known` secrets also go where they stand outside an address."""
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return _SIGN_IN.sub("", _IN_QUERY.sub(r"\1***", text))


def passwords_in(address: str) -> set[str]:
    found = {match[2] for match in _IN_QUERY.finditer(address)}
    if sign_in := re.search(r"://(?!/)(.*)@", address):
        name, _, password = sign_in[1].partition(":")
        found.add(password or name)  # A token often stands alone.
    return found | {unquote(secret) for secret in found}

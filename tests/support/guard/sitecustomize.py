"""Loaded into every Python process of a command under test: notes and blocks any attempt to leave loopback."""

import os
import sys


def _watch(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host and host not in ("localhost", "::1") and not str(host).startswith("127."):
        with open(os.environ["LATEBLOOM_TEST_OUTWARD"], "a") as file:
            file.write(f"{event} {host} from {sys.argv[:1]}\n")
        raise OSError(f"the tests allow no contact with {host}")


sys.addaudithook(_watch)

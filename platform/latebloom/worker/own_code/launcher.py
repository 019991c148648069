"""The worker's end of a launch server. Imports no torch."""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class Launcher:
    def __init__(self, imports: Sequence[str], device: str, variables: Mapping[str, str], folder: str) -> None:
        """`imports` are statements. `variables` hold from the start, as libraries read some while they load."""
        self._arguments = [device, *imports]
        self._variables = variables
        self._folder = folder
        self._start()

    def launch(self, request: Mapping[str, Any], file: Path, descriptors: Sequence[int]) -> None:
        """`descriptors` are the keeper's socket, standard output and standard error."""
        if self._server.poll() is not None:
            self._requests.close()
            self._start()
        file.write_bytes(pickle.dumps(request))
        socket.send_fds(self._requests, [os.fsencode(file)], descriptors)

    def close(self) -> None:
        self._requests.close()
        self._server.kill()
        self._server.wait()

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.launch_server", str(theirs.fileno()), *self._arguments],
                cwd=self._folder,
                env={**os.environ, **self._variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the search, which then stops its trials in good order.
            )
        if not self._requests.recv(16):
            raise RuntimeError(f"importing the script's libraries ended Python with status {self._server.wait()}.")

"""A command as a trial: a tree of processes under a keeper, heard through its output and a local socket."""

import json
import os
import pickle
import pty
import re
import shlex
import signal
import socket
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from latebloom.config.command import Command, as_hydra
from latebloom.storage.outages import StorageFailed
from latebloom.storage.status import SKIPPED
from latebloom.storage.trial_state import COMMAND_TAG
from latebloom.worker.own_code import script_hooks
from latebloom.worker.own_code.launcher import Launcher
from latebloom.worker.own_code.link import Began, EpochEnded, LoopLeft, Peeked, Saved, Setup
from latebloom.worker.own_code.messages import receive_message, send_message
from latebloom.worker.own_code.ranks import host_store, rank_variables
from latebloom.worker.own_code.run import Ended
from latebloom.worker.own_code.script_files import (
    first_imports,
    python_arguments,
    script_sources,
    search_path,
    uses_hydra,
    with_our_python,
)
from latebloom.worker.own_code.script_output import ScriptOutput
from latebloom.worker.own_code.session import OwnProgram
from latebloom.worker.protocol import Failed, Open
from latebloom.worker.session import WorkerServices
from latebloom.worker.sources import edited
from latebloom.worker.task_loading import TaskRef

_STARTUP = str(Path(__file__).with_name("startup"))
_SKIP = re.compile(r"(\[rank\d+\]: )?latebloom\.errors\.Skip(: (?P<why>.*))?")  # the end of its traceback
_LEAVING_SECONDS = 5.0  # for a script's own clean-up, once it has been told to leave
_STOPPING_SECONDS = 10.0
_WHOLE_PIPE = 32  # chunks, which is more than a pipe or a terminal holds
_MOST_MESSAGES = 1000  # at a time


class CommandProgram(OwnProgram):
    def __init__(self, reference: TaskRef, services: WorkerServices) -> None:
        super().__init__(reference, services)
        assert reference.command is not None
        self._command = reference.command
        self._root = Path(os.path.abspath(reference.root))
        self._is_hydra = uses_hydra(reference.sources or {})
        self._is_hydra_app = any("hydra.main" in text for text in (reference.sources or {}).values())
        self.patterns = set(self._command.patterns)
        self._store: Any = None
        imports = first_imports(self._command, self._root)
        self._launcher = Launcher(imports, self.context.device.type, _standing_variables(), str(self._root))

    def launch(self, setup: Setup, command: Open) -> "CommandRun":
        self._warn_of_edits()
        setup = replace(setup, config=self._command.values(setup.params))
        variables = {}
        if self.context.is_distributed:
            self._store = host_store(self.context)
            variables = rank_variables(self.context, self._store)
        run = CommandRun(setup, self._command, self.services)
        try:
            line = self._line(setup, run.scratch)
            if not command.curve or command.has_raised_horizon:
                self.services.log.add_tag(COMMAND_TAG, shlex.join(line))
            request = {
                "line": with_our_python(line),
                "python": python_arguments(line),
                "folder": str(self._root),
                "variables": variables | _trial_variables(setup, run.scratch),
            }
            run.start(self._launcher, request)
        except BaseException:
            run.stop(is_leaving=False)
            raise
        return run

    def close(self) -> None:
        self._launcher.close()

    def _line(self, setup: Setup, scratch: Path) -> list[str]:
        json_file = scratch / "params.json"
        if self._command.mentions("folder") or self._command.mentions("json_file"):
            Path(setup.folder).mkdir(parents=True, exist_ok=True)
        if self._command.mentions("json_file"):
            if setup.rank == 0:  # There, the command that repeats the trial finds it too.
                json_file = Path(setup.folder, json_file.name)
            json_file.write_text(json.dumps(setup.config), encoding="utf-8")
        facts = {"seed": setup.seed, "epochs": setup.horizon, "name": setup.name, "folder": setup.folder}
        line = self._command.line(setup.params, {**facts, "json_file": json_file}, self._is_hydra)
        ends_in_override = "=" in line[-1] and not line[-1].startswith("-")
        if self._is_hydra_app and ends_in_override and not any("hydra.run.dir" in argument for argument in line):
            # Hydra names its own folder by the second, so trials that start together would share one.
            line.append(f"hydra.run.dir={as_hydra(setup.folder)}")
        return line

    def _warn_of_edits(self) -> None:
        recorded = self.reference.sources or {}
        present = {}
        for name in recorded:
            with suppress(OSError):
                present[name] = (self._root / name).read_text(encoding="utf-8", errors="replace")
        if present != recorded and (edits := edited(recorded, script_sources(self._command, self._root))):
            self.services.warn(
                "edited_while_running",
                f"{', '.join(edits)} changed while the search ran, and a command runs its files as they are. Trials "
                "from before and after are ranked together. If the edit changes results, start another sweep.",
            )


def _standing_variables() -> dict[str, str]:
    threads = str(torch.get_num_threads())
    defaults = {"PYTHONHASHSEED": "0", "PYTORCH_NVML_BASED_CUDA_CHECK": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        "PATH": search_path(),
        "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": threads,
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
    }


def _trial_variables(setup: Setup, scratch: Path) -> dict[str, str]:
    return {
        script_hooks.FOLDER_VARIABLE: str(scratch),
        script_hooks.SEED_VARIABLE: str(setup.seed),
        "LATEBLOOM_SEED": str(setup.seed),
    }


class CommandRun:
    def __init__(self, setup: Setup, command: Command, services: WorkerServices) -> None:
        self._setup = setup
        self._command = command
        self._services = services
        self._scratch = tempfile.TemporaryDirectory(prefix="latebloom-")
        self.scratch = Path(self._scratch.name)
        (self.scratch / script_hooks.SETUP).write_bytes(pickle.dumps(setup))
        self._server = socket.create_server(str(self.scratch / script_hooks.SOCKET), family=socket.AF_UNIX)
        self._connections: list[Connection] = []
        self._waiting: Connection | None = None  # the one that has last asked
        self._keeper: socket.socket | None = None  # while the command runs
        self._output = ScriptOutput([], {}, services.printed)

    def start(self, launcher: Launcher, request: dict[str, Any]) -> None:
        # Other languages hold their output back unless it goes to a terminal.
        is_python = os.path.basename(request["line"][0]).startswith("python")
        output, their_output = os.pipe() if is_python else pty.openpty()
        errors, their_errors = os.pipe()
        self._output = ScriptOutput([output, errors], self._command.patterns, self._services.printed)
        self._keeper, their_control = socket.socketpair()
        try:
            launcher.launch(request, self.scratch / "request", [their_control.fileno(), their_output, their_errors])
        finally:
            their_control.close()
            os.close(their_output)
            os.close(their_errors)

    def receive(self, seconds: float) -> list[Any]:
        assert self._keeper is not None
        sources: list[Any] = [self._keeper, self._server, *self._connections, *self._output.descriptors]
        has_ended = self._keeper in wait(sources, seconds)
        messages = self._take_messages(has_ended)
        # What it has printed before it sent a message is in the pipes by now.
        is_at_boundary = any(isinstance(message, Began | EpochEnded | LoopLeft) for message in messages)
        messages[:0] = self._output.read(_WHOLE_PIPE if has_ended or is_at_boundary else 1)
        if has_ended:
            messages.append(self._ended(self._keeper.recv(16)))
        return messages

    def answer(self, message: Any) -> None:
        if self._waiting:
            try:
                send_message(self._waiting, message)
            except StorageFailed:
                raise
            except OSError:  # If it has died, its keeper says so.
                pass

    def whereabouts(self) -> str | None:
        lines = [*self._output.last_lines, *self._output.unfinished_lines]
        return "\n".join(["Its last lines of output:", *lines]) if lines else "It printed nothing."

    def missed(self) -> str:
        metric = self._setup.metric
        if pattern := self._command.patterns.get(metric):
            if any(re.search(pattern, line) for line in self._output.unfinished_lines):
                return f"Its {metric} stands in a line that has not ended, such as a progress bar. Print it on its own."
            return self._output.misread or f"No line of its output matched '{pattern}'. Correct metrics in the sweep."
        return (
            f"Give the sweep a pattern for its output, as in metrics: {{{metric}: 'loss (\\S+)'}}, or have it call "
            "wandb.log, mlflow.log_metric or lb.current_trial().report with that name. A Trainer needs a "
            "LatebloomCallback among its callbacks."
        )

    def stop(self, is_leaving: bool) -> bool:
        if self._keeper:
            if is_leaving and self._waiting:
                self._read_until_ended(_LEAVING_SECONDS)
            with suppress(OSError):
                self._keeper.shutdown(socket.SHUT_WR)
            self._read_until_ended(_STOPPING_SECONDS)
            self._keeper.close()
            self._keeper = None
        self._output.close()
        for connection in self._connections:
            connection.close()
        self._server.close()
        self._scratch.cleanup()
        return True

    def _read_until_ended(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        sources: list[Any] = []
        while self._keeper not in sources and time.monotonic() < deadline:
            sources = wait([self._keeper, *self._output.descriptors], deadline - time.monotonic())  # type: ignore[list-item]
            self._output.read(_WHOLE_PIPE if self._keeper in sources else 1)
            self._services.beat()

    def _take_messages(self, has_ended: bool) -> list[Any]:
        while wait([self._server], 0):
            self._connections.append(Connection(self._server.accept()[0].detach()))
        messages: list[Any] = []
        for connection in list(self._connections):
            try:
                while (has_ended or len(messages) < _MOST_MESSAGES) and connection.poll():
                    messages.append(receive_message(connection))
                    if isinstance(messages[-1], Peeked | Began | EpochEnded | Saved):
                        self._waiting = connection
            except StorageFailed:
                raise
            except (EOFError, OSError):
                self._connections.remove(connection)
                connection.close()
        return messages

    def _ended(self, said: bytes) -> Ended:
        status = int(said or -signal.SIGKILL)
        if not status:
            return Ended()
        lines = self._output.last_lines
        if skip := next(filter(None, map(_SKIP.fullmatch, reversed(lines))), None):
            return Ended(Failed(trial=self._setup.name, detail=skip["why"] or "", ruled_out=SKIPPED, is_own=True))
        last_word = self._output.last_word
        detail = f"the command {_describe_status(status)}" + (f": {last_word}" if last_word else ".")
        failed = Failed(
            trial=self._setup.name,
            detail=detail,
            traceback=f"The command {_describe_status(status)}. {self.whereabouts()}",
            is_own=True,
            lost_peer=any("/gloo/" in line or "DistNetworkError" in line for line in lines),
        )
        return Ended(failed)


def _describe_status(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"

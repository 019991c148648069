"""A process that has imported a script's libraries once, and forks for each trial. It never touches CUDA.

Each fork is a keeper, whose own child becomes the command.
"""

import gc
import os
import pickle
import runpy
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from latebloom.worker.own_code import keeper, script_hooks

CANNOT_START = 127


def _preload(statements: list[str], uses_gpu: bool) -> bool:
    """Returns whether a fork of this process can run the script."""
    for statement in statements:
        with suppress(Exception):  # The script meets the same error, and reports it.
            exec(statement, {})
    torch = sys.modules.get("torch")
    if torch:
        torch.optim.SGD([torch.zeros(1)])  # A first optimizer imports much of torch's compiler.
    gc.freeze()  # which also spares each fork most of the work of ending
    if not (torch and uses_gpu):
        return True
    if (probe := os.fork()) == 0:
        try:
            torch.cuda.init()
        except BaseException:
            os._exit(1)
        os._exit(0)
    return os.waitpid(probe, 0)[1] == 0


def _serve(requests: socket.socket) -> dict[str, Any] | None:
    """Returns only in a process that is to become a command, or once the worker is gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        path, descriptors, _, _ = socket.recv_fds(requests, 4096, 3)
        if not path:
            return None
        if os.fork() == 0:
            requests.close()
            return _become_keeper(pickle.loads(Path(os.fsdecode(path)).read_bytes()), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _become_keeper(request: dict[str, Any], control: int, output: int, errors: int) -> dict[str, Any]:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    keeper.adopt_orphans()
    command = os.fork()
    if command == 0:
        os.setpgid(0, 0)
        os.dup2(output, 1)
        os.dup2(errors, 2)
        for descriptor in (control, output, errors):
            os.close(descriptor)
        return request
    try:
        os.close(output)
        os.close(errors)
        keeper.keep(command, socket.socket(fileno=control))
    finally:
        os._exit(0)


def _execute(line: list[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(line[0], line)
    except OSError as error:
        print(f"cannot start {line[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(CANNOT_START)


def _run_python(arguments: list[str]) -> None:
    """As `python ARGUMENTS` would, for a file or `-m MODULE`."""
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(arguments[0])))
    sys.orig_argv = [sys.executable, *arguments]
    script_hooks.install()
    try:
        if is_module:
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in (__file__, runpy.run_path.__code__.co_filename):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)


def main() -> None:
    requests = socket.socket(fileno=int(sys.argv[1]))
    can_fork = _preload(sys.argv[3:], uses_gpu=sys.argv[2] == "cuda")
    requests.sendall(b"ready")
    request = _serve(requests)
    if request is None:
        os._exit(0)
    os.chdir(request["folder"])
    os.environ.update(request["variables"])
    if can_fork and request["python"]:
        _run_python(request["python"])
    else:
        _execute(request["line"])


if __name__ == "__main__":
    main()

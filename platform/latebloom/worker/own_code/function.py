"""A function that takes an `lb.Trial`. It runs on a thread of its own, which waits there while the search decides."""

import ctypes
import gc
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from latebloom.config.params import watch_reads
from latebloom.config.values import copied
from latebloom.storage.events import ParamsRead
from latebloom.training import rng
from latebloom.worker.failures import describe_failure
from latebloom.worker.own_code.link import LEAVE, Channel, EpochEnded, Paused, Setup, as_number, numbers_in
from latebloom.worker.own_code.ranks import rank_variables
from latebloom.worker.own_code.run import Ended
from latebloom.worker.own_code.session import OwnProgram
from latebloom.worker.own_code.trial import Trial, as_current
from latebloom.worker.protocol import Open
from latebloom.worker.session import WorkerServices
from latebloom.worker.task_loading import TaskRef, is_ours

_LEAVING_SECONDS = 10.0  # for the function's own clean-up
_FORCED_SECONDS = 1.0


class FunctionProgram(OwnProgram):
    def __init__(self, reference: TaskRef, services: WorkerServices) -> None:
        super().__init__(reference, services)
        self._function = reference.code()
        services.log.take("")
        if self.context.is_distributed:
            os.environ.update(rank_variables(self.context))

    def launch(self, setup: Setup, command: Open) -> "FunctionRun":
        if self.context.device.type == "cuda":
            gc.collect()  # A reference cycle could keep the last trial's model on the GPU.
        function = partial(self._function, **copied(self.reference.args))
        return FunctionRun(function, setup, self.services, command.watch)

    def close(self) -> None:
        pass


class _ThreadLink:
    def __init__(self) -> None:
        self.from_code: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.to_code: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def send(self, message: Any) -> None:
        self.from_code.put(message)

    def recv(self) -> Any:
        return self.to_code.get()


class FunctionRun:
    def __init__(
        self, function: Callable[[Trial], Any], setup: Setup, services: WorkerServices, watch: tuple[str, ...]
    ) -> None:
        self._setup = setup
        self._services = services
        self._link = _ThreadLink()
        trial = Trial(setup, Channel(setup, self._link))
        self._reads = watch_reads(None, watch)
        self._reported_reads: ParamsRead | None = None
        self._thread = threading.Thread(target=self._run, args=(function, trial), daemon=True, name=setup.name)
        self._thread.start()

    def receive(self, seconds: float) -> list[Any]:
        messages = []
        with suppress(queue.Empty):
            messages.append(self._link.from_code.get(timeout=seconds))
            for _ in range(self._link.from_code.qsize()):
                messages.append(self._link.from_code.get_nowait())
        if any(isinstance(each, EpochEnded) or (isinstance(each, Ended) and not each.failed) for each in messages):
            self._report_reads()
        return messages

    def answer(self, message: Any) -> None:
        self._link.to_code.put(message)

    def whereabouts(self) -> str | None:
        frame = sys._current_frames().get(self._thread.ident or 0)
        if frame is None:
            return None
        stack = traceback.extract_stack(frame)
        own = [entry for entry in stack if not is_ours(entry.filename) and entry.filename != threading.__file__]
        return "It was here:\n" + "".join(traceback.format_list(own[-8:])) if own else None

    def missed(self) -> str:
        return (
            f'Call trial.report({{"{self._setup.metric}": value}}) after each epoch, or return the value. '
            "With a Trainer, build a LatebloomCallback in the function, and put it among the callbacks."
        )

    def stop(self, is_leaving: bool) -> bool:
        self._reads.close()
        self.answer(LEAVE)  # for wherever it next waits
        self._thread.join(_LEAVING_SECONDS if is_leaving else 0)
        if self._thread.is_alive():
            # Python has no other way to stop a thread. It takes effect once the thread is back from a library's call.
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Paused))
            self._thread.join(_FORCED_SECONDS)
        return not self._thread.is_alive()

    def _run(self, function: Callable[[Trial], Any], trial: Trial) -> None:
        ended = Ended()
        try:
            with as_current(trial):
                self._services.reset_process()  # Some settings belong to the thread.
                if trial.device.type == "cuda":
                    torch.cuda.set_device(trial.device)
                rng.seed(trial.seed, trial.device)
                ended = Ended(returned=self._numbers(function(trial)))
        except SystemExit as leaving:
            if leaving.code:
                ended = Ended(describe_failure(trial.name, leaving))
        except BaseException as error:
            ended = Ended(describe_failure(trial.name, error))
        self._link.send(ended)

    def _numbers(self, returned: Any) -> dict[str, float]:
        if isinstance(returned, Mapping):
            return numbers_in(returned)
        number = as_number(returned)
        return {} if number is None else {self._setup.metric: number}

    def _report_reads(self) -> None:
        reads = ParamsRead(trial=self._setup.name, read=self._reads.read(), unread=self._reads.unread())
        if (reads.read or reads.unread) and reads != self._reported_reads:
            self._reported_reads = reads
            self._services.report(reads)


@contextmanager
def keeping_process_group() -> Iterator[None]:
    """Code that was written for torchrun starts and ends the group, which here serves trial after trial.

    Enter it before the code is imported, as that may take these functions by name.
    """
    initialize, destroy = dist.init_process_group, dist.destroy_process_group

    def destroy_unless_default(group: Any = None) -> None:
        if group not in (None, dist.group.WORLD):
            destroy(group)

    replaced: Any = dist
    replaced.init_process_group = lambda *_, **__: None
    replaced.destroy_process_group = destroy_unless_default
    try:
        yield
    finally:
        replaced.init_process_group = initialize
        replaced.destroy_process_group = destroy

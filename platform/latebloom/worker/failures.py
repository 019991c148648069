"""An exception as the message that reports it."""

import torch

from latebloom.errors import InputError, RuledOut, Skip
from latebloom.storage.outages import StorageFailed
from latebloom.storage.status import INFEASIBLE, SKIPPED
from latebloom.training.stack.memory import is_out_of_memory
from latebloom.worker import debugger
from latebloom.worker.gpu_errors import tells_of_failed_gpu, tells_of_full_gpu
from latebloom.worker.protocol import Failed
from latebloom.worker.task_loading import users_traceback


class TrialFailed(Exception):
    """For a failure that arose on another thread, process or rank, and is described already."""

    def __init__(self, failed: Failed) -> None:
        super().__init__(failed.detail)
        self.failed = failed


def describe_failure(trial: str | None, error: BaseException) -> Failed:
    if isinstance(error, TrialFailed):
        return error.failed
    debugger.on_error(error)
    explained = isinstance(error, InputError | StorageFailed)
    causes = _with_causes(error)
    ruling = next((cause for cause in causes if isinstance(cause, Skip | RuledOut)), None)
    if ruling and trial is not None:
        reason = SKIPPED if isinstance(ruling, Skip) else INFEASIBLE
        is_unfit = any(map(_is_device_error, causes))
        return Failed(trial=trial, detail=str(ruling)[:2000], ruled_out=reason, is_own=True, device_failed=is_unfit)
    out_of_memory = any(map(_is_out_of_memory, causes))
    detail = str(error) if explained else f"{type(error).__name__}: {error}"
    if out_of_memory:
        detail = f"out of memory. {detail}"
    return Failed(
        trial=trial,
        detail=detail[:2000],
        traceback=None if explained else users_traceback(error)[-20_000:],
        bad_input=isinstance(error, InputError),
        fatal=trial is None or isinstance(error, StorageFailed),
        out_of_memory=out_of_memory,
        device_failed=any(map(_is_device_error, causes)),
        lost_peer=isinstance(error, torch.distributed.DistError) or "/gloo/" in str(error),
    )


def _with_causes(error: BaseException) -> list[BaseException]:
    """Libraries wrap an error in their own. One that was merely being handled at the time is no cause."""
    causes = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    return causes


def _is_out_of_memory(error: BaseException) -> bool:
    return is_out_of_memory(error) or tells_of_full_gpu(str(error))


def _is_device_error(error: BaseException) -> bool:
    return isinstance(error, torch.AcceleratorError) or tells_of_failed_gpu(str(error))

"""An exception as the message that reports it."""

import torch

from latebloom.errors import InputError
from latebloom.storage.outages import StorageFailed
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
    explained = isinstance(error, InputError | StorageFailed)
    out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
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
        device_failed=isinstance(error, torch.AcceleratorError),
        lost_peer=isinstance(error, torch.distributed.DistError) or "/gloo/" in str(error),
    )

"""Several ranks that act as one worker: a TorchTrainer that is kept alive, and a mailbox to its ranks."""

import logging
import os
import tempfile
import threading
import time
from contextlib import suppress
from typing import Any

import ray

from latebloom.backends.ray import _compat
from latebloom.backends.ray.failures import describe_loss
from latebloom.backends.ray.mailbox import GroupPlaced, start_mailbox
from latebloom.backends.ray.rank_messages import RankMessages
from latebloom.backends.ray.worker_spec import WorkerSpec
from latebloom.worker.protocol import Command, Message, WorkerDied

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 30.0


class WorkerGroup:
    def __init__(self, spec: WorkerSpec) -> None:
        self._mailbox = start_mailbox(spec.resources.workers)
        self._rank_messages = RankMessages(spec.resources.workers)
        self._last_sent: Any = None
        self._placement_group: Any = None
        self._dismissed = False
        self._trainer_thread = threading.Thread(target=self._run_trainer, args=(spec,), daemon=True)
        self._trainer_thread.start()

    def send(self, command: Command | None) -> None:
        self._last_sent = self._mailbox.put_command.remote(command, self._last_sent)

    def receive(self, seconds: float) -> list[Message]:
        until_deadline = max(self._rank_messages.deadline - time.monotonic(), 0)
        messages = self._rank_messages.merge(self._take_messages(min(seconds, until_deadline)), time.monotonic())
        if self._rank_messages.died:
            self._dismiss()
        return messages

    def close(self) -> None:
        """Waits for Train to free the group's resources, unless it never got them."""
        self._dismiss()
        self._take_messages(0)  # They may name the placement group.
        if self._placement_group:
            self._trainer_thread.join(_CLOSE_SECONDS)
            if self._trainer_thread.is_alive():  # Train can wait long for a rank on a dead node.
                with suppress(Exception):
                    ray.util.remove_placement_group(self._placement_group)
        ray.kill(self._mailbox)

    def _take_messages(self, seconds: float) -> list[Message]:
        try:
            messages = ray.get(self._mailbox.take_messages.remote(seconds))
        except ray.exceptions.RayError as error:
            return [WorkerDied(describe_loss(str(error)))]
        for message in messages:
            if isinstance(message, GroupPlaced):
                self._placement_group = message.placement_group
        return messages

    def _dismiss(self) -> None:
        if not self._dismissed:
            self._dismissed = True
            self.send(None)

    def _run_trainer(self, spec: WorkerSpec) -> None:
        os.environ.update(_compat.TRAIN_SETTINGS)
        try:
            from latebloom.backends.ray.torch_trainer import make_trainer  # It loads torch, which takes seconds.

            with tempfile.TemporaryDirectory(prefix="latebloom-train-", ignore_cleanup_errors=True) as scratch:
                make_trainer(spec, self._mailbox, scratch).fit()
            why = "the TorchTrainer ended."
        except BaseException as error:
            logger.debug("The TorchTrainer failed.", exc_info=True)
            why = describe_loss(str(error) or repr(error))
        if not self._dismissed:
            self._mailbox.put_message.remote(WorkerDied(why))

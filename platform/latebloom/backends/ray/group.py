"""Several workers that act as one: a TorchTrainer kept alive, and a socket to each of its ranks.

Train passes on one report per poll, 2 s apart, and a stop never reaches a nested trainer. So orders and reports
take our own channel, which also shows at once when a rank dies.
"""

import os
import shutil
import socket
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, wait
from typing import cast

import ray

from latebloom.backends.ray.failures import cause
from latebloom.backends.ray.preflight import StorageProbe
from latebloom.config.sweep import Resources
from latebloom.worker.protocol import Command, Message
from latebloom.worker.task_loading import TaskRef
from latebloom.worker.thread_worker import Outbox

_AGREE_SECONDS = 2.0  # for the other ranks to fail likewise, which leaves the group in step and worth keeping
_CLOSE_SECONDS = 30.0
_TRAIN = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "3600",  # A new node takes minutes, and a retry withdraws the demand.
}


def without_delay(channel: Connection) -> Connection:
    """Two small messages in a row would otherwise wait 40 ms for an acknowledgement."""
    with socket.socket(fileno=os.dup(channel.fileno())) as same:
        same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return channel


class WorkerGroup:
    def __init__(
        self, reference: TaskRef, resources: Resources, probe: StorageProbe | None = None, cleaner: bool = False
    ) -> None:
        """`cleaner` has Train free the placement group if this process dies, for callers whose driver does not."""
        self._outbox, self._size, self._cleaner = Outbox(), resources.workers, cleaner
        self._key = os.urandom(32)
        self._listener = Listener((ray.util.get_node_ip_address(), 0), backlog=resources.workers, authkey=self._key)
        self._ranks: list[Connection] = []
        self._sending = threading.Lock()
        self._over = False
        self._placement_group = None
        self._trainer = threading.Thread(target=self._train, args=(reference, resources, probe), daemon=True)
        self._trainer.start()
        threading.Thread(target=self._relay, daemon=True).start()

    def _train(self, reference: TaskRef, resources: Resources, probe: StorageProbe | None) -> None:
        os.environ.update(_TRAIN)
        scratch = tempfile.mkdtemp(prefix="latebloom-train-")
        try:
            from ray import train

            from latebloom.backends.ray._compat import GroupTrainer
            from latebloom.backends.ray.rank import OwnRendezvous, RankSetup, serve

            setup = RankSetup(self._listener.address, self._key, scratch, reference, resources, probe)
            shape = {"CPU": resources.cpus, **({"GPU": resources.gpus} if resources.gpus else {})}
            GroupTrainer(
                serve,
                cleaner=self._cleaner,
                train_loop_config={"setup": setup},
                torch_config=OwnRendezvous(backend="nccl" if resources.gpus else "gloo"),
                scaling_config=train.ScalingConfig(
                    num_workers=resources.workers, use_gpu=bool(resources.gpus), resources_per_worker=shape
                ),
                run_config=train.RunConfig(  # type: ignore[call-arg]  # mypy sees Train's first version
                    name="group",
                    storage_path=scratch,
                    # Train would print a traceback for a lost worker that we replace, and DDP a warning for each trial.
                    logging_config=train.LoggingConfig(log_level="CRITICAL"),
                    worker_runtime_env={"env_vars": {"TORCH_CPP_LOG_LEVEL": "ERROR"}},
                ),
            ).fit()
            self._break("the TorchTrainer ended.")
        except BaseException as error:
            self._break(cause(str(error) or repr(error)))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _relay(self) -> None:
        try:
            while len(self._ranks) < self._size:
                with suppress(AuthenticationError, EOFError, ConnectionError):
                    self._ranks.append(without_delay(self._listener.accept()))
            self._listener.close()
            self._listen()
        except (EOFError, OSError):
            self._break("one of its workers died.")

    def _listen(self) -> None:
        ready, failures, deadline = 0, [], None
        while not self._over:
            for rank in wait(self._ranks, None if deadline is None else max(deadline - time.monotonic(), 0)):
                report = cast(Connection, rank).recv()
                self._placement_group = report.get("placement_group", self._placement_group)
                if report["kind"] == "failed":
                    failures.append(report)
                    deadline = deadline or time.monotonic() + _AGREE_SECONDS
                    continue
                ready += report["kind"] == "ready"
                if report["kind"] != "ready" or ready == self._size:
                    self._outbox.put(report)
            if deadline is not None and (len(failures) == self._size or time.monotonic() >= deadline):
                own = [failure for failure in failures if not failure["lost_peer"]]
                if len(own) == self._size and not any(failure["out_of_memory"] for failure in own):
                    self._outbox.put(own[0])
                    failures, deadline = [], None
                else:  # The others wait in a collective that will never complete.
                    self._break("its workers lost touch with one another.", *own[:1])

    def _break(self, detail: str, *first: Message) -> None:
        if not self._over:
            self._outbox.put(*first, {"kind": "broken", "detail": detail})
            self._dismiss()

    def _dismiss(self) -> None:
        self._over = True
        self._tell(None)

    def _tell(self, order: Command | None) -> None:
        with self._sending:
            for rank in self._ranks:
                with suppress(OSError):  # The relay reports a dead rank.
                    rank.send(order)

    def send(self, order: Command) -> None:
        self._tell(order)

    def receive(self, seconds: float) -> list[Message]:
        return self._outbox.take(seconds)

    def close(self) -> None:
        """Waits for Train to free the group's resources, unless it never got them."""
        self._dismiss()
        self._listener.close()
        self._trainer.join(_CLOSE_SECONDS if self._ranks else 0)
        if self._placement_group and self._trainer.is_alive():  # Train can wait long for a rank on a dead node.
            with suppress(Exception):
                ray.util.remove_placement_group(self._placement_group)

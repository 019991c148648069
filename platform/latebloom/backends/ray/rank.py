"""What each TorchTrainer worker runs: the same Worker, taking its orders from the group's socket."""

import os
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Client, Connection
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist
from ray import train
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, get_device

from latebloom.backends.ray.group import without_delay
from latebloom.backends.ray.preflight import StorageProbe
from latebloom.config.sweep import Resources
from latebloom.training.parallel import DistributedContext
from latebloom.worker.protocol import Message
from latebloom.worker.task_loading import TaskRef
from latebloom.worker.thread_worker import Inbox
from latebloom.worker.worker import Worker

_LEAVE_SECONDS = 2.0
_PATIENCE = timedelta(days=7)  # `search.timeout` judges a hang; a long evaluation on one rank is none
_TorchBackend: Any = TorchConfig().backend_cls


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        """`serve` forms the process group. Train's own rendezvous would listen on every interface."""

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        """The processes end with the group."""


class OwnRendezvous(TorchConfig):
    @property
    def backend_cls(self) -> Any:
        return _Backend


@dataclass(frozen=True)
class RankSetup:
    address: Any
    key: bytes
    scratch: str
    reference: TaskRef
    resources: Resources
    probe: StorageProbe | None


def _rendezvous(rank: int, size: int, scratch: str) -> dist.Store:
    host = ray.util.get_node_ip_address()
    if host == "127.0.0.1":  # One machine. Even on loopback, a TCPStore asks the name server about its peers.
        return dist.FileStore(os.path.join(scratch, "rendezvous"), size)
    # Gloo would announce whatever the host's name resolves to, which on Debian and Ubuntu is loopback.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    port, listening = 0, None
    if not rank:
        server = socket.create_server((host, 0), backlog=size)
        port, listening = server.getsockname()[1], server.detach()
    master_host, master_port = broadcast_from_rank_zero((host, port))
    return dist.TCPStore(master_host, master_port, size, is_master=not rank, master_listen_fd=listening)


def serve(config: dict[str, Any]) -> None:
    setup: RankSetup = config["setup"]
    channel, inbox, left, sending = (
        Client(setup.address, authkey=setup.key),
        Inbox(),
        threading.Event(),
        threading.Lock(),
    )
    without_delay(channel)

    def emit(report: Message) -> None:
        with sending, suppress(OSError):
            channel.send(report)

    emit({"kind": "pulse", "placement_group": ray.util.get_current_placement_group()})
    threading.Thread(target=_take_orders, args=(channel, inbox, left), daemon=True).start()
    device = get_device() if setup.resources.gpus else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif hasattr(os, "sched_setscheduler"):
        # Gloo's polling thread, once woken, displaces the sender and then spins on the sender's lock. With no idle
        # core that makes a collective take 2 ms instead of 0.3. Threads started from here on wait their turn.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    rank, size = train.get_context().get_world_rank(), train.get_context().get_world_size()
    backend, store = "nccl" if device.type == "cuda" else "gloo", _rendezvous(rank, size, setup.scratch)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    reference = replace(setup.reference, root=os.path.abspath(setup.reference.root))
    worker = Worker(reference, DistributedContext(device, distributed=True), emit, inbox.interrupted)
    worker.prepare(max(int(setup.resources.cpus), 1), setup.probe.problem if setup.probe else None)
    inbox.serve(worker.obey)
    left.set()


def _take_orders(channel: Connection, inbox: Inbox, left: threading.Event) -> None:
    with suppress(EOFError, OSError):
        while (order := channel.recv()) is not None:
            inbox.put(order)
    inbox.put(None)
    if not left.wait(_LEAVE_SECONDS):  # Nothing else gets a thread out of a collective.
        os._exit(1)

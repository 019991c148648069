"""What would otherwise show only as an endless wait or at the first checkpoint: resources and shared storage."""

import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from latebloom.backends.ray.autoscaling import Kinds, Limits, find_limits
from latebloom.config.sweep import Resources
from latebloom.errors import InputError
from latebloom.storage.store import Store

_PROBE_SECONDS = 20
_UNSEEN_SLOTS = 16  # trials to ask room for, beyond those that fit now, of an autoscaler whose limits are unknown


def workers_that_fit(nodes: Kinds, resources: Resources) -> int:
    total = 0
    for has, count in nodes:
        fit = math.floor(has.get("CPU", 0) / resources.cpus + 1e-9)
        if resources.gpus:  # A fraction of a GPU cannot straddle two.
            fit = min(fit, int(has.get("GPU", 0)) * math.floor(1 / resources.gpus + 1e-9))
        total += fit * count
    return total


def _scaled_up(limits: Limits, resources: Resources) -> Kinds:
    """The cluster at its largest for this shape of worker."""
    nodes, room = list(limits.head), limits.most_workers
    for has, count in sorted(limits.workers or (), key=lambda kind: -workers_that_fit([(kind[0], 1)], resources)):
        nodes.append((has, min(count, room)))
        room -= min(count, room)
    return nodes


def slots_among(alive: Kinds, limits: Limits | None, resources: Resources) -> int:
    """How many trials can run at once, on the nodes there are or those that the autoscaler may add."""
    if limits and limits.workers is None:
        return workers_that_fit(alive, resources) // resources.workers + _UNSEEN_SLOTS
    largest = _scaled_up(limits, resources) if limits else []
    nodes = max(largest or alive, alive, key=lambda kinds: workers_that_fit(kinds, resources))
    fit = workers_that_fit(nodes, resources)
    if fit >= resources.workers:
        return fit // resources.workers
    cpus, gpus = (sum(has.get(kind, 0) * count for has, count in nodes) for kind in ("CPU", "GPU"))
    each = f"{resources.cpus:g} CPU" + (f" and {resources.gpus:g} GPU" if resources.gpus else "")
    widest = max(has.get("CPU", 0) for has, _ in nodes)
    raise InputError(
        f"resources asks for {resources.workers} worker{'s' * (resources.workers > 1)} with {each} each, and this "
        f"cluster can hold {fit} at most: it has {cpus:g} CPUs and {gpus:g} GPUs{', fully scaled up' * bool(limits)}"
        f"{f', and no node has more than {widest:g} CPUs' * (widest < resources.cpus <= cpus)}. "
        f"Lower resources.workers, cpus or gpus, or {'raise max_workers' if limits else 'add nodes'}."
    )


def count_slots(resources: Resources) -> int:
    alive = [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]
    return slots_among(alive, find_limits(), resources)


@dataclass(frozen=True)
class StorageProbe:
    """A file that the driver has just written, which a node sees only if it shares the storage."""

    folder: str
    name: str

    def problem(self) -> str | None:
        try:
            Store(self.folder).read(self.name)
        except (OSError, InputError) as error:
            cause = "" if isinstance(error, FileNotFoundError) else f" ({error})"
            return (
                f"the node {ray.util.get_node_ip_address()} does not see {self.folder}{cause}. Give --dir a folder "
                "that every node mounts at the same path, or a URI such as s3://bucket/runs that all can reach."
            )
        return None


@contextmanager
def check_shared(folder: Store) -> Iterator[StorageProbe]:
    """Ask every other node that could train. Workers on nodes that join later use the probe themselves."""
    probe = StorageProbe(str(folder), f".probe-{uuid.uuid4().hex}")
    for name in folder.names():
        if name.startswith(".probe-"):
            folder.remove(name)
    folder.write(probe.name, b"")
    try:
        here, ask = ray.get_runtime_context().get_node_id(), ray.remote(num_cpus=0)(StorageProbe.problem)
        others = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["NodeID"] != here and n["Resources"].get("CPU")]
        asked = [
            ask.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n, soft=False)).remote(probe) for n in others
        ]
        for answer in ray.wait(asked, num_returns=len(asked), timeout=_PROBE_SECONDS)[0] if asked else ():
            try:
                problem = ray.get(answer)
            except ray.exceptions.RayError as error:
                # A node that has just died is no reason to refuse.
                missing = "No module named 'latebloom" in str(error)
                problem = "a node cannot import latebloom. Install the same version on every node." * missing
            if problem:
                raise InputError(problem)
        yield probe
    finally:
        with suppress(OSError):
            folder.remove(probe.name)

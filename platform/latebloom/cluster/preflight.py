"""What would otherwise show only as an endless wait or at the first checkpoint: resources and shared storage."""

import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import InputError
from ..record.store import Store
from ..sweep.schema import Resources

_UNBOUNDED = 1000  # nodes, where the autoscaler sets no limit
_PROBE_SECONDS = 20
Nodes = Sequence[tuple[Mapping[str, float], int]]  # kinds of node, and how many of each


def workers_that_fit(nodes: Nodes, resources: Resources) -> int:
    def on_node(has: Mapping[str, float]) -> int:
        by_cpu = math.floor(has.get("CPU", 0) / resources.cpus + 1e-9)
        # A fraction of a GPU cannot straddle two.
        return min(by_cpu, int(has.get("GPU", 0)) * math.floor(1 / resources.gpus + 1e-9)) if resources.gpus else by_cpu

    return sum(on_node(has) * count for has, count in nodes)


def slots_among(alive: Nodes, possible: Nodes, resources: Resources) -> int:
    """How many trials can run at once, on the nodes there are or those that the autoscaler may add."""
    nodes = max(alive, possible, key=lambda kinds: workers_that_fit(kinds, resources))
    fit = workers_that_fit(nodes, resources)
    if fit >= resources.workers:
        return fit // resources.workers
    cpus, gpus = (sum(has.get(kind, 0) * count for has, count in [*(possible or alive)]) for kind in ("CPU", "GPU"))
    each = f"{resources.cpus:g} CPU" + (f" and {resources.gpus:g} GPU" if resources.gpus else "")
    raise InputError(
        f"resources asks for {resources.workers} worker{'s' * (resources.workers > 1)} with {each} each, and this "
        f"cluster can hold {fit} at most: it has {cpus:g} CPUs and {gpus:g} GPUs"
        f"{', fully scaled up' * bool(possible)}. Lower resources.workers, cpus or gpus, or add nodes."
    )


def count_slots(resources: Resources) -> int:
    alive = [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]
    return slots_among(alive, _autoscaled(), resources)


def _autoscaled() -> Nodes:
    from ray._private.state import state  # Ray Data and Ray Train read the limits here too; there is no public way.

    config = state.get_cluster_config()
    groups = config.node_group_configs if config else ()
    return [(dict(group.resources), _UNBOUNDED if group.max_count < 0 else group.max_count) for group in groups]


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
                problem = "a node cannot import latebloom. Install it on every node." * ("latebloom'" in str(error))
            if problem:
                raise InputError(problem)
        yield probe
    finally:
        with suppress(OSError):
            folder.remove(probe.name)

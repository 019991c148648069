"""What a trial's Tune actor reserves, and where its worker then runs."""

import os
from dataclasses import replace

import ray
from ray import tune

from latebloom.backends.ray.preflight import StorageProbe
from latebloom.config.sweep import Resources
from latebloom.worker.protocol import WorkerHandle
from latebloom.worker.task_loading import TaskRef
from latebloom.worker.thread_worker import ThreadWorker


def actor_resources(resources: Resources, node_share: float) -> tune.PlacementGroupFactory:
    """One worker trains in the actor. With more, TorchTrainer reserves them and the actor only relays.

    That actor stays on the driver's node, as Train's controller lives beside its caller and dies with it.
    """
    if resources.workers == 1:
        return tune.PlacementGroupFactory([{"CPU": resources.cpus, "GPU": resources.gpus}])
    return tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": node_share}])


def start_runner(
    reference: TaskRef, resources: Resources, probe: StorageProbe | None = None, cleaner: bool = False
) -> WorkerHandle:
    """Call this in the actor."""
    if resources.workers > 1:
        from latebloom.backends.ray.group import WorkerGroup

        return WorkerGroup(reference, resources, probe, cleaner)
    start = os.environ.get("TUNE_ORIG_WORKING_DIR", ".")  # Tune has moved the actor to a folder of its own.
    here = replace(reference, root=os.path.join(start, reference.root), home=os.path.join(start, reference.home))
    return ThreadWorker(here, max(int(resources.cpus), 1), bool(resources.gpus), probe.problem if probe else None)

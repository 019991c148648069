"""The nodes that a cluster's autoscaler may add. Ray has no public way to ask, so we read what its head was given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ruamel.yaml import YAML, YAMLError

from latebloom.backends.ray import _compat

_UNBOUNDED = 1000  # nodes, where the autoscaler sets no limit
_ASK_SECONDS = 60
NodeKinds = list[tuple[Mapping[str, float], int]]  # the resources of each kind of node, and how many of it


@dataclass(frozen=True)
class Limits:
    """`workers` is None where there is an autoscaler whose limits cannot be read."""

    head: NodeKinds
    workers: NodeKinds | None
    most_workers: int = _UNBOUNDED  # of all kinds together


UNKNOWN_LIMITS = Limits([], None)


def limits_in(config: Mapping[str, Any]) -> Limits:
    """From a cluster file. `ray up` has filled in the resources of each instance type before the head reads it."""
    node_types = config["available_node_types"]
    head = config["head_node_type"]
    most = config.get("max_workers", _UNBOUNDED)
    workers = []
    for name, node_type in node_types.items():
        count = min(node_type.get("max_workers", 0 if name == head else most), most)
        if not count:
            continue
        if "CPU" not in node_type.get("resources", {}):
            return UNKNOWN_LIMITS
        workers.append((node_type["resources"], count))
    return Limits([(node_types[head].get("resources", {}), 1)], workers, most)


def find_limits() -> Limits | None:
    """None if the cluster does not scale."""
    if groups := _compat.reported_node_groups():
        return Limits([], [(resources, _UNBOUNDED if count is None else count) for resources, count in groups])
    context = ray.get_runtime_context()
    head = next(node for node in ray.nodes() if node["Alive"] and _compat.HEAD_NODE_RESOURCE in node["Resources"])
    if head["NodeID"] == context.get_node_id():
        return _limits_on_head(context.get_session_name())
    there = NodeAffinitySchedulingStrategy(head["NodeID"], soft=False)
    try:
        ask = ray.remote(num_cpus=0)(_limits_on_head).options(scheduling_strategy=there)
        return ray.get(ask.remote(context.get_session_name()), timeout=_ASK_SECONDS)
    except ray.exceptions.RayError:
        return UNKNOWN_LIMITS


def _limits_on_head(session: str) -> Limits | None:
    try:
        file = _compat.autoscaler_config_file(session)
    except LookupError:
        # KubeRay scales a cluster from another container, and then starts no monitor in this one.
        return UNKNOWN_LIMITS if _compat.is_kuberay() else None
    if file is None:
        return None
    try:
        return limits_in(YAML(typ="safe").load(file))
    except (OSError, YAMLError, KeyError, TypeError):
        return UNKNOWN_LIMITS

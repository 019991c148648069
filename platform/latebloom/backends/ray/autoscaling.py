"""The nodes that a cluster's autoscaler may add. Ray has no public way to ask, so we read what its head was given."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ruamel.yaml import YAML, YAMLError

_UNBOUNDED = 1000  # nodes, where the autoscaler sets no limit
_ASK_SECONDS = 60
Kinds = list[tuple[Mapping[str, float], int]]  # the resources of each kind of node, and how many of it


@dataclass(frozen=True)
class Limits:
    """`workers` is None where there is an autoscaler whose limits cannot be read."""

    head: Kinds
    workers: Kinds | None
    most_workers: int = _UNBOUNDED  # of all kinds together


def limits_in(config: Mapping[str, Any]) -> Limits:
    """From a cluster file. `ray up` has filled in the resources of each instance type before the head reads it."""
    types, most = config["available_node_types"], config.get("max_workers", _UNBOUNDED)
    head, workers = config["head_node_type"], []
    for name, kind in types.items():
        if count := min(kind.get("max_workers", 0 if name == head else most), most):
            if "CPU" not in kind.get("resources", {}):
                return Limits([], None)
            workers.append((kind["resources"], count))
    return Limits([(types[head].get("resources", {}), 1)], workers, most)


def find_limits() -> Limits | None:
    """None if the cluster does not scale."""
    from ray._private.state import state

    if (reported := state.get_cluster_config()) and reported.node_group_configs:  # Only hosted Ray reports this.
        groups = reported.node_group_configs
        return Limits([], [(dict(g.resources), _UNBOUNDED if g.max_count < 0 else g.max_count) for g in groups])
    context = ray.get_runtime_context()
    head = next(node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"])
    if head["NodeID"] == context.get_node_id():
        return _limits_on_head(context.get_session_name())
    there = NodeAffinitySchedulingStrategy(head["NodeID"], soft=False)
    try:
        ask = ray.remote(num_cpus=0)(_limits_on_head).options(scheduling_strategy=there)
        return ray.get(ask.remote(context.get_session_name()), timeout=_ASK_SECONDS)
    except ray.exceptions.RayError:
        return Limits([], None)


def _limits_on_head(session: str) -> Limits | None:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            if any("autoscaler" in word and word.endswith("monitor.py") for word in words[:3]):
                options = dict(word.split("=", 1) for word in words if "=" in word)
                if session in options.get("--logs-dir", ""):
                    file = options.get("--autoscaling-config")
                    return _read(Path(process.cwd(), os.path.expanduser(file))) if file else None
    # KubeRay scales a cluster from another container, and then starts no monitor in this one.
    return Limits([], None) if "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ else None


def _read(file: Path) -> Limits:
    try:
        return limits_in(YAML(typ="safe").load(file))
    except (OSError, YAMLError, KeyError, TypeError):
        return Limits([], None)

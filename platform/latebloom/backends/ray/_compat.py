"""Every use of Ray that is not its public API: private names, undocumented variables, and facts about its processes.

Each has a test in tests/integration/ray/test_compat.py that fails when Ray changes it. Importing this loads no Ray.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from latebloom.backends.ray.environment import variables
from latebloom.backends.ray.failures import leave_quietly

# Jobs.

UPLOADS_FOLDER = "working_dir_files"  # where a node unpacks each uploaded working directory


def runs_as_job() -> bool:
    """Whether `ray job submit` started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


# The embedded Ray.

# Tune's actors cannot use the spare workers that Ray would start, one for each CPU.
NO_SPARE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
# Only the dashboard would read these.
NO_METRICS = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
_AGENT_OPTION = "--dashboard_agent_command="
_WATCH_SECONDS = 10  # after which Ray goes on waiting in its own way
_NO_PORT = -1  # as the agent says where Ray is installed without its dashboard


@contextmanager
def loopback_only() -> Iterator[None]:
    """Despite its name, this variable is what keeps Ray on 127.0.0.1 on any system."""
    # Ray read it when it was imported, which a user's script may have done long ago.
    with (
        variables({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        yield


def no_dashboard_process() -> AbstractContextManager[Any]:
    """Around `ray.init`.

    Even with the dashboard and usage statistics off, Ray starts the dashboard's process, whose one remaining job is to
    ask the cloud metadata address where it runs. No option stops that.
    """
    return patch("ray._private.node.Node.start_api_server")


def no_autoscaler_process() -> AbstractContextManager[Any]:
    """Around `ray.init`, which lacks the `--no-monitor` of `ray start`. One machine has nothing to scale."""
    return patch("ray._private.node.Node.start_monitor")


@contextmanager
def no_dashboard_agent() -> Iterator[None]:
    """Around `ray.init`. That agent loads for seconds while the node waits, and gathers metrics that nothing shows.

    The raylet insists on an agent, and on the files in which that names its ports. It gets one that does nothing.
    """
    from ray._private import services

    core: Any = import_module("ray._raylet")  # Its stubs lack these names.
    start = services.start_ray_process
    idle_agent = subprocess.list2cmdline([sys.executable, "-I", "-S", str(Path(__file__).with_name("idle_agent.py"))])
    ports = (core.METRICS_AGENT_PORT_NAME, core.METRICS_EXPORT_PORT_NAME, core.DASHBOARD_AGENT_LISTEN_PORT_NAME)

    def start_without_agent(command: list[str], *arguments: Any, **keywords: Any) -> Any:
        if command[0] == services.RAYLET_EXECUTABLE:
            options = dict(word.split("=", 1) for word in command if "=" in word)
            for port in ports:
                core.persist_port(options["--session_dir"], options["--node_id"], port, _NO_PORT)
            command = [_AGENT_OPTION + idle_agent if word.startswith(_AGENT_OPTION) else word for word in command]
        return start(command, *arguments, **keywords)

    with (
        patch.object(services, "start_ray_process", start_without_agent),
        # It would import the agent's libraries here, only to choose one of its options.
        patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
    ):
        yield


def prompt_start() -> AbstractContextManager[Any]:
    """Around `ray.init`, which looks only once a second whether its node is up."""
    from ray._private.node import Node

    start = Node.start_ray_processes

    def start_and_watch(node: Any) -> None:
        start(node)
        deadline = time.monotonic() + _WATCH_SECONDS
        while time.monotonic() < deadline and not node.get_gcs_client().get_all_node_info():
            time.sleep(0.03)

    return patch.object(Node, "start_ray_processes", start_and_watch)


@contextmanager
def tune_variables_inherited() -> Iterator[None]:
    """From before `ray.init` to the end. Tune's actors then get its variables from us, and not by a runtime env.

    A process with a runtime env starts Python and imports Ray twice.
    """
    from ray.tune.execution.class_cache import DEFAULT_ENV_VARS

    with variables(dict(DEFAULT_ENV_VARS)), patch.dict(DEFAULT_ENV_VARS, clear=True):
        yield


def own_process_groups() -> AbstractContextManager[Any]:
    """Around `ray.init`. `timeout` and batch systems signal a whole process group, and workers must live on to save.

    On Linux, Ray's processes still die with the driver. Elsewhere that takes their being in its group.
    """
    if sys.platform != "linux":
        return nullcontext()
    return patch("ray._private.services.ConsolePopen", partial(subprocess.Popen, process_group=0))


# Clusters and their autoscalers.

HEAD_NODE_RESOURCE = "node:__internal_head__"


def machine_runs_a_node() -> bool:
    from ray._private.services import find_node_ids

    return bool(find_node_ids())


def is_kuberay() -> bool:
    return "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ


def reported_node_groups() -> list[tuple[dict[str, float], int | None]]:
    """The resources of each kind of node, and how many there may be (None: any number). Only hosted Ray says."""
    from ray._private.state import state

    config = state.get_cluster_config()
    if not config:
        return []
    return [
        (dict(group.resources), group.max_count if group.max_count >= 0 else None)
        for group in config.node_group_configs
    ]


def autoscaler_config_file(session: str) -> Path | None:
    """The cluster file that this machine's autoscaler was given, from the command line of its monitor process.

    None if the monitor has none, so that the cluster does not scale. Raises LookupError if there is no monitor.
    """
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            if not any("autoscaler" in word and word.endswith("monitor.py") for word in words[:3]):
                continue
            options = dict(word.split("=", 1) for word in words if "=" in word)
            if session in options.get("--logs-dir", ""):
                file = options.get("--autoscaling-config")
                return Path(process.cwd(), os.path.expanduser(file)) if file else None
    raise LookupError(session)


# Tune.

NO_TUNE_BANNER = {"RAY_AIR_NEW_OUTPUT": "0"}  # The new output prints one even when it is told to be silent.
SHOULD_CHECKPOINT = "should_checkpoint"  # the key of a result by which a Trainable asks to be saved


def no_count_of_callbacks() -> AbstractContextManager[Any]:
    """Around `Tuner.fit`, which imports MLflow, W&B and Comet to name its callbacks for usage statistics, on or off."""
    return patch("ray.air._internal.usage.tag_callbacks")


def folder_before_tune() -> str:
    """In a Tune actor: its working directory before Tune moved it to a folder of its own."""
    return os.environ.get("TUNE_ORIG_WORKING_DIR", ".")


def automatic_result_keys() -> set[str]:
    """What Tune adds to every result."""
    from ray.tune.result import AUTO_RESULT_KEYS

    return set(AUTO_RESULT_KEYS)


def trial_error(trial: Any) -> str:
    """A Tune trial's own `get_error` reads a copy that is made only after callbacks have run."""
    try:
        return Path(trial.error_file).read_text(errors="replace").strip()
    except (OSError, TypeError):
        return "Ray gave no reason."


# Train. The classes are made in functions because their bases import torch, which a driver need not load.

TRAIN_SETTINGS = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "3600",  # A new node takes minutes, and a retry withdraws the demand.
}


def group_trainer_class(keep_cleaner: bool) -> Any:
    """A TorchTrainer without the detached actors that Train would leave on a standing cluster.

    The cleaner is the one that frees the placement group if the trainer's caller dies. It needs the dashboard.
    """
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    trainer_class: Any = TorchTrainer  # A type checker sees Train's first version.

    class UncoordinatedScaling(FixedScalingPolicy):
        """Train's coordinator never ends, and holds nodes for minutes after a run was killed.

        The autoscaler sees the group's pending placement group without it.
        """

        def after_controller_start(self, train_run_context: Any) -> None:
            leave_quietly()

        def _maybe_send_resource_request(self) -> None:
            pass

    class GroupTrainer(trainer_class):
        def _initialize_and_run_controller(self, **arguments: Any) -> Any:
            arguments["scaling_policy"] = UncoordinatedScaling(self.scaling_config)
            if not keep_cleaner:
                arguments["callbacks"] = [
                    callback
                    for callback in arguments["callbacks"]
                    if not isinstance(callback, PlacementGroupCleanerCallback)
                ]
            return super()._initialize_and_run_controller(**arguments)

    return GroupTrainer


def torch_config_without_rendezvous(backend: str) -> Any:
    """The ranks form their process group themselves. Train's own rendezvous would listen on every interface."""
    from ray.train.torch import TorchConfig

    torch_backend_class: Any = TorchConfig().backend_cls

    class PassiveBackend(torch_backend_class):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            pass

        def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
            """The processes end with the group."""

    class PassiveConfig(TorchConfig):
        @property
        def backend_cls(self) -> Any:
            return PassiveBackend

    return PassiveConfig(backend=backend)

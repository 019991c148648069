"""Each thing that `_compat` takes from inside Ray, against the installed Ray. After an upgrade, start here."""

import dataclasses
import inspect
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import latebloom
from latebloom.backends.ray import _compat
from latebloom.backends.ray.autoscaling import find_limits

pytestmark = pytest.mark.slow


def source(module):
    import ray

    return (Path(ray.__file__).parent / module).read_text()


def test_no_other_file_reaches_inside_ray():
    private = re.compile(r"\bray(\.\w+)*\._[a-z]|from ray[\w.]* import .*\b_[a-z]|ray\.tune\.result|__ray_|__internal")
    files = Path(latebloom.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["_compat.py"]


def test_a_job_is_known_by_its_variable(monkeypatch):
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR

    assert not _compat.runs_as_job()
    monkeypatch.setenv(RAY_JOB_CONFIG_JSON_ENV_VAR, "{}")
    assert _compat.runs_as_job() and "RAY_JOB_CONFIG_JSON_ENV_VAR" in source("dashboard/modules/job/job_supervisor.py")


def test_uploads_are_unpacked_in_the_folder_that_we_look_for(tmp_path):
    from ray._private.runtime_env.working_dir import WorkingDirPlugin

    WorkingDirPlugin(str(tmp_path), None)
    assert os.listdir(tmp_path) == [_compat.UPLOADS_FOLDER]


def test_kuberay_is_known_by_its_variable(monkeypatch):
    from ray._common.usage.usage_constants import KUBERAY_ENV

    assert not _compat.is_kuberay()
    monkeypatch.setenv(KUBERAY_ENV, "1")
    assert _compat.is_kuberay()


def test_loopback_only_holds_though_ray_was_imported_without_it(monkeypatch):
    from ray._private import ray_constants, services

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "an outward address")
    with _compat.loopback_only():
        assert services.get_node_ip_address() == "127.0.0.1"
        assert os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] == "0"


def test_the_autoscalers_file_is_found_on_the_command_line_that_ray_gives_its_monitor(tmp_path, monkeypatch):
    from ray._private import services

    commands = []
    monkeypatch.setattr(services, "start_ray_process", lambda command, *_, **__: commands.append(command))
    services.start_monitor("127.0.0.1:1", str(tmp_path / "session_x/logs"), autoscaling_config="cluster.yaml")
    monitor = SimpleNamespace(cmdline=lambda: commands[0], cwd=lambda: "/home")
    monkeypatch.setattr(psutil, "process_iter", lambda: [monitor])
    assert _compat.autoscaler_config_file("session_x") == Path("/home/cluster.yaml")
    with pytest.raises(LookupError):
        _compat.autoscaler_config_file("session_y")


@pytest.mark.parametrize("name", _compat.TRAIN_SETTINGS)
def test_train_still_reads_each_variable_that_we_set(name):
    assert f'"{name}"' in source("train/v2/_internal/constants.py") + source("train/constants.py")


def test_tune_drops_its_banner_for_the_variable_that_we_set(monkeypatch):
    from ray.tune.experimental.output import get_air_verbosity

    assert get_air_verbosity(0) is not None
    for name, value in _compat.NO_TUNE_BANNER.items():
        monkeypatch.setenv(name, value)
    assert get_air_verbosity(0) is None


def test_tune_imports_mlflow_only_to_count_callbacks_in_the_function_that_we_replace(monkeypatch):
    from ray.air._internal import usage

    assert "air_usage.tag_callbacks(callbacks)" in source("tune/tune.py")
    assert source("air/_internal/usage.py").count("integrations.mlflow") == 1
    assert "integrations.mlflow" in inspect.getsource(usage._count_callbacks)
    assert "_count_callbacks(" in inspect.getsource(usage.tag_callbacks)
    monkeypatch.delattr(usage, "_count_callbacks")
    with _compat.no_count_of_callbacks():
        usage.tag_callbacks([object()])


def test_a_starting_node_is_watched_until_it_is_up(monkeypatch):
    from ray._private.node import Node

    answers = [{"a node": None}, {}, {}]
    client = SimpleNamespace(get_all_node_info=answers.pop)
    monkeypatch.setattr(Node, "start_ray_processes", lambda node: None)
    with _compat.prompt_start():
        Node.start_ray_processes(SimpleNamespace(get_gcs_client=lambda: client))
    assert not answers


def test_the_idle_agent_ends_with_its_raylet():
    agent = Path(_compat.__file__).with_name("idle_agent.py")
    script = f'RAY_RAYLET_PID=$$ "{sys.executable}" -I -S "{agent}" & echo $!; read line'
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as raylet:
        process = psutil.Process(int(raylet.stdout.readline()))
        time.sleep(0.5)
        assert process.status() != psutil.STATUS_ZOMBIE
        raylet.kill()
        raylet.communicate(timeout=60)  # The agent holds the pipe open while it lives.


def test_the_group_trainer_replaces_trains_scaling_policy_and_drops_its_cleaner(tmp_path, monkeypatch):
    from ray import train
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    assert callable(FixedScalingPolicy.after_controller_start)
    assert "self._maybe_send_resource_request()" in inspect.getsource(FixedScalingPolicy)
    assert callable(TorchTrainer._initialize_and_run_controller)
    seen = []

    def note(self, **arguments):
        seen.append({type(part).__name__ for part in [arguments["scaling_policy"], *arguments["callbacks"]]})
        return SimpleNamespace(error=None)

    monkeypatch.setattr(TorchTrainer, "_initialize_and_run_controller", note)
    monkeypatch.setattr("ray.put", lambda value: value)  # so that no Ray need run
    for keep_cleaner in (True, False):
        run_config = train.RunConfig(storage_path=str(tmp_path))
        _compat.group_trainer_class(keep_cleaner)(lambda: None, run_config=run_config).fit()
    assert seen[0] - seen[1] == {"PlacementGroupCleanerCallback"} and "UncoordinatedScaling" in seen[1]


def test_trains_torch_backend_forms_its_group_only_in_the_methods_that_we_replace():
    from ray.train.torch import TorchConfig

    config = _compat.torch_config_without_rendezvous("gloo")
    assert dataclasses.asdict(config) == dataclasses.asdict(TorchConfig(backend="gloo"))
    theirs = {name: inspect.getsource(f) for name, f in vars(TorchConfig().backend_cls).items() if callable(f)}
    assert {name for name, text in theirs.items() if "process_group" in text} == {"on_start", "on_shutdown"}
    assert {"on_start", "on_shutdown"} <= vars(config.backend_cls).keys()


@pytest.mark.usefixtures("cluster")
class TestOnAnEmbeddedRay:
    def processes(self):
        return {" ".join(child.cmdline()): child for child in psutil.Process().children(recursive=True)}

    def test_it_has_no_dashboard_process(self):
        assert "dashboard.py" in source("_private/services.py")
        assert not [command for command in self.processes() if "dashboard.py" in command]

    def test_it_has_no_autoscaler_and_an_idle_agent(self):
        commands = "\n".join(self.processes()).replace("log_monitor.py", "")
        assert "monitor.py" in source("_private/services.py") and "monitor.py" not in commands
        assert "dashboard/agent.py" not in commands and "DashboardAgent" not in commands
        assert [command for command in self.processes() if re.match(r"\S+ -I -S \S+idle_agent.py", command)]

    def test_the_raylet_still_reads_the_variables_that_turn_metrics_off(self):
        import ray

        raylet = Path(ray._private.services.RAYLET_EXECUTABLE).read_bytes()
        assert all(name.encode() in raylet for name in _compat.NO_METRICS)

    @pytest.mark.skipif(sys.platform != "linux", reason="elsewhere they share the driver's")
    def test_its_processes_are_outside_our_process_group(self):
        servers = [
            child for command, child in self.processes().items() if re.match(r"\S*(raylet|gcs_server) ", command)
        ]
        assert len(servers) == 2 and os.getpgrp() not in [os.getpgid(server.pid) for server in servers]

    def test_it_starts_no_spare_workers(self):
        import ray

        assert not [command for command in self.processes() if command.startswith("ray::IDLE")]
        raylet = Path(ray._private.services.RAYLET_EXECUTABLE).read_bytes()
        assert all(name.encode() in raylet for name in _compat.NO_SPARE_WORKERS)

    def test_its_node_and_its_head_are_found(self):
        import ray

        assert _compat.machine_runs_a_node()
        assert ray.cluster_resources()[_compat.HEAD_NODE_RESOURCE] == 1

    def test_it_does_not_scale(self):
        assert _compat.reported_node_groups() == []
        assert find_limits() is None

    def test_node_groups_are_read_as_a_hosted_autoscaler_reports_them(self, monkeypatch):
        from ray._private.state import state
        from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

        groups = [NodeGroupConfig(resources={"CPU": 4}, max_count=count) for count in (3, -1)]
        assert inspect.signature(state.get_cluster_config).return_annotation is ClusterConfig
        monkeypatch.setattr(state, "get_cluster_config", lambda: ClusterConfig(node_group_configs=groups))
        assert _compat.reported_node_groups() == [({"CPU": 4}, 3), ({"CPU": 4}, None)]

    def test_tune_keeps_the_old_folder_adds_its_keys_saves_when_asked_and_files_errors(self, tmp_path):
        from ray import tune

        class Probe(tune.Trainable):
            def step(self):
                if self.iteration:
                    raise ZeroDivisionError("in the second step")
                moved = os.path.abspath(_compat.folder_before_tune()) != os.getcwd()
                return {"moved": moved, _compat.SHOULD_CHECKPOINT: True}

            def save_checkpoint(self, folder):
                Path(folder, "state").touch()

        errors = []

        class Listener(tune.Callback):
            def on_trial_error(self, iteration, trials, trial, **info):
                errors.append(_compat.trial_error(trial))

        run_config = tune.RunConfig(storage_path=str(tmp_path), callbacks=[Listener()], verbose=0)
        (result,) = tune.Tuner(Probe, run_config=run_config).fit()
        assert result.metrics["moved"] and result.checkpoint is not None
        assert {"training_iteration", "time_total_s", "pid"} <= _compat.automatic_result_keys() & result.metrics.keys()
        assert "ZeroDivisionError: in the second step" in errors[0]

    def test_tunes_actors_have_its_variables_and_no_runtime_env(self, tmp_path):
        import ray
        from ray import tune

        def probe(config):
            return {"fork": os.environ.get("PL_DISABLE_FORK"), "has_env": bool(ray.get_runtime_context().runtime_env)}

        (result,) = tune.Tuner(probe, run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0)).fit()
        assert result.metrics["fork"] == "1" and not result.metrics["has_env"]

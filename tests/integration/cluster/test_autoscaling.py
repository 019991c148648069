"""Ray's own autoscaler, with the provider that starts its nodes on this machine."""

import json

import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
from ray.autoscaler._private.util import prepare_config

from support.checks import assert_whole
from support.nodes import Cluster, isolated

pytestmark = [pytest.mark.slow, pytest.mark.faults, pytest.mark.timeout(1200)]


@pytest.mark.skipif(not isolated(), reason="the autoscaler's nodes would take the machine's outward address")
def test_a_head_without_cpus_waits_for_the_nodes_that_it_may_have(project, tmp_path):
    config = {
        "cluster_name": "test",
        "max_workers": 1,
        "idle_timeout_minutes": 5,
        "file_mounts": {},
        "cluster_synced_files": [],
        "provider": {
            "type": "external",  # By its own name it needs a file that Ray's wheel lacks.
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}},
            "worker": {"resources": {"CPU": 2, "object_store_memory": 100_000_000}, "node_config": {}},
        },
        **{f"{kind}_commands": [] for kind in ("initialization", "setup", "head_setup", "worker_setup")},
        **{f"{role}_start_ray_commands": [] for role in ("head", "worker")},
    }
    with Cluster() as cluster:
        (tmp_path / "cluster.yaml").write_text(json.dumps(prepare_config(config)))
        faked = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID}
        head = cluster.add_node(f"--autoscaling-config={tmp_path}/cluster.yaml", cpus=0, **faked)
        refused = head.start(*project.command("--address", cluster.address, "resources.workers=3"), cwd=project.folder)
        assert refused.wait() == 2, refused.output
        assert "can hold 2 at most: it has 2 CPUs and 0 GPUs, fully scaled up" in refused.output

        driver = head.start(*project.command("--address", cluster.address, "resources.workers=2"), cwd=project.folder)
        assert driver.wait() == 0, driver.output
        assert "up to 1 at a time" in driver.output
        assert_whole(project.dir, "line", trials=2)
        cluster.assert_no_leaks()

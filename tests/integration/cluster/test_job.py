import re

import pytest

from support.checks import assert_whole, curves
from support.nodes import Cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_a_job_trains_across_two_nodes_and_resumes_when_submitted_again(project):
    with Cluster() as cluster:
        nodes = {cluster.add_node().name, cluster.add_node().name}
        first = cluster.submit("first", project.folder, *project.command("resources.workers=2", "loop.epochs=4"))
        assert first.wait() == 0, first.output
        assert cluster.job("first")["status"] == "SUCCEEDED"
        assert {start["node"] for start in project.starts(copy=0)} == nodes
        assert [row["epochs"] for row in assert_whole(project.dir, "line", trials=2)] == [4, 4]
        before, log = curves(project.dir, "line"), cluster.job_log("first")
        assert len(re.findall(r"ended at epoch 4 with best val/loss", log)) == 2
        assert not re.search(r"\x1b|\r|Traceback|WARNING|ERROR|RayTrainWorker", log), log
        assert len([line for line in log.splitlines() if not line.startswith("[")]) < 30

        again = cluster.submit("again", project.folder, *project.command("resources.workers=2"))
        assert again.wait() == 0, again.output
        assert "Resuming line from 2 trials" in cluster.job_log("again")
        assert [start["epoch"] for start in project.starts(rank=0)] == [0, 0, 4, 4]
        assert [row["epochs"] for row in assert_whole(project.dir, "line", trials=2)] == [8, 8]
        for trial, curve in curves(project.dir, "line").items():
            assert curve[:4] == before[trial]
            assert curve[-1][1] < curve[3][1] < curve[0][1]
        cluster.assert_no_leaks()

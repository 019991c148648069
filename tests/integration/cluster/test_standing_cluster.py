"""Faults and mistakes on one cluster, which each test must leave as it found it."""

import json
import signal

import pytest

from support.checks import assert_whole, curves, mlflow_runs
from support.nodes import Cluster, isolated

pytestmark = [pytest.mark.slow, pytest.mark.faults, pytest.mark.timeout(1200)]
SHAPE = {"cpus": 1, "gpus": 1}  # Ray's GPUs are only numbers until a trial asks for one.


@pytest.fixture(scope="module")
def standing():
    with Cluster() as cluster:
        cluster.add_node(**SHAPE)
        yield cluster


@pytest.fixture
def cluster(standing):
    if sum(node.alive for node in standing.nodes) < 2:
        standing.add_node(**SHAPE)
    yield standing
    standing.assert_no_leaks()


def run(cluster, project, *more, node=None, **env):
    """From a shell on a node, by default the head, outside a job."""
    return (node or cluster.head).start(
        *project.command("--address", cluster.address, *more), cwd=project.folder, **env
    )


def assert_unharmed(project):
    """The two trials are the same but for what befell them."""
    assert [row["reason"] for row in assert_whole(project.dir, "line", trials=2)] == ["max_epochs"] * 2
    one, other = curves(project.dir, "line").values()
    assert one == other


def test_a_stopped_job_saves_and_says_how_to_resume(cluster, project):
    project.crawl()
    patient = ["--runtime-env-json", json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "120"}})]
    job = cluster.submit("stopped", project.folder, *project.command(), options=patient)
    job.until(lambda: project.crawling() == 2, "both trials had reached epoch 5")
    assert cluster.head.start("ray", "job", "stop", f"--address={cluster.dashboard}", "stopped").wait() == 0
    job.wait()
    assert cluster.job("stopped")["status"] == "STOPPED"
    assert "To resume: latebloom run sweep.yaml" in cluster.job_log("stopped")
    _, parent, children = mlflow_runs(project.dir, "line")
    assert [found.info.status for found in [parent, *children.values()]] == ["KILLED"] * 3

    project.hurry()
    job = cluster.submit("resumed", project.folder, *project.command())
    assert job.wait() == 0, job.output
    assert [start["epoch"] for start in project.starts()] == [0, 0, 5, 5]
    assert_unharmed(project)


def test_a_job_whose_trials_all_fail_has_failed(cluster, project):
    assert cluster.submit("broken", project.folder, *project.command("task_args.broken=true")).wait() != 0
    job, log = cluster.job("broken"), cluster.job_log("broken")
    assert (job["status"], job["driver_exit_code"]) == ("FAILED", 1)
    assert log.count("ZeroDivisionError: the user's own mistake") == 1
    assert len(project.starts()) == 2 + log.count("is tried on a fresh one")
    assert [row["reason"] for row in assert_whole(project.dir, "line", trials=2)] == ["error"] * 2


def test_a_job_refuses_to_keep_results_where_ray_deletes_them(cluster, project):
    project.dir = "runs"
    assert cluster.submit("relative", project.folder, *project.command()).wait() != 0
    job = cluster.job("relative")
    assert (job["status"], job["driver_exit_code"]) == ("FAILED", 2)
    assert "Give an absolute path on shared storage" in job["message"]


def test_address_uploads_the_tasks_folder_without_the_results(cluster, project):
    project.dir = project.folder / "runs"
    driver = run(cluster, project, "params.copy=0")
    assert driver.wait() == 0, driver.output
    assert project.starts()[0]["files"] == ["line.json", "points.py", "sweep.yaml", "task.py"]
    assert_whole(project.dir, "line", trials=1)


def assert_refused_at_once(driver, project, *words):
    assert driver.wait() == 2, driver.output
    assert all(word in driver.output for word in words) and "Traceback" not in driver.output, driver.output
    state = project.state()
    assert not project.starts()
    assert state.updated - state.created < 30


def test_resources_that_can_never_fit_are_refused(cluster, project):
    driver = run(cluster, project, "resources.workers=3", "resources.gpus=1", node=cluster.nodes[-1])
    assert_refused_at_once(driver, project, "can hold 2 at most: it has 2 CPUs and 2 GPUs", "Lower resources.workers")


def test_a_wrong_token_is_refused(cluster, project):
    assert_refused_at_once(run(cluster, project, RAY_AUTH_TOKEN="0" * 64), project, "RAY_AUTH_TOKEN")


@pytest.mark.skipif(not isolated(), reason="only root can give each node a disk of its own")
def test_storage_that_is_not_shared_is_refused(cluster, project):
    project.dir = cluster.local / "runs"
    driver = run(cluster, project)
    project.dir = cluster.local.with_name(cluster.head.name) / "runs"  # the same folder, seen from outside
    assert_refused_at_once(driver, project, f"the node {cluster.nodes[-1].ip} does not see", "every node mounts")


def test_a_killed_driver_leaves_nothing_behind(cluster, project):
    project.crawl()
    driver = run(cluster, project, "resources.workers=2")
    driver.until(project.crawling, "a trial had reached epoch 5")
    assert any("placement group" in leak for leak in cluster.leaks())
    driver.signal(signal.SIGKILL)
    cluster.assert_no_leaks()

    project.hurry()
    driver = run(cluster, project, "resources.workers=2")
    assert driver.wait() == 0, driver.output
    assert sorted(start["epoch"] for start in project.starts(rank=0)) == [0, 0, 4]
    assert_unharmed(project)


def test_a_trial_outlives_its_node_and_the_other_is_untouched(cluster, project):
    project.crawl()
    driver, doomed = run(cluster, project), cluster.nodes[-1]
    driver.until(lambda: project.crawling() == 2, "both trials had reached epoch 5")
    (moved,) = [start["copy"] for start in project.starts(node=doomed.name)]
    doomed.kill()
    project.hurry()
    assert driver.wait() == 0, driver.output
    why = "its node died." if isolated() else "the worker's process died"  # On loopback, its sockets close first.
    assert f"goes on from its last checkpoint: {why}" in driver.output
    places = [(start["node"], start["epoch"]) for start in project.starts(copy=moved)]
    assert places == [(doomed.name, 0), (cluster.head.name, 4)]
    assert len(project.starts(copy=1 - moved)) == 1
    assert_unharmed(project)


def test_a_trial_on_two_nodes_goes_on_when_one_is_replaced(cluster, project):
    project.crawl()
    driver, doomed = run(cluster, project, "resources.workers=2"), cluster.nodes[-1]
    driver.until(project.crawling, "a trial had reached epoch 5")
    doomed.kill()
    project.hurry()
    driver.until(lambda: "goes on from its last checkpoint" in driver.output, "the loss was noticed")
    replacement = cluster.add_node(**SHAPE)
    assert driver.wait() == 0, driver.output
    assert "Traceback" not in driver.output and "actor_id" not in driver.output, driver.output
    assert sorted(start["epoch"] for start in project.starts(node=replacement.name)) == [0, 4]
    assert_unharmed(project)

"""Searches and users' own Tuners on a real Ray, with real TorchTrainer groups."""

import math

import pytest
import torch

import latebloom as lb
from support.checks import assert_whole, curves, mlflow_runs
from support.commands import wait_for
from support.searches import sweep_of
from support.tasks import Digits, Line, Troubled, started_epochs, straight

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
RATES = [0.05, 1e-4, 2e-4]  # one that learns, then two that ASHA must stop


@pytest.fixture(autouse=True)
def nothing_is_left_behind(cluster):
    import ray

    yield
    wait_for(lambda: all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values()), 60)
    wait_for(lambda: ray.available_resources().get("CPU") == 2, 60)


def test_promote_pauses_and_continues_digits_as_if_run_straight(tmp_path):
    params = {"lr": {"loguniform": [1e-4, 1e-1]}, "dropout": {"uniform": [0, 0.5]}, "batch_size": 64}
    result = lb.search(sweep_of(params, epochs=16, task=Digits, search={"trials": 12}), dir=tmp_path)
    assert_whole(tmp_path, "s", trials=12)
    logs = [(tmp_path / "s/trials" / trial.name / "log.txt").read_text() for trial in result.trials]
    assert any("training up to" in log.partition("paused")[2] for log in logs)
    task, recorded = Digits(), curves(tmp_path, "s")
    for trial in result.trials:
        assert recorded[trial.name] == straight(task, trial.params, epochs=trial.epochs)
    x, y = task.val.tensors
    loss = torch.nn.functional.cross_entropy(result.best.load_model()(x), y)
    assert result.best.epochs == 16 and loss.item() == pytest.approx(result.best.best_value, rel=1e-5)
    client, _, runs = mlflow_runs(tmp_path, "s")
    kept = {found.path for found in client.list_artifacts(runs[result.best.name].info.run_id, "checkpoints")}
    assert kept == {
        f"checkpoints/{name}" for name in ("epoch_1", "epoch_2", "epoch_4", "epoch_8", "epoch_16", "best", "last")
    }


def test_short_trials_keep_both_warm_workers_busy(tmp_path):
    sweep = sweep_of(
        {"sleep": 0.1}, epochs=2, task_args={"notes": str(tmp_path)}, search={"trials": 80, "scheduler": "none"}
    )
    lb.search(sweep, ["tracking.model=false"], dir=tmp_path)
    epochs = started_epochs(tmp_path)
    assert len({pid for *_, pid, _ in epochs}) == 2
    assert len({pid for *_, pid, _ in epochs[-12:]}) == 2


def test_a_killed_worker_is_retried_and_a_hung_or_failing_trial_is_not(tmp_path):
    params = {"lr": 0.01, "sleep": 0.4, "fault": {"grid": ["crash_once", "hang", "raise", None]}}
    search = {"scheduler": "none", "timeout": 8}
    lb.search(sweep_of(params, epochs=4, task_args={"notes": str(tmp_path)}, search=search), dir=tmp_path)
    rows = assert_whole(tmp_path, "s", trials=4)
    assert [row["reason"] for row in rows] == ["max_epochs", "error", "error", "max_epochs"]
    assert rows[1]["detail"].startswith("hung")
    assert curves(tmp_path, "s")["t0001"] == straight(Line(), {"lr": 0.01}, epochs=4)
    started = {
        name: [e for trial, e, *_ in started_epochs(tmp_path) if trial == name] for name in ("t0001", "t0003", "t0004")
    }
    assert started == {"t0001": [1, 2, 3, 3, 4], "t0003": [1, 2, 3], "t0004": [1, 2, 3, 4]}


def test_two_workers_score_like_one_and_asha_stops_them_on_the_full_train_loss(tmp_path):
    keys = {"metric": "full_train/loss", "resources": {"workers": 2}, "task_args": {"notes": str(tmp_path)}}
    lb.search(sweep_of({"lr": {"grid": RATES}}, search={"scheduler": "asha"}, **keys), dir=tmp_path)
    rows = assert_whole(tmp_path, "s", trials=3)
    assert [(row["reason"], row["epochs"]) for row in rows] == [("max_epochs", 8), ("pruned", 1), ("pruned", 1)]
    alone = straight(Line(), {"lr": RATES[0]}, epochs=8)
    assert dict(curves(tmp_path, "s")["t0001"]) == pytest.approx(dict(alone), abs=1e-4)
    epochs = started_epochs(tmp_path)
    assert len({pid for *_, pid, _ in epochs}) == 2  # The group stayed warm,
    assert sorted((epoch, rank) for trial, epoch, rank, *_ in epochs if trial == "t0002") == [
        (1, 0),
        (1, 1),
    ]  # and stopped.


def tuned(tmp_path, trainable, space, name="own", **config):
    from ray import tune

    run_config = tune.RunConfig(name, str(tmp_path), callbacks=[lb.MLflowCallback(dir=str(tmp_path))], verbose=0)
    tune_config = tune.TuneConfig(metric="val/loss", mode="min", reuse_actors=True, **config)
    return tune.Tuner(trainable, param_space=space, tune_config=tune_config, run_config=run_config).fit()


def test_rays_asha_stops_a_torchtrainer_trial_on_the_validation_loss_in_a_users_tuner(tmp_path):
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search import BasicVariantGenerator

    trainable = lb.trainable(Troubled, epochs=8, workers=2, task_args={"notes": str(tmp_path)})
    scheduler, in_order = ASHAScheduler(time_attr="epoch"), BasicVariantGenerator(max_concurrent=1)
    grid = tuned(tmp_path, trainable, {"lr": tune.grid_search(RATES)}, scheduler=scheduler, search_alg=in_order)
    assert {result.config["lr"]: result.metrics["epoch"] for result in grid} == dict(zip(RATES, (8, 1, 1), strict=True))
    assert grid.get_best_result().metrics["val/loss"] == pytest.approx(
        straight(Line(), {"lr": 0.05}, epochs=8)[-1][1], abs=1e-4
    )
    assert len({pid for *_, pid, _ in started_epochs(tmp_path)}) == 2
    client, parent, runs = mlflow_runs(tmp_path, "own")
    assert {run.info.status for run in [parent, *runs.values()]} == {"FINISHED"}
    (full,) = [run for run in runs.values() if run.data.tags["reason"] == "max_epochs"]
    assert [entry.step for entry in client.get_metric_history(full.info.run_id, "val/loss")] == list(range(1, 9))
    assert {"checkpoints/epoch_1", "checkpoints/epoch_8"} <= {
        f.path for f in client.list_artifacts(full.info.run_id, "checkpoints")
    }


def test_population_based_training_really_changes_the_rate_and_tracks_it(tmp_path):
    from ray import tune
    from ray.tune.schedulers import PopulationBasedTraining

    scheduler = PopulationBasedTraining(
        "epoch", perturbation_interval=2, hyperparam_mutations={"lr": tune.loguniform(1e-2, 1e-1)}, synch=True
    )
    grid = tuned(tmp_path, lb.trainable(Line, epochs=6), {"lr": tune.grid_search([0.05, 1e-5])}, scheduler=scheduler)
    assert not grid.errors
    for result in grid:
        frame = result.metrics_dataframe
        assert list(frame["lr"]) == pytest.approx(list(frame["config/lr"]))
    client, _, runs = mlflow_runs(tmp_path, "own")
    (slow,) = [run for run in runs.values() if run.data.params["lr"] == "1e-05"]
    changed, applied = (client.get_metric_history(slow.info.run_id, key) for key in ("params/lr", "lr"))
    assert changed and changed[0].value > 1e-3
    rates = {entry.step: entry.value for entry in applied}
    assert [rates[entry.step] for entry in changed] == pytest.approx([entry.value for entry in changed])


def test_a_value_changed_for_later_epochs_is_not_tracked_with_this_one(tmp_path):
    from ray.tune.schedulers import FIFOScheduler

    class Changing(FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            if result["epoch"] == 1:
                trial.set_config({"lr": 0.5})  # as PBT does, before the callbacks hear of the result
            return self.CONTINUE

    tuned(tmp_path, lb.trainable(Line, epochs=2), {"lr": 0.01}, scheduler=Changing())
    (run,) = mlflow_runs(tmp_path, "own")[2].values()
    assert run.data.metrics["lr"] == pytest.approx(0.01) and "params/lr" not in run.data.metrics


def test_a_trial_that_diverges_at_once_does_not_end_a_users_search(tmp_path):
    from ray import tune

    space = {"lr": 0.01, "batch_size": 8, "fault": tune.grid_search(["nan", None])}
    grid = tuned(tmp_path, lb.trainable(Troubled, epochs=2), space, max_concurrent_trials=1)
    by_fault = {result.config["fault"]: result.metrics for result in grid}
    assert by_fault["nan"]["reason"] == "diverged" and math.isnan(by_fault["nan"]["val/loss"])
    assert by_fault[None]["reason"] == "max_epochs"


@pytest.mark.faults
@pytest.mark.timeout(900)
def test_a_fault_on_one_rank_ends_that_trial_and_hangs_no_rank(tmp_path):
    params = {"lr": 0.01, "fault_ranks": [1], "fault": {"grid": ["nan", "raise", "memory", "crash_once", None]}}
    keys = {"resources": {"workers": 2}, "task_args": {"notes": str(tmp_path)}}
    lb.search(sweep_of(params, epochs=4, search={"scheduler": "none"}, **keys), dir=tmp_path)
    rows = assert_whole(tmp_path, "s", trials=5)
    assert [row["reason"] for row in rows] == ["diverged", "error", "error", "max_epochs", "max_epochs"]
    assert "the user's own mistake" in rows[1]["detail"] and "out of memory" in rows[2]["detail"]
    assert curves(tmp_path, "s")["t0004"] == curves(tmp_path, "s")["t0005"]


@pytest.mark.faults
def test_a_users_tuner_without_reuse_or_a_concurrency_limit_does_not_deadlock(tmp_path):
    from ray import tune

    tuner = tune.Tuner(
        lb.trainable(Line, epochs=2, workers=2),
        param_space={"lr": tune.grid_search([0.01, 0.02])},
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    )
    assert [result.metrics["epoch"] for result in tuner.fit()] == [2, 2]

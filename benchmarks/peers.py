"""What people would wire together instead, as each manual teaches: `python peers.py NAME TRIALS EPOCHS WORKERS`.

None of them writes a checkpoint, a report or a model, and none pays for Ray's dashboard; latebloom is timed with all
of its own work on. Run it in an empty folder.
"""

import multiprocessing
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

MLFLOW = f"sqlite:///{Path.cwd()}/mlflow.db"


def in_two_processes(work: Callable[..., None], *arguments: Any) -> None:
    processes = [multiprocessing.get_context("spawn").Process(target=work, args=arguments) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(max(abs(process.exitcode or 0) for process in processes))


def bare_half(trials: int, epochs: int) -> None:
    from workload import plain_loop

    for _ in range(trials // 2):
        for _ in plain_loop({"lr": 10 ** random.uniform(-4, -1), "weight_decay": 10 ** random.uniform(-4, 0)}, epochs):
            pass


def bare(trials: int, epochs: int, workers: int) -> None:
    in_two_processes(bare_half, trials, epochs)


def study() -> Any:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    storage = JournalStorage(JournalFileBackend("journal.log"))
    return optuna.create_study(
        study_name="peer", storage=storage, sampler=optuna.samplers.RandomSampler(), load_if_exists=True
    )


def optuna_half(trials: int, epochs: int) -> None:
    import mlflow
    from workload import plain_loop

    mlflow.set_tracking_uri(MLFLOW)
    mlflow.set_experiment("peer")

    def objective(trial: Any) -> float:
        config = {
            name: trial.suggest_float(name, 1e-4, high, log=True) for name, high in (("lr", 0.1), ("weight_decay", 1))
        }
        with mlflow.start_run():
            mlflow.log_params(config)
            for metrics in plain_loop(config, epochs):
                mlflow.log_metrics(metrics, step=int(metrics["epoch"]))
        return metrics["val/loss"]

    study().optimize(objective, n_trials=trials // 2)


def optuna(trials: int, epochs: int, workers: int) -> None:
    import mlflow

    mlflow.set_tracking_uri(MLFLOW)
    mlflow.set_experiment("peer")  # Two processes cannot both create the database.
    study()
    in_two_processes(optuna_half, trials, epochs)


def tuned(trainable: Callable[[dict[str, Any]], None], trials: int, **options: Any) -> None:
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    from latebloom.backends.ray.connection import embedded

    space = {"lr": tune.loguniform(1e-4, 1e-1), "weight_decay": tune.loguniform(1e-4, 1)}
    callback = MLflowLoggerCallback(tracking_uri=MLFLOW, experiment_name="peer")
    with embedded(num_cpus=2):
        results = tune.Tuner(
            trainable,
            param_space=space,
            tune_config=tune.TuneConfig(metric="val/loss", mode="min", num_samples=trials, **options),
            run_config=tune.RunConfig(storage_path=os.getcwd(), callbacks=[callback], verbose=0),
        ).fit()
    sys.exit(results.num_errors)


def reused(trials: int, epochs: int, workers: int) -> None:
    def trainable(config: dict[str, Any]) -> None:
        from ray import tune
        from workload import plain_loop

        for metrics in plain_loop(config, epochs):
            tune.report(metrics)

    tuned(trainable, trials, reuse_actors=True)


def trainer(trials: int, epochs: int, workers: int) -> None:
    storage = os.getcwd()

    def train_loop(config: dict[str, Any]) -> None:
        from ray import train
        from workload import plain_loop

        for metrics in plain_loop(config, epochs, train.get_context().get_world_rank(), workers):
            train.report(metrics)

    def trainable(config: dict[str, Any]) -> None:
        from ray import train, tune
        from ray.train.torch import TorchTrainer
        from ray.tune.integration.ray_train import TuneReportCallback

        name = f"train-{tune.get_context().get_trial_id()}"
        run_config = train.RunConfig(name=name, storage_path=storage, callbacks=[TuneReportCallback()])
        scaling = train.ScalingConfig(num_workers=workers)
        TorchTrainer(train_loop, train_loop_config=config, scaling_config=scaling, run_config=run_config).fit()

    from ray import tune

    # Tune's default of a CPU for each trial's driver would leave two cores no room for the workers.
    light = tune.with_resources(trainable, {"memory": 1_000_000})
    tuned(light, trials, max_concurrent_trials=2 // workers)


if __name__ == "__main__":
    {peer.__name__: peer for peer in (bare, optuna, reused, trainer)}[sys.argv[1]](*map(int, sys.argv[2:]))

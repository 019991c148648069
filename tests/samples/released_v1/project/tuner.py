"""A user's own Tuner, which is restored if it has run before."""

from pathlib import Path

from ray import tune
from released_task import Untyped

import latebloom as lb

folder = Path("tuned").absolute()
trainable = lb.trainable(Untyped, epochs=4, metric="val/loss")
if tune.Tuner.can_restore(folder / "own"):
    tuner = tune.Tuner.restore(str(folder / "own"), trainable)
else:
    tuner = tune.Tuner(
        trainable,
        param_space={"lr": tune.grid_search([0.01, 0.02, 0.04]), "gain": 1.0, "batch_size": 8},
        tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True),
        run_config=tune.RunConfig("own", str(folder), callbacks=[lb.MLflowCallback(dir=str(folder))], verbose=0),
    )
tuner.fit()

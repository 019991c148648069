import pytest
from latebloom.trainables.downscaling import Downscaling
from latebloom.trainables.grokking import Grokking
from latebloom.trainables.language_model import LanguageModel

import latebloom as lb
from latebloom.config.sweep_file import read_sweep, shipped_sweeps

TASKS = {"grokking": Grokking, "language_model": LanguageModel, "downscaling": Downscaling}


@pytest.mark.parametrize("name", shipped_sweeps())
def test_a_shipped_sweep_fits_its_task(name):
    sweep = read_sweep(name)
    task = TASKS[sweep.task](**sweep.task_args)
    for point in sweep.probes():
        task.Params(**sweep.configuration(point)["params"])
    params = sweep.configuration(sweep.space.middle())["params"] | {"batch_size": 2}
    if "budget" in params:
        params["budget"] = 2e4
    if "width" in params:
        params["width"] = 8
    result = lb.fit(task, params, epochs=1, max_steps=1, max_batches={"val": 1}, full_train=False, callbacks=[])
    assert sweep.metric in result.metrics

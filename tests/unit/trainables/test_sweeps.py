import pytest
from latebloom.trainables.downscaling import Downscaling
from latebloom.trainables.fine_tuning import FineTuning
from latebloom.trainables.grokking import Grokking
from latebloom.trainables.language_model import LanguageModel
from latebloom.trainables.transformer import Transformer

import latebloom as lb
from latebloom.config.ladder_sweeps import check_ladder
from latebloom.config.sweep_file import read_sweep, shipped_sweeps
from support import tiny_language_models as tiny

TASKS = {"grokking": Grokking, "language_model": LanguageModel, "transformer": Transformer, "downscaling": Downscaling}
SLOW = ("fine_tuning", "fine_tuning_full", "transformer_ladder_full")
SWEEPS = [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW else []) for name in shipped_sweeps()]


@pytest.mark.parametrize("name", SWEEPS)
def test_a_shipped_sweep_fits_its_task(name, tmp_path):
    sweep = read_sweep(name)
    if sweep.task == "fine_tuning":
        task = FineTuning(**sweep.task_args | {"model": tiny.save_model(tmp_path, "gpt2"), "max_length": 64})
    else:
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


@pytest.mark.parametrize("name", ["transformer_ladder", "transformer_ladder_full"])
def test_a_shipped_ladder_grows_width_and_length_together_from_the_base_of_mup(name):
    sweep = read_sweep(name)
    check_ladder(sweep)
    sizes = [(entry.values["params.width"], entry.values["loop.steps_per_epoch"]) for entry in sweep.ladder.entries]
    middle = sweep.configuration(sweep.space.middle())
    assert len(sizes) > 3 and sizes == sorted(sizes) and len({steps / width for width, steps in sizes}) == 1
    assert sizes[0][0] == middle["loop"]["mup"]["width"]
    assert all(width % Transformer.Params(**middle["params"]).head_size == 0 for width, _ in sizes)

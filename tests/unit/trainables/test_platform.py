"""What every shipped trainable must do: export, run in half precision, and train on two workers as on one."""

import pytest
import torch
from latebloom.trainables.downscaling import Downscaling
from latebloom.trainables.fine_tuning import FineTuning
from latebloom.trainables.grokking import Grokking
from latebloom.trainables.language_model import LanguageModel
from latebloom.trainables.transformer import Transformer

import latebloom as lb
from support import tiny_language_models as tiny
from support.loop_tasks import drive, on_ranks, same

pytestmark = pytest.mark.slow

GROKKING = {"modulus": 11, "width": 16, "decay_toward": "initial", "update_noise": 1}
LSTM = {"hidden": 8, "window": 8, "layers": 2, "tied": True}
CASES = {
    "grokking": GROKKING,
    "streams": LSTM | {"temperature": "fit"},
    "episodes": LSTM | {"evaluation": "dynamic", "dynamic_batches": 2},
    "transformer": {"width": 16, "window": 8, "tied": True},
    "downscaling": {"network": "unet", "width": 4, "patch": 4, "gradient_weight": 1},
    "lora": {"method": "lora"},
    "full": {"method": "full"},
}


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    if request.param == "downscaling":
        pytest.importorskip("matplotlib")  # for its sample grid
    if request.param in ("lora", "full"):  # `make test-gpu` does without both.
        pytest.importorskip("peft" if request.param == "lora" else "transformers")
    (text := tmp_path / "squares.txt").write_text("".join(f"{n}={n * n}\n" for n in range(80)))
    task = {
        "grokking": Grokking,
        "streams": lambda: LanguageModel(text),
        "episodes": lambda: LanguageModel(text, episodic=True, separator="="),
        "transformer": lambda: Transformer(text),
        "downscaling": Downscaling,
        "lora": lambda: FineTuning(tiny.save_model(tmp_path / "base", "llama"), text, val_share=0.2, max_length=16),
        "full": lambda: FineTuning(tiny.save_model(tmp_path / "base", "llama"), text, val_share=0.2, max_length=16),
    }[request.param]()
    return task, CASES[request.param] | {"batch_size": 7, "lr": 1e-3}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    yield from on_ranks(2, tmp_path_factory.mktemp("ranks"))


def test_two_workers_stay_equal_score_like_one_and_resume(two, case):
    loop = {"epochs": 2, "steps_per_epoch": 3}
    first, second = two(*case, **loop)
    same(first.weights, second.weights)
    torch.testing.assert_close(first.metrics, drive(*case, **loop).metrics, rtol=1e-3, atol=1e-4)
    same(two(*case, saved=two(*case, until=1, **loop)[0].saved, **loop)[0].weights, first.weights)


@pytest.mark.filterwarnings("ignore:The tensor attributes")  # torch says so of any nn.LSTM
@pytest.mark.parametrize("case", ["grokking", "streams", "episodes", "transformer", "downscaling"], indirect=True)
def test_the_model_exports_from_the_first_part_of_a_batch(case):
    task, params = case
    model = lb.fit(task, params, epochs=1, steps_per_epoch=2, callbacks=[], device="cpu").model
    samples = task.data("val", task.hp)
    inputs = task.collate([samples[index] for index in range(3)])[0]
    torch.testing.assert_close(torch.export.export(model, (inputs,)).module()(inputs), model(inputs))


def test_training_runs_in_bf16(case):
    assert lb.fit(*case, epochs=1, steps_per_epoch=2, precision="bf16", callbacks=[]).reason == "max_epochs"


@pytest.mark.cuda
def test_a_gpu_scores_like_the_cpu(case):
    task, params = case
    params = {key: value for key, value in params.items() if key != "update_noise"}  # A GPU draws other noise.
    on_gpu, on_cpu = (
        lb.fit(task, params, epochs=2, steps_per_epoch=3, callbacks=[], device=device) for device in ("cuda", "cpu")
    )
    assert on_gpu.best_value == pytest.approx(on_cpu.best_value, rel=5e-3)
    assert on_gpu.baselines == pytest.approx(on_cpu.baselines, rel=5e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_gpu_trains_in_half_precision(case, precision):
    options = {"epochs": 1, "steps_per_epoch": 2, "callbacks": [], "device": "cuda", "average": {}}
    half, full = (lb.fit(*case, precision=each, **options) for each in (precision, "fp32"))
    assert half.reason == "max_epochs" and half.best_value == pytest.approx(full.best_value, rel=0.1)

"""Edits to a task are noticed, and every checkpoint keeps the code that trained it."""

import importlib
import json
import shutil
import subprocess
import sys

import pytest
import torch

import latebloom as lb
from latebloom.results.loading import score
from latebloom.search.dry_run import validated
from latebloom.worker.class_fingerprint import ClassFingerprint
from support.file_searches import PLANE, forget_modules, plane_sweep, search_with_sources, write_task

CELL = (
    PLANE
    + """
import dataclasses, enum, functools, logging, threading
import numpy as np

WIDTH = 4
NAMES = {"a", "b", "c"}
SHIFT = torch.ones(3)
TABLE = np.arange(3)
LOG, LOCK = logging.getLogger("cell"), threading.Lock
UNUSED = 1

class Kind(enum.Enum):
    SMALL = 1

@dataclasses.dataclass
class Options:
    gain: float = 1.0

OPTIONS = Options(gain=2.0)

@functools.cache
def depth():
    return 1

@torch.no_grad()
def shifted(x):
    return x + SHIFT * OPTIONS.gain

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, x):
        if x.ndim > 1:
            x = shifted(x)
        return self.layers(x)

class Cell(Plane):
    class Params(lb.Params):
        lr: float = 0.1

    @property
    def facts(self):
        return NAMES, TABLE, LOG, LOCK, Kind.SMALL, depth()

    def model(self, hp):
        return Net()
"""
)


def run_cell(text):
    """The class, as a notebook defines it: in __main__, with no file."""
    namespace = {"__name__": "__main__"}
    exec(text, namespace)
    return namespace["Cell"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("nn.ReLU", "nn.Tanh"),
        ("WIDTH = 4", "WIDTH = 5"),
        ('"c"}', '"d"}'),
        ("torch.ones(3)", "torch.zeros(3)"),
        ("np.arange(3)", "-np.arange(3)"),
        ("gain=2.0", "gain=3.0"),
        ("x + SHIFT", "x - SHIFT"),
        ("    return 1\n", "    return 2\n"),
        ("SMALL = 1", "SMALL = 2"),
        ("lr: float = 0.1", "lr: float = 0.2"),
        (".square()", ".abs()"),
        ("        return self.layers(x)", "            return self.layers(x)"),
    ],
)
def test_an_edit_to_anything_that_a_notebooks_class_uses_changes_its_fingerprint(old, new):
    assert ClassFingerprint(run_cell(CELL.replace(old, new))).digest != ClassFingerprint(run_cell(CELL)).digest


def test_comments_docstrings_other_cells_and_use_do_not_change_the_fingerprint():
    expected = ClassFingerprint(run_cell(CELL)).digest
    worded = CELL.replace("def forward(self, x):", 'def forward(self, x):  # one\n\n        """Words."""')
    assert ClassFingerprint(run_cell(worded.replace("UNUSED = 1", "UNUSED = 2"))).digest == expected
    namespace = {"__name__": "__main__"}
    for cell in CELL.split("\n\nclass Plane"):
        exec(cell if "import latebloom" in cell else f"class Plane{cell}", namespace)
    lb.fit(namespace["Cell"](), {"lr": 0.1}, epochs=1, callbacks=[], device="cpu")
    assert namespace["Cell"]().facts and ClassFingerprint(namespace["Cell"]).digest == expected


@pytest.mark.slow
def test_another_process_gives_the_same_fingerprint():
    asking = "from latebloom.worker.class_fingerprint import ClassFingerprint\nprint(ClassFingerprint(Cell).digest)"
    printed = subprocess.run([sys.executable, "-c", CELL + asking], capture_output=True, text=True, timeout=120)
    assert printed.stdout.strip() == ClassFingerprint(run_cell(CELL)).digest, printed.stderr


def test_a_notebooks_search_resumes_after_running_the_cell_again_but_not_after_an_edit(project):
    with pytest.raises(lb.InputError, match=r"cannot be sent to a worker .*depth"):
        search_with_sources(project, plane_sweep(run_cell(CELL)))
    cell = CELL.replace("@functools.cache", "")
    search_with_sources(project, plane_sweep(run_cell(cell)))
    assert search_with_sources(project, plane_sweep(run_cell(cell), epochs=3)).best.epochs == 3
    wider = plane_sweep(run_cell(cell.replace("WIDTH = 4", "WIDTH = 5")), [0.01], epochs=4)
    with pytest.raises(lb.InputError, match="the task's class or something that it uses changed"):
        search_with_sources(project, wider)
    with pytest.raises(lb.InputError, match="t0001 was trained before Cell was edited"):
        search_with_sources(project, wider, accept_edits=True)
    undone = search_with_sources(project, plane_sweep(run_cell(cell), epochs=4), accept_edits=True)
    assert (undone.best.epochs, undone.best.reason) == (4, "max_epochs")


WITH_HELPER = """
import layers

class Helped(Plane):
    def model(self, hp):
        from parts.sizes import WIDTH

        return layers.Net(WIDTH)

if __name__ == "__main__":
    import plots
"""
LAYERS = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 1))
"""


@pytest.fixture
def helped(project):
    write_task(project, WITH_HELPER)
    (project / "layers.py").write_text(LAYERS)
    (project / "plots.py").write_text("")
    (project / "parts").mkdir()
    (project / "parts/sizes.py").write_text("WIDTH = 4\n")
    yield project
    sys.modules.pop("parts", None)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def loss_of(model, split="val"):
    x = torch.randn(16, 3, generator=torch.Generator().manual_seed(len(split)))
    return pytest.approx((model(x) - x.sum(1, keepdim=True)).square().mean().item(), rel=1e-5)


@pytest.mark.parametrize("given", ["class", "file", "notebook"])
@pytest.mark.parametrize(("file", "old", "new"), [("layers.py", "ReLU", "Tanh"), ("parts/sizes.py", "4", "5")])
@pytest.mark.slow
def test_an_edit_to_a_helper_is_noticed_whenever_it_is_imported(helped, given, file, old, new):
    task = importlib.import_module("task").Helped
    if given == "notebook":
        task = run_cell(PLANE + WITH_HELPER.replace("Helped", "Cell"))
    sweep = plane_sweep("task.py:Helped" if given == "file" else task, epochs=1)
    search_with_sources(helped, sweep)
    (helped / "plots.py").write_text("unrelated = True\n")
    search_with_sources(helped, sweep)
    edit(helped / file, old, new)
    with pytest.raises(lb.InputError, match=f"^{file} changed"):
        search_with_sources(helped, sweep)


def test_a_worker_that_starts_after_an_edit_runs_the_recorded_code(helped):
    def edit_everything():
        forget_modules(helped)
        (helped / "task.py").write_text("half an edit (")
        (helped / "layers.py").unlink()
        edit(helped / "parts/sizes.py", "4", "5")

    result = search_with_sources(helped, plane_sweep("task.py:Helped"), before_workers=edit_everything)
    assert result._state.trials["t0001"].parameters == 3 * 4 + 4 + 4 + 1
    assert result.best.best_value == loss_of(result.best.load_model())


@pytest.mark.parametrize("manifests_name_code", [True, False])
@pytest.mark.slow
def test_old_and_new_trials_load_with_the_code_that_trained_each(helped, manifests_name_code):
    def sweep(trials):
        return plane_sweep("task.py:Helped", [0.1, 0.0001], search={"trials": trials}, tracking={"model": trials > 1})

    old = search_with_sources(helped, sweep(1)).best.name
    for manifest in [] if manifests_name_code else helped.glob("runs/s/trials/*/*/manifest.json"):
        manifest.write_text(json.dumps({k: v for k, v in json.loads(manifest.read_text()).items() if k != "code"}))
    edit(helped / "layers.py", "ReLU", "Tanh")  # The old weights would still fit.
    result = search_with_sources(helped, sweep(2), accept_edits=True)
    assert any("date from before layers.py changed" in warning for warning in result.warnings)
    assert result.best.name == old and len(result.trials) == 2
    exported = torch.load(helped / "runs/s/model/data/model.pth", weights_only=False)
    assert result.best.best_value == loss_of(exported) and result.best.test["test/loss"] == loss_of(exported, "test")

    shutil.rmtree(helped / "parts")
    modules = {name: sys.modules.get(name) for name in ("task", "layers")}
    for trial in [*result.trials, *lb.load("s", helped / "runs").trials]:
        model = trial.load_model()
        assert isinstance(model[1], torch.nn.ReLU if trial.name == old else torch.nn.Tanh)
        assert trial.best_value == loss_of(model)
        assert score(trial._state, trial._trial, "best", "val", [])["val/loss"] == loss_of(model)
    assert modules == {name: sys.modules.get(name) for name in modules}


def test_a_trial_whose_checkpoint_no_longer_fits_goes_on_with_its_own_code(helped):
    alone = search_with_sources(helped / "alone", plane_sweep(f"{helped}/task.py:Helped", epochs=4)).best
    search_with_sources(helped, plane_sweep("task.py:Helped", [0.01, 0.02], search={"trials": 1}))
    edit(helped / "parts/sizes.py", "4", "5")
    for epochs in (3, 4):
        sweep = plane_sweep("task.py:Helped", [0.01, 0.02], epochs)
        result = search_with_sources(helped, sweep, accept_edits=True)
    assert any("go on with the code that trained them" in warning for warning in result.warnings)
    old, new = sorted(result.trials, key=lambda trial: trial.name)
    assert (old.params, old.history[-1]["val/loss"]) == (alone.params, alone.history[-1]["val/loss"])
    assert [trial.load_model("last")[0].out_features for trial in (old, new)] == [4, 5]


def test_a_trial_whose_checkpoint_fits_goes_on_with_the_edited_code(helped):
    search_with_sources(helped, plane_sweep("task.py:Helped"))
    edit(helped / "layers.py", "ReLU", "Tanh")
    trial = search_with_sources(helped, plane_sweep("task.py:Helped", epochs=4), accept_edits=True).best
    losses = {row["epoch"]: row["val/loss"] for row in trial.history}
    assert losses[2] == loss_of(trial.load_model("epoch_2")) and losses[4] == loss_of(trial.load_model("epoch_4"))
    assert isinstance(trial.load_model("epoch_4")[1], torch.nn.Tanh)


def test_a_loaded_model_is_of_the_class_that_the_caller_has_imported(helped):
    model = search_with_sources(helped, plane_sweep(importlib.import_module("task").Helped)).best.load_model()
    assert type(model) is importlib.import_module("layers").Net


def test_a_module_that_is_imported_by_a_computed_name_is_recorded_too(project):
    (project / "archs").mkdir()
    net = "from torch import nn\nclass Net(nn.Linear):\n    def forward(self, x): return {} * super().forward(x)"
    (project / "archs/net.py").write_text(net.format(1))
    write_task(
        project,
        """
        import importlib

        class Chosen(Plane):
            def model(self, hp):
                return importlib.import_module("archs." + hp.arch).Net(3, 1)
        """,
    )

    def search(rates, **options):
        forget_modules(project)
        sweep = plane_sweep("task.py:Chosen", [0.01, 0.02], params={"arch": "net"}, search={"trials": rates})
        return search_with_sources(project, sweep, **options)

    def signs():
        models = [trial.load_model() for trial in sorted(lb.load("s").trials, key=lambda trial: trial.name)]
        return [round((model(torch.zeros(3)) / model.bias).item()) for model in models]

    search(1)
    (project / "archs/net.py").write_text(net.format(-1))
    assert signs() == [1]
    with pytest.raises(lb.InputError, match=r"archs/net\.py changed"):
        search(2)
    search(2, accept_edits=True)
    assert signs() == [1, -1]


def test_a_combination_that_params_refuses_fails_only_its_own_trial(project):
    write_task(
        project,
        """
        import pydantic

        class Strict(Plane):
            class Params(lb.Params):
                width: int

                @pydantic.model_validator(mode="after")
                def _is_even(self):
                    assert self.width % 2 == 0 or self.lr > 0.01
                    return self
        """,
    )
    sweep = plane_sweep("task.py:Strict", [0.01, 0.02], params={"width": {"grid": [1, 2]}})
    assert validated(sweep).sources
    assert [trial.reason for trial in search_with_sources(project, sweep).trials] == [*["max_epochs"] * 3, "error"]

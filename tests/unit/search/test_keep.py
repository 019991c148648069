"""`keep.gigabytes` bounds a search while it runs, and what it removes changes no result."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import latebloom as lb
from latebloom.search.display import Display
from latebloom.search.frozen_cleanup import FrozenCleanup
from latebloom.storage.events import CheckpointSaved, Evaluated, Retrained
from latebloom.storage.links import note_links, remove_stale_links
from latebloom.storage.record_files import RecordReader
from latebloom.storage.state import SweepState
from latebloom.storage.store import Store
from support.effort import lines_run
from support.file_searches import forget_modules
from support.histories import History
from support.own_code import search_function, values
from support.searches import curve, kill_driver, search_locally, sweep_of
from support.tasks import Line, Troubled, started_epochs, straight

NOTHING = {"gigabytes": 1e-9}


@pytest.fixture(autouse=True)
def without_its_modules_afterwards(tmp_path):
    yield
    forget_modules(tmp_path)


class LongHistory(History):
    """One run without mishaps, of checkpoints of a gigabyte each."""

    def __init__(self, dir, scheduler, trials, gigabytes, frozen_by=None):
        super().__init__(0, dir)
        self.can_save, self.space, self.budget, self.failing = True, "ranges", None, 0
        self.epochs, self.workers, self.frozen_by, self.keep = 4, 4, frozen_by, {"gigabytes": gigabytes}
        self.search |= {"scheduler": scheduler, "sampler": "random", "trials": trials, "confirm": None, "first": []}
        self.most_on_disk = 0

    def check_bound(self):
        if self.deliveries % 25 == 0:
            self.run.journal.flush()
            super().check_bound()
            on_disk = [*self.dir.glob("s/frozen/*")]
            on_disk += [
                path for name in self.run.state.disk_use.by_trial for path in self.dir.glob(f"s/trials/{name}/*")
            ]
            self.most_on_disk = max(self.most_on_disk, len(on_disk))
        assert self.run.state.disk_use.bytes <= self.keep["gigabytes"] * 1e9

    def play(self):
        with self.simulated():
            self.check_finished(self.run_once({}))
        return self


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheduler", "trials", "frozen_by"),
    [("promote", 1000, None), ("promote", 150, "lr"), ("asha", 150, "lr"), ("median", 150, "a"), ("none", 150, None)],
)
def test_up_to_a_thousand_trials_stay_within_fifty_gigabytes(tmp_path, monkeypatch, scheduler, trials, frozen_by):
    notes = []
    monkeypatch.setattr(Display, "note", lambda self, text: notes.append(text))
    history = LongHistory(tmp_path, scheduler, trials, 50, frozen_by).play()
    assert len(history.run.state.trials) == trials
    assert sum("have reached keep.gigabytes (50)" in note for note in notes) == 1
    assert 45 <= history.most_on_disk <= 50 + 4 * history.workers  # what running trials have yet to report


@pytest.mark.slow
def test_making_room_reads_only_the_trials_that_hold_bytes(tmp_path):
    def effort(trials):
        disk = LongHistory(tmp_path / str(trials), "promote", trials, 20).play().run.controller.disk
        assert lines_run(lambda: disk.enforce(set())) < 15
        return lines_run(lambda: disk._cheapest_first(set()))

    assert effort(400) < 2 * effort(50)


@pytest.mark.slow
def test_older_checkpoints_go_first_and_then_the_trials_least_likely_to_go_on(tmp_path):
    sweep = {"search": {"trials": 16}, "epochs": 8}
    whole = search_locally(tmp_path, sweep_of(**sweep)).state
    needed = {name: {trial.best_checkpoint, trial.last_checkpoint} for name, trial in whole.trials.items()}
    size = max(saved.bytes for trial in whole.trials.values() for saved in trial.checkpoints.values())
    count = sum(map(len, needed.values())) + 3  # with the winner's older ones

    state = search_locally(tmp_path, sweep_of(**sweep, keep={"gigabytes": count * size / 0.95e9})).state
    assert state.disk_use.bytes < whole.disk_use.bytes
    assert all(needed[name] <= trial.checkpoints.keys() for name, trial in state.trials.items())

    state = search_locally(tmp_path, sweep_of(**sweep, keep={"gigabytes": (count - 3) * size / 1e9})).state
    emptied = [trial for trial in state.trials.values() if not trial.checkpoints]
    assert emptied and all(trial.status.value == "paused" for trial in emptied)
    for trial in emptied:
        place = int(trial.detail.split()[5])
        rivals = [other for other in state.trials.values() if other.epochs == trial.epochs and other.checkpoints]
        assert all(int(other.detail.split()[5]) < place for other in rivals)


def validation_loss(model):
    x, y = Line().splits["val"].tensors
    with torch.no_grad():
        return (model(x)[:, 0] - y).square().mean().item()


def assert_finalists_have_their_models(dir, count):
    result = lb.load("s", dir)
    for trial in result.trials[:count]:
        assert validation_loss(trial.load_model(task=Line())) == pytest.approx(trial.best_value, rel=1e-5)
    assert not [warning for warning in result.warnings if "again" in warning]


@pytest.mark.slow
@pytest.mark.parametrize("kill_at", [None, 3])
def test_a_bounded_search_gives_the_curves_of_an_unbounded_one_and_pays_for_what_it_repeats(tmp_path, capsys, kill_at):
    def sweep(dir, **keys):
        dir.mkdir(exist_ok=True)
        search = {"trials": 8, "grace": 3}  # Epochs 3 and 6 are evaluated only as a job ends there.
        loop = {"eval_growth": 2.0}
        return sweep_of({"dropout": 0.2}, 12, search=search, loop=loop, task_args={"notes": str(dir)}, **keys)

    def kill_in_retraining(run, messages):
        run.journal.flush()
        repeats = [each for each in RecordReader(run.state.folder).read() if isinstance(each, Retrained)]
        if kill_at and len(repeats) >= kill_at:
            kill_driver(run)
        return messages

    free, bounded = tmp_path / "free", tmp_path / "bounded"
    expected = search_locally(free, sweep(free)).state
    run = search_locally(bounded, sweep(bounded, keep=NOTHING), intercept=kill_in_retraining)
    assert capsys.readouterr().err.count("the running trials alone take") == 1
    if kill_at:
        assert run.state.status == "running"
        run = search_locally(bounded, sweep(bounded, keep=NOTHING))
    else:
        assert run.state.epochs_trained == len(started_epochs(bounded))
    state = run.state
    assert state.epochs_trained > expected.epochs_trained
    assert [curve(trial) for trial in state.trials.values()] == [curve(trial) for trial in expected.trials.values()]
    assert {path.parents[1].name for path in bounded.glob("s/trials/*/*/manifest.json")} == {
        lb.load("s", bounded).best.name
    }
    assert_finalists_have_their_models(bounded, 1)


@pytest.mark.slow
@pytest.mark.parametrize("keep", [NOTHING, {"trials": 1}])
@pytest.mark.parametrize("scheduler", ["promote", "asha"])
def test_a_trial_that_becomes_a_finalist_gets_its_model_back_and_keeps_its_status(tmp_path, scheduler, keep):
    search = {"trials": 6, "scheduler": scheduler}
    before = search_locally(tmp_path, sweep_of(epochs=5, search=search, keep=keep)).state
    assert any(not trial.checkpoints for trial in before.trials.values())
    confirm = {"top": 6, "seeds": 2}
    after = search_locally(tmp_path, sweep_of(epochs=5, search={**search, "confirm": confirm}, keep=keep)).state
    for name, trial in before.trials.items():
        assert (after.trials[name].status, curve(after.trials[name])) == (trial.status, curve(trial))
    assert after.worker_seconds == before.worker_seconds
    assert_finalists_have_their_models(tmp_path, 6)


@pytest.mark.slow
def test_a_model_that_comes_out_differently_is_never_passed_off_as_the_first(tmp_path):
    def drift(run, messages):
        return [
            replace(each, metrics={**each.metrics, "val/loss": each.metrics["val/loss"] * 1.1})
            if isinstance(each, Evaluated) and not run.state.trials[each.trial].rerun_of
            else each
            for each in messages
        ]

    search = {"trials": 2, "scheduler": "none"}
    search_locally(tmp_path, sweep_of(epochs=2, search=search, keep=NOTHING))
    search["confirm"] = {"top": 2, "seeds": 2}
    search_locally(tmp_path, sweep_of(epochs=2, search=search, keep=NOTHING), intercept=drift)
    result = lb.load("s", tmp_path)
    assert any("joins two runs" in warning for warning in result.warnings)
    with pytest.warns(UserWarning, match="comes from training it again"):
        max(result.trials, key=lambda trial: trial.best_value).load_model(task=Line())


@pytest.mark.slow
def test_a_raised_horizon_trains_emptied_trials_from_their_start(tmp_path):
    for epochs in (2, 4):
        state = search_locally(tmp_path, sweep_of(epochs=epochs, search={"scheduler": "none"}, keep=NOTHING)).state
    for trial in state.trials.values():
        assert curve(trial) == straight(Troubled(), trial.params, epochs=4)
    assert state.epochs_trained == 6 * 4 + 5 * 2


OWN_FILES = """
    def train(trial):
        (trial.folder / "model.bin").write_bytes(bytes([trial.params.x]) * trial.params.size)
        return {"val/loss": trial.params.x}
"""
OWN_LOOP = """
    import torch

    def train(trial):
        model = torch.nn.Linear(1, 1)
        for epoch in trial.epochs(model=model):
            model.bias.data.fill_(trial.params.x + abs(epoch - 3))
            trial.report({"val/loss": model.bias.item()})
"""


@pytest.mark.slow
@pytest.mark.parametrize(("size", "kept"), [(2 * 10**6, 2), (1000, 5)])
def test_large_files_in_a_trials_folder_count_and_a_finalist_gets_them_back(tmp_path, size, kept):
    def held():
        return sorted(file.read_bytes()[0] for file in tmp_path.glob("runs/s/trials/t????/files/model.bin"))

    params = {"x": {"grid": [3, 1, 5, 2, 4]}, "size": size}
    search_function(tmp_path, OWN_FILES, params, keep={"gigabytes": 0.005})
    assert held() == [1, 2, 3, 4, 5][:kept]
    search_function(tmp_path, OWN_FILES, params, keep={"gigabytes": 0.005}, search={"confirm": {"top": 4, "seeds": 2}})
    assert held() == [1, 2, 3, 4, 5][: max(kept, 4)]


@pytest.mark.slow
def test_a_bound_that_is_set_later_counts_the_files_of_earlier_trials(tmp_path):
    for gigabytes in (None, 0.005):
        search_function(
            tmp_path, OWN_FILES, {"x": {"grid": [3, 1, 2]}, "size": 2 * 10**6}, keep={"gigabytes": gigabytes}
        )
    assert sorted(file.read_bytes()[0] for file in tmp_path.glob("runs/s/trials/*/files/model.bin")) == [1, 2]


@pytest.mark.slow
def test_a_function_that_lost_its_checkpoints_goes_on_and_ends_with_its_best_model(tmp_path):
    params = {"x": {"grid": [3, 1, 5, 2, 4, 6]}}
    search = {"scheduler": "promote"}
    result = search_function(tmp_path, OWN_LOOP, params, 5, keep=NOTHING, search=search)
    assert any(each.repeated for trial in result.trials for each in trial._trial.evaluations)
    result = search_function(
        tmp_path, OWN_LOOP, params, 5, keep=NOTHING, search=search | {"confirm": {"top": 4, "seeds": 2}}
    )
    for trial in result.trials:
        assert values(trial) == [trial.params["x"] + abs(epoch - 2) for epoch in range(len(trial.history))]
    for trial in result.trials[:4]:
        assert trial.load_model(task=torch.nn.Linear(1, 1)).bias.item() == trial.best_value


@pytest.fixture
def frozen(tmp_path):
    (tmp_path / "frozen").mkdir()
    (tmp_path / "frozen/base.pt").write_text("weights")
    return FrozenCleanup(SweepState(Store(tmp_path)))


def saved_by(trial, file):
    return CheckpointSaved(
        trial=trial, name="epoch_2", epoch=2, step=2, bytes=1, best=None, last=None, frozen={file: 7}
    )


def test_frozen_weights_that_a_worker_found_just_before_they_were_retired_are_put_back(tmp_path, frozen):
    frozen.retire(["base.pt"], running={"new", "old"})
    frozen.purge({"new", "old"})
    assert not (tmp_path / "frozen/base.pt").exists()
    assert frozen.claim(saved_by("new", "base.pt"))
    frozen.purge(set())
    assert [(file.name, file.read_text()) for file in tmp_path.glob("frozen/*")] == [("base.pt", "weights")]


def test_frozen_weights_go_once_each_running_trial_has_named_others_or_stopped(tmp_path, frozen):
    frozen.retire(["base.pt"], running={"new", "old"})
    assert frozen.claim(saved_by("new", "other.pt"))
    frozen.purge({"new", "old"})
    assert list(tmp_path.glob("frozen/*"))
    frozen.purge({"new"})
    assert not list(tmp_path.glob("frozen/*"))
    assert not frozen.claim(saved_by("old", "base.pt"))


def test_links_follow_a_moved_results_folder_and_a_copy_leaves_its_originals_alone(tmp_path):
    trial = tmp_path / "runs/s/trials/t0001"
    for name, roles in {"epoch_1": ["epoch_1", "best"], "epoch_2": ["last"]}.items():
        Store(trial / name).write("manifest.json", b"{}")
        for role in roles:
            (tmp_path / "runs/links" / role).mkdir(parents=True)
            (tmp_path / "runs/links" / role / "manifest.json").hardlink_to(trial / name / "manifest.json")
    note_links(trial, tmp_path / "runs/links")
    moved = (tmp_path / "runs").rename(tmp_path / "moved")
    shutil.copytree(moved / "s", moved / "copy")
    for sweep, left in (("copy", {"epoch_1", "best", "last"}), ("s", {"last"})):
        shutil.rmtree(moved / sweep / "trials/t0001/epoch_1")
        remove_stale_links(SweepState(Store(moved / sweep)), "t0001")
        assert {path.name for path in moved.glob("links/*")} == left


def test_a_runs_links_to_frozen_weights_last_as_long_as_its_trial_needs_them(tmp_path):
    state = SweepState(Store(tmp_path), trials={"t": SimpleNamespace(checkpoints={"epoch_2": saved_by("t", "new.pt")})})
    (tmp_path / "trials/t").mkdir(parents=True)
    note_links(tmp_path / "trials/t", tmp_path / "links")
    for name in ("old.pt", "new.pt"):
        Store(tmp_path / "links/frozen").write(name, b"weights")
    remove_stale_links(state, "t")
    assert [file.name for file in tmp_path.glob("links/frozen/*")] == ["new.pt"]


def test_format_3_opens_whole(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "samples/record_v3", tmp_path / "s")
    state = lb.load("s", tmp_path)._state
    trial = state.trials["t0001"]
    assert (state.pause_cost.epochs, state.epochs_trained, state.worker_seconds) == (1.5, 2, 4.0)
    assert (trial.best_value, trial.retrained_best.value, trial.file_bytes) == (0.5, 0.6, 2 * 10**6)
    assert state.disk_use.bytes == 2 * 10**6 + 100 + 7000
    assert state.last_export.pretrained_call == "AutoModel.from_pretrained(FOLDER)"

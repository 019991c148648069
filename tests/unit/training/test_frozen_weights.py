"""`save_frozen: false` stores frozen weights once, and changes no result."""

import gc
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import latebloom as lb
from latebloom.search.dry_run import dry_run
from latebloom.storage import frozen_files
from latebloom.storage.checkpoints import DamagedCheckpoint
from latebloom.storage.store import Store
from latebloom.training import checkpoint_loading, frozen_weights, held_tensors, weight_copies
from latebloom.training.checkpoints import load_checkpoint
from latebloom.training.held_tensors import checksum
from support.frozen_tasks import Meddler, Tuned
from support.loop_tasks import fit, same
from support.searches import curve, search_locally, sweep_of

SAMPLES = Path(__file__).parents[2] / "samples"
BASE_BYTES = 4 * (64 * 64 + 64) * 4


@pytest.fixture(autouse=True)
def no_lag(monkeypatch):
    monkeypatch.setattr(checkpoint_loading, "_LAG_SECONDS", 0)


def as_in_a_new_process():
    held_tensors._by_content.clear()
    held_tensors._by_signature.clear()
    frozen_files._found_sound.clear()
    frozen_files._layouts.clear()


def weights(checkpoint):
    as_in_a_new_process()
    return load_checkpoint(Store(checkpoint), weights_only=True)[1]["model"]


def frozen_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("frozen/*"))


def assert_like_whole_checkpoints(folder, whole):
    names = [path.parent.name for path in folder.glob("*/model.pt")]
    assert names
    for name in names:
        if (whole / name).exists():
            expected = torch.load(whole / name / "model.pt")
            assert list(weights(folder / name)) == list(expected)
            same(weights(folder / name), expected)


@pytest.mark.filterwarnings("error:.*other frozen weights")
@pytest.mark.parametrize("how", ["not at all", "data", "one number", "replaced", "refrozen"])
@pytest.mark.parametrize("pauses", [(), pytest.param((1, 2, 3), marks=pytest.mark.slow)])
@pytest.mark.slow
def test_every_checkpoint_loads_as_a_whole_one_would_however_frozen_weights_change(tmp_path, how, pauses):
    whole = fit(Tuned(), epochs=4, average={}, callbacks=[Meddler(how)], dir=tmp_path / "whole")
    for epochs in (*pauses, 4):
        as_in_a_new_process()
        lean = fit(Tuned(), epochs=epochs, average={}, callbacks=[Meddler(how)], dir=tmp_path / "s", save_frozen=False)
    same(lean.model.state_dict(), whole.model.state_dict())
    same(lean.best_weights, whole.best_weights)
    assert_like_whole_checkpoints(tmp_path / "s", tmp_path / "whole")
    assert "4.weight" not in torch.load(tmp_path / "s/epoch_4/model.pt")
    assert BASE_BYTES < frozen_bytes(tmp_path / "s") < BASE_BYTES * (2.1 if pauses else 1.02)


def test_the_setting_may_change_at_a_resume(tmp_path):
    for epochs, save_frozen in ((1, True), (2, False), (4, True)):
        result = fit(Tuned(), epochs=epochs, dir=tmp_path, save_frozen=save_frozen)
    same(result.model.state_dict(), fit(Tuned(), epochs=4).model.state_dict())
    same(torch.load(tmp_path / "epoch_4/model.pt"), result.model.state_dict())


def test_a_trial_goes_on_with_the_base_model_that_it_began_with(tmp_path, monkeypatch):
    straight = fit(Tuned(), epochs=3)
    fit(Tuned(), epochs=1, dir=tmp_path, save_frozen=False)
    as_in_a_new_process()
    monkeypatch.setattr(Tuned, "base", 1)
    with pytest.warns(UserWarning, match="now builds other frozen weights"):
        resumed = fit(Tuned(), epochs=3, dir=tmp_path, save_frozen=False)
    same(resumed.model.state_dict(), straight.model.state_dict())


class Sharing(Tuned):
    """Every trial gets the same frozen layer."""

    layer = None

    def model(self, hp):
        model = super().model(hp)
        self.layer = model[2] = self.layer or model[2]
        return model


@pytest.mark.filterwarnings("ignore:.*other frozen weights")
@pytest.mark.parametrize("cause", ["a callback", "another base"])
@pytest.mark.slow
def test_a_base_that_trials_share_is_refused_once_one_has_changed_it(tmp_path, cause):
    task = Sharing()
    for epochs in (1, 2):
        fit(task, epochs=epochs, dir=tmp_path, save_frozen=False)
    if cause == "another base":
        task = Sharing()
        task.base = 1
    fit(task, epochs=4, dir=tmp_path, save_frozen=False, callbacks=[Meddler("data" if cause == "a callback" else "")])
    gc.collect()
    with pytest.raises(lb.InputError, match=r'the weight "2\.weight" of an earlier trial'):
        fit(task, epochs=1, save_frozen=False)


class Rewrapping(Tuned):
    """Every trial gets a new module round the same weight, as from `copy.deepcopy` with a memo."""

    weight = None

    def __init__(self, is_frozen=True):
        super().__init__()
        self.is_frozen = is_frozen

    def model(self, hp):
        model = super().model(hp)
        if self.weight is None:
            self.weight = model[2].weight
        model[2].weight = self.weight.requires_grad_(not self.is_frozen)
        return model


class EarlyMeddler(lb.Callback):
    """It is done before the first checkpoint."""

    def __init__(self, how):
        self.how = how

    def on_fit_start(self, start):
        if self.how == "unfrozen":
            start.model[2].requires_grad_(True)
        elif self.how == "scaled":
            start.model[2].weight.data.mul_(0.9)


@pytest.mark.parametrize("save_frozen", [True, False])
@pytest.mark.parametrize("how", ["never frozen", "unfrozen", "scaled"])
def test_no_trial_starts_from_a_shared_weight_that_another_has_changed(how, save_frozen):
    task = Rewrapping(is_frozen=how != "never frozen")
    fit(task, epochs=1, save_frozen=save_frozen, callbacks=[EarlyMeddler(how)])
    with pytest.raises(lb.InputError, match=r'the weight "2\.weight" of an earlier trial'):
        fit(task, epochs=1, save_frozen=save_frozen)


def test_a_trained_model_may_be_the_frozen_backbone_of_a_later_fit():
    backbone = fit(Tuned(), epochs=1).model.requires_grad_(False)
    before = {name: weight.clone() for name, weight in backbone.state_dict().items()}

    class Probe(Tuned):
        def model(self, hp):
            return torch.nn.Sequential(*backbone, torch.nn.Linear(3, 3))

    assert fit(Probe(), epochs=1).reason == "max_epochs"
    same(backbone.state_dict(), before)


def spoil(folder, how):
    [path] = folder.glob("frozen/*")
    content = path.read_bytes()
    path.unlink()
    if how != "missing":
        spoilt = {"short": content[:-9], "flipped": content[:-9] + b"?" + content[-8:], "header": b" " + content[1:]}
        path.write_bytes(spoilt[how])


@pytest.mark.parametrize("how", ["missing", "short", "flipped", "header"])
def test_a_spoilt_frozen_file_is_refused_and_a_resume_mends_it_from_the_model(tmp_path, how):
    first = fit(Tuned(), epochs=1, dir=tmp_path, save_frozen=False)
    spoil(tmp_path, how)
    with pytest.raises(DamagedCheckpoint, match="frozen weights"):
        weights(tmp_path / "epoch_1")
    resumed = fit(Tuned(), epochs=2, dir=tmp_path, save_frozen=False)
    same(weights(tmp_path / "epoch_2"), resumed.model.state_dict())
    same(weights(tmp_path / "epoch_1"), first.model.state_dict())


@pytest.mark.parametrize(("how", "said"), [("missing", "frozen weights of .* not found"), ("flipped", "is damaged")])
@pytest.mark.slow
def test_with_the_file_and_the_base_model_both_gone_a_trial_starts_again_and_says_so(tmp_path, monkeypatch, how, said):
    fit(Tuned(), epochs=1, dir=tmp_path, save_frozen=False)
    spoil(tmp_path, how)
    as_in_a_new_process()
    monkeypatch.setattr(Tuned, "base", 1)
    with pytest.warns(UserWarning, match=said):
        again = fit(Tuned(), epochs=2, dir=tmp_path, save_frozen=False)
    same(again.model.state_dict(), fit(Tuned(), epochs=2).model.state_dict())


def test_a_frozen_file_that_is_deleted_during_training_is_written_again(tmp_path):
    class Deleter(lb.Callback):
        def after_checkpoint(self, saved):
            if saved.epoch == 1:
                [stored] = tmp_path.glob("frozen/*.bin")
                stored.unlink()

    result = fit(Tuned(), epochs=32, dir=tmp_path, save_frozen=False, callbacks=[Deleter()], steps_per_epoch=1)
    same(weights(tmp_path / "epoch_32"), result.model.state_dict())


class Adopting(nn.Module):
    """It takes the very tensor that it is given to load, and later writes to it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(20_000.0))
        self.register_buffer("count", torch.zeros(()))

    def _load_from_state_dict(self, state, prefix, *_):
        self.table, self.count = state[f"{prefix}table"], state[f"{prefix}count"]

    def forward(self, x):
        self.count += self.training
        if self.training and self.count > 4:
            self.table[1] += 1
        return x


def test_large_buffers_are_shared_and_no_module_can_write_to_the_shared_copy(tmp_path):
    class Buffered(Tuned):
        def model(self, hp):
            return super().model(hp).append(Adopting())

    for epochs in (1, 2):
        result = fit(Buffered(), epochs=epochs, dir=tmp_path, save_frozen=False)
    assert {"6.count", "6.table"} & torch.load(tmp_path / "epoch_1/model.pt").keys() == {"6.count"}
    assert [weights(tmp_path / name)["6.table"][1] for name in ("epoch_1", "epoch_2")] == [1, 5]
    same(weights(tmp_path / "epoch_2"), result.model.state_dict())


@pytest.mark.parametrize("in_folder", [False, True])
def test_best_weights_are_the_callers_own_and_tied_just_where_the_model_is(tmp_path, in_folder):
    class Twins(Tuned):
        def model(self, hp):
            model = super().model(hp)
            model[3].weight = model[2].weight
            model[4].weight.data.copy_(model[2].weight)
            return model

    best = fit(Twins(), epochs=1, dir=tmp_path if in_folder else None, save_frozen=False).best_weights
    assert best["2.weight"].data_ptr() == best["3.weight"].data_ptr() != best["4.weight"].data_ptr()
    assert not {each.data_ptr() for each in best.values()} & {
        held.tensor.data_ptr() for held in held_tensors._by_content.values()
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int8, torch.complex64, torch.float64])
@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x[1, 2], lambda x: x[1:, 1::2], lambda x: x[:1, 1]])
def test_any_tensor_is_held_exactly(dtype, view):
    tensor = view((torch.arange(35) % 3).reshape(5, 7).to(dtype))
    held = held_tensors.hold(tensor)
    same(held.tensor, tensor)
    assert held.equals(tensor) and held_tensors.hold(tensor.clone()) is held
    tensor.copy_(tensor == 0)
    assert not held.equals(tensor)


def test_the_checksum_for_a_gpu_sees_a_flipped_bit_a_swap_and_a_change_of_sign(monkeypatch):
    monkeypatch.setattr(held_tensors, "_WORDS", 64)
    monkeypatch.setattr(held_tensors, "_factors", held_tensors._factors.__wrapped__)
    values = torch.randn(200, generator=torch.Generator().manual_seed(0))
    raw = values.view(torch.uint8)
    variants = [raw, (-values).view(torch.uint8), values.roll(1).view(torch.uint8), values.roll(64).view(torch.uint8)]
    variants += [raw.index_put((torch.tensor(place),), raw[place] ^ 128) for place in range(0, 800, 7)]
    assert len({checksum(each) for each in variants}) == len(variants)
    assert checksum(raw[1:-2]) == checksum(raw[1:-2].clone())


@pytest.mark.filterwarnings("ignore:.*other frozen weights")
def test_a_checkpoint_of_format_3_still_resumes(tmp_path, monkeypatch):
    """The sample is this call with epochs=1. It was written once and is never regenerated."""
    straight = fit(Tuned(8), epochs=2)
    shutil.copytree(SAMPLES / "checkpoint_v3", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(Tuned, "base", 1)
    resumed = fit(Tuned(8), epochs=2, dir=tmp_path, save_frozen=False)
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict())


def test_a_rank_that_cannot_see_the_frozen_file_gets_the_weights_from_another(tmp_path, monkeypatch):
    trained = fit(Tuned(), epochs=1, dir=tmp_path / "0", save_frozen=False).model.state_dict()
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    shutil.rmtree(tmp_path / "0/frozen")
    monkeypatch.setattr(frozen_weights, "find_held", lambda content: None)  # Real ranks share no memory.
    monkeypatch.setattr(checkpoint_loading, "_SHARED_BYTES", 5000)
    barrier, slots = threading.Barrier(2, timeout=20), [None, None]

    def load(rank):
        def gather(value):
            slots[rank] = value
            barrier.wait()
            values = list(slots)
            barrier.wait()
            return values

        context = SimpleNamespace(rank=rank, size=2, gather=gather)
        return load_checkpoint(Store(tmp_path / f"{rank}/epoch_1"), context=context)[1]["model"]

    with ThreadPoolExecutor(2) as pool:
        same(list(pool.map(load, range(2))), [trained, trained])


def sweep(save_frozen, params=None, epochs=4, **search):
    return sweep_of(params, epochs, Tuned, loop={"save_frozen": save_frozen}, search=search)


@pytest.mark.slow
def test_a_search_whose_trials_freeze_different_things_stores_the_base_once_and_ends_alike(tmp_path):
    params = {"frozen_layers": {"choice": [2, 3, 4]}, "adapted": {"choice": [0, 1, 3]}, "features": True}
    search = {"trials": 8, "confirm": {"top": 2, "seeds": 2}}
    whole = search_locally(tmp_path / "whole", sweep(True, params, **search), workers=2).state
    lean = search_locally(tmp_path / "lean", sweep(False, params, **search), workers=2).state
    assert lean.reruns and BASE_BYTES < frozen_bytes(tmp_path / "lean/s") < 1.15 * BASE_BYTES
    for name, trial in lean.trials.items():
        if name in whole.trials:  # Pruning may go by measured seconds.
            assert all(mine == other for mine, other in zip(curve(trial), curve(whole.trials[name]), strict=False))
        for saved in trial.checkpoints.values():
            assert saved.frozen == {file: (tmp_path / "lean/s/frozen" / file).stat().st_size for file in saved.frozen}
    shutil.move(tmp_path / "lean", tmp_path / "moved")
    for name in lean.trials:
        assert_like_whole_checkpoints(tmp_path / "moved/s/trials" / name, tmp_path / "whole/s/trials" / name)
    best, expected = (lb.load("s", tmp_path / dir).best for dir in ("moved", "whole"))
    assert best.test and best.test == expected.test
    as_in_a_new_process()
    same(best.load_model().state_dict(), expected.load_model().state_dict())
    exported = torch.load(tmp_path / "moved/s/model/data/model.pth", weights_only=False)
    same(list(exported.parameters()), list(expected.load_model().parameters()))


class SeveralBases(Tuned):
    class Params(Tuned.Params):
        base: int = 0

    def model(self, hp):
        self.base = hp.base
        return super().model(hp)


@pytest.mark.slow
def test_a_bound_on_the_disk_deletes_just_the_frozen_files_that_no_checkpoint_needs(tmp_path):
    params = {"base": {"grid": [0, 1, 2, 3, 4]}, "lr": {"grid": [0.03, 0.003]}}
    keys = {"loop": {"save_frozen": False}, "keep": {"gigabytes": 3 * BASE_BYTES / 1e9}}
    state = search_locally(tmp_path, sweep_of(params, 4, SeveralBases, search={"trials": 10}, **keys), workers=2).state
    manifests = {path.parent: json.loads(path.read_text()) for path in tmp_path.glob("s/trials/*/*/manifest.json")}
    needed = {name for manifest in manifests.values() for name in manifest["frozen"]}
    assert {path.name for path in tmp_path.glob("s/frozen/*")} == needed and 0 < len(needed) < 5
    for checkpoint, manifest in manifests.items():
        trial = state.trials[checkpoint.parent.name]
        straight = fit(SeveralBases(), trial.params, epochs=manifest["epoch"], seed=trial.loop["seed"])
        same(weights(checkpoint), straight.model.state_dict())


@pytest.mark.slow
def test_a_warm_worker_hashes_the_base_once_and_never_reads_it(tmp_path, monkeypatch):
    as_in_a_new_process()
    hashed, read = [], []
    monkeypatch.setattr(held_tensors, "digest_of", lambda raw: hashed.append(len(raw)) or frozen_files.digest_of(raw))
    monkeypatch.setattr(frozen_files, "_read", lambda *arguments: read.append(arguments))
    search_locally(tmp_path, sweep(False, epochs=1, trials=3, scheduler="none"))
    assert (sum(hashed), read) == (BASE_BYTES, [])
    as_in_a_new_process()
    monkeypatch.setattr(frozen_files, "_is_sound", lambda *_: True)  # A new worker verifies the file, once.
    state = search_locally(tmp_path, sweep(False, epochs=4, trials=3, scheduler="none")).state
    assert (sum(hashed), read) == (2 * BASE_BYTES, [])
    assert [trial.epochs for trial in state.trials.values()] == [4, 4, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("least", "layers", "save_frozen", "is_advised"),
    [(1e4, 4, True, True), (1e4, 4, False, False), (1e4, 2, True, False), (None, 4, True, False)],
)
def test_check_and_run_recommend_it_where_it_saves_most(tmp_path, monkeypatch, least, layers, save_frozen, is_advised):
    if least:
        monkeypatch.setattr(weight_copies, "_WORTH_SAVING_BYTES", least)
    described = sweep(save_frozen, {"frozen_layers": layers}, epochs=1, trials=1)
    assert ("save_frozen" in search_locally(tmp_path, described).state.warnings) == is_advised
    assert any("loop.save_frozen: false" in text for text in dry_run(described).warnings) == is_advised


@pytest.mark.slow
def test_a_users_own_tuner_refuses_it():
    with pytest.raises(lb.InputError, match="save_frozen cannot be false in your own Tuner"):
        lb.trainable(Tuned, epochs=1, save_frozen=False)


def test_fit_removes_frozen_files_that_no_checkpoint_needs(tmp_path):
    for epochs in (4, 5, 6, 7):
        fit(Tuned(), epochs=epochs, dir=tmp_path, save_frozen=False, callbacks=[Meddler("data")], steps_per_epoch=1)
    manifests = [json.loads(path.read_text()) for path in tmp_path.glob("*/manifest.json")]
    assert {path.name for path in tmp_path.glob("frozen/*")} == {name for each in manifests for name in each["frozen"]}

"""A function as the task: pausing, checkpoints, results, and what goes wrong."""

import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import latebloom as lb
from latebloom.errors import SearchError
from latebloom.results.formatting import make_console
from latebloom.results.leaderboard import print_leaderboard
from support.file_searches import search_with_sources
from support.own_code import log_of, only_trial, own_sweep, search_function, values, was_resumed
from support.searches import kill_driver, search_locally

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True)
RATES = {"lr": {"grid": [0.1, 0.003, 0.03, 0.01]}}


class Alone:
    """A trial without latebloom, which gives the independent answer."""

    device = "cpu"

    def __init__(self, params, horizon, seed=0):
        self.params = type("Params", (), params)
        self.horizon = horizon
        self.seed = seed
        self.values = []
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)

    def epochs(self, **state):
        return range(1, self.horizon + 1)

    def report(self, metrics):
        if "val/loss" in metrics:
            self.values.append(torch.as_tensor(metrics["val/loss"], dtype=torch.float64).item())


def straight(function, params, horizon, seed=0):
    alone = Alone(params, horizon, seed)
    function(alone)
    return alone.values


def gan(trial):
    generator = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    critic = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.LeakyReLU(), nn.Linear(8, 1))
    for_generator = torch.optim.Adam(generator.parameters(), trial.params.lr)
    for_critic = torch.optim.RMSprop(critic.parameters(), trial.params.lr)
    loader = DataLoader(TensorDataset(X), 8, shuffle=True)
    for _ in trial.epochs(generator=generator, critic=critic, optimizers=[for_generator, for_critic]):
        for (real,) in loader:
            fake = generator(torch.randn(8, 2))
            for_critic.zero_grad()
            (F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
            for_critic.step()
            for_generator.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            for_generator.step()
        trial.report({"val/loss": (fake.mean(0) - X.mean(0)).square().sum()})


def everything(trial):
    """Every kind of state, and a layer that is unfrozen on the way."""
    model = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Dropout(0.3), nn.Linear(4, 1))
    gain = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD(model[2].parameters(), trial.params.lr, momentum=0.9)
    other = torch.optim.Adam([gain], 0.01)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(other, patience=0)
    average = torch.optim.swa_utils.AveragedModel(model)
    streams = {"a": torch.Generator().manual_seed(1), "b": np.random.default_rng(1), "c": random.Random(1)}
    streams["d"] = np.random.RandomState(1)
    counters = {"steps": 0, "seen": np.zeros(2)}
    state = {"model": model, "gain": gain, "optimizer": optimizer, "other": other, "plateau": plateau}
    for epoch in trial.epochs(**state, **streams, average=average, counters=counters, scaler=None):
        if epoch == 2:
            optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters()), "lr": 0.02})
        noise = torch.rand((), generator=streams["a"]).item() + sum(streams[name].random() for name in "bcd")
        noise += random.random() + np.random.random()
        counters["steps"] += 1
        counters["seen"] += noise
        optimizer.zero_grad()
        other.zero_grad()
        F.mse_loss(gain * model(X), Y + noise / counters["steps"] / 10).backward()
        optimizer.step()
        other.step()
        average.update_parameters(model)
        loss = F.mse_loss(average(X), Y).item() + counters["seen"][0] / 1000
        plateau.step(loss)
        trial.report({"val/loss": loss})


def cosine(trial):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), trial.params.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, trial.horizon)
    for _ in trial.epochs(model=model, optimizer=optimizer, schedule=schedule):
        trial.report({"lr": optimizer.param_groups[0]["lr"]})
        optimizer.zero_grad()
        F.mse_loss(model(X), Y).backward()
        optimizer.step()
        schedule.step()
        trial.report({"val/loss": F.mse_loss(model(X), Y)})


def unsaving(trial):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), trial.params.lr)
    for _ in range(trial.horizon):
        optimizer.zero_grad()
        F.mse_loss(model(X + 0.1 * torch.randn_like(X)), Y).backward()
        optimizer.step()
        trial.report({"val/loss": F.mse_loss(model(X), Y)})


@pytest.mark.parametrize("function", [gan, everything, cosine])
@pytest.mark.slow
def test_a_paused_curve_equals_that_of_the_function_run_alone(project, function):
    result = search_with_sources(project, own_sweep(function, RATES, 8, {"scheduler": "promote"}))
    assert was_resumed(result) and result._state.pausing == "checkpoint"
    assert not [warning for warning in result.warnings if "edge" not in warning]
    for trial in result.trials:
        assert values(trial) == straight(function, trial.params, 8)[: trial.epochs]


@pytest.mark.parametrize("function", [gan, unsaving])
@pytest.mark.parametrize("delivery", [2, 4])
@pytest.mark.slow
def test_a_killed_driver_loses_nothing(project, function, delivery):
    sweep = own_sweep(function, RATES, 6, {"scheduler": "promote"})
    deliveries = iter(range(1000))

    def kill(run, messages):
        if next(deliveries) == delivery:
            run.journal.flush()
            kill_driver(run)
        return messages

    search_locally(project, sweep, intercept=kill)
    trials = search_locally(project, sweep).state.trials.values()
    assert max(trial.epochs for trial in trials) == 6
    for trial in trials:
        curve = [evaluation.metrics["val/loss"] for evaluation in trial.evaluations]
        assert curve == straight(function, trial.params, 6)[: trial.epochs]


def test_power_of_two_best_and_last_checkpoints_hold_the_scored_weights(project):
    result = search_function(
        project,
        """
        import torch

        def train(trial):
            model = torch.nn.Linear(1, 1, bias=False)
            for epoch in trial.epochs(model=model):
                model.weight.data.fill_(epoch)
                trial.report(abs(epoch - 5))
                model.weight.data.fill_(-1)
            (trial.folder / "done.txt").write_text(trial.name)
        """,
        epochs=11,
    )
    folder = project / "runs/s/trials/t0001"
    kept = {path.parent.name: torch.load(path)["weight"].item() for path in folder.glob("*/model.pt")}
    assert kept == {"epoch_1": 1, "epoch_2": 2, "epoch_4": 4, "step_5": 5, "epoch_8": 8, "step_11": 11}
    best = lb.load("s", project / "runs").best
    assert best.checkpoint == str(folder / "step_5") and best.reason == "max_epochs"
    assert (best.load_model().weight.item(), best.load_model("last").weight.item()) == (5, 11)
    assert best.load_model(task=nn.Linear(1, 1, bias=False)).weight.item() == 5
    assert (folder / "files/done.txt").read_text() == "t0001"
    assert result._state.last_export is None and not (project / "runs/s/model").exists()


def test_a_stored_checkpoint_of_format_2_resumes(project):
    """The sample is epoch 2 of `everything` on seed 7."""
    search_with_sources(project, own_sweep(everything, {"lr": {"grid": [0.1]}}, 2))
    checkpoint = project / "runs/s/trials/t0001/epoch_2"
    shutil.rmtree(checkpoint)
    shutil.copytree(Path(__file__).parents[2] / "samples/own_checkpoint_v2", checkpoint)
    extended = search_with_sources(project, own_sweep(everything, {"lr": {"grid": [0.1]}}, 5)).best
    assert values(extended)[2:] == pytest.approx(straight(everything, {"lr": 0.1}, 5, seed=7)[2:], rel=1e-5)


def test_several_models_load_by_their_names(project):
    models = search_with_sources(project, own_sweep(gan, {"lr": 0.01}, 2, {"trials": 1})).best.load_model()
    assert list(models) == ["generator", "critic"] and models.generator[1].num_batches_tracked > 0


def test_a_longer_horizon_gives_the_longer_schedule(project):
    search_with_sources(project, own_sweep(cosine, {"lr": {"grid": [0.1]}}, 3))
    longer = search_with_sources(project, own_sweep(cosine, {"lr": {"grid": [0.1]}}, 6)).best
    assert values(longer, "lr")[3:] == pytest.approx([0.05 * (1 + np.cos(np.pi * n / 6)) for n in (3, 4, 5)])


LATE = """
def train(trial):
    with open("epochs.txt", "a") as trained:
        for epoch in range(1, trial.horizon + 1):
            trained.write(f"{trial.name}\\n")
            trial.report({"val/loss": trial.params.start if epoch < 3 else trial.params.start % 4})
"""


def test_code_that_cannot_save_goes_on_in_place_or_starts_again_and_pays_for_it(project):
    starts = [1, 2, 3, 4, 9, 10, 11, 13, 14, 15, 17, 18]
    result = search_function(project, LATE, {"start": {"grid": starts}}, 16, search={"scheduler": "promote"})
    trained = (project / "epochs.txt").read_text().split()
    by_start = {trial.params["start"]: trial for trial in result.trials}
    assert trained.count(by_start[1].name) == by_start[1].epochs == 16
    assert result.best is by_start[4] and trained.count(result.best.name) > result.best.epochs == 16
    assert values(result.best) == [4, 4, *[0] * 14]
    assert result._state.epochs_trained == len(trained) < 16 * len(starts) * 0.7
    assert result._state.pausing == "restart" and result.best.checkpoint is None
    with pytest.raises(lb.InputError, match="Its code saved none"):
        result.best.load_model()
    search_function(project, LATE, {"start": {"grid": starts}}, 16, search={"scheduler": "promote"})
    assert (project / "epochs.txt").read_text().split() == trained


def test_except_exception_does_not_keep_a_pruned_trial_and_its_clean_up_runs(project):
    code = """
    def train(trial):
        try:
            for epoch in range(trial.horizon):
                try:
                    trial.report(trial.params.loss)
                except Exception:
                    pass
        finally:
            (trial.folder / "left").write_text(str(epoch))
    """
    threads = threading.active_count()
    result = search_function(project, code, {"loss": {"grid": [1, 2]}}, 8, search={"scheduler": "asha"})
    assert [(trial.reason, trial.epochs) for trial in result.trials] == [("max_epochs", 8), ("pruned", 1)]
    assert (project / "runs/s/trials/t0002/files/left").read_text() == "0"
    assert not [thread for thread in threading.enumerate()[threads:] if thread.name.startswith("t000")]


@pytest.mark.parametrize(
    ("body", "epochs", "curve"),
    [
        ("return 2", None, {1: 2}),
        ("return {'val/loss': torch.tensor(2.0), 'note': 'text'}", None, {1: 2}),
        ("trial.report(1); trial.report(2)", None, {1: 2}),
        ("return trial.horizon", 5, {5: 5}),
        ("[*trial.epochs()]; trial.report(7)", 3, {3: 7}),
        ("[trial.report(n) for n in trial.epochs() if n % 2 == 0]; return 0", 4, {2: 2, 4: 4}),
        ("trial.report(3); trial.report({'other': 1}); trial.report(2); return 'a model'", 5, {1: 3, 2: 2}),
    ],
)
def test_what_counts_as_an_epoch(project, body, epochs, curve):
    result = search_function(project, f"import torch\ndef train(trial):\n    {body}", epochs=epochs)
    assert {row["epoch"]: row["val/loss"] for row in result.best.history} == curve


def test_a_loop_that_stops_itself_keeps_its_last_epoch(project):
    code = """
    import torch

    def train(trial):
        model = torch.nn.Linear(1, 1, bias=False)
        for epoch in trial.epochs(model=model):
            model.weight.data.fill_(epoch)
            trial.report(-epoch)
            if epoch == 3:
                break
        trial.report({"test/loss": 9})
    """
    best = search_function(project, code, epochs=8).best
    assert (best.reason, values(best), best.load_model().weight.item()) == ("finished", [-1, -2, -3], 3)
    assert [tuple(metric) for logged in best._trial.logged for metric in logged.metrics] == [("test/loss", 9, 3)]


@pytest.mark.parametrize(
    ("curve", "loop", "reason", "epochs"),
    [
        ("[3, 2, float('nan'), 1]", {}, "diverged", 3),
        ("[3, 2, 1, 0]", {"stop": {"target": 2}}, "target_reached", 2),
        ("[1, 2, 2, 2, 2]", {"stop": {"patience": 1}}, "no_improvement", 3),
    ],
)
def test_the_stopping_rules_hold(project, curve, loop, reason, epochs):
    code = f"def train(trial):\n    for value in {curve} if trial.params.odd else [9]:\n        trial.report(value)"
    trials = search_function(project, code, {"odd": {"grid": [True, False]}}, 5, loop=loop).trials
    assert [(trial.reason, trial.epochs) for trial in trials if trial.params["odd"]] == [(reason, epochs)]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("raise ValueError('no good')", "ValueError: no good"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("pass", "ended without giving val/loss. Call trial.report"),
        ("trial.report({'val_loss': 1})", 'It reports val_loss. Did you mean "val_loss"?'),
        ("trial.report({'val/loss': [1, 2]})", "val/loss must be a single number"),
        ("trial.report(1); trial.epochs()", "before trial.epochs"),
        ("[*trial.epochs()]; trial.epochs()", "a second time"),
        ("trial.epochs(step=0)", "cannot restore step, a int"),
        ("trial.params.lr", "hp.lr, which params does not set"),
        ("for n in trial.epochs(): trial.report(n)\n    1 / 0", "ZeroDivisionError"),
        ("import time\n    while True: time.sleep(0.01)", "hung: it reported nothing in 0.5 s"),
    ],
)
@pytest.mark.slow
def test_a_function_that_cannot_give_a_result_says_why(project, body, said):
    with pytest.raises((SearchError, lb.InputError)):
        search_function(project, f"def train(trial):\n    {body}", epochs=2, search={"timeout": 0.5})
    assert only_trial(project).reason == "error" and said in only_trial(project).detail
    assert "hung" not in said or "while True" in log_of(project)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"epochs": 2, "loop": {"clip_norm": 1}}, "loop.clip_norm: sets latebloom's own loop"),
        ({"tracking": {"register_as": "mine"}}, "needs an exported model"),
        ({"task_args": {"size": 1}}, "takes no such argument"),
        ({}, "trial.epochs needs the length of a trial"),
    ],
)
def test_what_does_not_go_with_a_function_is_refused(project, keys, said):
    with pytest.raises(lb.InputError, match=said):
        search_function(project, "def train(trial):\n    trial.epochs()", **keys)


def test_state_that_is_left_out_and_a_parameter_that_is_not_read_draw_warnings(project):
    code = """
    import torch

    def train(trial, width):
        model = torch.nn.Linear(width, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for epoch in trial.epochs(model=model):
            trial.report(1)
    """
    warnings = search_function(project, code, {"rate": {"grid": [1, 2]}}, 2, task_args={"width": 2}).warnings
    assert any("trial.epochs(..., optimizer=optimizer)" in warning for warning in warnings)
    assert any("params.rate is searched, but" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("body", "carried"),
    [
        (["a += 1"], "a"),
        (["if epoch < a: a, b = epoch, 0", "else: b += 1"], "a, b"),
        (["if epoch % 2: a = epoch", "b = a"], "a"),
        (["for _ in range(2): a = a + 1"], "a"),
        (["a = 0", "for _ in range(2): a += 1"], None),
        (["for b in range(2): a = b", "print(a, b)"], None),
        (["if epoch: a = 1", "else: a = 2", "b = [a for a in [a]]"], None),
        (["b = a + epoch"], None),
        (["b = time.time() - begun", "begun = time.time()"], None),
    ],
)
def test_a_plain_variable_that_outlasts_an_epoch_draws_a_warning(project, body, carried):
    lines = ["a = b = 0", "begun = time.time()", "for epoch in trial.epochs(kept={}):"]
    lines += [f"    {line}" for line in [*body, "trial.report(epoch)"]]
    code = "\n    ".join(["import time\ndef train(trial):", *lines])
    warnings = [text.partition(" from")[0] for text in search_function(project, code, epochs=2).warnings]
    assert warnings == ([f"The loop carries {carried}"] if carried else [])


@pytest.mark.parametrize(
    ("model", "reasons"),
    [
        ("SHARED", ["max_epochs", "error"]),
        ("nn.Sequential(SHARED, nn.Linear(1, 1))", ["max_epochs", "error"]),
        ("nn.Sequential(SHARED.requires_grad_(False), nn.Linear(1, 1))", ["max_epochs"] * 2),
        ("SHARED.load_state_dict(START) and SHARED", ["max_epochs"] * 2),
    ],
)
def test_no_trial_inherits_the_training_of_another(project, model, reasons):
    code = f"""
    import copy, torch
    from torch import nn

    SHARED = nn.Linear(1, 1)
    START = copy.deepcopy(SHARED.state_dict())

    def train(trial):
        model = {model}
        optimizer = torch.optim.SGD(model.parameters(), trial.params.lr)
        for _ in trial.epochs(model=model, optimizer=optimizer):
            model(torch.ones(1)).backward()
            optimizer.step()
            trial.report(model(torch.ones(1)))
    """
    trials = search_function(project, code, {"lr": {"grid": [0.1, 0.01]}}, 2).trials
    assert [trial.reason for trial in trials] == reasons
    assert all("an earlier trial has trained" in trial.detail for trial in trials if trial.reason == "error")


def test_epochs_that_are_collected_ahead_are_refused(project):
    with pytest.raises(lb.InputError, match="cannot be made a list"):
        search_function(project, "def train(t):\n  for n in list(t.epochs(kept={})): t.report(n)", epochs=2)


def test_a_file_that_the_code_executes_counts_as_its_source(project):
    code = "def train(trial):\n    exec(open('more.py').read(), found := {})\n    return found['x']"
    (project / "more.py").write_text("x = 1")
    search_function(project, code)
    (project / "more.py").write_text("x = 2")
    with pytest.raises(lb.InputError, match=r"more\.py changed"):
        search_function(project, code)


def test_a_trial_that_began_under_a_shorter_horizon_says_so(project, capsys):
    code = "def train(trial):\n    for n in range(trial.horizon): trial.report(n / trial.horizon)"
    search_function(project, code, epochs=2)
    result = search_function(project, code, epochs=4)
    assert any("loop.epochs was raised in between" in warning for warning in result.warnings)
    print_leaderboard(make_console(), result._state, result._selection, 1)
    assert "t0001 began under loop.epochs=2" in capsys.readouterr().out


def test_a_checkpoint_that_is_older_than_the_best_value_is_not_passed_off_as_it(project):
    def lose_the_last_save(run, messages):
        return [message for message in messages if getattr(message, "name", "") != "step_3"]

    search_locally(project, own_sweep(cosine, {"lr": {"grid": [0.1]}}, 3), intercept=lose_the_last_save)
    result = lb.load("s", project)
    assert any("checkpoint is of epoch 2, and its best value of epoch 3" in warning for warning in result.warnings)
    with pytest.warns(UserWarning, match="checkpoint is of epoch 2"):
        result.best.load_model(task=nn.Linear(3, 1))


@pytest.mark.parametrize(("seeding", "is_warned_of"), [("pass", False), ("random.seed(0)", True)])
def test_confirmation_reruns_get_fresh_seeds_or_say_that_they_do_not(project, seeding, is_warned_of):
    code = f"import random\ndef train(trial):\n    {seeding}\n    return trial.params.x + random.random()"
    result = search_function(project, code, {"x": {"grid": [0, 5]}}, search={"confirm": {"top": 2, "seeds": 2}})
    assert any("the same on every seed" in warning for warning in result.warnings) == is_warned_of
    for rerun in result._state.reruns:
        seed = 0 if is_warned_of else rerun.loop["seed"]
        assert rerun.best_value == rerun.params["x"] + random.Random(seed).random()


def test_one_trials_settings_do_not_reach_the_next(project):
    code = """
    import torch

    def train(trial):
        found = torch.is_grad_enabled() + (torch.get_default_dtype() == torch.float32)
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        return found + trial.params.x
    """
    assert [trial.best_value for trial in search_function(project, code, {"x": {"grid": [0, 1]}}).trials] == [2, 3]


def test_outside_a_search_the_trial_holds_its_defaults_and_does_nothing(project):
    trial = lb.current_trial(epochs=3, lr=0.1, net={"depth": 2})
    assert (trial.params.lr, trial.params.net.depth, trial.horizon) == (0.1, 2, 3)
    assert list(trial.epochs(model=nn.Linear(1, 1))) == [1, 2, 3]
    trial.report({"val/loss": 1})
    assert not list(project.iterdir())

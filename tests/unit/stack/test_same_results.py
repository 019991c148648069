"""Whole stacked searches, against each trial trained by itself with `lb.fit`."""

import itertools

import pytest

import latebloom as lb
from latebloom.worker.protocol import LanesWaiting
from support import stack_tasks as tasks
from support.stack_tasks import assert_as_alone, search_stacked, stack_sweep

pytestmark = pytest.mark.slow

DECAY = {"weight_decay": {"loguniform": [1e-3, 1]}}
SEEDS = {"seed": {"int": [0, 1000]}}


CASES = {
    "masks, clipping, decay and loss weights": (
        tasks.Blobs,
        {**DECAY, "penalty": {"uniform": [0, 0.3]}},
        {"clip_norm": {"choice": [None, 0.05, 0.5]}},
    ),
    "seeds and schedules, in epochs that cross passes": (
        tasks.Blobs,
        {},
        {
            **SEEDS,
            "steps_per_epoch": 13,
            "schedule": [{"kind": "linear", "steps": {"int": [2, 9]}}, {"kind": "cosine"}],
        },
    ),
    "groups, betas and the task's scheduler": (tasks.OwnAdam, {**DECAY, "beta": {"uniform": [0.86, 0.95]}}, {}),
    "momentum": (
        tasks.Sgd,
        {**DECAY, "momentum": {"grid": [0.0, 0.5, 0.9]}, "nesterov": {"grid": [False, True]}},
        {"max_steps": 25},
    ),
    "BatchNorm, and weights that get no gradient": (tasks.Normed, DECAY, {**SEEDS, "max_batches": {"full_train": 3}}),
    "loaded samples in folds of different lengths": (
        tasks.Listed,
        {"fold": {"grid": [0, 1]}},
        {"steps_per_epoch": 12, "eval_batch_size": 16},
    ),
    "a frozen parameter that the model moves itself": (tasks.Centring, {"replaces": False}, {}),
    "enough weights for the fused kernel": (tasks.OwnAdam, {**DECAY, "width": 64}, {}),
    "the same for AdamW": (tasks.Blobs, {**DECAY, "width": 48}, SEEDS),
    "an evaluation that changes a weight": (tasks.Renormed, {}, {}),
    "muP": (tasks.Blobs, {**DECAY, "width": 16}, {"mup": {"width": 4}, "clip_norm": 0.1}),
    "a callback that freezes a layer and reads gradients": (tasks.Meddled, {}, {}),
}


@pytest.mark.parametrize(("task", "params", "loop"), CASES.values(), ids=CASES)
def test_a_stack_gives_what_each_trial_would_alone(tmp_path, task, params, loop):
    run = search_stacked(tmp_path, stack_sweep(task, params, loop))
    assert not [topic for topic in run.state.warnings if topic.startswith("stack")]
    assert run.stacked > 0.8
    assert run.mean_size == 6
    assert_as_alone(run, task)


@pytest.mark.parametrize(
    ("task", "params", "size"),
    [
        (tasks.Blobs, {"width": {"grid": [4, 8]}}, 4),
        (tasks.ReadsHp, {"gain": {"uniform": [0.5, 2]}, "smoothing": 0.1}, 8),
        (tasks.ReadsHp, {"gain": {"grid": [1.0, 2.0]}, "smoothing": {"grid": [0.0, 0.2]}}, 2),
        (tasks.KeepsState, {"shift": {"grid": [0, 1]}, "gain": 2.0, "power": 1}, 4),
        (tasks.KeepsState, {"shift": 0, "gain": {"grid": [1.5, 2.0]}, "power": {"grid": [1, 2]}}, 2),
    ],
)
def test_trials_are_grouped_by_what_cannot_differ_in_a_stack(tmp_path, task, params, size):
    run = search_stacked(tmp_path, stack_sweep(task, params, search={"trials": 8}))
    assert run.stacked > 0.8
    assert run.mean_size >= size
    assert_as_alone(run, task)


@pytest.mark.parametrize(
    ("task", "params", "said"),
    [
        (tasks.Recurrent, {}, "does not run under torch.func.vmap"),
        (tasks.Awkward, {"kind": "branches"}, "does not run under torch.func.vmap"),
        (tasks.Awkward, {"kind": "numpy"}, "draws from NumPy"),
        (tasks.Awkward, {"kind": "counts"}, "a step sets model.calls"),
        (tasks.BiasBeforeNorm, {}, "Give that layer bias=False"),
        (tasks.Centring, {"replaces": True}, "a step sets model.centre"),
        (tasks.SharesAList, {"shift": {"uniform": [0, 1]}}, "opening t0002 changed what t0001 computes"),
        (tasks.Awkward, {"kind": "gradient hook"}, "its gradient in a stack differs"),
        (tasks.Awkward, {"kind": "rmsprop"}, "its optimizer is RMSprop"),
        (tasks.KeepsState, {"shift": {"uniform": [0, 1]}, "gain": 1, "power": 1}, "differ in task.shift"),
    ],
)
def test_what_a_stack_would_get_wrong_trains_alone_and_the_reason_is_given(tmp_path, task, params, said):
    run = search_stacked(tmp_path, stack_sweep(task, params, search={"trials": 10}))
    assert run.stacked == 0
    assert any(said in text for text in run.state.warnings.values()), run.state.warnings
    assert_as_alone(run, task, tolerance=0)


@pytest.mark.parametrize(("kind", "share"), [("resets", 0.8), ("resets a layer", 0.2), ("adds a head", 0.2)])
def test_a_callback_may_change_what_the_optimizer_holds_in_mid_training(tmp_path, kind, share):
    run = search_stacked(tmp_path, stack_sweep(tasks.Changing, {"kind": kind}))
    assert run.stacked > share
    assert_as_alone(run, tasks.Changing)


def test_a_value_that_keeps_one_kind_of_trial_apart_still_differs_in_another_kinds_stacks(tmp_path):
    params = {"width": {"grid": [4, 8]}, "smoothing": {"grid": [0.0, 0.1, 0.2]}}
    run = search_stacked(tmp_path, stack_sweep(tasks.SmoothsWide, params))
    assert run.mean_size == 3
    assert_as_alone(run, tasks.SmoothsWide)


def test_a_worker_that_has_given_up_on_stacks_tries_again_with_later_trials(tmp_path):
    params = {"kind": {"grid": ["rmsprop", "plain"]}, "lr": {"grid": [0.001 * rate for rate in range(1, 25)]}}
    search = {"trials": None, "first": [{"kind": "rmsprop", "lr": rate} for rate in params["lr"]["grid"]]}
    limits = []

    def note_limits(run, messages):
        limits.extend(message.most_open for message in messages if isinstance(message, LanesWaiting))
        return messages

    run = search_stacked(tmp_path, stack_sweep(tasks.Awkward, params, search=search), intercept=note_limits)
    assert [limit for limit, _ in itertools.groupby(limits)] == [1, None]
    assert run.stacked > 0.25


def test_members_draw_their_own_masks_at_their_own_rates(tmp_path):
    """With a rate of 0 nothing is learnt, so the training loss varies by the masks alone."""
    params = {"lr": 0.0, "dropout": {"grid": [0.0, 0.5, 0.9]}, "copy": {"grid": [0, 1]}}
    run = search_stacked(tmp_path, stack_sweep(tasks.Dropping, params, {"epochs": 8}))
    assert run.mean_size == 6
    sizes = {}
    for trial in run.state.trials.values():
        sizes.setdefault(trial.params["dropout"], []).append([each.metrics["train/size"] for each in trial.evaluations])
    for dropout, (first, second) in sizes.items():
        assert len({*first, *second}) == 16
        rows = lb.fit(
            tasks.Dropping(), {"lr": 0.0, "batch_size": 8, "dropout": dropout}, callbacks=[lb.Statistics()], epochs=16
        )
        assert sum(first + second) == pytest.approx(sum(row["train/size"] for row in rows.history), rel=0.15)


def test_paused_members_go_on_in_other_stacks_and_reruns_and_folds_stack_too(tmp_path):
    search = {"trials": 12, "scheduler": "promote", "confirm": {"top": 2, "seeds": 2}, "average_over": {"fold": [0, 1]}}
    run = search_stacked(tmp_path, stack_sweep(tasks.Listed, DECAY, {"epochs": 8}, search=search))
    assert {trial.epochs for trial in run.state.searched_trials} > {8}
    assert len(run.state.reruns) == 4
    assert run.stacked > 0.7
    assert_as_alone(run, tasks.Listed)

"""The order and the saved view that MLflow is given."""

import json
import math
import random

import pytest

from latebloom.results.selection import select_winner
from latebloom.storage.events import TrialEnded
from latebloom.tracking.note import note
from latebloom.tracking.order import order_tags
from latebloom.tracking.view import saved_view
from support.reports import add, bowl, invented

CONDITIONAL = {
    "lr": {"loguniform": [1e-4, 1]},
    "kind": {"choice": ["a", "b"]},
    "momentum": {"uniform": [0, 1], "when": {"kind": "a"}},
}


@pytest.mark.parametrize("seed", range(10))
def test_the_tags_sort_as_status_does_and_a_new_trial_changes_no_others(tmp_path, seed):
    def sweep_of(trials):
        draw = random.Random(seed)
        values = [0.0, -0.0, 1.0, 1 + 2e-16, -1.0, 5e-324, -1e308, 1e308, math.inf, math.nan]
        state = invented(tmp_path, trials, 2, lambda *_: draw.choice(values), mode=("min", "max")[seed % 2])
        for name in random.Random(seed).sample(list(state.trials)[:29], 5):
            add(state, TrialEnded, trial=name, reason="error", detail="")
        return order_tags(state, select_winner(state)), [trial.name for trial in select_winner(state).ranking]

    tags, ranking = sweep_of(30)
    assert sorted(tags, key=tags.get) == ranking and len(set(tags.values())) == 30
    assert sweep_of(29)[0].items() <= tags.items()


@pytest.mark.parametrize("trials", [0, 10])
def test_the_view_is_whole_from_the_start_and_its_parallel_coordinates_drop_no_trial(tmp_path, trials):
    view = json.loads(json.loads(saved_view(invented(tmp_path, trials, 1, bowl, CONDITIONAL), "x")[1])["state"])
    assert {"params.`lr`", "params.`kind`", "params.`momentum`", "metrics.`best/val/loss`"} <= {
        *view["selectedColumns"]
    }
    assert view["compareRunCharts"][0]["metricKey"] == "val/loss"
    assert view["compareRunCharts"][-1]["selectedParams"] == ["lr", "kind"]


def test_the_notes_commands_are_within_lines_which_wrap(tmp_path):
    state = invented(tmp_path, 30, 1, lambda point, _: -point["params.lr"], {"lr": CONDITIONAL["lr"]})
    text = note(state, select_winner(state), "models:/m-1", has_report=True)
    assert text.startswith(select_winner(state).verdict) and not any(line.startswith(" ") for line in text.splitlines())
    assert "` latebloom train sweep.yaml params.lr=" in text and "` latebloom run sweep.yaml 'params.lr={" in text

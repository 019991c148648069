"""`lb.MLflowCallback` tracks any trainable, so its typed events must take any result."""

import pytest

pytestmark = pytest.mark.slow  # It imports Ray.


def evaluations(*results):
    from latebloom.integrations.tune.trial_events import TrialEvents

    events = TrialEvents("t", {"lr": 0.1})
    usual = [{"config": {"lr": 0.1}, "training_iteration": number} for number in range(1, len(results) + 1)]
    return [events.evaluated(tunes | own) for tunes, own in zip(usual, results, strict=True)]


@pytest.mark.parametrize(
    ("reported", "tracked"),
    [
        ([0, 1, 4], [0, 1, 4]),
        ([2.0, 4.0], [2, 4]),
        ([0.5, 1.0, 1.5], [1, 2, 3]),
        ([5, 5.5, 6], [5, 6, 7]),
        (["a"], [1]),
    ],
)
def test_no_result_is_lost_whatever_it_calls_its_epoch(reported, tracked):
    assert [event.epoch for event in evaluations(*({"epoch": epoch} for epoch in reported))] == tracked


def test_only_numbers_become_metrics():
    (event,) = evaluations({"step": "warm-up", "samples": [1], "seconds": None, "note": "x", "val": {"loss": 2}})
    assert (event.epoch, event.step, event.samples, event.seconds, event.metrics) == (1, 0, 0, 0, {"val.loss": 2})


def test_a_configuration_may_hold_arrays_and_keys_of_any_type():
    import numpy as np

    from latebloom.integrations.tune.trial_events import TrialEvents

    config = {"weights": np.arange(2), "pairs": {(1, 2): 3}}
    events = TrialEvents("t", config)
    assert events.sampled().params == {"weights": "[0 1]", "pairs": {"[1, 2]": 3}}
    assert events.evaluated({"config": config, "training_iteration": 1, "loss": 2}).metrics == {"loss": 2}

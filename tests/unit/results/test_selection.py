import numpy as np
import pytest
from scipy import stats

from latebloom.results.confirmation import compare
from latebloom.results.selection import select_winner
from support.searches import search_locally, sweep_of


def test_intervals_and_ties_agree_with_a_paired_t_test():
    generator = np.random.default_rng(0)
    for _ in range(50):
        luck = generator.normal(size=5)
        a, b = luck + generator.normal(0, 0.1, 5), luck + generator.normal(0.15, 0.1, 5)
        leader, other = compare({"a": list(a), "b": list(b)}, 1)
        assert other.tied == (stats.ttest_rel(a, b).pvalue >= 0.05)
        expected = stats.ttest_1samp(leader.values, 0).confidence_interval()
        assert (leader.interval.low, leader.interval.high) == pytest.approx(tuple(expected))


def test_equal_finalists_are_seldom_told_apart():
    generator = np.random.default_rng(1)
    draws = [{name: list(generator.normal(size=4)) for name in "abcd"} for _ in range(400)]
    false_calls = sum(not all(finalist.tied for finalist in compare(values, 1)[1:]) for values in draws)
    assert false_calls / 400 < 0.07


def test_higher_wins_in_max_mode_and_a_diverged_seed_counts_against():
    order = compare({"low": [1.0, 1.1, 1.0], "high": [2.0, 2.1, 2.05], "shaky": [9.0, None, 9.0]}, -1, {"shaky": 1})
    assert [(finalist.trial, finalist.tied) for finalist in order] == [
        ("high", False),
        ("low", False),
        ("shaky", False),
    ]


def test_an_error_on_a_hard_seed_is_no_advantage_and_on_an_easy_one_no_handicap():
    assert compare({"a": [1.0, 9.0, 1.1], "b": [1.2, None, 1.3]}, 1)[0].trial == "a"
    assert compare({"a": [5.0, 0.2, 5.1], "b": [4.8, None, 4.9]}, 1)[0].trial == "b"


def test_twins_are_called_a_tie(tmp_path):
    sweep = sweep_of({"lr": 0.01, "unused": {"grid": ["a", "b"]}}, epochs=2, search={"confirm": {"top": 2, "seeds": 2}})
    assert select_winner(search_locally(tmp_path, sweep).state).verdict.startswith("A tie")


@pytest.mark.parametrize(("rates", "warned"), [([1e-4, 1e-3, 1e-2], True), ([1e-4, 5e-2, 1e3], False)])
def test_a_winner_at_the_edge_gets_a_warning(tmp_path, rates, warned):
    state = search_locally(tmp_path, sweep_of({"lr": {"grid": rates}}, epochs=4, search={"scheduler": "none"})).state
    assert (
        any("params.lr" in warning and "upper edge" in warning for warning in select_winner(state).warnings) == warned
    )

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from latebloom.schedulers.pace import forecast
from latebloom.schedulers.rung import Order, Rung

VALUES = st.sampled_from([-1.0, 0.5, 1.0, 2.0, 3.0, math.inf])  # few, so that ties are common


def merged_order(arrivals, trust):
    """Every trial, most promising first, from sorting everything afresh."""
    by_forecast, by_train, by_change = [], [], []
    for number, (value, before, train) in enumerate(arrivals):
        expected = forecast(value, before)
        by_forecast.append((expected, train, number))
        if trust < 1 and value < math.inf and train < math.inf:
            by_train.append((train, expected, number))
        if trust < 1 and value < math.inf and before is not None and before < math.inf:
            by_change.append((value - before, expected, number))
    priorities = [(place, 0, key[2]) for place, key in enumerate(sorted(by_forecast), 1)]
    for keys in (by_train, by_change):
        priorities += [(place / (1 - trust), 1, key[2]) for place, key in enumerate(sorted(keys), 1)]
    return list(dict.fromkeys(number for *_, number in sorted(priorities)))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    steps=st.lists(st.tuples(VALUES, st.none() | VALUES, VALUES, st.integers(0, 20)), min_size=1, max_size=20),
    trust=st.sampled_from([0.0, 0.3, 0.5, 0.99, 1.0]),
)
def test_places_and_the_next_in_line_match_a_full_sort_as_trials_come_and_go(steps, trust):
    rung, arrivals, waiting = Rung(1), [], set()
    for number, (*arrival, woken) in enumerate(steps):
        arrivals.append(arrival)
        rung.add(number, *arrival)
        rung.wait(number)
        rung.wait(number)
        rung.wake(woken)
        waiting = (waiting | {number}) - {woken}
        order = merged_order(arrivals, trust)
        assert [rung.ahead_of(trial, Order(trust)) for trial in order] == list(range(len(order)))
        assert rung.waiting == waiting
        if waiting:
            assert rung.first_waiting(Order(trust)) == next((n, place) for place, n in enumerate(order) if n in waiting)

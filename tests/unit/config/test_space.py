from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from latebloom.config.space import Range

seeded = settings(derandomize=True, deadline=None, max_examples=150)
units = st.floats(0, 1)


@seeded
@given(st.floats(1e-6, 10), st.floats(1e-3, 100), st.booleans(), st.none() | st.integers(1, 50), units, units)
def test_values_stay_inside_and_in_order(low, width, log, steps, a, b):
    spread = Range(low, low + width, log, step=steps and width / steps)
    small, large = spread.at(min(a, b)), spread.at(max(a, b))
    assert low * (1 - 1e-9) <= small <= large <= (low + width) * (1 + 1e-9)


@seeded
@given(st.integers(1, 20), st.integers(1, 12), st.integers(1, 3), st.booleans())
def test_every_whole_value_is_drawn(low, count, step, log):
    spread = Range(low, low + count * step, log, True, step)
    assert {spread.at(n / 500) for n in range(501)} == set(range(low, low + count * step + 1, step))


def test_quantised_values_are_equally_likely_and_tidy():
    drawn = Counter(Range(0, 0.3, step=0.1).at((n + 0.5) / 400) for n in range(400))
    assert drawn == {0.0: 100, 0.1: 100, 0.2: 100, 0.3: 100}

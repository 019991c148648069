import pytest

from support.histories import History

QUICK = 30


@pytest.mark.parametrize("seed", range(QUICK))
@pytest.mark.slow
def test_the_promises_hold_after_any_history(tmp_path, seed):
    History(seed, tmp_path).play()


@pytest.mark.faults
@pytest.mark.parametrize("seed", range(QUICK, QUICK + 1000))
def test_the_promises_hold_after_a_thousand_more(tmp_path, seed):
    History(seed, tmp_path).play()

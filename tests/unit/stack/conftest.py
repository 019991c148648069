import pytest


@pytest.fixture(autouse=True)
def any_gain_will_do(monkeypatch):
    """So that the machine's speed decides nothing."""
    monkeypatch.setattr("latebloom.training.stack.pace._LEAST_GAIN", 0)

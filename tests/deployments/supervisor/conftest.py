import pytest


@pytest.fixture(autouse=True)
def slow_steps(monkeypatch):
    """A reply of 200 tokens then takes 10 s."""
    monkeypatch.setattr("tests.virtual_time.TURN_S", 0.05)

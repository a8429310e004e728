import pytest

from onceward.heal import board_client
from onceward.storage.ports import Clock


class FakeClock(Clock):
    def __init__(self):
        self.ahead = 0.0

    def now(self):
        return super().now() + self.ahead


@pytest.fixture
def clock(monkeypatch):
    """The time that calls outside a run see."""
    monkeypatch.setattr(board_client, "_CLOCK", fake := FakeClock())
    return fake


@pytest.fixture
def on_redis(redis_url, monkeypatch):
    monkeypatch.setenv("ONCEWARD_REDIS_URL", redis_url)
    monkeypatch.setenv("ONCEWARD_REDIS_TIMEOUT_SECONDS", "30")  # a busy machine is not an outage
    return redis_url


@pytest.fixture(params=["embedded", "redis"])
def anywhere(request):
    if request.param == "redis":
        request.getfixturevalue("on_redis")

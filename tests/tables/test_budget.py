from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from builder.runners.interface import Job
from builder.tune.budget import Budget

pytestmark = pytest.mark.quick


def test_time_in_the_queue_is_not_spent(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("builder.tune.budget.time", SimpleNamespace(monotonic=lambda: clock.now))
    allowed = []

    def wait(seconds, tick):
        allowed.append(seconds)
        clock.now += 40
        return 0

    @contextmanager
    def start(job):
        clock.now += 5000
        yield SimpleNamespace(wait=wait)

    budget = Budget(100)
    for _ in range(3):
        assert not budget.is_spent
        budget.run(Job([], Path(), Path()), SimpleNamespace(start=start), print)
    assert allowed == [100, 60, 20] and budget.is_spent

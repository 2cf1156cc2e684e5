import logging
from types import SimpleNamespace

import pytest

from vpntk_dist.common import progress


@pytest.mark.parametrize(
    ("seconds", "after", "estimate"),
    [
        ([52] * 120, 1, "about 1.7 hours more: 119 to go at 52 s per step"),
        ([20] + [1] * 300, 4, "about 5 min more: 297 to go at 1 s per step"),
        ([20] + [0.1] * 300, None, None),
    ],
)
def test_long_work_gets_one_early_estimate(seconds, after, estimate, monkeypatch, caplog):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    caplog.set_level(logging.INFO, "vpntk")
    printed = []
    with progress.Progress("fit", len(seconds), "step") as bar:
        for step, taken in enumerate(seconds, 1):
            clock.now += taken
            bar.update()
            printed += [(step, message) for message in caplog.messages]
            caplog.clear()
    assert printed == ([(after, f"fit will take {estimate}.")] if estimate else [])

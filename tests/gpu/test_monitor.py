import json
import logging
import re
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from vpntk_dist.common import monitor
from vpntk_dist.common.monitor import Progress, phase, timed
from vpntk_dist.common.ranks import Ranks


@pytest.fixture
def clock(monkeypatch, caplog):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = clock.perf_counter = clock.time = lambda: clock.now
    monkeypatch.setattr(monitor, "time", clock)
    monkeypatch.setattr("tqdm.std.time", clock.time)
    caplog.set_level(logging.INFO, "vpntk")
    return clock


def test_a_pipe_gets_a_line_every_few_seconds(clock, caplog):
    with Progress("fit", 12, "step", images=128) as progress:
        for step in range(1, 13):
            clock.now += 1
            progress.update(loss=torch.tensor(1 / step))
    assert [re.sub(r"memory .* GiB", "memory", line) for line in caplog.messages] == [
        "fit: step 5 of 12, loss 0.2, 128 images/s, memory, 00:07 left",
        "fit: step 10 of 12, loss 0.1, 128 images/s, memory, 00:02 left",
    ]


def test_a_terminal_gets_a_bar_whose_figures_are_read_only_when_it_is_drawn(clock, caplog, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with Progress("fit", 2, "step") as progress:
        progress.update(loss=None)
        clock.now += 2
        progress.update(1.3, loss=0.5)
    assert "fit: step 2 of 2, loss 0.5, 1.00 steps/s" in capsys.readouterr().err and not caplog.messages


@pytest.mark.parametrize("private", [False, True])
def test_a_private_commands_curves_hold_only_what_it_records(private, clock, tmp_path):
    ranks = Ranks.alone()
    with ranks.monitor("out", tmp_path, private=private) as watch, ranks.progress("work", 3, "image") as progress:
        for step in range(3):
            clock.now += 2
            progress.update(samples=torch.rand(4, 1, 8, 8), loss=0.5)
            watch.record("released", step, 1.0)
    events = EventAccumulator(str(tmp_path / "out")).Reload()
    shown = {"work/loss", "work/images_per_s", "work/memory_gib", "work/samples"}
    found = {*events.Tags()["scalars"], *events.Tags()["images"]} - {"work/gpu_memory_gib"}
    assert found == ({"released"} if private else {"released", *shown})
    assert len({point.wall_time for point in events.Scalars("released")}) == (1 if private else 3)


def test_a_profile_gives_each_phase_its_own_time_and_that_of_its_gradient(clock, tmp_path):
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, values, seconds):
            context.seconds = seconds
            clock.now += seconds
            return values.exp()

        @staticmethod
        def backward(context, gradient):
            clock.now += 2 * context.seconds
            return gradient, None

    ranks, pixels = Ranks.alone(), torch.ones(2, requires_grad=True)
    with ranks.monitor("out", None, tmp_path / "trace.json") as watch, ranks.progress("work", 2, "step") as progress:
        for _ in range(2):
            features = timed("extractor")(Slow.apply)(Slow.apply(pixels, 0.001), 0.01)
            timed("kernels")(Slow.apply)(features, 0.1).sum().backward()
            with phase("writing"):
                clock.now += 0.25
                with phase("all_reduce"):
                    clock.now += 0.5
            progress.update()
    expected = {"decoding": 0, "extractor": 0.06, "kernels": 0.6, "all_reduce": 1, "writing": 0.5, "other": 0.006}
    assert watch.findings == {"seconds": expected, "trace": str(tmp_path / "trace.json")}
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert names.count("extractor") == 1 and "aten::exp" in names

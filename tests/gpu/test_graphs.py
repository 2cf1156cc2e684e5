"""Recording a step, with CUDA's streams and graphs replaced by stand-ins."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from vpntk_dist.engine.fitting.graphed import as_graph

CARD = torch.device("cuda")


@pytest.fixture(autouse=True)
def cuda():
    names = "Stream", "current_stream", "stream", "CUDAGraph", "graph", "get_sync_debug_mode", "set_sync_debug_mode"
    with mock.patch.multiple(torch.cuda, **dict.fromkeys(names, mock.DEFAULT)) as mocks:
        yield mocks


def test_a_replay_runs_no_python_and_gives_the_recorded_result(cuda):
    work = mock.Mock(side_effect=["warm", "checked", "recorded"])
    replay = as_graph(work, CARD)
    assert [replay(), replay()] == ["recorded"] * 2 and cuda["CUDAGraph"]().replay.call_count == 2


def test_work_on_a_cpu_and_work_that_waits_are_left_as_they_are(cuda):
    work = mock.Mock(side_effect=[None, RuntimeError("called a synchronizing CUDA operation")])
    assert as_graph(work, torch.device("cpu")) is work and not work.called
    assert as_graph(work, CARD) is work and not cuda["graph"].called


@pytest.mark.parametrize("call", range(3))
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), RuntimeError("illegal memory access")])
def test_no_other_error_is_hidden(error, call):
    with pytest.raises(type(error), match="memory"):
        as_graph(mock.Mock(side_effect=[None] * call + [error]), CARD, repeatable=True)
    assert not torch.are_deterministic_algorithms_enabled()


def test_old_graphs_are_collected_before_the_recording():
    old = mock.Mock()
    old.cycle = old
    gc.collect()  # It is in the oldest generation now, which is seldom collected unasked.
    alive = weakref.ref(old)
    del old
    assert as_graph(alive, CARD)() is None


def test_the_order_is_fixed_within_the_step_alone_and_only_where_it_can_be():
    assert as_graph(torch.are_deterministic_algorithms_enabled, CARD, repeatable=True)()
    assert not torch.are_deterministic_algorithms_enabled()

    def unordered():
        return torch.zeros(2).put_(torch.tensor([0]), torch.ones(1)).tolist()

    assert as_graph(unordered, CARD, repeatable=True)() == [1, 0]

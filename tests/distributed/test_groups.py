"""How ranks meet, and what they send each other."""

import pytest
import torch
import torch.distributed as dist

from distributed.groups import meet_again, share_a_bank, time_the_serial_work, train_in_a_group_of_one
from distributed.workers import on_ranks
from support import weights_of
from vpntk_dist import fit


@pytest.mark.parametrize("late", [0, 1])
def test_restarted_ranks_ignore_the_addresses_of_dead_ones(late):
    """torchrun's agent keeps one store over all attempts."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    assert on_ranks(2, meet_again, store.port, late=None) == [0, 0]
    assert on_ranks(2, meet_again, store.port, late=late) == [0, 0]


def test_rank_0s_tensors_are_broadcast_and_never_pickled():
    assert on_ranks(3, share_a_bank) == [0, 0, 0]


def test_only_what_rank_0_does_by_itself_counts_as_serial_and_only_once():
    assert on_ranks(2, time_the_serial_work) == [0, 0]


def test_torchrun_puts_one_rank_through_the_group_and_ddp(release_of, tmp_path):
    options = {"steps": 2, "batch_size": 12}
    assert on_ranks(1, train_in_a_group_of_one, release_of("pearl"), tmp_path / "grouped", **options) == [0]
    assert on_ranks(1, fit, release_of("pearl"), tmp_path / "alone", **options) == [0]
    assert torch.allclose(weights_of(tmp_path / "grouped"), weights_of(tmp_path / "alone"), atol=1e-6)

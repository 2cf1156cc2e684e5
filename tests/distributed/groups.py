"""What `test_groups` gives to ranks."""

import os
import pickle
import time
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from vpntk_dist import fit
from vpntk_dist.common import ranks as ranks_module
from vpntk_dist.common.ranks import SERIAL, Ranks


def meet_again(port, late):
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    ranks_module.TIMEOUT = timedelta(seconds=60)
    if int(os.environ["RANK"]) == late:
        time.sleep(0.5)
    ranks = Ranks.join()
    assert ranks.gather(ranks.rank) == [0, 1] and ranks.sum(torch.ones(1, device=ranks.device)).item() == 2


def share_a_bank():
    def bank():
        values = torch.arange(2**16).view(2**8, -1)
        return {"images": values.byte().T, "more": [values.bfloat16(), torch.tensor(True), torch.empty(0, 3)], "n": 3}

    ranks = Ranks.join()
    with (
        mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gathered,
        mock.patch.object(dist, "broadcast_object_list", wraps=dist.broadcast_object_list) as sent,
    ):
        torch.testing.assert_close(ranks.main(bank), bank(), rtol=0, atol=0)
    assert all(len(pickle.dumps(call.args[0])) < 2000 for call in gathered.call_args_list + sent.call_args_list)
    assert ranks.collect(ranks.rank) == ([0, 1, 2] if ranks.is_main else [])


def time_the_serial_work():
    clock = [0]

    def spend(seconds):
        clock[0] += seconds

    ranks = Ranks.join()
    with mock.patch.object(time, "process_time", lambda: clock[0]):
        ranks.each(lambda: spend(1000))
        ranks.main(lambda: Ranks.join().main(lambda: spend(100)))
        ranks.funnel((spend(1000) for _ in range(3)), lambda _: spend(1))
    assert ranks.gather(SERIAL.seconds) == [100 + 3 * ranks.size, 0]


def train_in_a_group_of_one(*arguments, **options):
    os.environ["TORCHELASTIC_RUN_ID"] = "one"
    forward = DistributedDataParallel.forward
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduced,
        mock.patch.object(DistributedDataParallel, "forward", autospec=True, side_effect=forward) as wrapped,
    ):
        fit(*arguments, **options)
    assert reduced.call_count >= options["steps"] and wrapped.call_count == options["steps"]

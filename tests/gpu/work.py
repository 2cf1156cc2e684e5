"""What tests give to ranks."""

import time
from datetime import timedelta

import torch.distributed as dist

from vpntk_dist.common.ranks import Ranks


def wait_for_rank_0():
    ranks = Ranks.join()
    ranks.gather(None)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
    assert ranks.main(lambda: time.sleep(1) or "packed") == "packed"

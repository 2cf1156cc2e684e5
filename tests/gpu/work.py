"""What tests give to ranks."""

import json
import time
from datetime import timedelta
from types import SimpleNamespace

import torch.distributed as dist

from vpntk_dist.commands.checks import doctor
from vpntk_dist.common.ranks import Ranks
from vpntk_kernels import compare
from vpntk_kernels.backend import implementation


def wait_for_rank_0():
    ranks = Ranks.join()
    ranks.gather(None)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
    assert ranks.main(lambda: time.sleep(1) or "packed") == "packed"


def save_doctors_result(out):
    """Rank 1's kernel is wrong. One preset and the quick comparison are enough here."""
    ranks, kernel = Ranks.join(), implementation("moments", True)
    if ranks.rank == 1:
        kernel.sums = lambda *args, right=kernel.sums: 1.01 * right(*args)
    doctor.compare = lambda device, backend: compare(device, backend="triton", quick=True)
    doctor.PRESETS = SimpleNamespace(names=lambda: ["pearl"])
    doctor.is_downloaded = lambda name: False
    result = doctor.doctor()
    ranks.main(lambda: out.write_text(json.dumps(result)))

"""The processes that torchrun started, or this one alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from vpntk_dist.common.errors import SharedError, UserError
from vpntk_dist.common.machine import free_shared_memory, local_ranks
from vpntk_dist.common.progress import Progress
from vpntk_dist.common.storage import digest
from vpntk_shards import ShardError

T = TypeVar("T")
#: The longest wait to meet, or for an all-reduce. A rank that dies is noticed at once; this is for a lost network.
TIMEOUT = timedelta(hours=2)
#: The longest wait for another rank's work, such as rank 0's `pack`.
PATIENCE = timedelta(days=30)
#: With less free in /dev/shm for each local rank, NCCL is told to use its other transports.
NCCL_SHARED_BYTES = 2**28
_patient_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_apart = ContextVar("apart", default=False)


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device

    @staticmethod
    def alone() -> "Ranks":
        """This process by itself, whatever started it."""
        cuda = torch.cuda.is_available()
        return Ranks(0, 1, torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu"))

    @staticmethod
    def join() -> "Ranks":
        """Join torchrun's process group, if there is one: NCCL for GPU tensors and gloo for the rest."""
        if _apart.get():
            return Ranks.alone()
        if not dist.is_initialized():
            if int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return Ranks.alone()
            if cuda := torch.cuda.is_available():
                if (local := int(os.environ.get("LOCAL_RANK", 0))) >= torch.cuda.device_count():
                    raise UserError(
                        f"There are more ranks on this node than its {torch.cuda.device_count()} GPUs. "
                        "Lower --nproc-per-node, or set CUDA_VISIBLE_DEVICES= to run on CPUs."
                    )
                torch.cuda.set_device(local)
                if free_shared_memory() < NCCL_SHARED_BYTES * local_ranks():
                    os.environ.setdefault("NCCL_SHM_DISABLE", "1")
            dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=TIMEOUT)
            _patient_group()
        return Ranks(dist.get_rank(), dist.get_world_size(), Ranks.alone().device)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, _patient_group())
        return values

    def each(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If the input or the disk stops one of them, all stop."""
        if self.size == 1:
            return work()
        failure = None
        try:
            result = work()
        except (UserError, ShardError, OSError) as error:
            failure = str(error)
        for message in self.gather(failure):
            if message is not None:
                raise SharedError(message)
        return result

    def main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give every rank its result."""
        result: Any = self.each(lambda: work() if self.is_main else None)
        return self.gather(result)[0]

    def agree(self, configuration: object) -> None:
        if len(set(self.gather(digest(configuration)))) > 1:
            raise SharedError(
                "The ranks differ in their options, data or weights. Start the same command on each node."
            )

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def progress(self, name: str, total: int, unit: str, initial: int = 0, even: bool = True) -> Progress:
        """A bar on rank 0's stderr, with an estimate if the work is long."""
        return Progress(name, total, unit, initial, self.is_main, even)


@contextmanager
def apart() -> Iterator[None]:
    """Within this, each rank runs commands by itself, on its own device."""
    token = _apart.set(True)
    try:
        yield
    finally:
        _apart.reset(token)


def _patient_group() -> Any:
    """Ranks wait for each other's work on the host, in a group of their own that outlasts it."""
    if (world := dist.group.WORLD) not in _patient_groups:
        _patient_groups[world] = dist.new_group(backend="gloo", timeout=PATIENCE)
    return _patient_groups[world]


def leave() -> None:
    """Wait for the other ranks, and close the process group if there is one."""
    if dist.is_initialized():
        Ranks.join().gather(None)
        dist.destroy_process_group()

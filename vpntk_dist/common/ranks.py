"""The processes that torchrun started, or this one alone."""

import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vpntk_dist.common.errors import SharedError, UserError
from vpntk_dist.common.launcher import local_rank, local_ranks, own_rank, world_size
from vpntk_dist.common.machine import free_shared_memory, own_device
from vpntk_dist.common.monitor import Monitor, Progress, phase
from vpntk_dist.common.storage import digest
from vpntk_shards import ShardError

T = TypeVar("T")
#: The longest wait to meet, or for an all-reduce. A rank that dies is noticed at once; this is for a lost network.
TIMEOUT = timedelta(hours=2)
#: The longest wait for another rank's work, such as rank 0's `pack`.
PATIENCE = timedelta(days=30)
#: With less free in /dev/shm for each local rank, NCCL is told to use its other transports.
NCCL_SHARED_BYTES = 2**28
#: How often rank 0 looks for ranks that have not yet met it.
ROLL_CALL_SECONDS = 0.02
_patient_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_apart = ContextVar("apart", default=False)


@dataclass
class Stopwatch:
    seconds: float = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.process_time()
        try:
            yield
        finally:
            self.seconds += time.process_time() - start


#: The CPU time of this process in work that more ranks would not share. `bench --only scaling` reads it.
SERIAL = Stopwatch()


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    #: Whether there is a process group. torchrun makes one of a single rank too, so one card tries NCCL and DDP.
    has_group: bool = False

    @staticmethod
    def alone() -> "Ranks":
        """This process by itself, whatever started it."""
        return Ranks(0, 1, own_device())

    @staticmethod
    def join() -> "Ranks":
        """Join torchrun's process group, if there is one: NCCL for GPU tensors and gloo for the rest."""
        if _apart.get():
            return Ranks.alone()
        if not dist.is_initialized():
            if world_size() == 1 and not dist.is_torchelastic_launched():
                return Ranks.alone()
            _start_group()
        size = dist.get_world_size()
        return Ranks(dist.get_rank(), size, Ranks.alone().device, size > 1 or dist.is_torchelastic_launched())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. For small values: each is padded to the largest."""
        values = [value] * self.size
        if self.size > 1:
            with phase("all_reduce"):
                dist.all_gather_object(values, value, _patient_group())
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        values = [value] * self.size if self.is_main else []
        if self.size > 1:
            with phase("all_reduce"):
                dist.gather_object(value, values or None, dst=0, group=_patient_group())
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value on every rank. Tensors, also within lists and dictionaries, arrive with no copy between."""
        if self.size == 1:
            return value
        group = _patient_group()
        with phase("all_reduce"):
            outline = [tree_map_only(Tensor, _outline, value) if self.is_main else None]
            dist.broadcast_object_list(outline, src=0, group=group)
            if not self.is_main:
                value = tree_map_only(Tensor, lambda like: torch.empty_like(like, device="cpu"), outline[0])
            for tensor in tree_leaves(value):
                if isinstance(tensor, Tensor) and tensor.numel():
                    dist.broadcast(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8), src=0, group=group)
        return value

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
        """Run `work` on rank 0 by itself, and give every rank its result. Its tensors reach the others on the CPU."""
        with apart(), self._serial():
            result: Any = self.each(lambda: work() if self.is_main else None)
            return self.broadcast(result)

    def funnel(self, items: Iterable[T], take: Callable[[T], object]) -> None:
        """Call `take` on rank 0 with each rank's first item, then with each one's second, and so on."""
        items = iter(items)
        arrived: list[T] = []

        def turn() -> list[T]:
            with self._serial():
                for item in arrived:
                    take(item)
            return list(islice(items, 1))

        while any(self.gather(bool(own := self.each(turn)))):
            with self._serial():
                arrived = [item for theirs in self.collect(own) for item in theirs]

    def agree(self, configuration: object) -> None:
        if len(set(self.gather(digest(configuration)))) > 1:
            raise SharedError(
                "The ranks differ in their options, data or weights. Start the same command on each node."
            )

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce in place."""
        if self.has_group:
            with phase("all_reduce"):
                dist.all_reduce(tensor)
        return tensor

    def progress(
        self, name: str, total: int, unit: str, initial: int = 0, even: bool = True, images: float | None = None
    ) -> Progress:
        """On rank 0's stderr."""
        return Progress(name, total, unit, initial, self.is_main, even, images)

    def monitor(
        self, out: str | Path, tensorboard: str | Path | None, trace: Path | None = None, private: bool = False
    ) -> Monitor:
        """Rank 0 watches the command that makes `out`. Its curves go to a folder of that name within `tensorboard`."""
        if not self.is_main:
            tensorboard = trace = None
        curves = None if tensorboard is None else Path(tensorboard) / Path(out).resolve().name
        return self.each(lambda: Monitor(self.device, curves, trace, private))

    def _serial(self) -> AbstractContextManager[None]:
        return SERIAL.running() if self.size > 1 else nullcontext()


@contextmanager
def apart() -> Iterator[None]:
    """Within this, each rank runs commands by itself, on its own device."""
    token = _apart.set(True)
    try:
        yield
    finally:
        _apart.reset(token)


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _start_group() -> None:
    if own_rank() >= world_size() or not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise UserError(
            f"RANK and WORLD_SIZE make this process rank {own_rank()} of {world_size()}, which needs a RANK below "
            "WORLD_SIZE, a MASTER_ADDR and a MASTER_PORT. Start it with torchrun, or unset WORLD_SIZE to work alone."
        )
    if torch.cuda.is_available():
        local = local_rank()
        if local >= torch.cuda.device_count():
            raise UserError(
                f"There are more ranks on this node than its {torch.cuda.device_count()} GPUs. "
                "Lower --nproc-per-node, or set CUDA_VISIBLE_DEVICES= to run on CPUs."
            )
        torch.cuda.set_device(local)
        if free_shared_memory() < NCCL_SHARED_BYTES * local_ranks():
            os.environ.setdefault("NCCL_SHM_DISABLE", "1")
    cuda = own_device().type == "cuda"
    store, rank, size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    store = dist.PrefixStore(_name_attempt(store, rank, size), store)
    backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    _patient_group()


def _name_attempt(store: dist.Store, rank: int, size: int) -> str:
    """A name that the living ranks share, and that no earlier attempt had.

    torchrun keeps its store over restarts, with the addresses of ranks that have died, and each node counts restarts
    for itself. So every rank calls with a new word, and rank 0 answers all the words that it finds with its own.
    """
    word = secrets.token_hex(16)
    if rank:
        store.set(f"vpntk/call/{rank}", word)
        name = store.get(f"vpntk/answer/{word}").decode()
        store.add(f"vpntk/heard/{name}", 1)
        return name
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    while store.add(f"vpntk/heard/{word}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise UserError("Not every rank has started. Give the same command on each node.")
        for other in range(1, size):
            store.set(f"vpntk/answer/{store.get(f'vpntk/call/{other}').decode()}", word)
        time.sleep(ROLL_CALL_SECONDS)
    return word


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

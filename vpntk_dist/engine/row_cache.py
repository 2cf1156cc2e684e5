"""The signals of blocks that were already decoded: in memory while they fit, and in private folders."""

import logging
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from vpntk_dist.common.tensors import Tensors, read_tensors, write_tensors

logger = logging.getLogger("vpntk")
#: What a rank keeps in a CPU's memory. On a GPU it is a quarter of what is free.
MEMORY_BYTES = 2**30
#: How many blocks may wait for the disk before the pass waits too.
_BACKLOG = 16


class RowCache:
    """A thread of its own waits for the device and the disk, so the pass waits for neither."""

    def __init__(self, device: torch.device) -> None:
        self._folders: dict[str, Path] = {}
        self._durable: set[str] = set()
        self._held: dict[tuple[str, int], Tensors] = {}
        self._room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else MEMORY_BYTES
        self._writer: ThreadPoolExecutor | None = None
        self._writes: deque[Future[None]] = deque()
        self._disk_failed = False

    @property
    def names(self) -> list[str]:
        return sorted(self._folders)

    def keep(self, name: str, folder: Path, durable: bool) -> None:
        """A durable signal always goes to the folder. Another goes there only when the memory is full."""
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        self._folders[name] = folder
        self._durable |= {name} if durable else set()

    def drop_all_but(self, names: Collection[str]) -> None:
        self._folders = {name: folder for name, folder in self._folders.items() if name in names}
        for key in [key for key in self._held if key[0] not in names]:
            self._room += _bytes(self._held.pop(key))

    def found(self, block: int) -> set[str]:
        return {name for name in self._folders if (name, block) in self._held or self._file(name, block).exists()}

    def get(self, name: str, block: int) -> Tensors:
        return self._held.get((name, block)) or read_tensors(self._file(name, block))

    def put(self, name: str, block: int, rows: Tensors) -> None:
        if fits := _bytes(rows) <= self._room:
            self._held[name, block] = rows
            self._room -= _bytes(rows)
        if (name in self._durable or not fits) and not self._disk_failed:
            self._writer = self._writer or ThreadPoolExecutor(1)
            self._writes.append(self._writer.submit(write_tensors, self._file(name, block), rows))
            self._wait(_BACKLOG)

    def flush(self) -> None:
        self._wait(0)
        if self._writer is not None:
            self._writer.shutdown()  # The next round may fork workers, and a live thread would make that unsafe.
            self._writer = None

    def _wait(self, left: int) -> None:
        while len(self._writes) > left:
            try:
                self._writes.popleft().result()
            except OSError as error:  # The rows can be computed again, so a paid release need not stop.
                if not self._disk_failed:
                    logger.warning("Features cannot be cached on disk (%s), so some may be computed again.", error)
                self._disk_failed = True

    def _file(self, name: str, block: int) -> Path:
        return self._folders[name] / f"{block}.safetensors"


def _bytes(rows: Tensors) -> int:
    return sum(tensor.nbytes for tensor in rows.values())

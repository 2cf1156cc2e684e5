"""The signals of blocks that were already decoded: a matrix for each in the device's memory, and files for the rest.

Anything here may be lost at any time. Where rows come from changes how long a round takes, and never their values.
"""

import logging
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from torch import Tensor

from vpntk_dist.common.monitor import phase
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.releasing.scratch import delete_until, free_bytes, read_checked, write_checked

logger = logging.getLogger("vpntk")
#: What a rank keeps in a CPU's memory. On a GPU it is a quarter of what is free.
MEMORY_BYTES = 2**30
#: The cache leaves at least this much of a disk free, for ledgers and locks.
LEAST_RESERVE = 2**24
#: How a signal's folder is named.
FOLDER_PREFIX = "rows-"
#: What is kept beside each signal's rows.
ABOUT = {"labels": torch.int64, "person_images": torch.int64, "usable": torch.bool}
#: How many blocks may wait for the disk before the pass waits too.
_BACKLOG = 16


@dataclass(frozen=True)
class Place:
    """Where a signal's files lie, and which blocks are written there."""

    folder: Path
    #: Blocks that have no room in memory.
    spills: bool = True
    #: The other blocks too, so that a later run finds them.
    durable: bool = True


def row_bytes(sample: Tensor) -> int:
    """What the cache takes for each image, of a signal whose rows are like `sample` [1, …]."""
    return sample.nbytes + sum(dtype.itemsize for dtype in ABOUT.values())


def leave_reserve(homes: Iterable[Path]) -> None:
    """The rows that a stopped run left in these folders may have filled the disk, so that not even a ledger fits."""
    for home in homes:
        delete_until(home.glob(FOLDER_PREFIX + "[0-9a-f]" * 32), LEAST_RESERVE // 2 - free_bytes(home))


class Resident:
    """One signal's rows as one matrix. Blocks lie in the order of `slots`, as far as there is room."""

    def __init__(self, name: str, sample: Tensor, slots: dict[int, slice]) -> None:
        self.row_bytes = row_bytes(sample)
        self.columns = {key: sample.new_empty(0, dtype=dtype) for key, dtype in ABOUT.items()}
        self.columns[name] = sample.new_empty(0, *sample.shape[1:])
        self.capacity = 0
        self.held: set[int] = set()
        #: How many of the first blocks are all held.
        self.leading = 0
        self._slots = slots
        self._order = list(slots)

    def grow(self, rows: int) -> None:
        for key, old in self.columns.items():
            self.columns[key] = old.new_empty(self.capacity + rows, *old.shape[1:])
            self.columns[key][: self.capacity] = old
        self.capacity += rows

    def put(self, block: int, rows: Tensors) -> None:
        slot = self._slots.get(block)
        if slot is None or slot.stop > self.capacity:
            return
        for key, column in self.columns.items():
            column[slot] = rows[key]
        self.held.add(block)
        while self.leading < len(self._order) and self._order[self.leading] in self.held:
            self.leading += 1

    def get(self, first: int, last: int) -> Tensors:
        """The rows from one block to another, without a copy."""
        rows = slice(self._slots[first].start, self._slots[last].stop)
        return {key: column[rows] for key, column in self.columns.items()}


class RowCache:
    """A thread of its own waits for the device and the disk, so the pass waits for neither."""

    def __init__(self, device: torch.device) -> None:
        #: The signals that are kept.
        self.places: dict[str, Place] = {}
        #: No file is written that would leave less of its disk free.
        self.reserve = LEAST_RESERVE
        #: This rank's blocks. Only they are held in memory.
        self.own_blocks: Sequence[int] | None = None
        self._device = device
        self._room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else MEMORY_BYTES
        self._slots: dict[int, slice] = {}
        self._own_rows = 0
        self._resident: dict[str, Resident] = {}
        self._damaged: set[tuple[str, int]] = set()
        self._writer: ThreadPoolExecutor | None = None
        self._writes: deque[Future[None]] = deque()
        self._disk_failed = False
        self._has_warned = False

    def own(self, blocks: Sequence[int], counts: Sequence[int]) -> None:
        """Say which blocks this rank reads in every round, and how many images each has."""
        edges = list(accumulate(counts, initial=0))
        self.own_blocks = blocks
        self._slots = {block: slice(*ends) for block, ends in zip(blocks, pairwise(edges), strict=True)}
        self._own_rows = edges[-1]
        self._resident = {}

    def hold(self, samples: Tensors, others: Collection[str] = ()) -> None:
        """Share the free memory among these signals, given by a row of each. `others` keep what they have."""
        self._resident = {name: held for name, held in self._resident.items() if name in samples or name in others}
        for name in samples.keys() - self._resident.keys():
            self._resident[name] = Resident(name, samples[name], self._slots)
        free = self._room - sum(held.capacity * held.row_bytes for held in self._resident.values())
        # The fullest come first, so that what they cannot use goes to the rest.
        growing = sorted((self._resident[name] for name in samples), key=lambda held: -held.capacity)
        for place, held in enumerate(growing):
            rows = min(self._own_rows - held.capacity, free // sum(rest.row_bytes for rest in growing[place:]))
            if rows > 0:
                held.grow(rows)
                free -= rows * held.row_bytes

    def leading(self, names: Collection[str]) -> tuple[int, Tensors]:
        """How many of the rank's first blocks have all these signals in memory, and their rows."""
        count = min((self._resident[name].leading if name in self._resident else 0 for name in names), default=0)
        if not count or self.own_blocks is None:
            return 0, {}
        ends = self.own_blocks[0], self.own_blocks[count - 1]
        return count, merged([self._resident[name].get(*ends) for name in names])

    def found(self, blocks: Sequence[int]) -> set[str]:
        """The signals that seem to be at hand for all these blocks. A file is only checked when it is read."""
        return {name for name in self.places if all(self._has(name, block) for block in blocks)}

    def get(self, name: str, blocks: Sequence[int]) -> Tensors | None:
        """The blocks' rows, one after another. None if a file turns out to be damaged, which `found` then knows."""
        if self._lie_together(name, blocks):
            return self._resident[name].get(blocks[0], blocks[-1])
        pieces = []
        for block in blocks:
            if (rows := self._block(name, block)) is None:
                self._damaged.add((name, block))
                return None
            pieces.append(rows)
        return joined(pieces)

    def put(self, name: str, block: int, rows: Tensors) -> None:
        if name in self._resident:
            self._resident[name].put(block, rows)
        place = self.places[name]
        is_wanted = place.durable if self._is_held(name, block) else place.spills
        if is_wanted and not self._disk_failed:
            self._writer = self._writer or ThreadPoolExecutor(1)
            self._writes.append(self._writer.submit(self._write, name, block, rows))
            self._wait(_BACKLOG)

    def stop_writing(self) -> None:
        self._disk_failed = True

    def flush(self) -> None:
        self._wait(0)
        if self._writer is not None:
            self._writer.shutdown()  # The next round may fork workers, and a live thread would make that unsafe.
            self._writer = None

    def _is_held(self, name: str, block: int) -> bool:
        return name in self._resident and block in self._resident[name].held

    def _has(self, name: str, block: int) -> bool:
        return self._is_held(name, block) or ((name, block) not in self._damaged and self._file(name, block).exists())

    def _lie_together(self, name: str, blocks: Sequence[int]) -> bool:
        if not all(self._is_held(name, block) for block in blocks):
            return False
        return all(self._slots[first].stop == self._slots[second].start for first, second in pairwise(blocks))

    def _block(self, name: str, block: int) -> Tensors | None:
        """What is read from a file stays in memory if there is room."""
        if self._is_held(name, block):
            return self._resident[name].get(block, block)
        if (rows := read_checked(self._file(name, block))) is None:
            return None
        rows = {key: column.to(self._device) for key, column in rows.items()}
        if name in self._resident:
            self._resident[name].put(block, rows)
        return rows

    def _write(self, name: str, block: int, rows: Tensors) -> None:
        """The rows can be computed again, so nothing that goes wrong here stops a release."""
        file = self._file(name, block)
        try:
            if free_bytes(file) - sum(column.nbytes for column in rows.values()) < self.reserve:
                self._warn("the rest of its space is left to the release")
            elif not self._disk_failed:
                write_checked(file, rows)
                self._damaged.discard((name, block))
        except OSError as error:
            self.stop_writing()
            self._warn(str(error))
            # A quota shows only now, and the reserve has to be given back.
            delete_until((place.folder for place in self.places.values()), self.reserve)

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            logger.warning("The disk takes no more features (%s), so some may be computed again.", cause)
        self._has_warned = True

    def _wait(self, left: int) -> None:
        if len(self._writes) > left:
            with phase("writing"):
                while len(self._writes) > left:
                    self._writes.popleft().result()

    def _file(self, name: str, block: int) -> Path:
        return self.places[name].folder / f"{block}.safetensors"


def joined(pieces: Sequence[Tensors]) -> Tensors:
    """The same columns of different rows."""
    return pieces[0] if len(pieces) == 1 else {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}


def merged(parts: Sequence[Tensors]) -> Tensors:
    """Different signals of the same rows. A row is usable if it is in each."""
    rows: Tensors = {}
    for part in parts:
        rows |= part | {"usable": rows["usable"] & part["usable"] if rows else part["usable"]}
    return rows

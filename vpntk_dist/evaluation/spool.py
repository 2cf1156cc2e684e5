"""Images kept in a nameless temporary file, so that a set of any size takes the memory of one batch."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import torch
from torch import Tensor

from vpntk_dist.evaluation.image_sets import Rows, joined, pixel_batches
from vpntk_shards import ShardSet


class Spool:
    """Indexed like a uint8 tensor [n, size, size, 3], by a tensor of row numbers."""

    def __init__(self, shards: ShardSet, size: int, file: IO[bytes]) -> None:
        self._file, self._size = file, size

        def written() -> Iterator[Rows]:
            for rows in pixel_batches(shards, size):
                file.write(rows.values.numpy().tobytes())
                yield rows._replace(values=rows.places)

        _, self.labels, self.places = joined(written(), shards.manifest.count)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> Tensor:
        length, data = 3 * self._size**2, bytearray()
        for row in rows.tolist():
            self._file.seek(row * length)
            data += self._file.read(length)
        return torch.frombuffer(data, dtype=torch.uint8).view(-1, self._size, self._size, 3)


Images = Tensor | Spool


@contextmanager
def spooled(shards: ShardSet, size: int) -> Iterator[Spool]:
    with tempfile.TemporaryFile() as file:
        yield Spool(shards, size, file)


def batches(images: Images, size: int) -> Iterator[Tensor]:
    return (images[rows] for rows in torch.arange(len(images)).split(size))

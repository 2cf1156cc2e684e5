"""Blocks of shards to pixels, in worker processes."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from vpntk_dist.common.tensors import Tensors
from vpntk_shards import ShardError, ShardSet, decode_square


def default_workers(device: torch.device) -> int:
    """A GPU needs nearly every core to feed it. On a CPU, the extractor needs them."""
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(0, min(cores - 1, 16)) if device.type == "cuda" else cores // 8


def decode_blocks(shards: ShardSet, blocks: Sequence[int], size: int, workers: int, pin: bool) -> Iterator[Tensors]:
    """Each block in turn, as `canvas` and `sides` (see `vpntk_kernels.stretch`), `labels` and `person_images`.

    An unreadable image has side 0. Small images are enlarged later, on the device, which spares the CPUs.
    """
    workers = min(workers, len(blocks))
    for block in DataLoader(_Blocks(shards, size), None, sampler=blocks, num_workers=workers, pin_memory=pin):
        if isinstance(block, ShardError):
            raise block
        yield block


class _Blocks(Dataset):
    def __init__(self, shards: ShardSet, size: int) -> None:
        self.shards, self.size = shards, size

    def __getitem__(self, block: int) -> Tensors | ShardError:
        try:
            samples = self.shards.read(block)
        except ShardError as error:  # If it were raised, the loader would put a traceback into its message.
            return error
        canvas = np.zeros((len(samples), self.size, self.size, 3), np.uint8)
        sides = np.zeros(len(samples), np.int32)
        for row, sample in enumerate(samples):
            if (pixels := decode_square(sample.data, self.size)) is not None:
                side = sides[row] = len(pixels)
                canvas[row, :side, :side] = pixels
        return {
            "canvas": torch.from_numpy(canvas),
            "sides": torch.from_numpy(sides),
            "labels": torch.tensor([sample.label for sample in samples], dtype=torch.int64),
            "person_images": torch.tensor([sample.person_images or 1 for sample in samples], dtype=torch.int64),
        }

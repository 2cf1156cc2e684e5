"""How many decoded images a second can cross from the workers to the main process, however many workers there are.

python benchmarks/scale_decoding.py [--size 256] [--workers 2]

Decoding is replaced by a ready picture, so that only the crossing is timed. The peer is PyTorch's `DataLoader`.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from vpntk_dist.engine.releasing import decoding
from vpntk_shards import open_shards, write_shards

ROWS = 256


def ready(shards: object, block: int, canvas: np.ndarray) -> dict[str, np.ndarray]:
    canvas[:] = block
    return {"sides": np.zeros(ROWS, np.int32)}


class Blocks(Dataset):
    def __init__(self, size: int) -> None:
        self.size = size

    def __getitem__(self, block: int) -> dict[str, torch.Tensor]:
        canvas = np.empty((ROWS, self.size, self.size, 3), np.uint8)
        return {"sides": torch.from_numpy(ready(None, block, canvas)["sides"]), "canvas": torch.from_numpy(canvas)}


def rates(blocks: Iterable[dict[str, torch.Tensor]], into: torch.Tensor | None) -> dict[str, float]:
    """`into` stands for the pinned buffer, which a `DataLoader` fills on one thread."""
    wall = time.perf_counter()
    main = time.thread_time()
    images = 0
    for block in blocks:
        images += len(block["canvas"] if into is None else into.copy_(block["canvas"]))
    seconds = {"per_s": time.perf_counter() - wall, "per_cpu_s_of_the_one_thread": time.thread_time() - main}
    return {name: round(images / taken) for name, taken in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--blocks", type=int, default=64)
    options = parser.parse_args()
    pin = torch.cuda.is_available()
    order = [0] * options.blocks
    size = options.size
    workers = options.workers
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(decoding, "_decode", ready):
        write_shards([(np.zeros((1, 1, 3), np.uint8), 0)] * ROWS, Path(folder), ["a"])
        ours = rates(decoding.decode_blocks(open_shards(folder), order, size, workers, pin), None)
    buffer = torch.zeros(ROWS, size, size, 3, dtype=torch.uint8, pin_memory=pin)
    theirs = rates(DataLoader(Blocks(size), None, sampler=order, num_workers=workers), buffer)
    print(json.dumps({"vpntk": ours, "DataLoader": theirs}))


if __name__ == "__main__":
    main()

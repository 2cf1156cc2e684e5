"""The peak memory of `evaluate` on made-up sets of growing size: python benchmarks/scale_evaluate.py 16000 160000

The classifier takes ten steps, since its memory does not depend on their number.
"""

import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from vpntk_shards import write_shards


def peak(train: Path, test: Path) -> float:
    """In GB."""
    from vpntk_dist import evaluate
    from vpntk_dist.evaluation import cnn

    cnn.STEPS = 10
    evaluate(train, test=test, size=64, fidelity=0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def made_up(out: Path, count: int) -> Path:
    out.mkdir()
    images = np.random.default_rng(count).integers(0, 256, (count, 8, 8, 3), dtype=np.uint8)
    write_shards(((image, number % 2) for number, image in enumerate(images)), out, ["even", "odd"])
    return out


if __name__ == "__main__":
    for count in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            sets = made_up(Path(scratch) / "train", count), made_up(Path(scratch) / "test", 1000)
            print(f"{count:,} images: {pool.submit(peak, *sets).result():.2f} GB", flush=True)

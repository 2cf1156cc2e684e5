"""Time and memory of the shards package at scale. Each measurement runs in a fresh process.

python benchmarks/scale_shards.py --images FOLDER_OF_JPEGS --scratch FOLDER
"""

import argparse
import hashlib
import json
import math
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from vpntk_shards import Block, Manifest, Shard, decode_square, image_files, open_shards, pack, share_blocks

#: A made-up block has `ROWS` images of about 9 KB, and a shard has `BLOCKS` of them.
ROWS = 256
BLOCKS = 16
BLOCK_SIZE = ROWS * 9000
IMAGES_OF_A_PERSON = 16


@contextmanager
def measured(name: str) -> Iterator[None]:
    wall = time.perf_counter()
    cpu = time.process_time()
    yield
    seconds = {"wall_s": round(time.perf_counter() - wall, 3), "cpu_s": round(time.process_time() - cpu, 3)}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(json.dumps({"step": name, **seconds, "peak_mib": peak}), flush=True)


def link_images(images: Path, count: int, folder: Path) -> None:
    """Two class folders of links, which go round the images as often as needed."""
    files = image_files(images.resolve())
    for name in "ab":
        (folder / "source" / name).mkdir(parents=True)
    for number in range(count):
        (folder / "source" / "ab"[number % 2] / f"{number:07d}.jpg").symlink_to(files[number % len(files)])


def time_pack(count: int, folder: Path) -> None:
    with measured(f"pack {count}"):
        pack(folder / "source", folder / "shards", keep_links=True)
    shards = open_shards(folder / "shards")
    blocks = range(min(20, len(shards.blocks)))
    with measured(f"read {sum(shards.blocks[block].count for block in blocks)}"):
        samples = [sample for block in blocks for sample in shards.read(block)]
    with measured(f"decode {len(samples)} to 64 px"):
        for sample in samples:
            decode_square(sample.data, 64)


def make_up_manifest(count: int, persons: bool, folder: Path) -> None:
    """The shards are sparse files of the right size."""
    shards = []
    for number in range(math.ceil(count / (ROWS * BLOCKS))):
        digests = [hashlib.sha256(b"%d %d" % (number, block)).hexdigest() for block in range(BLOCKS)]
        blocks = tuple(Block(at * BLOCK_SIZE, BLOCK_SIZE, ROWS, digest) for at, digest in enumerate(digests))
        shards.append(Shard(f"shard-{number:06d}.tar", BLOCKS * BLOCK_SIZE, blocks))
        with (folder / shards[-1].name).open("wb") as file:
            file.truncate(shards[-1].size)
    total = ROWS * BLOCKS * len(shards)
    manifest = Manifest(classes=("a", "b"), count=total, shards=tuple(shards))
    if persons:
        manifest = replace(manifest, persons=total // IMAGES_OF_A_PERSON)
        manifest = manifest.with_person_images(np.full(total, IMAGES_OF_A_PERSON, np.uint32), folder)
    manifest.save(folder)
    size = (folder / "manifest.json").stat().st_size
    print(json.dumps({"images": total, "persons": persons, "bytes": size}), flush=True)


def time_manifest(folder: Path) -> None:
    with measured("open"):
        shards = open_shards(folder)
    with measured("share among 64 ranks"):
        share_blocks(shards, 64)


def in_fresh_process(function: Callable[..., None], *arguments: object) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(function, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--scratch", type=Path, required=True, help="needs room for the largest packing")
    parser.add_argument("--counts", type=int, nargs="*", default=[20_000, 200_000])
    parser.add_argument("--manifest-count", type=int, default=200_000_000)
    options = parser.parse_args()
    for persons in (False, True):
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            in_fresh_process(make_up_manifest, options.manifest_count, persons, Path(folder))
            in_fresh_process(time_manifest, Path(folder))
    for count in options.counts:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            in_fresh_process(link_images, options.images, count, Path(folder))
            in_fresh_process(time_pack, count, Path(folder))


if __name__ == "__main__":
    main()

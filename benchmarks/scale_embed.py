"""The whole `vpntk embed` command's time and peak memory, start-up included, as the number of images grows.

python benchmarks/scale_embed.py --images FOLDER_OF_JPEGS --scratch FOLDER -- --preset paper --size 256
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scale_shards import link_images

from vpntk_shards import pack


def measure(images: Path, count: int, folder: Path, flags: list[str]) -> dict[str, float]:
    link_images(images, count, folder)
    pack(folder / "source", folder / "shards", classes=["a", "b"], keep_links=True)
    words = ["embed", folder / "shards", "--out", folder / "release", "--epsilon", "1", "--delta", "1e-7", *flags]
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "vpntk_dist", *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("embed failed")
    seconds = {"wall_s": time.perf_counter() - start, "cpu_s": usage.ru_utime + usage.ru_stime}
    return {**seconds, "peak_mib": usage.ru_maxrss / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--scratch", type=Path, required=True, help="needs room for the largest packing")
    parser.add_argument("--counts", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("flags", nargs="*", help="for embed")
    options = parser.parse_args()
    rows = []
    for count in options.counts:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            rows.append(measure(options.images, count, Path(folder), options.flags))
        print(json.dumps({"images": count, **rows[-1]}), flush=True)
    print(json.dumps({"last over first": {name: rows[-1][name] / rows[0][name] for name in rows[0]}}))


if __name__ == "__main__":
    main()

"""Time and peak memory of the `images` preset's commands with many classes, and of `sample` as its count grows.

python benchmarks/scale_classes.py --classes 1000
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from vpntk_shards import write_shards


def measure(name: str, folder: Path, *words: object) -> None:
    command = [sys.executable, "-m", "vpntk_dist", *map(str, words), "--out", folder / name]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"XDG_STATE_HOME": str(folder)})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words[0]} failed")
    written = sum(file.stat().st_size for file in (folder / name).rglob("*"))
    figures = {"cpu_s": usage.ru_utime + usage.ru_stime, "peak_mib": usage.ru_maxrss / 1024, "mb": written / 1e6}
    print(json.dumps({name: figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--images", type=int, default=5000, help="made up, at 32 px")
    parser.add_argument("--counts", type=int, nargs="+", default=[2000, 20_000])
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    images = ((rng.integers(256, size=(32, 32, 3), dtype=np.uint8), n % options.classes) for n in range(options.images))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "shards").mkdir()
        write_shards(images, folder / "shards", [f"class{n}" for n in range(options.classes)])
        words = "--preset", "images", "--epsilon", 1, "--size", 32, "--classes-are-public"
        measure("release", folder, "embed", folder / "shards", *words)
        measure("model", folder, "fit", folder / "release")
        for count in options.counts:
            measure(f"sample-{count}", folder, "sample", folder / "model", "--count", count)


if __name__ == "__main__":
    main()

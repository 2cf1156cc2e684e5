"""Made-up images from `pack` to `predict` under torchrun. A rank is killed half way through `pack` and `embed`.

    python benchmarks/scale_chain.py --scratch FOLDER [--images 1280000] [--size 8] [--colour]

Each step prints its CPU time, the most memory that one rank held with its workers, and its scratch disk: the most
that lay on disk while it ran, beyond what it left. The status is 1 if a limit is passed, an image is lost, or a step
ended before it could be killed.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import imagecodecs
import numpy as np
import psutil
import pyarrow
import pyarrow.parquet

RANKS = 2
MOST_RANK_GIB = 4
MOST_SCRATCH_KB = 10
CLASSES = ("dark", "light")
BRIGHTER = 64
FILE_IMAGES = 10_000
LOOK_SECONDS = 2
PROGRESS = re.compile(r"(?:pack: image|embed: round) ([\d,]+) of ([\d,]+)")


def make_images(source: Path, count: int, side: int, channels: int) -> None:
    """Parquet files with PNGs of noise, all different, and brighter in the second class."""
    rng = np.random.default_rng(0)
    source.mkdir(parents=True)
    for start in range(0, count, FILE_IMAGES):
        labels = np.arange(start, min(start + FILE_IMAGES, count)) % len(CLASSES)
        noise = rng.integers(256 - BRIGHTER, size=(len(labels), side, side, channels), dtype=np.uint8)
        images = noise + (BRIGHTER * labels).astype(np.uint8)[:, None, None, None]
        columns = {"image": [imagecodecs.png_encode(pixels, level=0) for pixels in images], "label": labels}
        pyarrow.parquet.write_table(pyarrow.table(columns), source / f"train-{start:09d}.parquet")


def sizes(folder: str | Path) -> Iterator[int]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                yield from sizes(entry.path) if entry.is_dir() else [entry.stat().st_blocks * 512]


@dataclass
class Step:
    """One command, watched over all its attempts."""

    work: Path
    words: list[str]
    cpu_s: float = 0
    rank_bytes: int = 0
    disk_bytes: int = 0
    killed_at: str | None = None
    # In the last attempt, by process id.
    rank_cpu_s: dict[int, float] = field(default_factory=dict)

    def attempt(self, kill: bool) -> str | None:
        """What the command printed, or None if it was killed."""
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}"]
        homes = {name: str(self.work / "home") for name in ("TMPDIR", "XDG_CACHE_HOME", "XDG_STATE_HOME")}
        self.rank_cpu_s = {}
        with tempfile.TemporaryFile("w+") as printed:
            process = psutil.Popen(
                [*torchrun, "-m", "vpntk_dist", *self.words, "--json"],
                cwd=self.work,
                env=os.environ | homes,
                stdout=printed,
                stderr=subprocess.PIPE,
                text=True,
            )
            ended = threading.Event()
            watcher = threading.Thread(target=self.watch, args=(process, ended))
            watcher.start()
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if kill and self.killed_at is None and is_half_way(line):
                    self.killed_at = line.strip()
                    process.children()[-1].kill()
            _, status, usage = os.wait4(process.pid, 0)
            ended.set()
            watcher.join()
            self.cpu_s += usage.ru_utime + usage.ru_stime
            self.rank_bytes = max(self.rank_bytes, usage.ru_maxrss * 1024)  # This one misses no short peak.
            if status and not (kill and self.killed_at):
                sys.exit(f"{self.words[0]} failed")
            printed.seek(0)
            return None if status else printed.read()

    def watch(self, torchrun: psutil.Process, ended: threading.Event) -> None:
        while not ended.wait(LOOK_SECONDS):
            self.disk_bytes = max(self.disk_bytes, sum(sizes(self.work)))
            with suppress(psutil.Error):
                for rank in torchrun.children():
                    family = [rank, *rank.children(recursive=True)]
                    self.rank_bytes = max(self.rank_bytes, sum(member.memory_info().rss for member in family))
                    self.rank_cpu_s[rank.pid] = sum(sum(member.cpu_times()[:4]) for member in family)


def is_half_way(line: str) -> bool:
    found = PROGRESS.search(line)
    if found is None:
        return False
    done, total = (int(number.replace(",", "")) for number in found.groups())
    return 2 * done >= total


def run(work: Path, images: int, line: str, *more: object, kill: bool = False) -> tuple[dict, bool]:
    """The command's result, and whether it kept to the limits and was killed as planned."""
    step = Step(work, [*line.split(), *map(str, more)])
    printed = step.attempt(kill) or step.attempt(kill=False)
    left = sum(sizes(work))
    row = {
        "step": step.words[0],
        "killed_at": step.killed_at,
        "cpu_s": round(step.cpu_s),
        "last_attempt_rank_cpu_s": [round(seconds) for seconds in step.rank_cpu_s.values()],
        "rank_gib": round(step.rank_bytes / 2**30, 2),
        "scratch_kb_per_image": round(max(step.disk_bytes - left, 0) / images / 1000, 2),
        "outputs_so_far_kb_per_image": round(left / images / 1000, 2),
    }
    print(json.dumps(row), flush=True)
    is_within_limits = row["rank_gib"] < MOST_RANK_GIB and row["scratch_kb_per_image"] < MOST_SCRATCH_KB
    return json.loads(printed or "{}"), is_within_limits and kill == (step.killed_at is not None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scratch", type=Path, required=True, help="needs about 10 KB an image")
    parser.add_argument("--images", type=int, default=1_280_000)
    parser.add_argument("--size", type=int, default=8, help="the side of the images, and embed's --size")
    parser.add_argument("--colour", action="store_true", help="in place of grey images")
    options = parser.parse_args()
    count = options.images
    grey = [] if options.colour else ["--grey"]
    with tempfile.TemporaryDirectory(dir=options.scratch.resolve()) as folder:
        source = Path(folder, "source")
        work = Path(folder, "work")
        (work / "home").mkdir(parents=True)
        make_images(source, count, options.size, channels=3 if options.colour else 1)
        embed = f"embed shards --out release --preset images --epsilon 1 --delta 1e-8 --size {options.size}"
        steps = [
            run(work, count, f"pack --out shards --classes {','.join(CLASSES)}", source, *grey, kill=True),
            run(work, count, embed, kill=True),
            run(work, count, "fit release --out model --steps 5"),
            run(work, count, "sample model --out synthetic --count 1000"),
            run(work, count, "predict release shards --out labels.csv"),
        ]
        (packed, embedded, *_, predicted), passed = zip(*steps, strict=True)
        with (work / "labels.csv").open() as table:
            rows = sum(1 for _ in table) - 1
    counts = {"packed": packed["count"], "predicted": predicted["count"], "rows": rows}
    print(json.dumps(counts | {"epsilon_spent": embedded["epsilon_spent"], "accuracy": predicted["accuracy"]}))
    return int(not all(passed) or set(counts.values()) != {count})


if __name__ == "__main__":
    sys.exit(main())

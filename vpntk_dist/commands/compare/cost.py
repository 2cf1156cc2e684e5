"""The time and the peak memory of one method."""

import ctypes
import gc
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from vpntk_dist.common.storage import Json, read_json, write_json

KIND = "cost record"
WATCH_SECONDS = 0.02


def read_cost(file: Path) -> Json:
    names = ("seconds", "cpu_seconds", "peak_memory_mb", "peak_gpu_memory_mb")
    saved = read_json(file, KIND, names) if file.exists() else {}
    return {name: saved.get(name, 0.0) for name in names}


@contextmanager
def measured(file: Path, device: torch.device) -> Iterator[None]:
    """Add the block's cost to the record, also if it is interrupted. Memory is the whole process's resident size."""
    gc.collect()
    if sys.platform == "linux":
        with suppress(AttributeError):  # Otherwise glibc keeps what the method before has freed.
            ctypes.CDLL(None).malloc_trim(0)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    cost, process, ended = read_cost(file), psutil.Process(), threading.Event()

    def watch() -> None:
        while True:
            cost["peak_memory_mb"] = max(cost["peak_memory_mb"], process.memory_info().rss / 1e6)
            if ended.wait(WATCH_SECONDS):
                return

    watcher, wall, cpu = threading.Thread(target=watch, daemon=True), time.perf_counter(), sum(process.cpu_times()[:4])
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        cost["seconds"] += time.perf_counter() - wall
        cost["cpu_seconds"] += sum(process.cpu_times()[:4]) - cpu
        if device.type == "cuda":
            cost["peak_gpu_memory_mb"] = max(cost["peak_gpu_memory_mb"], torch.cuda.max_memory_allocated(device) / 1e6)
        write_json(file, KIND, cost)

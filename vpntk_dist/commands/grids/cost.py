"""The time and the memory that a cell takes."""

import ctypes
import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from vpntk_dist.common.storage import Json, read_json, write_json

COST = "cost.json"
_COST_KIND = "cost record"
#: Memory is looked at this often.
_WATCH_SECONDS = 0.02
_OWN_AND_CHILDRENS = slice(4)


def read_cost(file: Path) -> Json:
    names = ("seconds", "cpu_seconds", "peak_memory_mb", "peak_gpu_memory_mb")
    saved = read_json(file, _COST_KIND, names) if file.exists() else {}
    return {name: saved.get(name, 0.0) for name in names}


@contextmanager
def measured(file: Path, device: torch.device) -> Iterator[None]:
    """Add the block's cost to the record, also if it is interrupted. Memory is the whole process's resident size."""
    gc.collect()
    with suppress(AttributeError):  # Otherwise glibc keeps what the method before has freed.
        ctypes.CDLL(None).malloc_trim(0)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    cost = read_cost(file)
    process = psutil.Process()
    ended = threading.Event()

    def watch() -> None:
        while True:
            cost["peak_memory_mb"] = max(cost["peak_memory_mb"], process.memory_info().rss / 1e6)
            if ended.wait(_WATCH_SECONDS):
                return

    watcher = threading.Thread(target=watch, daemon=True)
    wall = time.perf_counter()
    cpu = sum(process.cpu_times()[_OWN_AND_CHILDRENS])
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        cost["seconds"] += time.perf_counter() - wall
        cost["cpu_seconds"] += sum(process.cpu_times()[_OWN_AND_CHILDRENS]) - cpu
        if device.type == "cuda":
            cost["peak_gpu_memory_mb"] = max(cost["peak_gpu_memory_mb"], torch.cuda.max_memory_allocated(device) / 1e6)
        write_json(file, _COST_KIND, cost)

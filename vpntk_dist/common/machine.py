"""What this process runs on, and how much of it it may use."""

import os
import platform
import shutil
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

SHARED_MEMORY = Path("/dev/shm")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    found = {name: str(import_module(name).__version__) for name in ("torch", "triton") if find_spec(name)}
    return {"vpntk": version("vpntk"), "python": platform.python_version(), **found}


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def cores_per_rank() -> int:
    """By affinity, since Slurm, `taskset` and a container's cpuset give a job fewer cores than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_ranks())


def free_shared_memory() -> int:
    """In bytes."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0

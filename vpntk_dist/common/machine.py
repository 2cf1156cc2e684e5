"""What this process may use of its machine."""

import os
import shutil
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def cores_per_rank() -> int:
    """By affinity, since Slurm, `taskset` and a container's cpuset give a job fewer cores than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_ranks())


def free_shared_memory() -> int:
    """In bytes."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0

"""What this process runs on, and how much of it it may use."""

import os
import platform
import re
import shutil
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.launcher import local_ranks

SHARED_MEMORY = Path("/dev/shm")
DEVICE_FILES = Path("/dev")
#: NVIDIA's oldest driver for each major version of CUDA.
LEAST_DRIVER = {"12": 525, "13": 580}


def own_device() -> torch.device:
    """The current GPU, or the CPU if there is none. A GPU that is there but cannot compute is an error."""
    if not torch.cuda.is_available():
        if _has_gpu():
            raise _unusable("CUDA does not start")
        return torch.device("cpu")
    try:
        device = torch.device("cuda", torch.cuda.current_device())
        torch.ones(1, device=device).item()  # A card may be taken, or too old for this build of PyTorch.
    except RuntimeError as error:
        raise _unusable(str(error).partition("\n")[0]) from None
    return device


def _has_gpu() -> bool:
    """PyTorch counts cards without CUDA, but not after a driver's update or in a build for CPUs."""
    if torch.cuda.device_count():
        return True
    is_shown = re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    return bool(is_shown) and any(os.access(file, os.W_OK) for file in DEVICE_FILES.glob("nvidia[0-9]*"))


def _unusable(cause: str) -> UserError:
    if (cuda := torch.version.cuda) is None:
        fix = "This PyTorch is built without CUDA: install a build with it"
    else:
        least = LEAST_DRIVER.get(cuda.partition(".")[0])
        driver = f"NVIDIA driver {least} or later" if least else "an NVIDIA driver that is as new"
        fix = (
            f"This PyTorch is built for CUDA {cuda}, which needs {driver}; nvidia-smi shows yours. Update the driver "
            "and restart, or install a build of PyTorch for your driver and card"
        )
    return UserError(f"There is a GPU, but it cannot be used ({cause}). {fix}. For CPUs, set CUDA_VISIBLE_DEVICES=-1.")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    found = {name: str(import_module(name).__version__) for name in ("torch", "triton") if find_spec(name)}
    return {"vpntk": version("vpntk"), "python": platform.python_version(), **found}


def cores_per_rank() -> int:
    """By affinity, since Slurm, `taskset` and a container's cpuset give a job fewer cores than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_ranks())


def free_shared_memory() -> int:
    """In bytes."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0

"""Tuning's choices on disk: a small JSON file for each call, device and version of the code. Losing one costs time."""

import functools
import hashlib
import json
import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import platformdirs
import torch

from vpntk_kernels.dispatch import Call, Choice
from vpntk_kernels.tiles import ALTERNATIVES, SHIPPED, Tile


def read(call: Call, device: torch.device) -> Choice | None:
    """None for a file that is missing, damaged or half written, or that names what tuning would never choose."""
    try:
        saved = json.loads(_path(call, device).read_text())
        choice = Choice(saved["way"], {kind: Tile(*tile) for kind, tile in saved["tiling"].items()})
        known = all(tile in (*SHIPPED, *ALTERNATIVES[kind.split()[0]]) for kind, tile in choice.tiling.items())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return choice if known and choice.way in ("triton", "torch", "compiled") else None


def write(call: Call, device: torch.device, choice: Choice) -> None:
    path = _path(call, device)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"call": str(call), "way": choice.way, "tiling": choice.tiling}))


def _path(call: Call, device: torch.device) -> Path:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device), version("triton")
    else:
        hardware = platform.machine(), f"{torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()}"
    key = repr((call, hardware, torch.__version__, _sources()))
    return platformdirs.user_cache_path("vpntk") / "tuning" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


@functools.cache
def _sources() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

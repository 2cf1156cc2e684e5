"""Working files that can be computed again: private, checksummed, and never in the way of a paid release."""

import logging
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from vpntk_dist.common.tensors import Tensors

logger = logging.getLogger("vpntk")
_CHECKSUM = "checksum"
_PRIVATE_FOLDER = 0o700
_PRIVATE_FILE = 0o600


def make_private(folder: Path) -> None:
    """Make a folder, and those above it that are missing, for this user alone."""
    if not folder.parent.exists():
        make_private(folder.parent)
    folder.mkdir(_PRIVATE_FOLDER, exist_ok=True)


def write_checked(path: Path, tensors: Tensors) -> None:
    """It is not synced: if a power cut spoils it, its checksum says so."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    data = save(tensors | {_CHECKSUM: _checksum(path, tensors)})
    make_private(path.parent)
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, _PRIVATE_FILE)) as file:
            file.write(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_checked(path: Path) -> Tensors | None:
    """None if the file is gone, or is not what `write_checked` wrote under this name."""
    with suppress(SafetensorError, OSError):
        tensors = load_file(path)
        stored = tensors.pop(_CHECKSUM, None)
        if stored is None:
            return None
        if stored.tolist() == _checksum(path, tensors).tolist():
            return tensors
    if path.exists():
        logger.warning("%s is damaged. What it held is computed again.", path)
    return None


def free_bytes(path: Path) -> int:
    """On the disk where `path` is, or would be."""
    return shutil.disk_usage(next(place for place in (path, *path.resolve().parents) if place.exists())).free


def delete_until(folders: Iterable[Path], wanted: int) -> None:
    """Delete files of these folders, until they add up to `wanted` bytes."""
    for file in (file for folder in folders for file in folder.glob("*")):
        if wanted <= 0:
            return
        with suppress(OSError):
            size = file.stat().st_size
            file.unlink()
            wanted -= size


def _checksum(path: Path, tensors: Tensors) -> Tensor:
    """It covers the file's name and its folder's too, so that no file can stand in for another."""
    value = zlib.crc32(f"{path.parent.name}/{path.name}".encode())
    for name, tensor in sorted(tensors.items()):
        value = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), value)
        value = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, value)
    return torch.tensor([value])

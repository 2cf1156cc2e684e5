"""The choice between a Triton kernel and its twin, and the checks that every sum makes of its arguments."""

import functools
import importlib
import importlib.util
import logging
import os
import shutil
import sysconfig
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

logger = logging.getLogger("vpntk.kernels")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def uses_triton(backend: str, device: torch.device) -> bool:
    """Whether the kernels run, and not their twins. On a GPU that Triton cannot serve they never do."""
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if backend == "torch" or device.type != "cuda":
        return backend == "triton"
    obstacle = triton_obstacle(device)
    if obstacle is not None:
        _warn_once(obstacle)
    return obstacle is None


def fastest_dtype(backend: str, device: torch.device) -> torch.dtype:
    """The dtype of rows in which `ntk_sums` is fastest. bf16 reaches the tensor cores, and needs no loss scaling."""
    return torch.bfloat16 if device.type != "cpu" and uses_triton(backend, device) else torch.float32


@functools.cache
def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run on this CUDA device, or None if it can. It builds its launcher from C on first use."""
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"this GPU is sm_{major}{minor}, and the kernels need sm_80 or later"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton finds no C compiler (install gcc, or set CC)"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "Triton finds no Python.h (install Python's headers, such as python3-dev)"
    return None


@functools.cache
def _warn_once(obstacle: str) -> None:
    logger.warning("Using the kernels' PyTorch twins, which are slower: %s.", obstacle)


def implementation(name: str, triton: bool) -> ModuleType:
    """The module `<name>.kernel` or `<name>.twin`, which define the same functions."""
    return load(f"{name}.{'kernel' if triton else 'twin'}")


@functools.cache
def load(name: str) -> ModuleType:
    """A module of this package, imported on first use since it may need Triton."""
    try:
        return importlib.import_module(f"vpntk_kernels.{name}")
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ModuleNotFoundError(
            "Triton is not installed: install it, or use backend 'torch'", name="triton"
        ) from None


def check_rows(x: Tensor, labels: Tensor, weights: Tensor, classes: int, *, flat: bool = True) -> None:
    """Check shapes, dtypes and devices. Values are not read, since that would wait for the GPU."""
    if x.dtype not in DTYPES:
        raise ValueError(f"x must be float32, float16 or bfloat16, not {x.dtype}")
    if flat and (x.ndim != 2 or x.shape[1] == 0):
        raise ValueError(f"x must have shape [n, d] with d > 0, not {list(x.shape)}")
    for name, tensor, dtype in (("labels", labels, torch.int64), ("weights", weights, torch.float32)):
        if tensor.shape != x.shape[:1] or tensor.dtype != dtype or tensor.device != x.device:
            raise ValueError(
                f"{name} must be {dtype} of shape [{len(x)}] on {x.device}, "
                f"not {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
            )
    if classes < 1:
        raise ValueError(f"classes must be at least 1, not {classes}")


def no_rows(x: Tensor, classes: int, dim: int) -> Tensor:
    """The sums of an empty batch: zeros that still depend on `x`, so that a backward pass can run."""
    return x.sum(dtype=torch.float32).expand(classes, dim).clone()


def unit_stride(x: Tensor) -> Tensor:
    """`x` [n, d] with adjacent columns. Rows may be any distance apart, so a slice of columns is not copied."""
    return x if x.stride(1) == 1 else x.contiguous()

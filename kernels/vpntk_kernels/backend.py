"""The choice between a Triton kernel and its twin, and the checks that every sum makes of its arguments."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def uses_triton(backend: str, device: torch.device) -> bool:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    return backend == "triton" or (backend == "auto" and device.type == "cuda")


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

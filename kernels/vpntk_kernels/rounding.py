"""What keeps a row's norm within its weight in floating point. `docs/explanation/kernels.md` derives the bounds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

# Sixteen fp32 roundings. No coordinate meets more than eleven between the float64 norm and the accumulator.
SHRINK = 1 - 2.0**-20
# The fused half-precision NTK also adds up to 1,024 squares at a time in fp32.
HALF_SHRINK = 1 - 2.0**-13

# The most rows that the private pass adds up in fp32. The sums of such blocks are added in float64.
BLOCK_ROWS = 256

# Rows beyond these limits add zero. Within them, underflow costs far less than the shrink allows.
SMALLEST_WEIGHT = 2.0**-40
LARGEST_NTK_SQUARE = 2.0**120
SMALLEST_NORM = 2.0**-100
LARGEST_NORM = 2.0**126


def shrunk(weights: Tensor, labels: Tensor, classes: int, usable: Tensor) -> Tensor:
    """The weights less the rounding bound, in float64, and zero for every row that must add nothing."""
    usable = usable & (weights >= SMALLEST_WEIGHT) & (labels >= 0) & (labels < classes)
    return torch.where(usable, weights.double() * SHRINK, 0)


def reciprocal(norms: Tensor) -> Tensor:
    """1 / norms in fp32, and zero where a norm is NaN or out of range."""
    return torch.where(norms.clamp(SMALLEST_NORM, LARGEST_NORM) == norms, norms.reciprocal(), 0).float()


@contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    """Keep autocast, TF32 and oneDNN's bf16 mode from rounding the operands of products and convolutions."""
    backends: Any = torch.backends
    on_gpu = device.type == "cuda"
    settings = (backends.cuda.matmul, backends.cudnn.conv) if on_gpu else (backends.mkldnn.matmul, backends.mkldnn.conv)
    with ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        for setting in settings:
            if setting.fp32_precision not in ("ieee", "none"):
                stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield

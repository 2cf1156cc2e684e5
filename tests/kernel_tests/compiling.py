"""Compile, with no GPU, the kernels that a call would launch on one.

Tensors on the meta device take the GPU's path through the library. Triton then specialises on the very arguments of
each launch (alignment, sizes of 1, absent pointers), under a driver that only names the target.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from kernel_tests.cases import make_op
from vpntk_kernels import launch, residual_sums, stretch

# Op, dtype, n, d, classes, widths, and whether there is a backward pass. These use every shipped tile.
CALLS = (
    ("plain", torch.bfloat16, 16_384, 512, 10, (1024,), False),
    ("plain", torch.bfloat16, 16_384, 12_288, 10, (1024,), True),
    ("residual", torch.float32, 4096, 3969, 10, (), False),
    ("layer_norm", torch.float32, 16_384, 1024, 10, (1024,), False),
    ("moment", torch.float16, 128, 16_384, 2, (), True),
    ("stretch", torch.float16, 256, 256, 1, (), False),
)


@dataclass(frozen=True)
class _Driver:
    capability: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        """Triton keeps compiled kernels by device, so each target gets a number that no real device has."""
        return -self.capability

    def get_current_stream(self, device: int) -> int:
        return 0


@contextmanager
def compiled_for(capability: int) -> Iterator[list[tuple[Any, Any]]]:
    """Yield a list that gains (kernel, binary) for each launch on the meta device."""
    launched = []

    def compile_only(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        assert 0 < programs < 2**31
        launched.append((kernel, kernel.run(*args, grid=(programs,), warmup=True, **constants)))

    with (
        mock.patch.object(driver, "_active", _Driver(capability)),
        mock.patch.object(launch, "run_compiled", compile_only),
    ):
        yield launched


def call(name: str, dtype: torch.dtype, n: int, d: int, classes: int, widths: tuple[int, ...], grad: bool) -> None:
    """One call of an op on the meta device, and with `grad` its backward pass."""
    with torch.device("meta"):
        x = torch.empty(n, d, dtype=dtype, requires_grad=grad)
        labels, weights = torch.empty(n, dtype=torch.int64), torch.empty(n)
        canvas, sides = torch.empty(n, d, d, 3, dtype=torch.uint8), torch.empty(n, dtype=torch.int32)
    if name == "stretch":
        stretch(canvas, sides, dtype, backend="triton")
        return
    if name == "residual":
        residual_sums(x, labels, weights, torch.empty(classes, d, device="meta"), 1.0, backend="triton")
        return
    op = make_op(name, d, "triton", surrogate=4.0, widths=widths)
    sums = op.sums(x, labels, weights, classes=classes)
    if grad:
        torch.autograd.grad(sums, x, torch.empty_like(sums))

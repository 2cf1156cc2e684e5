"""Compile, with no GPU, the kernels that a call would launch on one.

Tensors on the meta device take the GPU's path through the library. Triton then specialises on the very arguments of
each launch (alignment, sizes of 1, absent pointers), under a driver that only names the target.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from vpntk_kernels import Network, launch, layer_positions, layer_statistics, modulus, stretch
from vpntk_kernels.dispatch import Call
from vpntk_kernels.trials.trial import OPERATIONS

_SHALLOW = Call("ntk", torch.bfloat16, 16_384, 512, 10, widths=(1024, 10))
# Between them, these launch every kernel of the sums and use every shipped tile.
CALLS = (
    _SHALLOW,
    replace(_SHALLOW, d=12_288, backward=True, surrogate=4.0),
    replace(_SHALLOW, dtype=torch.float32, d=1024, layer_norm=True),
    Call("moments", torch.float16, 128, 16_384, 2, backward=True),
    Call("residual", torch.float32, 4096, 3969, 10),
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


def launch_on_meta(call: Call) -> None:
    with torch.device("meta"):
        x = torch.empty(call.n, call.d, dtype=call.dtype, requires_grad=call.backward)
        rows = x, torch.empty(call.n, dtype=torch.int64), torch.empty(call.n)
        options: dict[str, Any] = {"classes": call.classes}
        if call.op == "residual":
            options = {"head": torch.empty(call.classes, call.d), "clip": 1.0}
        if call.op == "ntk":
            weights = tuple(torch.empty(q, p) for p, q in itertools.pairwise((call.d, *call.widths)))
            network = Network(weights, tuple(map(torch.empty, call.widths)), call.layer_norm)
            options |= {"network": network, "surrogate": call.surrogate}
    sums = OPERATIONS[call.op][0](*rows, **options, backend="triton")
    if call.backward:
        torch.autograd.grad(sums, x, torch.empty_like(sums))


def pixels_on_meta() -> None:
    with torch.device("meta"):
        canvas, sides = torch.empty(256, 256, 256, 3, dtype=torch.uint8), torch.empty(256, dtype=torch.int32)
    stretch(canvas, sides, torch.float16, backend="triton")
    modulus(torch.empty(256, 6, 16, 16, device="meta"), torch.empty(12, 1, 5, 5, device="meta"), 2, backend="triton")


def layers_on_meta() -> None:
    """A transformer's tokens without the first, and the first and last maps of a ResNet-50."""
    for positions, channels, skipped in (256, 384, 1), (128 * 128, 64, 0), (64, 2048, 0):
        tokens = torch.empty(64, skipped + positions, channels, device="meta", dtype=torch.bfloat16, requires_grad=True)
        rows = layer_statistics(tokens[:, skipped:].mT[..., None], standardise=bool(skipped), backend="triton")
        torch.autograd.grad(rows, tokens, torch.empty_like(rows))
        if skipped:
            rows = layer_positions(tokens[:, skipped:].mT[..., None], dtype=torch.bfloat16, backend="triton")
            torch.autograd.grad(rows, tokens, torch.empty_like(rows))

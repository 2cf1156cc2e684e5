"""Where and how a feature map runs."""

from dataclasses import dataclass

import torch

from vpntk_dist.common.errors import require_choice

BACKENDS = ("auto", "triton", "torch")
PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Compute:
    """None of it changes the map beyond rounding."""

    device: torch.device
    backend: str = "auto"
    #: The extractor's. `auto` is the first of `dtypes` that is accurate on the probe images.
    precision: str = "auto"
    #: Whether gradients will pass through the extractor.
    training: bool = False
    #: Whether they only steer a sample, so that a CPU with bf16 instructions may use those.
    rough: bool = False

    def __post_init__(self) -> None:
        require_choice("--backend", self.backend, BACKENDS)
        require_choice("--precision", self.precision, ("auto", *PRECISIONS))

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """What the extractor may run in, the best first. Features need fp16's digits, and gradients bf16's range."""
        if self.precision != "auto":
            return (PRECISIONS[self.precision],)
        if self.device.type == "cpu":
            is_quicker = self.rough and torch.cpu._is_avx512_bf16_supported()
            return (torch.bfloat16, torch.float32) if is_quicker else (torch.float32,)
        halves = [torch.float16, torch.bfloat16] if has_bf16(self.device) else [torch.float16]
        return (*(reversed(halves) if self.training else halves), torch.float32)

    @property
    def dtype(self) -> torch.dtype:
        """The first choice. The extractor's own `dtype` is the one in use."""
        return self.dtypes[0]


def has_bf16(device: torch.device) -> bool:
    """Cards before Ampere only emulate it."""
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)

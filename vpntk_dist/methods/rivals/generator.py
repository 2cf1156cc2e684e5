"""The small conditional generator that DP-Sinkhorn, G-PATE and DataLens train."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LATENT, WIDTH = 8, 64


def half_side(size: int) -> int:
    """Noise and time grow with the number of pixels, so images above 16 px are drawn smaller and enlarged."""
    return max(4, min(size, max(16, min(size // 2, 32))))


def signed(pixels: Tensor) -> Tensor:
    return pixels / 127.5 - 1


class Generator(nn.Module):
    """A picture for each class, plus what one hidden layer makes of the class and of noise."""

    def __init__(self, classes: int, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape
        self.pictures = nn.Parameter(torch.zeros(classes, shape.numel()))
        self.codes = nn.Parameter(torch.randn(classes, WIDTH) / 2)
        self.hidden, self.out = nn.Linear(LATENT, WIDTH), nn.Linear(WIDTH, shape.numel(), bias=False)

    def forward(self, labels: Tensor, noise: Tensor | None = None) -> Tensor:
        """Flat images [n, pixels], not yet clamped."""
        noise = self.noise(labels) if noise is None else noise
        return self.pictures[labels] + self.out(F.relu(self.hidden(noise) + self.codes[labels])) / WIDTH**0.5

    def noise(self, labels: Tensor) -> Tensor:
        return torch.randn(len(labels), LATENT, device=labels.device)

    def draw(self, labels: Tensor) -> Tensor:
        return self(labels).view(-1, *self.shape)

"""The small conditional generator that DP-Sinkhorn, G-PATE and DataLens train, and the form of rivals' images."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LATENT = 8
WIDTH = 64
MID_GREY = 127.5
#: Images are drawn at no less than the first side, at their own up to the second, and at no more than the third.
LEAST_SIDE = 4
WHOLE_SIDE = 16
MOST_SIDE = 32


def half_side(size: int) -> int:
    """Noise and time grow with the number of pixels, so images above 16 px are drawn smaller and enlarged."""
    halved = min(max(size // 2, WHOLE_SIDE), MOST_SIDE)
    return max(LEAST_SIDE, min(size, halved))


def signed(pixels: Tensor) -> Tensor:
    """Bytes as values in [−1, 1]."""
    return pixels / MID_GREY - 1


def padded(images: Tensor, count: int) -> Tensor:
    """Filled up with zeros to `count`. In batches of one shape, no image's rounding depends on the others."""
    return torch.cat([images, images.new_zeros(count - len(images), *images.shape[1:])])


class Generator(nn.Module):
    """A picture for each class, plus what one hidden layer makes of the class and of noise."""

    def __init__(self, classes: int, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape
        self.pictures = nn.Parameter(torch.zeros(classes, shape.numel()))
        self.codes = nn.Parameter(torch.randn(classes, WIDTH) / 2)
        self.hidden = nn.Linear(LATENT, WIDTH)
        self.out = nn.Linear(WIDTH, shape.numel(), bias=False)

    def forward(self, labels: Tensor, noise: Tensor | None = None) -> Tensor:
        """Flat images [n, pixels], not yet clamped."""
        noise = self.noise(labels) if noise is None else noise
        return self.pictures[labels] + self.out(F.relu(self.hidden(noise) + self.codes[labels])) / WIDTH**0.5

    def noise(self, labels: Tensor) -> Tensor:
        return torch.randn(len(labels), LATENT, device=labels.device)

    def draw(self, labels: Tensor) -> Tensor:
        return self(labels).view(-1, *self.shape)

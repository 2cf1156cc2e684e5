"""Stored images to tensors, exactly as `embed` sees them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vpntk_kernels import stretch
from vpntk_shards import decode_square


def decode_images(stored: Sequence[bytes | None], size: int, device: torch.device) -> tuple[Tensor, list[bool]]:
    """Images [n, 3, size, size] in [0, 1], and whether each could be read."""
    canvas, sides = torch.zeros(len(stored), size, size, 3, dtype=torch.uint8), [0] * len(stored)
    for row, data in enumerate(stored):
        if data and (pixels := decode_square(data, size)) is not None:
            side = sides[row] = len(pixels)
            canvas[row, :side, :side] = torch.from_numpy(pixels)
    images = stretch(canvas.to(device), torch.tensor(sides, dtype=torch.int32).to(device), torch.float32)
    return images, [side > 0 for side in sides]

"""Noise that depends on a row's number and not on which rank or micro-batch holds the row."""

import torch
from torch import Tensor

from vpntk_dist.common import seeds

CHUNK = 64


def noise_rows(rows: range, width: int, device: torch.device, *key: object) -> Tensor:
    """Those rows of an endless standard normal matrix that is named by `key`."""
    first = rows.start // CHUNK
    chunks = [
        torch.randn(CHUNK, width, device=device, generator=torch.Generator(device).manual_seed(seeds.derive(*key, i)))
        for i in range(first, -(-rows.stop // CHUNK))
    ]
    return torch.cat(chunks)[rows.start - first * CHUNK :][: len(rows)]


def split(count: int, pieces: int) -> list[range]:
    return [range(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]

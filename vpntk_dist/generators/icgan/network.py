"""BigGAN's generator, for inference only. Attribute names are those of the checkpoint's keys.

The latent is cut into equal chunks. The first becomes a 4 × 4 map. Each later one joins the embedding (class, then
instance) to steer the normalisations of one block, which doubles the side.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

_FIRST_SIDE = 4
_NORM_EPS = 1e-5


@dataclass(frozen=True)
class Architecture:
    """The sizes that differ between checkpoints."""

    classes: int
    class_dim: int
    #: The length of an instance's features, and of their projection.
    feature_dim: int
    instance_dim: int
    #: The length of one chunk of the latent.
    chunk: int
    #: Channels of the 4 × 4 map, then of each block's output.
    widths: tuple[int, ...]
    #: The blocks that self-attention follows.
    attention: frozenset[int]


class BigGAN(nn.Module):
    """Maps a latent `[n, latent_dim]` and an embedding `[n, embedding_dim]` to images in [-1, 1]."""

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.latent_dim = sizes.chunk * len(sizes.widths)
        self.embedding_dim = sizes.class_dim + sizes.instance_dim
        self.shared = nn.Embedding(sizes.classes, sizes.class_dim)
        self.shared_feat = nn.Linear(sizes.feature_dim, sizes.instance_dim)
        self.linear = nn.Linear(sizes.chunk, sizes.widths[0] * _FIRST_SIDE**2)
        self.blocks = nn.ModuleList(
            _Stage(inputs, outputs, self.embedding_dim + sizes.chunk, index in sizes.attention)
            for index, (inputs, outputs) in enumerate(pairwise(sizes.widths))
        )
        last = sizes.widths[-1]
        self.output_layer = nn.Sequential(_OutputNorm(last), nn.ReLU(), nn.Conv2d(last, 3, 3, padding=1))

    def embed(self, labels: Tensor, features: Tensor) -> Tensor:
        """The embedding of each label with its instance's features."""
        return torch.cat([self.shared(labels), self.shared_feat(features)], dim=1)

    def forward(self, latent: Tensor, embedding: Tensor) -> Tensor:
        first, *chunks = latent.split(self.linear.in_features, dim=1)
        maps = self.linear(first).unflatten(1, (-1, _FIRST_SIDE, _FIRST_SIDE))
        for stage, chunk in zip(self.blocks, chunks, strict=True):
            maps = stage(maps, torch.cat([embedding, chunk], dim=1))
        return self.output_layer(maps).tanh()


class _Stage(nn.ModuleList):
    def __init__(self, inputs: int, outputs: int, condition_dim: int, attention: bool) -> None:
        super().__init__([_UpBlock(inputs, outputs, condition_dim)])
        if attention:
            self.append(_SelfAttention(outputs))

    def forward(self, maps: Tensor, condition: Tensor) -> Tensor:
        maps = self[0](maps, condition)
        return self[1](maps) if len(self) > 1 else maps


class _UpBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, condition_dim: int) -> None:
        super().__init__()
        self.bn1 = _SteeredNorm(inputs, condition_dim)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.bn2 = _SteeredNorm(outputs, condition_dim)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.conv_sc = nn.Conv2d(inputs, outputs, 1)

    def forward(self, maps: Tensor, condition: Tensor) -> Tensor:
        inner = self.conv1(functional.interpolate(self.bn1(maps, condition).relu(), scale_factor=2))
        # A 1 × 1 convolution commutes with repeating pixels, and costs a quarter as much before it.
        shortcut = functional.interpolate(self.conv_sc(maps), scale_factor=2)
        return shortcut + self.conv2(self.bn2(inner, condition).relu())


class _SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.theta = nn.Conv2d(width, width // 8, 1, bias=False)
        self.phi = nn.Conv2d(width, width // 8, 1, bias=False)
        self.g = nn.Conv2d(width, width // 2, 1, bias=False)
        self.o = nn.Conv2d(width // 2, width, 1, bias=False)
        self.gamma = nn.Parameter(torch.empty(()))

    def forward(self, maps: Tensor) -> Tensor:
        query = self.theta(maps).flatten(2).mT
        key = functional.max_pool2d(self.phi(maps), 2).flatten(2).mT
        value = functional.max_pool2d(self.g(maps), 2).flatten(2).mT
        attended = functional.scaled_dot_product_attention(query, key, value, scale=1.0)
        return maps + self.gamma * self.o(attended.mT.unflatten(2, maps.shape[2:]))


class _StoredNorm(nn.Module):
    """Batch normalisation that always uses its stored statistics, so that no image depends on another."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stored_mean = nn.Buffer(torch.empty(width))
        self.stored_var = nn.Buffer(torch.empty(width))

    def normalise(self, maps: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        """`gain` and `bias` are `[width]` or `[n, width]`."""
        scale = gain * (self.stored_var + _NORM_EPS).rsqrt()
        return torch.addcmul((bias - scale * self.stored_mean)[..., None, None], maps, scale[..., None, None])


class _SteeredNorm(_StoredNorm):
    def __init__(self, width: int, condition_dim: int) -> None:
        super().__init__(width)
        self.gain = nn.Linear(condition_dim, width, bias=False)
        self.bias = nn.Linear(condition_dim, width, bias=False)

    def forward(self, maps: Tensor, condition: Tensor) -> Tensor:
        return self.normalise(maps, 1 + self.gain(condition), self.bias(condition))


class _OutputNorm(_StoredNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.gain = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width))

    def forward(self, maps: Tensor) -> Tensor:
        return self.normalise(maps, self.gain, self.bias)

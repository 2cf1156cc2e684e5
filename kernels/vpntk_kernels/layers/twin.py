"""A layer's statistics in PyTorch. A few images at a time are widened to fp32, so that they stay in a CPU's cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_kernels.rounding import SHRINK

#: Added to a position's variance when it is standardised.
EPS = 1e-5
#: Added to each channel's variance, unless the caller names another.
LEAST_VARIANCE = 1e-6
CPU_CHUNK_ELEMENTS = 2**17
GPU_CHUNK_ELEMENTS = 2**24


def forward(tokens: Tensor, standardise: bool, least_variance: float) -> tuple[Tensor, Tensor]:
    """`tokens` [n, positions, c] give the rows, and the statistics [n, 2c] that they are scaled from."""
    n, positions, channels = tokens.shape
    means = tokens.new_empty(n, 1, channels, dtype=torch.float32)
    squares = torch.empty_like(means)
    scratch = _scratch(tokens)
    ones = scratch.new_ones(1, positions)
    for part, mean, square in zip(*(t.split(len(scratch)) for t in (tokens, means, squares)), strict=True):
        values = part.float()
        if standardise:
            values = F.layer_norm(values, (channels,), eps=EPS)
        torch.div(ones @ values, positions, out=mean)
        departures = torch.sub(values, mean, out=scratch[: len(part)])
        torch.matmul(ones, departures.mul_(departures), out=square)
    statistics = torch.cat([means[:, 0], (squares[:, 0] / positions + least_variance).sqrt()], 1)
    return _bounded(statistics), statistics


def gradient(grad: Tensor, tokens: Tensor, statistics: Tensor, standardise: bool) -> Tensor:
    """The gradient with respect to `tokens`, from that of the rows."""
    _, positions, channels = tokens.shape
    norms = statistics.norm(dim=1, keepdim=True)
    rows = statistics / norms
    pulls = (grad - rows * (rows * grad).sum(1, keepdim=True)) / (norms * positions)
    means, deviations = statistics[:, None].chunk(2, 2)
    levels, spreads = pulls[:, None].chunk(2, 2)
    out = tokens.new_empty(tokens.shape)
    scratch = _scratch(tokens)
    chunks = (t.split(len(scratch)) for t in (tokens, means, levels, spreads / deviations, out))
    for part, mean, level, slope, result in zip(*chunks, strict=True):
        values = part.float()
        if not standardise:
            torch.addcmul(level, torch.sub(values, mean, out=scratch[: len(part)]), slope, out=result)
            continue
        standard, centre, ratio = torch.native_layer_norm(values, (channels,), None, None, EPS)
        pull = torch.addcmul(level, standard.sub_(mean), slope, out=standard)
        wanted = (True, False, False)
        backward = torch.ops.aten.native_layer_norm_backward
        result.copy_(backward(pull, values, (channels,), centre, ratio, None, None, wanted)[0])
    return out


def closed(tokens: Tensor, standardise: bool, least_variance: float) -> Tensor:
    """The rows as one graph for `torch.compile`."""
    values = F.layer_norm(tokens.float(), tokens.shape[2:], eps=EPS) if standardise else tokens.float()
    variances, means = torch.var_mean(values, 1, correction=0)
    return _bounded(torch.cat([means, (variances + least_variance).sqrt()], 1))


def layer_positions(tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows [n, c, positions] of `layer_positions`. Autograd gives their gradient."""
    standard = F.layer_norm(tokens.float(), tokens.shape[2:], eps=EPS)
    departures = (standard - standard.mean(1, keepdim=True)).mT.contiguous()
    squares = torch.linalg.vector_norm(departures, dim=(1, 2), keepdim=True).square()
    return (departures * (squares + LEAST_VARIANCE * tokens.shape[1:].numel()).rsqrt()).to(dtype)


def _bounded(statistics: Tensor) -> Tensor:
    wide = statistics.double()
    norms = wide.norm(dim=1, keepdim=True)
    return (wide * torch.where(norms.isfinite(), SHRINK / norms, torch.nan)).float()


def _scratch(tokens: Tensor) -> Tensor:
    """fp32 room for as many images as are worked on at once."""
    n, positions, channels = tokens.shape
    elements = CPU_CHUNK_ELEMENTS if tokens.device.type == "cpu" else GPU_CHUNK_ELEMENTS
    images = max(1, min(n, elements // (positions * channels)))
    return tokens.new_empty(images, positions, channels, dtype=torch.float32)

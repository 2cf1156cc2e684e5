"""Trying an extractor on public probe images, so that a budget is never spent on overflow or on random features."""

import logging
from collections.abc import Collection
from contextlib import ExitStack
from copy import deepcopy

import torch
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.compute import PRECISIONS, Compute
from vpntk_dist.engine.extractors import Extractor, load_extractor
from vpntk_dist.engine.resampling import resize
from vpntk_dist.engine.weights import Weights

logger = logging.getLogger("vpntk")
NAMES = {dtype: name for name, dtype in PRECISIONS.items()}
#: The most that a probe's features may differ from those in fp32, as a share of their norm.
TOLERANCE = 0.05
#: Private images may drive activations higher than the probes do, so `auto` wants this factor to spare.
HEADROOM = 8
#: Two runs in one precision differ by no more than this share of the norm, unless the model is random.
REPEAT_TOLERANCE = 1e-3
#: The probes' detail goes down to a grid of 2 to this power.
_OCTAVES = 6
#: The probes but the two blank ones, which rounding moves most, and which no prompt draws.
_NOT_BLANK = slice(-2)


def probe_images(side: int, device: torch.device) -> Tensor:
    """[6, 3, side, side] in [0, 1]: two clouds with a photograph's spectrum, specks, stripes, black and white."""
    octaves = [resize(seeds.uniform((2, 3, 2**k, 2**k), "probe", k), side) for k in range(1, _OCTAVES + 1)]
    clouds = torch.stack(octaves).sum(0) / 4 + 0.5
    specks = resize(seeds.uniform((1, 3, 2**_OCTAVES, 2**_OCTAVES), "probe"), side) > 0
    stripes = (torch.arange(side) // 2 % 2).expand(1, 3, side, side)
    flat = torch.tensor([0, 1]).view(2, 1, 1, 1).expand(2, 3, side, side)
    return torch.cat([part.float() for part in (clouds, specks, stripes, flat)]).clamp(0, 1).to(device)


def accurate_extractor(weights: Weights, side: int, names: Collection[str], compute: Compute) -> Extractor:
    """The extractor in the first of `compute.dtypes` in which its outputs `names` agree with those in fp32."""
    exact = load_extractor(weights, side, compute.device, torch.float32)
    if compute.dtype == torch.float32:
        return exact
    images = probe_images(exact.side, compute.device)
    expected, peak = _with_peak(exact, images, names)
    if compute.training:
        images = images[_NOT_BLANK]
        expected = {name: output[_NOT_BLANK] for name, output in expected.items()}
    for dtype in compute.dtypes:
        if dtype == torch.float32:
            break
        rounded = deepcopy(exact).to(dtype)
        with torch.no_grad():
            error = largest_error(rounded(images, names), expected)
        if not error <= TOLERANCE:
            fault = f"is off by {error:.0%}" if error < torch.inf else "is not finite"
        elif compute.precision == "auto" and peak * HEADROOM > torch.finfo(dtype).max:
            fault = "comes close to overflow"
        else:
            return rounded
        finding = f"In {NAMES[dtype]}, the extractor's output {fault} on public probe images."
        if compute.precision != "auto":
            raise UserError(f"{finding} Leave --precision out, or use --precision fp32.")
        logger.info("%s That precision is not used.", finding)
    return exact


def require_sound(extractor: Extractor, names: Collection[str]) -> None:
    """Refuse an extractor whose output is not a finite function of one image alone."""
    images = probe_images(extractor.side, extractor.mean.device)
    with torch.no_grad():
        first, second = (extractor(images[[0, other]], names) for other in (1, 2))
    if not all(output.isfinite().all() for output in first.values()):
        fault = "are not finite: its weights are damaged, or its checkpoint lacks some"
    elif any(torch.equal(*output) for output in first.values()):
        fault = "are the same for different images"
    elif not largest_error(*({n: t[:1] for n, t in run.items()} for run in (first, second))) <= REPEAT_TOLERANCE:
        fault = "are random, or depend on the other images of a batch"
    else:
        return
    raise UserError(f"On public probe images, the extractor's features {fault}. Choose another --extractor.")


def largest_error(found: Tensors, expected: Tensors) -> float:
    """Over all outputs and images, as a share of the expected norm. It is NaN or infinite if any value is."""
    errors = []
    for name, output in expected.items():
        rows = output.flatten(1).double()
        errors.append((found[name].flatten(1) - rows).norm(dim=1) / rows.norm(dim=1).clamp_min(1e-30))
    return torch.cat(errors).max().item()


@torch.no_grad()
def _with_peak(extractor: Extractor, images: Tensor, names: Collection[str]) -> tuple[Tensors, float]:
    """The outputs, and the largest magnitude that any layer gave on the way."""
    peaks = [images.new_zeros(())]

    def note(module: object, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
            peaks.append(output.abs().max().nan_to_num(0))  # An unused head may be NaN.

    with ExitStack() as hooks:
        for module in extractor.modules():
            hooks.enter_context(module.register_forward_hook(note))
        return extractor(images, names), torch.stack(peaks).max().item()

"""How near a synthetic set stays to the bank of public images that it was made from."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.common.storage import Json
from vpntk_dist.engine.resampling import resize

from .base import BATCH

#: Nearness is measured on so many of a set's first images.
_MEASURED = 256
#: They are compared at no more than this side.
_COMPARED_SIDE = 64
#: From this correlation, one picture is plainly a copy of the other.
_NEAR_COPY = 0.95


def nearness(images: Tensor, bank: Tensor) -> Json:
    """How near images are to a bank. Both are uint8 [n, 1 or 3, s, s], of any sides.

    An image's nearness is the correlation of its brightness with that of the nearest image in the bank, which may be
    mirrored. `within_bank` is the median for the bank's images among themselves: what another such image would get.
    """
    side = min(images.shape[-1], bank.shape[-1], _COMPARED_SIDE)
    images = images[:_MEASURED]
    known = _outlines(bank, side)
    nearest = _correlations(_outlines(images, side), known).amax(1)
    probes = torch.arange(0, len(bank), max(1, len(bank) // _MEASURED))
    among_bank = _correlations(known[probes], known)
    among_bank[torch.arange(len(probes)), probes] = -1
    return {
        "images": len(images),
        "bank": len(bank),
        "median": round(float(nearest.median()), 3),
        "highest": round(float(nearest.max()), 3),
        "near_copies": round(float((nearest >= _NEAR_COPY).float().mean()), 3),
        "within_bank": round(float(among_bank.amax(1).median()), 3) if len(bank) > 1 else None,
    }


def _outlines(images: Tensor, side: int) -> Tensor:
    """Brightness [n, side, side] with mean 0 and norm 1. A flat image is all 0."""
    greys = (part.cpu().float().mean(1, keepdim=True) for part in images.split(BATCH))
    grey = torch.cat([resize(part, side) for part in greys]).flatten(1)
    centred = grey - grey.mean(1, keepdim=True)
    # The floor is one grey level, so that rounding in a flat image is not taken for a picture.
    return F.normalize(centred, dim=1, eps=1.0).view(-1, side, side)


def _correlations(outlines: Tensor, known: Tensor) -> Tensor:
    """[n, known]: the higher of each pair's correlations, as they are and mirrored."""
    columns = known.flatten(1).T
    return torch.maximum(outlines.flatten(1) @ columns, outlines.flip(2).flatten(1) @ columns)

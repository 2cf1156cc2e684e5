"""A bank of public images: which of them suit each class, and how near a synthetic set stays to them."""

import logging
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.extractors import resize

from .base import BATCH, Generator
from .loading import load_generator

_logger = logging.getLogger("vpntk")
_CPU = torch.device("cpu")
#: The most images that are looked at, and the most bytes that they may take.
_SURVEY = 4096
_SURVEY_BYTES = 2**30
#: Images that are looked at for each that may be kept.
_CHOICE = 8
#: A class keeps at least so many, even if the classifier takes them for another class.
_FEWEST = 4
#: Nearness is measured on so many of a set's first images.
_MEASURED = 256
#: They are compared at no more than this side.
_COMPARED_SIDE = 64
#: From this correlation, one picture is plainly a copy of the other.
_NEAR_COPY = 0.95


def survey_count(kept: int, side: int) -> int:
    """How many images of this side to look at, in order to keep so many."""
    return min(_SURVEY, _SURVEY_BYTES // (3 * side**2), _CHOICE * kept)


def survey_images(generator: Generator, side: int, count: int, seed: int) -> Iterator[Tensor]:
    """Up to `count` distinct images from all of a generator's classes: batches of uint8 [n, 3, side, side]."""
    rng = torch.Generator().manual_seed(seeds.derive("survey", seed))
    for images in generator.survey(count, rng):
        yield resize(images.detach(), side).clamp(0, 1).mul(255).round().byte().cpu()


@torch.no_grad()
def select_bank(
    name: str,
    classes: Sequence[str],
    size: int,
    seed: int,
    caption: str | None,
    score: Callable[[Tensor], Tensor],
    *,
    keep: int = 256,
    device: torch.device = _CPU,
) -> list[Tensor]:
    """For each class, the images of a generator that `score` gives to it: uint8 [n, 3, size, size], surest first.

    Args:
        name: The generator, as `--generator` names it.
        classes: The release's class names.
        size: The side of the images.
        seed: The public seed.
        caption: For a text-to-image pipeline.
        score: From images [n, 3, size, size] in [0, 1] on `device`, to logits [n, classes].
        keep: The most images for one class. Each gets at least one.
        device: Where the generator and `score` run. The result is on the CPU.
    """
    generator = load_generator(name, device, size, classes, caption)
    count = survey_count(keep * len(classes), size)
    bank = torch.cat(list(survey_images(generator, size, count, seed)))
    chances = torch.cat([score(images.to(device) / 255).log_softmax(1).cpu() for images in bank.split(BATCH)])
    verdicts = chances.argmax(1)
    selected = []
    lacking = []
    for label, class_name in enumerate(classes):
        ranked = chances[:, label].argsort(descending=True, stable=True)
        own = ranked[verdicts[ranked] == label]
        if len(own) < min(keep, _FEWEST):
            own = ranked[:_FEWEST]
            lacking.append(class_name)
        selected.append(bank[own[:keep]])
    if lacking:
        _logger.warning(
            "The classifier finds almost none of the generator's images in %d classes, such as %r. They start from "
            "the nearest images of other classes.",
            len(lacking),
            lacking[0],
        )
    return selected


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

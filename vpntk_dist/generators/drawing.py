"""Drawing a fit's bank from its generator, as images or as features, and drawing rows from a bank."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import msgspec
import torch
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.errors import SharedError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import digest
from vpntk_dist.common.tensors import read_tensors, write_tensors
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.prompts import Context
from vpntk_dist.engine.releasing.reader import default_batch_size
from vpntk_dist.engine.resampling import resize

from .base import BATCH, Draw, Generator, map_labels
from .loading import load_generator

T = TypeVar("T")
DEFAULT_GENERATOR = "procedural"
#: The most images that are looked at, and the most bytes that they may take.
_SURVEY = 4096
_SURVEY_BYTES = 2**30
#: Images that are looked at for each that may be kept.
_CHOICE = 8


def scored_bank(context: Context, score: Callable[[Tensor], Tensor], side: int) -> tuple[Tensor, Tensor]:
    """A bank from all of the generator's classes, as uint8 [n, 3, side, side], and its logits. Both are on the CPU.

    `score` sees the images at the release's size, before they are reduced. Each rank draws and scores its share.
    """

    def describe(images: Tensor) -> tuple[Tensor, Tensor]:
        return resize(images.float(), side).round().byte().cpu(), score(images / 255).cpu()

    bank, logits = zip(*_survey(context, max(side, context.release.recipe.size), describe), strict=True)
    return torch.cat(bank), torch.cat(logits)


def survey(context: Context, side: int) -> list[Tensor]:
    """Batches of uint8 images, on the CPU, to choose each class's `--bank` from. Each rank draws its share."""
    return _survey(context, side, lambda images: images.cpu())


def _survey(context: Context, side: int, describe: Callable[[Tensor], T]) -> list[T]:
    """`describe` of each batch of distinct uint8 images [n, 3, side, side] from all of the generator's classes."""
    settings = context.settings
    # Within `Ranks.main`, this is rank 0 by itself.
    ranks = Ranks.join() if context.ranks.size > 1 else context.ranks
    count = min(_SURVEY, _SURVEY_BYTES // (3 * side**2), _CHOICE * settings.bank * len(context.release.classes))
    generator = ranks.each(lambda: _load(context, side))
    rng = torch.Generator().manual_seed(seeds.derive("survey", settings.seed))
    if type(generator).survey is Generator.survey:
        draws = generator.plan_survey(count, rng)
    else:  # Its own survey cannot skip a batch, so every rank goes through them all.
        draws = (images.detach for images in generator.survey(count, rng))

    def as_bytes(images: Tensor) -> T:
        return describe(resize(images.to(ranks.device), side).clamp(0, 1).mul(255).round().byte())

    described = _shared(draws, count, as_bytes, ranks)
    if not described:
        raise SharedError(generator.when_empty)
    return described


@torch.no_grad()
def _shared(draws: Iterable[Draw], count: int, describe: Callable[[Tensor], T], ranks: Ranks) -> list[T]:
    """On every rank, `describe` of each batch that is not empty, in order. The ranks take the batches in turn."""
    batches = (draw() for draw in islice(draws, ranks.rank, None, ranks.size))

    def turn() -> list[tuple[int, T | None]]:
        return [(len(images), describe(images) if len(images) else None) for images in islice(batches, 1)]

    described = []
    with ranks.progress("generator", count, "image") as progress:
        while arrived := list(chain.from_iterable(ranks.gather(ranks.each(turn)))):
            described += [description for _, description in arrived if description is not None]
            progress.update(sum(size for size, _ in arrived))
    return described


def _load(context: Context, side: int) -> Generator:
    name = context.generator or DEFAULT_GENERATOR
    return load_generator(name, context.ranks.device, side, context.release.classes, context.caption)


def feature_bank(context: Context) -> Tensor:
    """The extractor's pooled features [classes, bank, d], before they are normalised."""
    recipe = context.release.recipe
    settings = context.settings
    ranks = context.ranks
    made_with = [recipe.size, msgspec.to_builtins(recipe.extractor), str(context.feature_map.compute.dtype)]
    key = digest([made_with, context.generator, context.caption, settings.seed, settings.bank, context.release.classes])
    file = None if context.cache is None else Path(context.cache) / f"bank-{key}.safetensors"
    if file is not None and (saved := ranks.main(lambda: read_tensors(file) if file.exists() else None)):
        return saved["features"]
    features = draw_bank(context, lambda images: context.feature_map.extractor(images, [POOLED])[POOLED].float())
    if file is not None:
        ranks.main(lambda: file.parent.mkdir(0o700, parents=True, exist_ok=True))
        ranks.main(lambda: write_tensors(file, {"features": features}))
    return features


def draw_bank(context: Context, describe: Callable[[Tensor], Tensor]) -> Tensor:
    """`describe` of the generator's images, [classes, bank, …]. Each rank makes its share."""
    settings = context.settings
    ranks = context.ranks
    size = context.release.recipe.size
    classes = len(context.release.classes)
    generator = ranks.each(lambda: _load(context, size))
    mapped = ranks.each(lambda: map_labels(generator, classes, settings.seed))
    batches = mapped.repeat_interleave(settings.bank).split(min(BATCH, default_batch_size(context.feature_map)))

    def draw(number: int) -> Tensor:
        rng = torch.Generator().manual_seed(seeds.derive("bank", settings.seed, number))
        return resize(generator.generate(batches[number], rng), size).to(ranks.device)

    draws = (partial(draw, number) for number in range(len(batches)))
    rows = _shared(draws, classes * settings.bank, lambda images: describe(images).cpu(), ranks)
    return torch.cat(rows).unflatten(0, (classes, settings.bank))


def pick(bank: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
    """A uniformly random entry of each label's class, from one normal number each."""
    count = bank.shape[1]
    places = (torch.special.ndtr(noise.float()) * count).long().clamp_max(count - 1)
    return bank[labels, places]


def blend(deviations: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
    """A new row from two of a centred bank, by `noise` [n, 3]. It keeps the bank's covariance, and never repeats."""
    angle = torch.special.ndtr(noise[:, 2:]) * (math.pi / 2)
    return angle.cos() * pick(deviations, labels, noise[:, 0]) + angle.sin() * pick(deviations, labels, noise[:, 1])

"""Drawing a fit's bank from its generator, as images or as features, and drawing rows from a bank."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.storage import digest
from vpntk_dist.common.tensors import read_tensors, write_tensors
from vpntk_dist.engine.extractors import POOLED, resize
from vpntk_dist.engine.prompts import Context
from vpntk_dist.engine.releasing.reader import default_batch_size

from .bank import survey_count, survey_images
from .base import BATCH, Generator, map_labels
from .loading import load_generator

DEFAULT_GENERATOR = "procedural"


def scored_bank(context: Context, score: Callable[[Tensor], Tensor], side: int) -> tuple[Tensor, Tensor]:
    """A bank from all of the generator's classes, as uint8 [n, 3, side, side], and its logits. Both are on the CPU.

    `score` sees the images at the release's size, before they are reduced.
    """
    size = max(side, context.release.recipe.size)

    @torch.no_grad()
    def draw() -> tuple[Tensor, Tensor]:
        bank = []
        logits = []
        for images in survey(context, size):
            logits.append(score(images.to(context.ranks.device) / 255).cpu())
            bank.append(resize(images.float(), side).round().byte())
        return torch.cat(bank), torch.cat(logits)

    return context.ranks.main(draw)


def survey(context: Context, side: int) -> Iterator[Tensor]:
    """Batches of uint8 images to choose each class's `--bank` from. This rank makes them alone."""
    count = survey_count(context.settings.bank * len(context.release.classes), side)
    return survey_images(_load(context, side), side, count, context.settings.seed)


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
    mine = range(ranks.rank, len(batches), ranks.size)

    def draw() -> dict[int, Tensor]:
        drawn = {}
        with torch.no_grad(), ranks.progress("generator", len(mine), "batch") as bar:
            for number in mine:
                rng = torch.Generator().manual_seed(seeds.derive("bank", settings.seed, number))
                images = resize(generator.generate(batches[number], rng), size)
                drawn[number] = describe(images.to(ranks.device)).cpu()
                bar.update()
        return drawn

    drawn = {number: rows for share in ranks.gather(ranks.each(draw)) for number, rows in share.items()}
    return torch.cat([drawn[number] for number in range(len(batches))]).unflatten(0, (classes, settings.bank))


def pick(bank: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
    """A uniformly random entry of each label's class, from one normal number each."""
    count = bank.shape[1]
    places = (torch.special.ndtr(noise.float()) * count).long().clamp_max(count - 1)
    return bank[labels, places]


def blend(deviations: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
    """A new row from two of a centred bank, by `noise` [n, 3]. It keeps the bank's covariance, and never repeats."""
    angle = torch.special.ndtr(noise[:, 2:]) * (math.pi / 2)
    return angle.cos() * pick(deviations, labels, noise[:, 0]) + angle.sin() * pick(deviations, labels, noise[:, 1])

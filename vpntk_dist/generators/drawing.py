"""The bank: images drawn once from a public generator, which a model keeps as they are or as features."""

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
from vpntk_dist.engine.reader import default_batch_size
from vpntk_dist.generators import load_generator, map_labels

DEFAULT_GENERATOR = "procedural"
#: The most images in a bank that ignores classes.
SURVEY = 4096


def public_images(context: Context, side: int) -> Tensor:
    """A bank for the release to choose from, whatever the generator's classes: uint8 [n, 3, side, side], on the CPU."""
    return context.ranks.main(lambda: torch.cat(list(survey(context, side))))


def survey(context: Context, side: int, count: int = SURVEY) -> Iterator[Tensor]:
    """That bank in batches, made by this rank alone."""
    generator = load_generator(context.generator or DEFAULT_GENERATOR, context.ranks.device, side)
    rng = torch.Generator().manual_seed(seeds.derive("survey", context.settings.seed))
    for images in generator.survey(count, rng):
        yield resize(images.detach(), side).clamp(0, 1).mul(255).round().byte().cpu()


def feature_bank(context: Context) -> Tensor:
    """The extractor's pooled features [classes, bank, d], before they are normalised."""
    recipe, settings, ranks = context.release.recipe, context.settings, context.ranks
    made_with = [recipe.size, msgspec.to_builtins(recipe.extractor), str(context.feature_map.compute.dtype)]
    key = digest([made_with, context.generator, settings.seed, settings.bank, len(context.release.classes)])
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
    release, settings, ranks = context.release, context.settings, context.ranks
    size, classes = release.recipe.size, len(release.classes)
    generator = ranks.each(lambda: load_generator(context.generator or DEFAULT_GENERATOR, ranks.device, size))
    mapped = ranks.each(lambda: map_labels(generator, classes, settings.seed))
    batches = mapped.repeat_interleave(settings.bank).split(min(64, default_batch_size(context.feature_map)))
    mine = range(ranks.rank, len(batches), ranks.size)

    def draw() -> dict[int, Tensor]:
        drawn = {}
        with torch.no_grad(), ranks.progress("generator", len(mine), "batch") as bar:
            for number in mine:
                rng = torch.Generator().manual_seed(seeds.derive("bank", settings.seed, number))
                drawn[number] = describe(resize(generator.generate(batches[number], rng), size).to(ranks.device)).cpu()
                bar.update()
        return drawn

    drawn = {number: rows for share in ranks.gather(ranks.each(draw)) for number, rows in share.items()}
    return torch.cat([drawn[number] for number in range(len(batches))]).unflatten(0, (classes, settings.bank))


def pick(bank: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
    """A uniformly random entry of each label's class, from one normal number each."""
    return bank[labels, (torch.special.ndtr(noise.float()) * bank.shape[1]).long().clamp_max(bank.shape[1] - 1)]


def blend(deviations: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
    """A new row from two of a centred bank, by `noise` [n, 3]. It keeps the bank's covariance, and never repeats."""
    angle = torch.special.ndtr(noise[:, 2:]) * (math.pi / 2)
    return angle.cos() * pick(deviations, labels, noise[:, 0]) + angle.sin() * pick(deviations, labels, noise[:, 1])

"""Trying the steps after `embed` on a made-up release, so that none of them fails on its settings after the charge."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from vpntk_dist.commands.evaluate import check_judge
from vpntk_dist.commands.fit import check_fit, fit
from vpntk_dist.commands.recipes import recipe_for
from vpntk_dist.commands.sample import check_sample, least_effort, sample
from vpntk_dist.commands.steps import Steps
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.monitor import quiet
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, require_writable
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.drawing.set_formats import require_room
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing.rounds import rehearse
from vpntk_dist.engine.weights import find_weights
from vpntk_dist.generators import load_generator
from vpntk_dist.release.recipe import NO_EXTRACTOR, Recipe
from vpntk_dist.release.release import Release
from vpntk_shards import open_shards

logger = logging.getLogger("vpntk")
SAMPLES = 16


def prompt_of(steps: Steps) -> str:
    name, _ = check_fit(steps.fit, steps.embed.preset)
    return name


def makes_images(steps: Steps) -> bool:
    return load_prompt(prompt_of(steps)).output == "images"


def check_steps(steps: Steps) -> None:
    """The checks that need no shards, and take a moment."""
    wants_images = steps.sample.format == "folders" or steps.evaluate.classifier not in (None, "linear")
    if not makes_images(steps) and wants_images:
        raise UserError(
            "This preset yields feature vectors. For --format folders or a --classifier other than linear, "
            "use --preset images."
        )
    check_sample(steps.sample, prompt_of(steps))
    if steps.fit.generator:
        load_generator(steps.fit.generator, torch.device("cpu"), 32, ["any class"], steps.fit.caption)


def rehearse_steps(shards: str | Path, steps: Steps, scratch: Path, scored: bool, ranks: Ranks) -> None:
    """One step of `fit` and a few samples, with the real settings. Of the shards, only the class names are used."""
    logger.info("Trying the settings on made-up data, before anything is spent.")

    def made_up() -> None:
        source = open_shards(shards)
        options = steps.embed
        recipe, weights = recipe_for(source, options)
        compute = Compute(ranks.device, options.backend, options.precision)
        feature_map = FeatureMap(recipe, len(source.manifest.classes), compute, weights)
        rehearse(feature_map, options.guarantee(), source.manifest.classes).save(scratch / "release")

    with quiet():
        ranks.main(made_up)
        prompt, usual = check_fit(steps.fit, steps.embed.preset)
        fit(scratch / "release", scratch / "model", **brief_fit(steps, min(1, usual.steps)))
        few = replace(steps.sample, count=SAMPLES, effort=least_effort(prompt), tensorboard=None)
        sample(scratch / "model", scratch / "synthetic", **few.keywords())
    for folder in {steps.fit.tensorboard, steps.sample.tensorboard} - {None}:
        ranks.main(partial(require_writable, Path(str(folder))))
    ranks.main(lambda: require_room(scratch / "model", scratch, steps.sample.count))
    if scored:
        ranks.main(lambda: _check_scoring(steps, Release.load(scratch / "release").recipe))


def brief_fit(steps: Steps, count: int) -> Json:
    """The keywords of a fit of so many steps, which leaves nothing behind."""
    return replace(steps.fit, steps=count, bank=2, cache=None, tensorboard=None).keywords()


def _check_scoring(steps: Steps, recipe: Recipe) -> None:
    judging = steps.evaluate
    if makes_images(steps):
        check_judge(judging, recipe.extractors)
    elif judging.size not in (None, recipe.size) or judging.extractor == NO_EXTRACTOR:
        raise UserError("Feature vectors are scored in their release's space. Give evaluate no other size or model.")
    elif judging.extractor and recipe.extractor:
        find_weights(judging.extractor, recipe.extractor.sha256)

"""Trying the steps after `embed` on a made-up release, so that none of them fails on its settings after the charge."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from vpntk_dist.commands.embed import recipe_for
from vpntk_dist.commands.evaluate import PROBE
from vpntk_dist.commands.evaluate_settings import FROM_SCRATCH
from vpntk_dist.commands.fit import check_fit, fit
from vpntk_dist.commands.sample import check_sample, sample
from vpntk_dist.commands.sample_settings import LEAST_EFFORT
from vpntk_dist.commands.steps import Steps
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.quiet import quiet
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import require_writable
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.extractors import load_extractor
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.rounds import rehearse
from vpntk_dist.engine.set_formats import require_room
from vpntk_dist.engine.weights import find_weights
from vpntk_dist.generators import load_generator
from vpntk_dist.release.recipe import NO_EXTRACTOR
from vpntk_shards import open_shards

logger = logging.getLogger("vpntk")
_SAMPLES = 16


def check_steps(steps: Steps) -> None:
    """The checks that need no shards, and take a moment."""
    name, _ = check_fit(steps.fit, steps.embed.preset)
    wants_images = steps.sample.format == "folders" or steps.evaluate.classifier in FROM_SCRATCH
    if load_prompt(name).output == "features" and wants_images:
        raise UserError(
            "This preset yields feature vectors. For --format folders or a --classifier that is trained from scratch, "
            "use --preset images."
        )
    check_sample(steps.sample, name)
    if steps.fit.generator:
        load_generator(steps.fit.generator, torch.device("cpu"), 32, ["any class"], steps.fit.caption)


def rehearse_steps(shards: str | Path, steps: Steps, scratch: Path, scored: bool, ranks: Ranks) -> None:
    """One step of `fit` and a few samples, with the real settings. Of the shards, only the class names are used."""
    logger.info("Trying the settings on made-up data, before anything is spent.")

    def made_up() -> None:
        source, options = open_shards(shards), steps.embed
        recipe, weights = recipe_for(source, options)
        compute = Compute(ranks.device, options.backend, options.precision)
        feature_map = FeatureMap(recipe, len(source.manifest.classes), compute, weights)
        rehearse(feature_map, options.guarantee(), source.manifest.classes).save(scratch / "release")

    with quiet():
        ranks.main(made_up)
        prompt, usual = check_fit(steps.fit, steps.embed.preset)
        brief = replace(steps.fit, steps=min(1, usual.steps), bank=2, cache=None, tensorboard=None)
        fit(scratch / "release", scratch / "model", **brief.keywords())
        effort = LEAST_EFFORT if load_prompt(prompt).has_effort else 1
        few = replace(steps.sample, count=_SAMPLES, effort=effort, tensorboard=None)
        made = sample(scratch / "model", scratch / "synthetic", **few.keywords())
    for folder in {steps.fit.tensorboard, steps.sample.tensorboard} - {None}:
        ranks.main(partial(require_writable, Path(str(folder))))
    ranks.main(lambda: require_room(scratch / "model", scratch, steps.sample.count))
    if scored:
        ranks.main(lambda: _check_judges(steps, made.output))


def _check_judges(steps: Steps, output: str) -> None:
    options, size = steps.evaluate, steps.embed.size
    if output == "features":
        if options.size not in (None, size):
            raise UserError("Feature vectors are scored at the size of their release. Give evaluate no other size.")
        return
    probe = (options.extractor or PROBE) if options.classifier == "linear" else None
    for name in (probe, options.fidelity_extractor if options.fidelity else None):
        if name and name != NO_EXTRACTOR:
            load_extractor(find_weights(name), 64, torch.device("cpu"), torch.float32)

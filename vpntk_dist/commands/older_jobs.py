"""Finding an unfinished release of an earlier version. Its folder holds no recipe, but is named by a digest of it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from vpntk_dist.commands.embed_settings import EmbedOptions
from vpntk_dist.commands.recipes import recipe_for
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.registry import PRESETS
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.releasing.job import Job, job_key
from vpntk_dist.engine.releasing.presets import resolve
from vpntk_dist.methods.vpntk import older as older_vpntk
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.unfinished import jobs_of
from vpntk_dist.release import older
from vpntk_dist.release.recipe import BILINEAR, Recipe
from vpntk_dist.release.release import describe_recipe
from vpntk_shards import ShardSet


def older_job(shards: ShardSet, options: EmbedOptions, out: Path, ledger: Ledger) -> tuple[Job, Recipe] | None:
    """The paid job that the same command left, with its recipe."""
    folders = [found.folder for found in jobs_of(ledger, shards)]
    for name, recipe in _candidates(shards, options, out, ledger):
        for folder in folders:
            if folder.name.startswith(name) and (job := Job.paid(folder, ledger, options.guarantee())):
                return job, recipe
    return None


def _candidates(shards: ShardSet, options: EmbedOptions, out: Path, ledger: Ledger) -> Iterator[tuple[str, Recipe]]:
    """How the folder's name may begin, for each recipe that the command may have meant."""
    guarantee = options.guarantee()
    meant = [options]
    if options.preset == EmbedOptions.settings()["preset"].default:
        meant.insert(0, replace(options, preset=older.DEFAULT_PRESET))
    for own in meant:
        for make in (_format_2_recipe, lambda *given: recipe_for(*given)[0]):
            with suppress(UserError):
                recipe = make(shards, own)
                pinned = FeatureMap(recipe, len(shards.manifest.classes), Compute(torch.device("cpu"))).pinned()
                yield f".partial-{job_key(shards, recipe, pinned, guarantee)}-", recipe
        if own.preset in older.FORMAT_1_PRESETS:
            with suppress(UserError):
                recipe = _format_1_recipe(own)
                known_by = (shards.manifest.fingerprint, own.preset, describe_recipe(recipe), guarantee)
                yield from ((name, recipe) for name in older.format_1_job_names(*known_by, out, ledger.path))


def _format_2_recipe(shards: ShardSet, options: EmbedOptions) -> Recipe:
    preset = replace(PRESETS.load(options.preset), enlarging=BILINEAR)
    size, side = older.sides(options.preset, options.size, preset.size)
    if options.preset == "vpntk":
        preset = replace(preset, rounds=older_vpntk.rounds)
    recipe, _ = recipe_for(shards, replace(options, size=size, extractor_size=side), preset)
    others = {role: replace(spec, side=side) for role, spec in recipe.others.items()}
    return replace(recipe, others=others, signals=tuple(map(older.without_linear_form, recipe.signals)))


def _format_1_recipe(options: EmbedOptions) -> Recipe:
    name = older.FORMAT_1_PRESETS[options.preset]
    preset = replace(PRESETS.load(name), enlarging=BILINEAR)
    if views := older.FORMAT_1_VIEWS.get(options.preset):
        preset = replace(preset, rounds=lambda setup: [views], count_share=older.FORMAT_1_COUNT_SHARE)
    size, side = older.sides(name, options.size, preset.size)
    recipe, _ = resolve(name, preset, size, options.extractor, options.seed, extractor_size=side)
    return replace(recipe, views=tuple(replace(view, round=older.format_1_round(view.centre)) for view in recipe.views))

"""Finding a release that format 1 left unfinished, by the rules in `release.older`."""

from dataclasses import replace
from pathlib import Path

from vpntk_dist.commands.embed_settings import EmbedOptions
from vpntk_dist.engine.job import Job, homes
from vpntk_dist.engine.presets import load_preset, resolve
from vpntk_dist.engine.weights import Weights
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.release import older
from vpntk_dist.release.recipe import Recipe
from vpntk_dist.release.release import describe_recipe
from vpntk_shards import ShardSet


def unfinished(shards: ShardSet, options: EmbedOptions, out: Path, ledger: Ledger) -> Job | None:
    """The paid job that the same command left under format 1, if there is one."""
    guarantee = options.guarantee()
    folders = (folder for home in homes(shards) for folder in home.glob(older.FORMAT_1_JOBS))
    jobs = {folder.name: job for folder in folders if (job := Job.paid(folder, ledger, guarantee))}
    if not jobs or options.ntk_network or options.preset not in older.FORMAT_1_PRESETS:
        return None
    recipe = describe_recipe(recipe_for(options)[0])
    names = older.format_1_job_names(shards.manifest.fingerprint, options.preset, recipe, guarantee, out, ledger.path)
    return next((jobs[name] for name in names if name in jobs), None)


def recipe_for(options: EmbedOptions) -> tuple[Recipe, Weights | None]:
    """The recipe that these options gave under format 1."""
    name = older.FORMAT_1_PRESETS[options.preset]
    preset = load_preset(name)
    if views := older.FORMAT_1_VIEWS.get(options.preset):
        preset = replace(preset, rounds=lambda setup: [views], count_share=older.FORMAT_1_COUNT_SHARE)
    recipe, weights = resolve(name, preset, options.size, options.extractor, options.seed)
    placed = tuple(replace(view, round=older.format_1_round(view.centre)) for view in recipe.views)
    return replace(recipe, views=placed), weights

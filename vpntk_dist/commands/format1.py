"""Finding what format 1 left: an unfinished release, by the rules in `release.older`, and a sweep's outputs."""

from dataclasses import replace
from pathlib import Path

from vpntk_dist.commands.embed_settings import EmbedOptions
from vpntk_dist.commands.steps import Steps
from vpntk_dist.common.storage import Json, digest
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing.job import Job, homes
from vpntk_dist.engine.releasing.presets import load_preset, resolve
from vpntk_dist.engine.weights import Weights
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.release import older
from vpntk_dist.release.recipe import Recipe
from vpntk_dist.release.release import describe_recipe
from vpntk_shards import ShardSet

#: A sweep's output was named by a digest of the source's path, and of these options of each step up to its own.
_SWEEP_OPTIONS = {
    "pack": ("task", "split", "labels", "classes", "persons", "shard_size", "test_fraction"),
    "embed": ("epsilon", "delta", "preset", "size", "extractor", "seed", "unit", "adjacency"),
    "fit": ("steps", "seed", "generator", "prompt", "kappa", "lr", "alpha", "loss", "optimizer", "bank", "extractor"),
    "sample": ("count", "seed", "format", "generator"),
    "evaluate": ("classifier", "size", "extractor", "fidelity", "fidelity_extractor", "seed"),
}
_SWEEP_KEY_LENGTH = 16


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


def sweep_keys(steps: Steps, changed: Json, source: str, test: object, repeat: int) -> dict[str, str]:
    """By step, the name that a sweep gave its output.

    `changed` holds each step's options that are not at their defaults. One that format 1 lacked changes the key,
    so that nothing made without it is taken.
    """
    preset = load_preset(older.FORMAT_1_PRESETS.get(steps.embed.preset, steps.embed.preset))
    prompt = load_prompt(steps.fit.prompt or preset.prompt)
    defaults = {"size": preset.size, **vars(prompt.defaults)}
    more = {"embed": repeat, "evaluate": test}
    keys = {}
    key = source
    for step, names in _SWEEP_OPTIONS.items():
        options = getattr(steps, step).decisive()
        given = {name: options[name] for name in names} | changed[step]
        spelt = {name: str(defaults.get(name) if value is None else value) for name, value in given.items()}
        key = keys[step] = digest([key, spelt, more.get(step)])[:_SWEEP_KEY_LENGTH]
    return keys

"""From a command's options to the recipe of a release."""

from dataclasses import replace

from vpntk_dist.commands.embed_settings import EmbedOptions
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.ntk import with_network
from vpntk_dist.engine.releasing.presets import load_preset, resolve
from vpntk_dist.engine.weights import Weights
from vpntk_dist.release.recipe import Preset, Recipe
from vpntk_shards import ShardSet


def recipe_for(shards: ShardSet, options: EmbedOptions, preset: Preset | None = None) -> tuple[Recipe, Weights | None]:
    """The recipe that these options give. Of the shards, it knows only what is published."""
    facts: Json = {"classes": len(shards.manifest.classes), "guarantee": options.guarantee()}
    facts["channels"] = 1 if shards.manifest.grey else 3
    facts |= options.extractor_facts()
    preset = preset or load_preset(options.preset)
    recipe, weights = resolve(options.preset, preset, options.size, options.extractor, options.seed, **facts)
    recipe = replace(recipe, reading=shards.manifest.reading.as_json())
    return with_network(recipe, options.ntk_network) if options.ntk_network else recipe, weights

"""From a preset and the user's options to a recipe."""

from dataclasses import replace
from typing import Any

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.registry import PRESETS
from vpntk_dist.engine.extractors import reads_extractor
from vpntk_dist.engine.signals import ancestry
from vpntk_dist.engine.weights import Weights, find_weights
from vpntk_dist.release.recipe import COUNT, NO_EXTRACTOR, ExtractorSpec, Preset, Recipe, Setup, SignalSpec, ViewSpec


def load_preset(name: str) -> Preset:
    return PRESETS.load(name)


def make_recipe(
    name: str, size: int | None, extractor: str | None, seed: int, **facts: Any
) -> tuple[Recipe, Weights | None]:
    """Resolve the options. `facts` are the other fields of `Setup`."""
    return resolve(name, load_preset(name), size, extractor, seed, **facts)


def resolve(
    name: str, preset: Preset, size: int | None, extractor: str | None, seed: int, **facts: Any
) -> tuple[Recipe, Weights | None]:
    """Without an extractor, the views that need one are left out, and so is a round that this empties."""
    extractor = None if extractor == NO_EXTRACTOR else extractor or preset.extractor
    setup = Setup(size or preset.size, extractor=extractor, **facts)
    if setup.classes > preset.most_classes:
        raise UserError(
            f"--preset {name} takes at most {preset.most_classes:,} classes, and there are {setup.classes:,}. "
            "Join classes, or choose another --preset."
        )
    listed = preset.rounds(setup)
    signals = tuple(part for round in listed for part in round if isinstance(part, SignalSpec))

    def is_deep(view: ViewSpec) -> bool:
        return any(map(reads_extractor, ancestry([view.signal], signals)))

    rounds = [[v for v in round if isinstance(v, ViewSpec) and (extractor or not is_deep(v))] for round in listed]
    views = [replace(view, round=number) for number, round in enumerate(filter(None, rounds)) for view in round]
    if not views:
        raise UserError(f"--preset {name} needs an extractor. Name one, or leave --extractor out.")
    weights = spec = None
    if extractor and any(map(is_deep, views)):
        weights = find_weights(extractor)
        side = max(min(setup.size, preset.most_side or setup.size), preset.least_side)
        spec = ExtractorSpec(weights.name, weights.sha256, side)
    scale = (1 - preset.count_share) / sum(view.share for view in views)
    views = [ViewSpec(COUNT, COUNT, preset.count_share), *(replace(v, share=v.share * scale) for v in views)]
    if len({view.name for view in views}) < len(views):
        raise UserError(f"Two views of --preset {name} have one name. Give each its own.")
    return Recipe(name, setup.size, seed, tuple(views), spec, signals, setup.channels), weights

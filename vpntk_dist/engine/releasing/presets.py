"""From a preset and the user's options to a recipe."""

from dataclasses import replace
from typing import Any

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.registry import PRESETS
from vpntk_dist.engine.extractors import reads_extractor
from vpntk_dist.engine.signals import ancestry
from vpntk_dist.engine.weights import SECOND_FLAG, Weights, find_weights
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
    second = second_extractor(name, preset, extractor, facts.pop("second_extractor", None))
    setup = Setup(size or preset.size, extractor=extractor, second_extractor=second, **facts)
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
    side = max(min(setup.size, preset.most_side or setup.size), preset.least_side)
    if extractor and any(map(is_deep, views)):
        weights = find_weights(extractor)
        spec = _spec(weights, side)
    scale = (1 - preset.count_share) / sum(view.share for view in views)
    views = [ViewSpec(COUNT, COUNT, preset.count_share), *(replace(v, share=v.share * scale) for v in views)]
    if len({view.name for view in views}) < len(views):
        raise UserError(f"Two views of --preset {name} have one name. Give each its own.")
    second_spec = _spec(find_weights(second, flag=SECOND_FLAG), side) if second else None
    recipe = Recipe(name, setup.size, seed, tuple(views), spec, signals, setup.channels, second_extractor=second_spec)
    return recipe, weights


def second_extractor(name: str, preset: Preset, extractor: str | None, given: str | None) -> str | None:
    """A user who names another extractor may be offline, and so gets no second one unasked."""
    if given is None:
        return preset.second_extractor if extractor == preset.extractor else None
    if given == NO_EXTRACTOR:
        return None
    if preset.second_extractor is None:
        raise UserError(f"--preset {name} reads no second extractor. Leave {SECOND_FLAG} out.")
    return given


def _spec(weights: Weights, side: int) -> ExtractorSpec:
    return ExtractorSpec(weights.name, weights.sha256, side)

"""From a preset and the user's options to a recipe."""

from dataclasses import replace
from typing import Any

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.registry import PRESETS
from vpntk_dist.engine.signals import taps
from vpntk_dist.engine.weights import Weights, find_weights
from vpntk_dist.release.recipe import (
    COUNT,
    FIRST,
    NO_EXTRACTOR,
    ROLES,
    ExtractorSpec,
    Preset,
    Recipe,
    Setup,
    SignalSpec,
    ViewSpec,
    flag_of,
)

#: An extractor that is fed at the images' side gets at least this one.
LEAST_SIDE = 32


def load_preset(name: str) -> Preset:
    return PRESETS.load(name)


def make_recipe(
    name: str, size: int | None, extractor: str | None, seed: int, **facts: Any
) -> tuple[Recipe, Weights | None]:
    """`facts` are `extractor_size`, the other extractors by role, and the other fields of `Setup`."""
    return resolve(name, load_preset(name), size, extractor, seed, **facts)


def resolve(
    name: str, preset: Preset, size: int | None, extractor: str | None, seed: int, **facts: Any
) -> tuple[Recipe, Weights | None]:
    """Without an extractor, the views that need one are left out, and so is a round that this empties."""
    given = {FIRST: extractor} | {role: facts.pop(role, None) for role in ROLES[1:]}
    side = facts.pop("extractor_size", None)
    setup = Setup(size or preset.size, extractors=chosen_extractors(name, preset, given), **facts)
    if setup.classes > preset.most_classes:
        raise UserError(
            f"--preset {name} takes at most {preset.most_classes:,} classes, and there are {setup.classes:,}. "
            "Join classes, or choose another --preset."
        )
    listed = preset.rounds(setup)
    signals = tuple(part for round in listed for part in round if isinstance(part, SignalSpec))

    def is_deep(view: ViewSpec) -> bool:
        return bool(taps([view.signal], signals))

    rounds = [[v for v in round if isinstance(v, ViewSpec) and (setup.extractor or not is_deep(v))] for round in listed]
    views = [replace(view, round=number) for number, round in enumerate(filter(None, rounds)) for view in round]
    if not views:
        raise UserError(f"--preset {name} needs an extractor. Name one, or leave --extractor out.")
    if preset.feeds_at_size:
        side = side or max(setup.size, LEAST_SIDE)
    read = {tap.role for tap in taps((view.signal for view in views), signals)}
    weights = {
        role: find_weights(given, flag=flag_of(role)) for role, given in setup.extractors.items() if role in read
    }
    specs = {role: _spec(found, side if role == FIRST else None, preset.enlarging) for role, found in weights.items()}
    scale = (1 - preset.count_share) / sum(view.share for view in views)
    views = [ViewSpec(COUNT, COUNT, preset.count_share), *(replace(v, share=v.share * scale) for v in views)]
    if len({view.name for view in views}) < len(views):
        raise UserError(f"Two views of --preset {name} have one name. Give each its own.")
    first = specs.pop(FIRST, None)
    recipe = Recipe(name, setup.size, seed, tuple(views), first, signals, setup.channels, others=specs)
    return recipe, weights.get(FIRST)


def chosen_extractors(name: str, preset: Preset, given: dict[str, str | None]) -> dict[str, str]:
    """By role. A user who names another first extractor may be offline, and so gets no further one unasked."""
    usual = preset.extractors if given[FIRST] in (None, preset.extractor) else {}
    chosen = {}
    for role in ROLES:
        extractor = given.get(role) or usual.get(role, NO_EXTRACTOR)
        if extractor == NO_EXTRACTOR:
            continue
        if role != FIRST and role not in preset.others:
            raise UserError(f"--preset {name} reads no {role.replace('_', ' ')}. Leave {flag_of(role)} out.")
        chosen[role] = extractor
    return chosen


def _spec(weights: Weights, side: int | None, enlarging: str) -> ExtractorSpec:
    return ExtractorSpec(weights.name, weights.sha256, side or weights.side, enlarging)

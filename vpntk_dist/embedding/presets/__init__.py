"""Named mixes of views. Each module's `PLUGIN` is a `Preset`."""

from dataclasses import replace

from vpntk_dist.common import plugins
from vpntk_dist.common.errors import UserError, require_range
from vpntk_dist.embedding.extractors import reads_extractor
from vpntk_dist.embedding.recipe import COUNT, ExtractorSpec, Preset, Recipe, ViewSpec
from vpntk_dist.embedding.weights import Weights, find_weights

NO_EXTRACTOR = "none"
MAX_SIZE = 1024


def load_preset(name: str) -> Preset:
    return plugins.load(__name__, name, "--preset")


def make_recipe(name: str, size: int | None, extractor: str | None, seed: int) -> tuple[Recipe, Weights | None]:
    """Resolve the options. The extractor `none` leaves out the views that need one."""
    preset = load_preset(name)
    require_range("--size", size, 1, MAX_SIZE)
    size = size or preset.size
    views = preset.views(size)
    if extractor == NO_EXTRACTOR:
        views = [view for view in views if not reads_extractor(view.source)]
        if not views:
            raise UserError(f"--preset {name} needs an extractor. Name one, or leave --extractor out.")
    weights = spec = None
    if any(reads_extractor(view.source) for view in views):
        weights = find_weights(extractor or str(preset.extractor))
        spec = ExtractorSpec(weights.name, weights.sha256, max(size, preset.least_side))
    scale = (1 - preset.count_share) / sum(view.share for view in views)
    scaled = [replace(view, share=view.share * scale) for view in views]
    return Recipe(name, size, seed, (ViewSpec(COUNT, COUNT, preset.count_share), *scaled), spec), weights

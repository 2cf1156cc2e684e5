"""The options of `bench utility`."""

from collections.abc import Sequence
from pathlib import Path

from vpntk_dist.api._shared import MAX_SIZE, Cached
from vpntk_dist.api._steps import COUNT
from vpntk_dist.api.evaluate import FROM_SCRATCH
from vpntk_dist.api.sample import MAX_COUNT
from vpntk_dist.common.options import option
from vpntk_dist.privacy.calibration import MAX_EPSILON, MIN_EPSILON, SENSITIVITY

SETS = ("fashion", "gender", "hair", "eurosat", "pneumonia")
MEASURES = ("predict", "dinov2", *FROM_SCRATCH, "recall", "real")


class UtilityOptions(Cached):
    data: str | Path | None = option(
        "DIR", "for utility: holds celeba/, eurosat/, fashion.npz and pneumoniamnist.npz, or some of them", default=None
    )
    sets: Sequence[str] = option("SET,…", "for utility: the data sets", default=SETS, choices=SETS)
    epsilon: Sequence[float] = option(
        "E,…", "for utility: the guarantees", default=(1.0, 10.0), low=MIN_EPSILON, high=MAX_EPSILON
    )
    adjacency: Sequence[str] = option(
        "NAME,…",
        "for utility: how neighbouring data sets differ",
        default=tuple(SENSITIVITY),
        choices=tuple(SENSITIVITY),
    )
    measures: Sequence[str] = option("NAME,…", "for utility: what is scored", default=MEASURES, choices=MEASURES)
    repeats: int = option("N", "for utility: releases in each row", default=3, low=1, high=100)
    preset: str = option("NAME", "for utility: a preset that makes images", default="images")
    size: int = option("PX", "for utility: the images' side", default=32, low=1, high=MAX_SIZE)
    count: int = option("N", "for utility: synthetic images from each release", default=COUNT, low=1, high=MAX_COUNT)

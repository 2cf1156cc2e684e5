"""The settings and the result of `bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.evaluate_settings import FROM_PRETRAINED, FROM_SCRATCH
from vpntk_dist.commands.options import MAX_SIZE, Cached
from vpntk_dist.commands.sample_settings import MAX_COUNT
from vpntk_dist.commands.steps import COUNT
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import option
from vpntk_dist.privacy.calibration import MAX_EPSILON, MIN_EPSILON, SENSITIVITY

SETS = ("fashion", "gender", "hair", "eurosat", "pneumonia")
MEASURES = ("predict", "dinov2", *FROM_SCRATCH, *FROM_PRETRAINED, "recall", "real")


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
    preset: str = option("NAME", "for utility and scaling: a preset that makes images", default="images")
    size: int = option("PX", "for utility and scaling: the images' side", default=32, low=1, high=MAX_SIZE)
    count: int = option("N", "for utility: synthetic images from each release", default=COUNT, low=1, high=MAX_COUNT)
    judge_images: int = option(
        "N", "for utility: the images, synthetic or real, that linear and finetune get", default=400, low=1
    )


USUAL_PARTS = ("kernel", "descent", "private-pass", "fit", "presets")
PARTS = (*USUAL_PARTS, "ntk", "scaling")
#: Scaling compares a run with one on a quarter of this many images.
LEAST_IMAGES = 32


class BenchSettings(UtilityOptions, Command):
    """Measure the kernels, the descent, the private pass, fit, every preset and scaling; or accuracy on public sets."""

    function = "vpntk_dist.commands.bench.bench:bench"
    on_all_ranks = True
    out: str | Path = option("DIR", "where the figures, the plot and the trace go", default="bench", kw_only=False)
    suite: str = option(
        "speed|utility", "what is measured", default="speed", choices=("speed", "utility"), form="argument"
    )
    shards: str | Path | None = option(
        "SHARDS", "real images, in place of made-up ones; nothing is released", default=None
    )
    only: Sequence[str] = option("PART,…", "the parts to run", default=USUAL_PARTS, choices=PARTS)
    images: int = option(
        "N", "for scaling: made-up images to pack, embed and predict", default=4096, low=LEAST_IMAGES, high=10**6
    )
    samples: int = option("N", "for scaling: images to sample", default=1024, low=LEAST_IMAGES, high=10**6)
    quick: bool = option("", "small sizes, to check that it runs", default=False)
    profile: bool = option("", "also write a trace for Perfetto, and list the costliest operations", default=False)

    def check(self) -> None:
        if (self.suite == "utility") != (self.data is not None):
            raise UserError("--data and utility go together: vpntk bench utility --data DIR.")
        if self.suite == "utility" and (self.quick or self.profile or self.shards or self.only != USUAL_PARTS):
            raise UserError(
                "--quick, --profile, --shards and --only are not for utility. "
                "Choose a part of it with --sets, --epsilon, --adjacency, --measures and --repeats."
            )
        if not (self.sets and self.epsilon and self.adjacency and self.measures):
            raise UserError("--sets, --epsilon, --adjacency and --measures each need at least one value.")
        if self.profile and set(self.only) == {"scaling"}:
            raise UserError("--profile cannot trace the ranks of scaling. Give it to embed, fit or sample themselves.")
        if not self.only:
            raise UserError(f"--only names nothing. Choose from: {', '.join(PARTS)}.")


class BenchResult(Result):
    device: str
    ranks: int
    plot: str
    #: One for each part that ran.
    kernel: list[dict[str, Any]] | None
    descent: list[dict[str, Any]] | None
    private_pass: dict[str, Any] | None
    fit: dict[str, Any] | None
    presets: list[dict[str, Any]] | None
    #: The `preset`, the `size`, and a row for each of the `commands`.
    scaling: dict[str, Any] | None
    #: With a profile: the trace's path, and the costliest operations of each part.
    trace: str | None
    operations: list[dict[str, Any]] | None
    #: On a GPU, what was chosen for each call of a kernel.
    tuning: dict[str, str] | None
    #: For utility: its `rows`, the sets that are `absent`, and the file of its `table`.
    utility: dict[str, Any] | None

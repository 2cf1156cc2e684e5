"""Options that several commands take."""

from pathlib import Path

from vpntk_dist.common.options import Options, option

MAX_SIZE = 1024
NEW_FOLDER = "a new or empty folder"


class Seeded(Options):
    seed: int = option("S", "drives everything public, and never the noise", default=0)


class Cached(Options):
    cache: str | Path | None = option(
        "DIR", "a private folder that keeps extracted features for later commands", default=None, free=True
    )


class Computing(Options):
    backend: str = option(
        "",
        "auto is the fastest on this device; triton on a CPU is interpreted",
        default="auto",
        choices=("auto", "triton", "torch"),
        free=True,
    )
    precision: str = option(
        "",
        "the extractor's; auto is the fastest that is accurate on this device",
        default="auto",
        choices=("auto", "fp32", "fp16", "bf16"),
        free=True,
    )


class Generating(Options):
    generator: str | None = option(
        "NAME", "procedural, folder:PATH, icgan:PATH, diffusers:NAME or module:factory", default=None, may_be_path=True
    )

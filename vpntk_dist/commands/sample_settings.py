"""The settings and the result of `sample`."""

from pathlib import Path

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.options import NEW_FOLDER, Generating, Seeded
from vpntk_dist.common.options import option

MAX_COUNT = 10**8


class SampleOptions(Generating, Seeded):
    count: int = option("N", "how many synthetic samples", low=1, high=MAX_COUNT)
    format: str = option("", "how images are written", default="shards", choices=("shards", "folders"))
    autoencoder: str | None = option(
        "NAME", "for --prompt blend: blend in the latents of this public AutoencoderKL", default=None, may_be_path=True
    )


class SampleSettings(SampleOptions, Command):
    """Write a synthetic set."""

    function = "vpntk_dist.commands.sample:sample"
    on_all_ranks = True
    model: str | Path = option("MODEL", "what fit wrote", kw_only=False, form="argument")
    out: str | Path = option("SYNTHETIC", NEW_FOLDER, kw_only=False)


class SampleResult(Result):
    synthetic: str
    #: `images` or `features`.
    output: str
    count: int

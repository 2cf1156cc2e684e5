"""The settings and the result of `sample`."""

from collections.abc import Sequence
from pathlib import Path

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.options import MAX_SIZE, NEW_FOLDER, Generating, Profiled, Reopening, Seeded, Watched
from vpntk_dist.common.options import option

MAX_COUNT = 10**8
LEAST_EFFORT = 0.01
MOST_EFFORT = 100


class SampleOptions(Reopening, Generating, Seeded, Watched):
    count: int = option("N", "how many synthetic samples", low=1, high=MAX_COUNT)
    format: str = option("", "how images are written", default="shards", choices=("shards", "folders"))
    balanced: bool = option("", "give every class as many samples, however rare it is", default=False)
    effort: float = option(
        "FLOAT",
        "for a prompt that trains each sample: 2 takes twice the time, for better samples",
        default=1.0,
        low=LEAST_EFFORT,
        high=MOST_EFFORT,
    )
    extractor: str | None = option(
        "DIR", "the release's extractor, where it cannot be found by name", default=None, may_be_path=True, free=True
    )
    card_description: str | None = option(
        "TEXT", "for the data set card: what the images show", default=None, free=True
    )
    card_license: str | None = option("NAME", "for the card: a licence, such as cc-by-4.0", default=None, free=True)
    card_contact: str | None = option("TEXT", "for the card: whom a recipient may ask", default=None, free=True)

    def custodian(self) -> dict[str, str | None]:
        return {"description": self.card_description, "licence": self.card_license, "contact": self.card_contact}


class SampleSettings(SampleOptions, Profiled, Command):
    """Write a synthetic set."""

    function = "vpntk_dist.commands.sample:sample"
    on_all_ranks = True
    model: str | Path = option("MODEL", "what fit wrote", kw_only=False, form="argument")
    out: str | Path = option("SYNTHETIC", NEW_FOLDER, kw_only=False)
    classes: Sequence[str] | None = option("A,B,…", "draw only these classes (default: all)", default=None)
    size: int | None = option(
        "PX", "a smaller side than the release's, which may be quicker", default=None, low=1, high=MAX_SIZE
    )


class SampleResult(Result):
    synthetic: str
    #: `images` or `features`.
    output: str
    count: int
    #: By class, how many samples it got.
    class_counts: dict[str, int]
    #: For a model with a bank of public images: how near the first samples are to them.
    bank_nearness: dict[str, float | None] | None
    #: With `--profile`: rank 0's time by phase, and the trace's path.
    seconds: dict[str, float] | None
    trace: str | None

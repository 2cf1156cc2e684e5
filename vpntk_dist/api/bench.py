from collections.abc import Sequence
from pathlib import Path

from vpntk_dist.api import Command, Result
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import option

PARTS = ("kernel", "private-pass", "fit")


class BenchSettings(Command):
    """Measure the kernels, the private pass and fit against their peers."""

    function = "vpntk_dist.benchmarks.bench:bench"
    on_all_ranks = True
    out: str | Path = option("DIR", "where the figures, the plot and the trace go", default="bench", kw_only=False)
    shards: str | Path | None = option(
        "SHARDS", "real images, in place of made-up ones; nothing is released", default=None
    )
    only: Sequence[str] = option("PART,…", "the parts to run", default=PARTS, choices=PARTS)
    quick: bool = option("", "small sizes, to check that it runs", default=False)
    profile: bool = option("", "also write a trace for Perfetto", default=False)

    def check(self) -> None:
        if not self.only:
            raise UserError(f"--only names nothing. Choose from: {', '.join(PARTS)}.")


class BenchResult(Result):
    device: str
    ranks: int
    plot: str


PLUGIN = BenchSettings

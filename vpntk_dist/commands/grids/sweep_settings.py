"""The settings and the result of `sweep`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.options import Cached
from vpntk_dist.common.options import option
from vpntk_dist.privacy.options import Budgeted


class SweepSettings(Cached, Budgeted, Command):
    """Run a grid of experiments; a rerun goes on where it stopped."""

    function = "vpntk_dist.commands.grids.sweep:sweep"
    on_all_ranks = True
    file: str | Path = option("FILE", "the grid, as TOML", kw_only=False, form="argument")
    out: str | Path = option("DIR", "a new folder, or that of an earlier sweep", default="sweep", kw_only=False)
    source: str | Path | None = option("SOURCE", "the images, in place of those that the file names", default=None)
    test: str | Path | None = option("SOURCE", "real test images (default: the source's test split)", default=None)
    only: Sequence[str] = option(
        "OPTION=VALUE,…", "run just the cells that match; the table marks the rest", default=()
    )
    dry_run: bool = option("", "count the releases and what they would cost, and spend nothing", default=False)


class SweepResult(Result):
    """Private, unless it is a dry run: the scores were measured on real data."""

    rows: list[dict[str, Any]] | None
    new_releases: int
    their_total_epsilon: float
    #: The `epsilon` and `delta` of all the releases in the folder together.
    total: dict[str, float] | None
    markdown: str | None
    csv: str | None
    plot: str | None

from collections.abc import Sequence
from pathlib import Path

from vpntk_dist.api import Command, Result
from vpntk_dist.api._shared import NEW_FOLDER
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import option


class MergeSettings(Command):
    """Combine releases that were made by one plan, from different people, into one release."""

    function = "vpntk_dist.sites.merging:merge"
    releases: Sequence[str | Path] = option("RELEASE", "two or more releases", kw_only=False, form="argument")
    out: str | Path = option("RELEASE", NEW_FOLDER, kw_only=False)

    def check(self) -> None:
        if len(self.releases) < 2:
            raise UserError("merge needs two or more releases. Give one from each site.")


class MergeResult(Result):
    release: str
    id: str
    sites: int
    #: For a unit that is at one site only.
    epsilon: float
    delta: float
    unit: str
    adjacency: str
    noise_std: float
    epsilon_at_two_sites: float
    epsilon_at_all_sites: float


PLUGIN = MergeSettings

"""The settings and the results of `plan` and `merge`."""

from collections.abc import Sequence
from pathlib import Path

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.embed_settings import ReleaseOptions
from vpntk_dist.commands.options import NEW_FOLDER
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import option


class PlanSettings(ReleaseOptions, Command):
    """Write the public settings that several sites share, for embed --plan."""

    function = "vpntk_dist.commands.sites:plan"
    out: str | Path = option("FILE", "a new JSON file, which is safe to hand over", kw_only=False)
    classes: Sequence[str] = option("A,B,…", "the class names, in the order that every site gives to pack --classes")
    grey: bool = option("", "the sites pack with --grey", default=False)

    def check(self) -> None:
        super().check()
        if len(self.classes) < 2 or len(set(self.classes)) < len(self.classes) or not all(self.classes):
            raise UserError("--classes needs two or more names, each different and none empty, such as a,b.")


class PlanResult(Result):
    plan: str
    preset: str
    #: What each site spends.
    epsilon: float
    delta: float
    unit: str
    adjacency: str
    classes: list[str]


class MergeSettings(Command):
    """Combine releases that were made by one plan, from different people, into one release."""

    function = "vpntk_dist.commands.sites:merge"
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

from collections.abc import Sequence
from pathlib import Path

from vpntk_dist.api import Command, Result
from vpntk_dist.api.embed import ReleaseOptions
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import option


class PlanSettings(ReleaseOptions, Command):
    """Write the public settings that several sites share, for embed --plan."""

    function = "vpntk_dist.sites.planning:plan"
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


PLUGIN = PlanSettings

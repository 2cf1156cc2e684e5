from pathlib import Path

from vpntk_dist.api import Command, Result
from vpntk_dist.common.options import option


class InspectSettings(Command):
    """Describe shards, a release, a model, a synthetic set, a run or a ledger."""

    function = "vpntk_dist.workflows.inspection:inspect"
    path: str | Path = option("PATH", "a folder, a ledger's file, or the URL of shards", kw_only=False, form="argument")


class Description(Result):
    """The other keys are those of the file that is described."""

    kind: str
    format_version: int


PLUGIN = InspectSettings

from pathlib import Path

from vpntk_dist.api import Command
from vpntk_dist.api._shared import NEW_FOLDER
from vpntk_dist.common.options import option


class DemoSettings(Command):
    """Run every step on scikit-learn's digits."""

    function = "vpntk_dist.workflows.demo:demo"
    on_all_ranks = True
    out: str | Path = option("DIR", NEW_FOLDER, kw_only=False)


PLUGIN = DemoSettings

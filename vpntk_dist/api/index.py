from collections.abc import Sequence
from pathlib import Path

from vpntk_dist.api import Command
from vpntk_dist.api._shared import NEW_FOLDER
from vpntk_dist.api.pack import ImageOptions
from vpntk_dist.common.options import option


class IndexSettings(ImageOptions, Command):
    """Write a manifest for WebDataset tars that already exist."""

    function = "vpntk_dist.workflows.packing:index"
    tars: str | Path = option("TARS", "a folder or fsspec URL", kw_only=False, form="argument")
    out: str | Path = option("SHARDS", NEW_FOLDER, kw_only=False)
    classes: Sequence[str] = option("A,B,…", "the class names, in index order")
    persons: str | Path | None = option("FILE", "a table of files and persons", default=None)


PLUGIN = IndexSettings

"""`pack` and `index`, with their private reports as JSON."""

from dataclasses import asdict

import vpntk_shards
from vpntk_dist.api import command
from vpntk_dist.api.index import IndexSettings
from vpntk_dist.api.pack import PackResult, PackSettings

LABEL = "PRIVATE: exact counts and file names. The shards are as private as the images."


@command(PackSettings)
def pack(settings: PackSettings) -> PackResult:
    """Pack labelled images into private shards. The output appears whole, or not at all."""
    return PackResult(private=LABEL, shards=settings.out, **asdict(vpntk_shards.pack(**settings.keywords())))


@command(IndexSettings)
def index(settings: IndexSettings) -> PackResult:
    """Write a manifest for WebDataset tars that already exist. They are read, and not changed."""
    return PackResult(private=LABEL, shards=settings.out, **asdict(vpntk_shards.index(**settings.keywords())))

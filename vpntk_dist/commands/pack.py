"""`pack` and `index`, with their private reports as JSON."""

import logging
from dataclasses import asdict

import vpntk_shards
from vpntk_dist.commands import command
from vpntk_dist.commands.pack_settings import IndexSettings, PackResult, PackSettings

logger = logging.getLogger("vpntk")
LABEL = "PRIVATE: exact counts and file names. The shards are as private as the images."


@command(PackSettings)
def pack(settings: PackSettings) -> PackResult:
    """Pack labelled images into private shards. The output appears whole, or not at all."""
    return _result(vpntk_shards.pack(**settings.keywords()), settings.out)


@command(IndexSettings)
def index(settings: IndexSettings) -> PackResult:
    """Write a manifest for WebDataset tars that already exist. They are read, and not changed."""
    return _result(vpntk_shards.index(**settings.keywords()), settings.out)


def _result(report: vpntk_shards.PackReport, out: object) -> PackResult:
    for note in report.notes:
        logger.warning("Private: %s", note)
    if report.contact_sheet is not None:
        logger.info("%s shows the images as the model will see them.", report.contact_sheet)
    return PackResult(private=LABEL, shards=out, **asdict(report))

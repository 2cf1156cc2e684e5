"""`pack` and `index`, with their private reports as JSON."""

import logging
from dataclasses import asdict

import vpntk_shards
from vpntk_dist.commands import command
from vpntk_dist.commands.pack_settings import IndexSettings, PackResult, PackSettings
from vpntk_dist.common.launcher import world_size

logger = logging.getLogger("vpntk")
LABEL = "PRIVATE: exact counts and file names. The shards are as private as the images."


@command(PackSettings)
def pack(settings: PackSettings) -> PackResult:
    """Pack labelled images into private shards. The output appears whole, or not at all, and a rerun resumes."""
    result = _result(vpntk_shards.pack(**settings.keywords(), team=_team()), settings.out)
    logger.info(
        "Look at %s, which shows the images as they are read at --size %d.", result.contact_sheet, settings.size
    )
    return result


@command(IndexSettings)
def index(settings: IndexSettings) -> PackResult:
    """Write a manifest for WebDataset tars that already exist. They are read, and not changed."""
    return _result(vpntk_shards.index(**settings.keywords(), team=_team()), settings.out)


def _team() -> vpntk_shards.Team:
    """One process by itself needs no torch, which takes longer to load than a small set to pack."""
    if world_size() == 1:
        return vpntk_shards.ALONE
    from vpntk_dist.common.ranks import Ranks

    return Ranks.join()


def _result(report: vpntk_shards.PackReport, out: object) -> PackResult:
    for note in report.notes:
        logger.warning("Private: %s", note)
    return PackResult(private=LABEL, shards=out, **asdict(report))

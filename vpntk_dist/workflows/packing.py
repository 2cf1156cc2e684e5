"""`pack` and `index`, with their private reports as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import vpntk_shards
from vpntk_dist.common.storage import Json

LABEL = "PRIVATE: exact counts and file names. The shards are as private as the images."


def pack(
    source: str | Path,
    out: str | Path,
    *,
    task: str | None = None,
    split: str | None = None,
    labels: str | Path | None = None,
    classes: Sequence[str] | None = None,
    persons: str | Path | None = None,
    shard_size: int = 4096,
    test_fraction: float | None = None,
    test_out: str | Path | None = None,
    ledger: str | Path | None = None,
) -> Json:
    """Pack labelled images into private shards. `vpntk_shards.pack` documents the arguments."""
    report = vpntk_shards.pack(
        source,
        out,
        task=task,
        split=split,
        labels=labels,
        classes=classes,
        persons=persons,
        shard_size=shard_size,
        test_fraction=test_fraction,
        test_out=test_out,
        ledger=ledger,
    )
    return {"private": LABEL, "shards": str(out), **asdict(report)}


def index(
    tars: str | Path,
    out: str | Path,
    *,
    classes: Sequence[str],
    persons: str | Path | None = None,
    ledger: str | Path | None = None,
) -> Json:
    """Write a manifest for WebDataset tars that already exist. `vpntk_shards.index` documents the arguments."""
    report = vpntk_shards.index(tars, out, classes=classes, persons=persons, ledger=ledger)
    return {"private": LABEL, "shards": str(out), **asdict(report)}

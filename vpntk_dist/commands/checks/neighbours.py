"""Made-up data sets that differ in one unit, for the audit."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from vpntk_shards import pack

CLASSES = ("first", "second")
#: A person's images, each with its class. None is a file that cannot be decoded.
Unit = list[tuple[np.ndarray | None, int]]


def crowd(size: int, images_each: int) -> list[Unit]:
    """Ten dull units, which every data set but the solitary ones holds."""
    rng = np.random.default_rng(0)
    return [[(rng.integers(96, 160, (size, size, 3)), n % 2) for _ in range(images_each)] for n in range(10)]


def canaries(size: int, images_each: int) -> dict[str, Unit]:
    """Units that lie far from the crowd and from each other. A person's images are alike, so that they add up."""
    ones = np.ones((size, size, 3), int)
    rows, columns, _ = np.indices(ones.shape)
    pictures: dict[str, tuple[np.ndarray | None, int]] = {
        "white": (255 * ones, 0),
        "black": (0 * ones, 0),
        "halves": (255 * (rows < size / 2), 0),
        "halves, inverted": (255 * (rows >= size / 2), 0),
        "chequered": (255 * ((rows + columns) % 2), 1),
        "static": (255 * np.random.default_rng(1).integers(0, 2, ones.shape), 1),
        "unreadable": (None, 1),
    }
    return {name: [picture] * images_each for name, picture in pictures.items()}


def packed(units: Sequence[Unit], folder: Path) -> Path:
    """Pack the units as a user would, with their persons, into several small shards."""
    (folder / "images").mkdir(parents=True)
    table = [("file", "label", "person")]
    for person, unit in enumerate(units):
        for number, (pixels, label) in enumerate(unit):
            file = folder / "images" / f"{number:02d}-{person:02d}.png"  # Spreads a person over the shards.
            if pixels is None:
                file.write_bytes(b"not an image")
            else:
                Image.fromarray(pixels.astype(np.uint8)).save(file)
            table.append((file.name, CLASSES[label], str(person)))
    with (folder / "labels.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(table[:1] + sorted(table[1:]))
    pack(
        folder / "images",
        folder / "shards",
        labels=folder / "labels.csv",
        classes=CLASSES,
        shard_size=16,
        min_readable=0,
    )
    return folder / "shards"

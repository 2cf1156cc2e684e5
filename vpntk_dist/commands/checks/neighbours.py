"""For the audit: made-up data sets that differ in one unit, and a real `embed` whose noise is watched."""

import csv
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from vpntk_dist.commands.embed import embed
from vpntk_dist.commands.embed_settings import EmbedOptions
from vpntk_dist.common.monitor import quiet
from vpntk_dist.privacy import noise
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.release.release import Release
from vpntk_shards import pack

CLASSES = ("first", "second")
#: A person's images, each with its class. None is a file that cannot be decoded.
Unit = list[tuple[np.ndarray | None, int]]
_CROWD = 10
_SHARD_SIZE = 16


def crowd(size: int, images_each: int, classes: int = 2) -> list[Unit]:
    """Dull units, which every data set but the solitary ones holds."""
    rng = np.random.default_rng(0)
    shape = (size, size, 3)
    return [[(rng.integers(96, 160, shape), n % classes) for _ in range(images_each)] for n in range(_CROWD)]


def canaries(size: int, images_each: int, classes: int = 2) -> dict[str, Unit]:
    """Units that lie far from the crowd and from each other. A person's images are alike, so that they add up."""
    white = np.full((size, size, 3), 255)
    rows, columns, _ = np.indices(white.shape)
    static = white * np.random.default_rng(1).integers(0, 2, white.shape)
    last = classes - 1
    pictures: dict[str, tuple[np.ndarray | None, int]] = {
        "white": (white, 0),
        "black": (0 * white, 0),
        "halves": (white * (rows < size / 2), 0),
        "halves, inverted": (white * (rows >= size / 2), 0),
        "chequered": (white * ((rows + columns) % 2), last),
        "static": (static, last),
        "unreadable": (None, last),
    }
    units = {name: [picture] * images_each for name, picture in pictures.items()}
    return units | {"in several classes": [(static, (last - n) % classes) for n in range(images_each)]}


def packed(units: Sequence[Unit], folder: Path, classes: int = 2, grey: bool = False) -> Path:
    """Pack the units as a user would, with their persons, into several small shards."""
    images = folder / "images"
    images.mkdir(parents=True)
    names = [*CLASSES, *(f"class{number}" for number in range(len(CLASSES), classes))]
    rows = []
    for person, unit in enumerate(units):
        for number, (pixels, label) in enumerate(unit):
            file = images / f"{number:02d}-{person:02d}.png"  # Spreads a person over the shards.
            if pixels is None:
                file.write_bytes(b"not an image")
            else:
                Image.fromarray(pixels.astype(np.uint8)).save(file)
            rows.append((file.name, names[label], f"p{person}"))
    labels = folder / "labels.csv"
    with labels.open("w", newline="") as stream:
        csv.writer(stream).writerows([("file", "label", "person"), *sorted(rows)])
    out = folder / "shards"
    pack(
        images,
        out,
        labels=labels,
        classes=names,
        grey=grey,
        shard_size=_SHARD_SIZE,
        min_readable=0,
        keep=["copies", "masks"],
    )
    return out


class Watched(NamedTuple):
    release: Release
    #: All that was taken from the secret generator while it was made.
    draws: list[np.ndarray]
    #: How many rounds the ledger permitted.
    permits: int


class _Interrupted(Exception):
    pass


class _Listener:
    """Stands between the secret generator and its user."""

    def __init__(self) -> None:
        self.draws: list[np.ndarray] = []
        self._secret_generator = noise.secret_generator

    def standard_normal(self, shape: tuple[int, ...]) -> np.ndarray:
        self.draws.append(self._secret_generator().standard_normal(shape))
        return self.draws[-1].copy()


def watched_release(shards: Path, out: Path, options: EmbedOptions, interrupt: bool = False) -> Watched:
    """With `interrupt`, it is stopped just before it is saved and then started again, which must draw nothing more."""
    listener = _Listener()
    with _same_seeds(), quiet(), patch.object(noise, "secret_generator", lambda: listener):
        if interrupt:
            with patch.object(Release, "save", side_effect=_Interrupted), suppress(_Interrupted):
                embed(shards, out, **options.keywords())
        made = embed(shards, out, **options.keywords())
    return Watched(Release.load(out), listener.draws, Ledger(made.ledger).draws(str(made.id)))


@contextmanager
def _same_seeds() -> Iterator[None]:
    """Each release starts from the same global seeds, so that noise which was drawn from them repeats."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            for reseed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                reseed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

"""A folder of public images, used as a generator."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_shards import ShardError, decode_square, image_files

from .base import BATCH, Draw, Generator

_logger = logging.getLogger("vpntk")
#: Decoded images are kept up to this many bytes, so a small folder is decoded once and a large one still fits.
_CACHE_BYTES = 2**30


class FolderGenerator(Generator):
    """Draws files with replacement. It is conditional when all images lie in two or more subfolders."""

    def __init__(self, folder: Path, device: torch.device, size: int) -> None:
        if not folder.is_dir():
            raise UserError(f"The generator's folder {folder} does not exist. Name a folder of public images.")
        try:
            files = image_files(folder)
        except ShardError as error:
            raise UserError(str(error)) from error
        if not files:
            raise UserError(f"There are no images in {folder}. Name a folder of public images, flat or by class.")
        groups: dict[Path, list[Path]] = defaultdict(list)
        for file in files:
            groups[folder.joinpath(*file.relative_to(folder).parent.parts[:1])].append(file)
        self.classes = len(groups) if len(groups) > 1 and folder not in groups else None
        self._groups = sorted(groups.items()) if self.classes else [(folder, files)]
        self.when_empty = f"None of the images drawn from {folder} can be read. Name a folder of public images."
        self._files = files
        self._device = device
        self._size = size
        self._read = functools.lru_cache(_CACHE_BYTES // (3 * size * size))(functools.partial(_read, size=size))

    def generate(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        groups = labels.tolist() if self.classes else [0] * len(labels)
        draws = torch.randint(2**62, (len(labels),), generator=rng).tolist()
        images = np.empty((len(labels), self._size, self._size, 3), dtype=np.uint8)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for row, image in enumerate(pool.map(self._first_readable, groups, draws)):
                images[row] = image
        return self._tensor(images)

    def plan_survey(self, count: int, rng: torch.Generator) -> Iterator[Draw]:
        for rows in torch.randperm(len(self._files), generator=rng)[:count].split(BATCH):
            yield functools.partial(self._readable, [self._files[row] for row in rows.tolist()])

    def _readable(self, files: list[Path]) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = [image for image in pool.map(_read, files, [self._size] * len(files)) if image is not None]
        return self._tensor(np.array(images, np.uint8).reshape(-1, self._size, self._size, 3))

    def _tensor(self, images: np.ndarray) -> Tensor:
        return torch.from_numpy(images).to(self._device).permute(0, 3, 1, 2).contiguous() / 255

    def _first_readable(self, group: int, draw: int) -> np.ndarray:
        folder, files = self._groups[group]
        for offset in range(len(files)):
            if (image := self._read(files[(draw + offset) % len(files)])) is not None:
                return image
        raise UserError(f"None of the images in {folder} can be read. Replace them, or remove that folder.")


def _read(file: Path, size: int) -> np.ndarray | None:
    """The central square of `file` as uint8 `[size, size, 3]`, or None if it cannot be read."""
    try:
        square = decode_square(file.read_bytes(), size, "crop")
    except OSError:
        square = None
    if square is None:
        _logger.warning("The generator skips %s, which cannot be read as an image.", file)
        return None
    return np.asarray(Image.fromarray(square).resize((size, size), Image.Resampling.BILINEAR))

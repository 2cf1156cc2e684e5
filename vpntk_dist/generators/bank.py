"""A cached bank of images that stands in for a slow sampler."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs
import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from .base import BATCH, Generator

_logger = logging.getLogger("vpntk")


class BankGenerator(Generator):
    """Draws with replacement from one file of images per class, made when the class is first asked for.

    `fill(label)` returns the class's uint8 `[images, 3, side, side]`, and must depend on nothing but `key` and `label`.
    It never sees the caller's `rng`, so a warm cache and a cold one give the same images.
    """

    def __init__(self, key: str, fill: Callable[[int], Tensor], classes: int | None, device: torch.device) -> None:
        self.classes = classes
        self._folder = platformdirs.user_cache_path("vpntk") / "banks" / key
        self._fill, self._device = fill, device
        self._banks: dict[int, Tensor] = {}

    def generate(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        if len(labels) == 0:  # Only a bank knows the side.
            return self._bank(next(iter(self._banks), 0))[:0].to(self._device) / 255
        banks = [self._bank(label if self.classes else 0) for label in labels.tolist()]
        draws = torch.randint(len(banks[0]), (len(banks),), generator=rng).tolist()
        return torch.stack([bank[draw] for bank, draw in zip(banks, draws, strict=True)]).to(self._device) / 255

    def survey(self, count: int, rng: torch.Generator) -> Iterator[Tensor]:
        """Whole classes, one after another, since a class is slow to sample and is sampled all at once."""
        for label in torch.randperm(self.classes or 1, generator=rng).tolist():
            images = self._bank(label)[:count]
            yield from (batch.to(self._device) / 255 for batch in images.split(BATCH))
            if not (count := count - len(images)):
                return

    def _bank(self, label: int) -> Tensor:
        if label not in self._banks:
            file = self._folder / f"{label}.safetensors"
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(file.with_suffix(".lock")):
                self._banks[label] = self._read_or_fill(file, label)
        return self._banks[label]

    def _read_or_fill(self, file: Path, label: int) -> Tensor:
        if file.exists():
            try:
                return load_file(file)["images"]
            except SafetensorError:
                _logger.warning("The cached images in %s are damaged, so they are sampled again.", file)
        images = self._fill(label).contiguous()
        partial = file.with_suffix(".partial")
        save_file({"images": images}, partial)
        partial.replace(file)
        return images

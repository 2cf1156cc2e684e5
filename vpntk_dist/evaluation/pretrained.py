"""Pretrained models as a recipient uses them: on whole images, through each model's own transform."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import center_crop

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import digest
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.extractors import POOLED, Extractor
from vpntk_dist.engine.precision import accurate_extractor
from vpntk_dist.engine.releasing.scratch import read_checked, write_checked
from vpntk_dist.engine.weights import Weights, find_weights
from vpntk_dist.evaluation.finetune import usual_transform
from vpntk_dist.evaluation.image_sets import Rows, joined, require_readable, whole_batches
from vpntk_dist.release.recipe import NO_EXTRACTOR, ExtractorSpec
from vpntk_shards import ShardSet

#: The default judge starts from the first of these that can be had, and that the release never saw.
USUAL_MODELS = (
    "timm/resnet50.a1_in1k",
    "timm/resnet18.a1_in1k",
    "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k",
)
#: For a model that does not say how its inputs are prepared.
USUAL_SIDE = 224


def find_judge(named: str | None, seen: Sequence[ExtractorSpec]) -> Weights | None:
    """The named model, or else a usual one that is not among `seen`. None for `none`, or if none can be had."""
    if named is not None:
        return None if named == NO_EXTRACTOR else find_weights(named)
    for name in USUAL_MODELS:
        with suppress(UserError):
            weights = find_weights(name)
            if not was_seen(weights, seen):
                return weights
    return None


def was_seen(weights: Weights, seen: Sequence[ExtractorSpec]) -> bool:
    """By checksum, since a copy in a local folder has no name."""
    return any(spec.sha256 == weights.sha256 for spec in seen)


class Pretrained:
    """One model. It extracts no image's features twice, and keeps them in `cache` for later commands."""

    def __init__(self, weights: Weights, ranks: Ranks, cache: str | Path | None = None) -> None:
        self.weights = weights
        self.ranks = ranks
        self._cache = cache
        self._transform = _own_transform(weights.folder)
        self.side = min(self._transform(Image.new("RGB", (USUAL_SIDE, USUAL_SIDE))).shape[1:])
        self._known: dict[str, Rows] = {}

    @cached_property
    def extractor(self) -> Extractor:
        return accurate_extractor(self.weights, self.side, [POOLED], Compute(self.ranks.device))

    def pixels(self, image: Image.Image) -> Tensor:
        """uint8 [side, side, 3]. A transform that keeps an image's shape is followed by a crop."""
        return center_crop(self._transform(image), [self.side]).permute(1, 2, 0)

    @torch.no_grad()
    def pooled(self, pixels: Tensor) -> Tensor:
        images = pixels.to(self.ranks.device).permute(0, 3, 1, 2) / 255
        return self.extractor(images, [POOLED])[POOLED].float().cpu()

    def features(self, shards: ShardSet, only: Tensor | None = None) -> Rows:
        """The pooled features of all images, or of those at the places `only`. Every rank calls this."""
        wanted = torch.arange(shards.manifest.count) if only is None else only
        key = self._key(shards)
        missing = self.ranks.main(lambda: wanted[~torch.isin(wanted, self._recalled(key).places)])
        if len(missing):
            batches = whole_batches(shards, self.pixels, missing, self.ranks, self.pooled)
            fresh = joined(batches, len(missing), self.ranks)
            self.ranks.main(lambda: self._keep(key, fresh))
        known = self._known.get(key, Rows.none())
        rows = Rows(*(part[torch.isin(known.places, wanted)] for part in known))
        require_readable(shards, rows, len(wanted), self.ranks)
        return rows

    def _key(self, shards: ShardSet) -> str:
        settings = [file.read_text("utf-8") for file in sorted(self.weights.folder.glob("*config.json"))]
        return digest([shards.manifest.fingerprint, shards.manifest.fit, self.weights.sha256, settings])

    def _file(self, key: str) -> Path:
        return Path(self._cache or "") / "judges" / f"{key}.safetensors"

    def _recalled(self, key: str) -> Rows:
        if key not in self._known:
            stored = read_checked(self._file(key)) if self._cache else None
            self._known[key] = Rows(**stored) if stored else Rows.none()
        return self._known[key]

    def _keep(self, key: str, fresh: Rows) -> None:
        parts = [rows for rows in (self._known[key], fresh) if len(rows.places)]
        self._known[key] = joined(iter(parts), sum(len(rows.places) for rows in parts))
        if self._cache:
            write_checked(self._file(key), self._known[key]._asdict())


def _own_transform(folder: Path) -> Callable[[Image.Image], Tensor]:
    """From an image to uint8 [3, h, w], as the model's library resizes and crops it."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        if "architecture" in config or not (folder / "preprocessor_config.json").exists():
            return usual_transform(config.get("pretrained_cfg", config))
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Both libraries raise many kinds of error for a folder that they cannot read.
        raise UserError(
            f"{folder} does not say how to prepare images ({error!r}). Give a timm or Hugging Face vision model."
        ) from None
    return lambda image: processor(image, do_rescale=False, do_normalize=False, return_tensors="pt").pixel_values[0]

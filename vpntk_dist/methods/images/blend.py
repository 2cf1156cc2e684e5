"""Large pictures from a public bank: the classifier sorts it into classes, and each sample blends three images of one.

Training moves each class's tones toward the release, on thumbnails. Only sampling works at full size.
"""

import logging
import math
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.fitting.denoise import shrink_classes
from vpntk_dist.engine.objective import Objective
from vpntk_dist.engine.prompts import Context, Prompt, Settings, require_views
from vpntk_dist.engine.resampling import resize
from vpntk_dist.generators.drawing import survey
from vpntk_dist.methods.images import blending
from vpntk_dist.methods.images.canvas import DETAIL_SIDE
from vpntk_dist.methods.images.rounds import TRAITS_CENTRE

logger = logging.getLogger("vpntk")
#: A sample takes its first image's companions from among that image's nearest in its class.
_COMPANIONS = 2
_NEAREST = 3
#: The deviation of the logarithm of an image's share in a sample.
_SHARE_SPREAD = 0.25
#: The first image counts less where others agree with it, since it alone fills the rest.
_FIRST_SHARE = 0.6
#: What a unit of `tint` adds to a pixel.
_TINT_UNIT = 0.25
#: Rows at once on thumbnails. At full size, a row takes the memory of this many images.
_TRAINING_ROWS = 256
_IMAGES_IN_A_ROW = 4


class Blend(Prompt):
    defaults = Settings(steps=40, batch_size=128, lr=0.02, alpha=1.0, bank=1024, parts=2, decay=True)
    #: A row's noise chooses its first image, orders that one's nearest, and gives each image its share.
    sizes = (1, _NEAREST, 1 + _COMPANIONS)
    noise_dim = sum(sizes)
    #: The bank as uint8, class after class, at full size and as thumbnails.
    images: Tensor
    thumbnails: Tensor
    #: Where each class starts in it, and at last its length.
    starts: Tensor
    nearest: Tensor

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        classes = config["classes"]
        count = config["images"]
        size = config["size"]
        self.tint = nn.Parameter(torch.zeros(classes, 3, 1, 1))
        self.contrast = nn.Parameter(torch.zeros(classes, 1, 1, 1))
        for name, side in (("images", size), ("thumbnails", min(size, DETAIL_SIDE))):
            self.register_buffer(name, torch.zeros(count, 3, side, side, dtype=torch.uint8))
        self.register_buffer("starts", torch.zeros(classes + 1, dtype=torch.int64))
        self.register_buffer("nearest", torch.zeros(count, _NEAREST, dtype=torch.int64))

    @classmethod
    def start(cls, context: Context) -> Self:
        if not context.generator:
            raise UserError("--prompt blend needs public images. Give --generator folder:PATH, or leave --prompt out.")
        require_views(context.release, "blend", TRAITS_CENTRE)
        release = context.release
        batches = list(survey(context, release.recipe.size))
        state = context.ranks.main(lambda: _sorted_bank(context, batches))
        prompt = cls({"classes": len(release.classes), "size": release.recipe.size, "images": len(state["images"])})
        prompt.load_state_dict(state, strict=False, assign=True)
        return prompt

    def objective(self, context: Context) -> Objective:
        """Each class's mean colour and texture, in deviations. The noisier they are, the more the penalty counts."""
        release = context.release
        means, noise = release.mean(TRAITS_CENTRE)
        proportions = release.proportions()
        target = shrink_classes(means, noise, proportions) * proportions[:, None]
        radius = release.recipe.view(TRAITS_CENTRE).radius or 1.0
        weight = len(proportions) / (radius**-2 + float(noise.square().mean()))
        return Objective({TRAITS_CENTRE: target}, {TRAITS_CENTRE: weight}, context.settings.loss)

    def bank_images(self) -> Tensor:
        return self.thumbnails

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor:
        place, order, spread = noise.float().split(self.sizes, 1)
        count = self.starts.diff()[labels]
        first = self.starts[labels] + torch.minimum((torch.special.ndtr(place[:, 0]) * count).long(), count - 1)
        if self.training:
            return self._toned(self.thumbnails[first] / 255, labels)
        companions = self.nearest[first].gather(1, order.argsort(1)[:, :_COMPANIONS])
        rows = torch.cat([first[:, None], companions], 1)
        groups = self.images[rows] / 255
        shares = (spread * _SHARE_SPREAD).exp()
        shares[:, 0] *= _FIRST_SHARE
        weights = blending.agreement(groups, shares)
        return self._toned(blending.mix(groups, weights), labels)

    def _toned(self, images: Tensor, labels: Tensor) -> Tensor:
        mean = images.mean((2, 3), keepdim=True)
        return (mean + self.tint[labels] * _TINT_UNIT + (images - mean) * self.contrast.exp()[labels]).clamp(0, 1)

    def penalty(self) -> Tensor:
        return self.tint.square().mean() + self.contrast.square().mean()

    def micro_batch(self, device: torch.device) -> int:
        if self.training:
            return _TRAINING_ROWS
        return math.ceil(super().micro_batch(device) / _IMAGES_IN_A_ROW)


def _sorted_bank(context: Context, batches: list[Tensor]) -> Tensors:
    release = context.release
    size = release.recipe.size
    device = context.ranks.device
    classifier = Classifier.from_release(release).to(device)
    # The private images' mean, in the first signal that the classifier reads.
    means, _ = release.mean(classifier.shape.design.parts[0].means[0])
    usual = F.normalize(means.float().mean(0), dim=0).to(device)
    small = []
    chances = []
    likeness = []
    with torch.no_grad():
        for batch in batches:
            images = batch.to(device) / 255
            signals = classifier.signals(images)
            small.append(resize(images, min(size, DETAIL_SIDE)).cpu())
            chances.append((classifier.logits(*signals) - classifier.prior).log_softmax(1).cpu())
            likeness.append((F.normalize(signals[0], dim=1) @ usual).cpu())
    thumbnails = torch.cat(small)
    groups = select(torch.cat(chances), torch.cat(likeness), context.settings.bank, release.classes)
    starts = torch.tensor([0, *map(len, groups)]).cumsum(0)
    kept = torch.cat(groups)
    nearest = [starts[label] + blending.nearest(thumbnails[rows], _NEAREST) for label, rows in enumerate(groups)]
    every = [image for batch in batches for image in batch]
    return {
        "images": torch.stack([every[row] for row in kept.tolist()]),
        "thumbnails": thumbnails[kept].mul(255).round().byte(),
        "starts": starts,
        "nearest": torch.cat(nearest),
    }


def select(chances: Tensor, likeness: Tensor, most: int, classes: Sequence[str]) -> list[Tensor]:
    """Each class's rows: of those that the classifier gives it, the `most` that are most like the private images."""
    groups = []
    short = []
    for label, name in enumerate(classes):
        own = (chances.argmax(1) == label).nonzero()[:, 0]
        if len(own) <= _NEAREST:
            own = chances[:, label].argsort(descending=True, stable=True)[: _NEAREST + 1]
            short.append(name)
        groups.append(own[likeness[own].argsort(descending=True, stable=True)[:most]])
    if short:
        logger.warning(
            "The classifier finds almost no public image of %d classes, such as %r, so their samples will be wrong. "
            "Add such images, or leave --prompt out.",
            len(short),
            short[0],
        )
    return groups

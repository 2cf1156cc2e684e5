"""The finished classifier, as a differentiable module from images to logits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self, cast

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.classifier.descent import descend, log_prior
from vpntk_dist.classifier.rounds import WAVELETS, Design, design_of, has_classifier, step_name
from vpntk_dist.classifier.rows import Rows
from vpntk_dist.classifier.scattering import Scattering
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.extractors import POOLED, Extractor, load_extractor
from vpntk_dist.engine.resampling import resize
from vpntk_dist.engine.weights import find_weights
from vpntk_dist.release.recipe import BILINEAR, ExtractorSpec
from vpntk_dist.release.release import Release


@dataclass(frozen=True)
class Shape:
    design: Design
    #: Of each of the design's parts.
    widths: tuple[int, ...]
    classes: int
    sites: int
    size: int
    channels: int
    extractor: ExtractorSpec | None

    @property
    def enlarging(self) -> str:
        return self.extractor.enlarging if self.extractor else BILINEAR


class Classifier(nn.Module):
    """`Classifier(config)` and `load_state_dict` restore one. An extractor's weights are not part of its state."""

    #: [sites, classes, width]. Each site's head reads that site's rows, and the logits are their sum.
    heads: Tensor
    #: The part of the logits that comes from the classes' sizes.
    prior: Tensor

    def __init__(self, config: Json, extractor: str | None = None) -> None:
        """`extractor` says where the extractor's weights are, if its name is not enough."""
        super().__init__()
        self.config = config
        self._where = extractor
        self.shape = shape = msgspec.convert(config, Shape)
        self.scattering = Scattering(shape.channels)
        self.rows = nn.ModuleList(Rows(shape.design, shape.widths) for _ in range(shape.sites))
        self.register_buffer("heads", torch.zeros(shape.sites, shape.classes, sum(shape.widths) + 1))
        self.register_buffer("prior", torch.zeros(shape.classes))

    @classmethod
    def from_release(cls, release: Release, extractor: str | None = None, balanced: bool = False) -> Self:
        """With `balanced`, it takes the classes to be equally common."""
        recipe = release.recipe
        if not has_classifier(recipe):
            raise UserError(
                f"This release (--preset {recipe.preset}) holds no classifier: only new releases of the presets vpntk, "
                "images and features do. Use fit and sample, and train a classifier on the synthetic set."
            )
        design = design_of(recipe)
        sites = release.sources
        widths = tuple(release.sums[part.means[0]].shape[1] for part in design.parts)
        deep = recipe.extractor if any(part.signal == POOLED for part in design.parts) else None
        shape = Shape(design, widths, len(release.classes), len(sites), recipe.size, recipe.channels, deep)
        classifier = cls(msgspec.json.decode(msgspec.json.encode(shape)), extractor)
        counts = torch.stack([site.counts() for site in sites])
        for number, (site, rows) in enumerate(zip(sites, classifier.rows, strict=True)):
            cast(Rows, rows).read(site)
            head = descend(site, site.sums[step_name(0)].shape[1]).finished(0)
            # A site speaks for a class as far as it holds that class.
            classifier.heads[number] = head * (counts[number] / counts.sum(0))[:, None]
        if not balanced:
            classifier.prior = log_prior(release).float()
        return classifier.eval()

    @cached_property
    def extractor(self) -> Extractor:
        spec = self.shape.extractor
        assert spec is not None
        weights = find_weights(self._where or spec.name, spec.sha256)
        return load_extractor(weights, spec.side, self.heads.device, torch.float32)

    def prepared(self, images: Tensor) -> Tensor:
        """Images [n, 1 or 3, s, s] in [0, 1], with no more detail or colour than the private ones had."""
        images = resize(images, min(images.shape[-1], self.shape.size))
        return images.mean(1, keepdim=True) if self.shape.channels == 1 else images

    def pooled(self, prepared: Tensor) -> Tensor:
        images = resize(prepared, self.extractor.side, self.shape.enlarging)
        return self.extractor(images.expand(-1, 3, -1, -1), [POOLED])[POOLED]

    def signals(self, images: Tensor) -> list[Tensor]:
        """What each part reads."""
        images = self.prepared(images)
        return [
            self.scattering(images) if part.signal == WAVELETS else F.normalize(self.pooled(images), dim=1)
            for part in self.shape.design.parts
        ]

    def features(self, images: Tensor) -> Tensor:
        """The unit rows that the first site's head reads."""
        return self.rows[0](*self.signals(images))

    def slopes(self) -> Tensor:
        """The heads as directions [classes, width] among the centred signals, but for each row's normalisation."""
        sites = zip(self.rows, self.heads, strict=True)
        return torch.stack([cast(Rows, rows).pulled_back(head) for rows, head in sites]).sum(0)

    def logits(self, *signals: Tensor) -> Tensor:
        return sum((rows(*signals) @ head.T for rows, head in zip(self.rows, self.heads, strict=True)), self.prior)

    def forward(self, images: Tensor) -> Tensor:
        """Logits [n, classes]. Less `prior`, they are those of classes of equal size."""
        return self.logits(*self.signals(images))

"""A prompt that shifts and shapes each class: a mean, a shared covariance, and each class's scale along its axes."""

from typing import Self

import torch
from torch import Tensor, nn

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.classifier.rounds import has_classifier
from vpntk_dist.common.storage import Json
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.fitting.denoise import clean_covariance, shrink_classes
from vpntk_dist.engine.objective import Objective, released_targets, shares
from vpntk_dist.engine.prompts import Context, FeaturePrompt, Settings, require_views
from vpntk_dist.engine.views import unit
from vpntk_dist.generators.drawing import blend, feature_bank
from vpntk_dist.methods.features.rounds import CENTRE, MEAN, OUTER
from vpntk_dist.release.release import Release
from vpntk_kernels import outer_sums, unpack_outer

#: What `blend` takes to make a row from a bank: two choices and an angle.
_BLEND_NOISE = 3


class Gaussian(FeaturePrompt):
    """It starts from the closed form. Training corrects for the normalisation, and fits each class's scales."""

    defaults = Settings(steps=40, batch_size=1024, lr=3e-3, alpha=0.0, parts=2, decay=True)
    mean: Tensor
    axes: Tensor
    deviations: Tensor

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        classes = config["classes"]
        width = config["width"]
        self.noise_dim = _BLEND_NOISE if config["bank"] else width
        self.shift = nn.Parameter(torch.zeros(classes, width))
        self.log_scale = nn.Parameter(torch.zeros(classes, width))
        self.register_buffer("mean", torch.zeros(classes, width))
        # Each row is a principal axis times its deviation.
        self.register_buffer("axes", torch.zeros(width, width))
        self.register_buffer("deviations", torch.zeros(classes, config["bank"], width))

    @classmethod
    def start(cls, context: Context) -> Self:
        release = context.release
        require_views(release, "gaussian", CENTRE, MEAN, OUTER)
        proportions = release.proportions()
        means = shrink_classes(*release.mean(MEAN), proportions)
        second, noise = release.mean(OUTER)
        between_classes = means.T * proportions @ means
        covariance = clean_covariance(unpack_outer(second[0]) - between_classes, float(noise))
        if has_classifier(release.recipe):
            means = _along_classifier(means, covariance, release)
        values, vectors = torch.linalg.eigh(covariance)
        bank = context.settings.bank if context.generator else 0
        prompt = cls({"classes": len(means), "width": means.shape[1], "bank": bank})
        prompt.centre = release.centre(CENTRE)[0].float()
        prompt.mean = means.float()
        prompt.axes = (vectors * values.clamp_min(0).sqrt()).T.float().contiguous()
        if bank:  # The generator's features, whitened, take the place of normal noise.
            features = feature_bank(context)
            left, _, right = torch.linalg.svd(features - features.mean(1, keepdim=True), full_matrices=False)
            prompt.deviations = unit(left @ right) * means.shape[1] ** 0.5
        return prompt

    def objective(self, context: Context) -> Objective:
        """Matching the noisy second moment would put back the noise that the closed form took out."""
        proportions = context.release.proportions().float()
        rows = torch.cat([self.axes.cpu(), self.mean.cpu() * proportions[:, None].sqrt()])
        scale = rows.norm(dim=1).max()
        packed = outer_sums(rows / scale, torch.zeros(len(rows), dtype=torch.int64), torch.ones(len(rows)), 1)
        means: Tensors = {MEAN: self.mean.cpu(), OUTER: packed / rows.square().sum() * scale**2}
        targets = released_targets(context.release, means)
        del targets[CENTRE]
        return Objective(targets, shares(context.release), context.settings.loss)

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor:
        if self.config["bank"]:
            noise = blend(self.deviations, labels, noise)
        steps = noise * self.log_scale.exp().index_select(0, labels) + self.shift.index_select(0, labels)
        return unit(self.mean[labels] + steps @ self.axes)

    def penalty(self) -> Tensor:
        return (self.shift.square() + self.log_scale.square()).mean()


def _along_classifier(means: Tensor, covariance: Tensor, release: Release) -> Tensor:
    """Class means that keep their places along the classifier's directions, and differ in no other way.

    A judge of the samples then reads what the classifier reads, and less of the means' own noise. The regression is
    over all classes together, so classes that lie far apart stay where they are, and the samples cover the real ones.
    """
    slopes = Classifier.from_release(release).slopes().double()
    slopes = slopes[1:] - slopes[0]  # Only differences between logits count.
    overall = release.proportions() @ means
    departures = means - overall
    along = slopes @ (covariance + departures.T * release.proportions() @ departures)
    return overall + departures @ slopes.T @ torch.linalg.pinv(along @ slopes.T, hermitian=True) @ along

"""The images that the descent begins from, and the ceiling on each one's spectrum."""

from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.prompts import Context
from vpntk_dist.engine.resampling import resize
from vpntk_dist.generators.drawing import pick, scored_bank
from vpntk_dist.methods.images.steered import Steered
from vpntk_dist.methods.vpntk import tuning
from vpntk_dist.methods.vpntk.signals import Bands

#: A start is right in so many of the first bands, which its layout covers.
_TRUE_BANDS = 7


class Starts(nn.Module):
    """They come from the released appearance, or from the bank of a generator."""

    #: uint8 [classes, n, 3, side, side]. It is empty without a generator.
    bank: Tensor

    def __init__(self, config: Json) -> None:
        super().__init__()
        self.config = config
        self.sampler = Steered(config["sampler"])
        # Its one parameter becomes a buffer, since nothing here is trained.
        layout = self.sampler.layout.data
        del self.sampler.layout
        self.sampler.register_buffer("layout", layout)
        self.channels = config["sampler"]["channels"]
        side = config["bank_side"]
        shape = (config["sampler"]["classes"], config["bank"], 3, side, side)
        self.register_buffer("bank", torch.zeros(shape, dtype=torch.uint8))

    @classmethod
    def start(cls, context: Context, side: int, alignment: float) -> Self:
        """A bank is kept at `side`."""
        steering = tuning.towards(tuning.STARTS, tuning.ALIGNED_STARTS, alignment)
        sampler = Steered.start(replace(context, generator=None), steering)
        bank = _chosen_bank(context, side) if context.generator else None
        starts = cls({"sampler": sampler.config, "bank": 0 if bank is None else bank.shape[1], "bank_side": side})
        starts.sampler.load_state_dict(sampler.state_dict())
        if bank is not None:
            starts.bank = bank.cpu()
        return starts

    @torch.no_grad()
    def forward(self, labels: Tensor, noise: Tensor, side: int) -> Tensor:
        """[n, channels, side, side]."""
        images = pick(self.bank, labels, noise[:, 0]) / 255 if self.bank.numel() else self.sampler(labels, noise)
        return resize(images.mean(1, keepdim=True) if self.channels == 1 else images, side)


def _chosen_bank(context: Context, side: int) -> Tensor:
    """For each class, the generator's images that the classifier finds most like it."""
    classifier = Classifier.from_release(context.release, balanced=True).to(context.ranks.device)
    images, logits = scored_bank(context, classifier, side)
    each = min(context.settings.bank, max(1, len(images) // logits.shape[1]))
    return images[logits.log_softmax(1).T.topk(each).indices]


def levels(bands: Bands, starts: Tensor, count: int) -> Tensor:
    """[n, axes, count], as for a canvas of one pixel. The last true band of a start stands for all finer ones."""
    own = bands.levels(starts)[:, : starts.shape[1], :_TRUE_BANDS] - torch.tensor(bands.spectrum.side).log()
    return F.pad(own, (0, count - own.shape[2]), mode="replicate")


def headroom(bands: Bands, examples: Tensor, real: Tensor) -> Tensor:
    """What takes the starts' `levels` to their ceilings, whose mean then has the `real` shape [axes, bands].

    So each image keeps its own contrast and colourfulness, and its own slope as far as the start shows that.
    """
    usual = levels(bands, examples, real.shape[1]).mean(0)
    contrast = (usual - real)[0, :_TRUE_BANDS].mean()
    return real + contrast - usual + tuning.TOLERANCE

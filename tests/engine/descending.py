"""A prompt that trains its pixels while it samples, through the release's extractor."""

import os
from pathlib import Path

import torch

from vpntk_dist import sample
from vpntk_dist.common.registry import PROMPTS
from vpntk_dist.engine.drawing import sampling
from vpntk_dist.engine.prompts import Prompt, Settings

BLOCK, SHARD = 6, 16


class Descending(Prompt):
    defaults = Settings(steps=0, batch_size=1, lr=1)
    joint = has_effort = needs_release = True
    noise_dim = 1
    #: If set, a file to which each finished block adds a line: its rank, its seed and its labels.
    diary = None

    @classmethod
    def start(cls, context):
        return cls({"size": context.release.recipe.size})

    def prepare(self, context):
        self.feature_map = context.feature_map

    def block_size(self, device):
        return BLOCK

    def draw(self, block):
        size, steps = self.config["size"], max(1, round(2 * block.effort))
        pixels = torch.rand(len(block.labels), 3, size, size, device=block.labels.device, requires_grad=True)
        for step in range(steps):
            loss = self.feature_map.signals(pixels, ["pooled"])["pooled"].mean(0).square().sum()
            pixels = pixels - 0.05 * torch.autograd.grad(loss, pixels)[0].sign()
            block.report((step + 1) / steps, loss=loss.detach())
        if self.diary:
            with Path(self.diary).open("a") as file:
                print(os.environ.get("RANK", 0), block.seed, *block.labels.tolist(), file=file)
        return pixels


def sample_on_rank(diary, *arguments, homes=None, **options):
    """With `homes`, each rank works in a folder of its own, as on nodes that share none."""
    PROMPTS.add({"descending": Descending})
    Descending.diary, sampling.SHARD_ROWS = diary, SHARD
    if homes:
        os.chdir(homes[int(os.environ["RANK"])])
    sample(*arguments, **options)

"""What each rank does in the test of a shared bank."""

from types import SimpleNamespace
from unittest import mock

import torch

from vpntk_dist.common.ranks import Ranks, apart
from vpntk_dist.generators.drawing import scored_bank
from vpntk_dist.generators.procedural import ProceduralGenerator


def draws_its_share():
    def bank():
        release = SimpleNamespace(classes="ab", recipe=SimpleNamespace(size=8))
        settings = SimpleNamespace(bank=16, seed=0)
        context = SimpleNamespace(release=release, settings=settings, ranks=Ranks.join(), generator=None, caption=None)
        with mock.patch.object(ProceduralGenerator, "generate", autospec=True, side_effect=generate) as drawn:
            return scored_bank(context, lambda images: images.mean((2, 3)), 4), drawn.call_count

    generate = ProceduralGenerator.generate
    shared, own_batches = bank()
    with apart():
        alone, batches = bank()
    assert (own_batches, batches) == (2, 4) and all(map(torch.equal, shared, alone))
